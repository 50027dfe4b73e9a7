"""Choosing the best epoch, and stopping once it has passed."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from qmtl.datamodule import ConversationData
from qmtl.errors import UserError
from qmtl.report.tables import SCORES
from qmtl.training.callback import Callback
from qmtl.training.module import MultitaskModule


class BestEpoch(Callback):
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

    def check(self, data: ConversationData) -> None:
        tasks = {f"{source}/{task.name}".lstrip("/") for source in ("", *data.members) for task in data.tasks}
        task, _, score = self.monitor.removeprefix("val/").rpartition("/")
        if self.monitor not in ("val/score", "val/nll") and not (task in tasks and score in (*SCORES, "nll")):
            raise UserError(
                f"early_stopping.monitor is {self.monitor!r}: use val/score, val/nll, or val/TASK/SCORE "
                f"with a score of {', '.join(SCORES)} or nll"
            )

    def merit_of(self, scores: Mapping[str, float]) -> tuple[float, float]:
        """Higher is better. Likelihood breaks ties."""
        if self.monitor not in scores:
            raise UserError(f"early_stopping.monitor is {self.monitor!r}, but that has no validation labels")
        return scores[self.monitor] * (-1 if self.monitor.endswith("nll") else 1), -scores["val/nll"]

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, MultitaskModule)
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        merit = self.merit_of(module.scores)
        if merit > self.merit:
            self.epoch, self.merit = trainer.current_epoch, merit
            self.weights = {name: weight.to("cpu", copy=True) for name, weight in module.model.learned().items()}
        trainer.should_stop |= trainer.current_epoch - self.epoch >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "merit": self.merit, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.merit, self.weights = state["epoch"], state["merit"], state["weights"]
