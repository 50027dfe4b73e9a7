"""Choosing the best epoch, and stopping once it has passed."""

from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from qmtl.errors import UserError
from qmtl.training.module import MultitaskModule


class BestEpoch(pl.Callback):
    """Keeps the weights of the best validation epoch.

    Args:
        monitor: The validation score to choose by. An `nll` is minimised, and anything else maximised.
        patience: Stop after this many epochs without a better one.
    """

    def __init__(self, monitor: str = "val/score", patience: int = 8) -> None:
        if not monitor.startswith("val/"):
            raise UserError(f"early_stopping.monitor is {monitor!r}: epochs are chosen on a val/ score")
        self.monitor, self.patience = monitor, patience
        self.epoch = -1
        self.merit: tuple[float, float] = (-float("inf"), 0)
        self.weights: dict[str, Tensor] = {}

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, MultitaskModule)
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.monitor not in module.scores:
            raise UserError(f"early_stopping.monitor is {self.monitor!r}, not one of {', '.join(module.scores)}")
        value = module.scores[self.monitor]
        merit = (-value if self.monitor.endswith("nll") else value, -module.scores["val/nll"])  # likelihood breaks ties
        if merit > self.merit:
            self.epoch, self.merit = trainer.current_epoch, merit
            self.weights = {name: weight.to("cpu", copy=True) for name, weight in module.model.learned().items()}
        trainer.should_stop |= trainer.current_epoch - self.epoch >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "merit": self.merit, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.merit, self.weights = state["epoch"], state["merit"], state["weights"]
