"""The one LightningModule, which trains every network."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from qmtl import console
from qmtl.data.batch import Batch
from qmtl.data.schema import SplitName
from qmtl.datamodule import ConversationData
from qmtl.errors import UserError, check_range
from qmtl.models import QPM, Network, Output
from qmtl.models.model import Model
from qmtl.models.network import built
from qmtl.models.saved import SavedModel
from qmtl.models.transfer import transfer
from qmtl.scoring.predictions import Piece, Predictions
from qmtl.training.callback import IDLE
from qmtl.training.diagnostics import Diagnostics, from_all_ranks
from qmtl.training.distillation import check_teacher, teacher_predictions
from qmtl.training.objective import Objective, labelled
from qmtl.training.optimisation import WeightAverage, rate_factor, reseed


class MultitaskModule(pl.LightningModule):
    """Learns all of a DataModule's tasks together. The model is built in `setup`, once the data's shape is known.

    Args:
        network: Which network, and its sizes. The default is QPM.
        learning_rate: AdamW's, for the network.
        encoder_learning_rate: AdamW's, for a tuned encoder. The default is 5e-4 with LoRA and 2e-5 without.
        weight_decay: AdamW's, for matrices.
        schedule: `linear` warms up over 8% of the steps, then falls to 0 at the epoch limit.
        averaging: Validate and save a moving average of the weights, over about this many epochs. 0 turns it off.
        task_weights: Each task's weight in the loss and in `val/score`. The default is 1.
        class_weights: Weights by task, then by class.
        class_balance: Also weight classes by their frequency to the power of minus this. 1 balances them fully.
        label_smoothing: The share of each label that is spread over all classes.
        incompatibility_weight: Adds the mean relative entropy to the loss: a penalty above 0, a reward below.
        freeze: Parts that are not trained: `encoder`, or a network's, such as channels, context, bases or heads.
        teacher: A saved model to distil.
        teacher_share: How much of the loss is agreement with the teacher, and not with the labels.
    """

    model: Model
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = IDLE

    def __init__(
        self,
        network: Network | None = None,
        learning_rate: float = 2e-3,
        encoder_learning_rate: float | None = None,
        weight_decay: float = 0.01,
        schedule: Literal["constant", "linear"] = "constant",
        averaging: float = 1.0,
        task_weights: dict[str, float] | None = None,
        class_weights: dict[str, dict[str, float]] | None = None,
        class_balance: float = 0.0,
        label_smoothing: float = 0.0,
        incompatibility_weight: float = 0.0,
        freeze: list[str] | None = None,
        teacher: str | None = None,
        teacher_share: float = 0.75,
    ) -> None:
        super().__init__()
        check_range("model", 0, learning_rate=learning_rate, encoder_learning_rate=encoder_learning_rate)
        check_range("model", 0, weight_decay=weight_decay, averaging=averaging, class_balance=class_balance)
        check_range("model", 0, 1, label_smoothing=label_smoothing, teacher_share=teacher_share)
        for weights in (task_weights or {}, *(class_weights or {}).values()):
            check_range("model", 0, **{f"weights[{name}]": weight for name, weight in weights.items()})
        self.network = network or QPM()  # only its settings: the model builds its own
        self.learning_rate, self.encoder_learning_rate = learning_rate, encoder_learning_rate
        self.weight_decay, self.schedule, self.averaging = weight_decay, schedule, averaging
        self.task_weights, self.class_weights = task_weights or {}, class_weights or {}
        self.loss_settings = class_balance, label_smoothing, incompatibility_weight
        self.frozen_parts = freeze or []
        self.teacher_name, self.teacher_share = teacher, teacher_share
        self.parent: SavedModel | None = None  # to fine-tune
        self.average = WeightAverage()
        self.scores: dict[str, float] = {}  # of the latest evaluation
        self._step_diagnostics: Diagnostics | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning notes each hook's name here, some 40 times a step, and nn.Module would search it for parameters.
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    @property
    def data(self) -> ConversationData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @cached_property
    def teacher(self) -> SavedModel | None:
        try:
            return SavedModel.read(self.teacher_name) if self.teacher_name else None
        except UserError as error:
            raise UserError(f"model.teacher must be trained first: {error}") from error

    def check(self, data: ConversationData) -> None:
        """Find what would go wrong with this data, before anything is extracted or queued."""
        names = [task.name for task in data.tasks]
        if unknown := (self.task_weights.keys() | self.class_weights.keys()) - set(names):
            raise UserError(f"weights are given for {', '.join(sorted(unknown))}, but the tasks are {', '.join(names)}")
        if self.network.reads_words and (
            data.encoders.tuned or not data.encoders.text.words or "text" not in data.modalities
        ):
            raise UserError(
                f"{type(self.network).__name__} reads words: it needs text, a frozen encoder and encoders.text.words"
            )
        self.network.check(data.modalities, data.tasks)
        if self.loss_settings[-1] and (not isinstance(self.network, QPM) or self.network.single_task):
            raise UserError("model.incompatibility_weight needs QPM, which measures each task in a basis")
        sketch = built(self.network, dict.fromkeys(data.modalities, 1), data.tasks)
        parts = [name for name, _ in sketch.named_children()]
        parts += ["encoder"] if data.encoders.tuned and "text" in data.modalities else []
        if unknown := set(self.frozen_parts) - set(parts):
            raise UserError(
                f"model.freeze: there is no part {', '.join(sorted(unknown))}; there are {', '.join(parts)}"
            )
        if self.teacher is not None:
            check_teacher(self.teacher, data)
        data.tasks = [replace(task, weight=self.task_weights.get(task.name, task.weight)) for task in data.tasks]
        self.objective = Objective(data, self.class_weights, *self.loss_settings)

    def setup(self, stage: str) -> None:
        if stage != "fit" or hasattr(self, "model"):
            return
        self.check(self.data)
        if self.teacher is not None:
            taught = teacher_predictions(self.teacher, self.data, self.trainer.strategy.root_device)
            self.objective.learn_from(taught, self.teacher_share)
        train = self.data.split("train")
        widths = {name: train.features[name].width if name in train.features else 0 for name in self.data.modalities}
        reseed(self.device, self.data.seed)
        self.model = Model(self.network, self.data.tasks, widths, self.data.encoders)
        self.model.fit_scalings(train)
        if self.model.text is not None:
            self.model.text.make_trainable()
        if self.parent is not None:
            console.say("\n  ".join(["Fine-tuning:", *transfer(self.parent, self.model)]))
        for name in self.frozen_parts:
            self.model.get_submodule("text" if name == "encoder" else f"network.{name}").requires_grad_(False)
        if self.model.text is not None and self.trainer.precision == "bf16-mixed":
            self.model.text.halve_frozen()
        self.train()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        encoder_rate = self.encoder_learning_rate or (5e-4 if self.data.encoders.tuning.method == "lora" else 2e-5)
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                rate = encoder_rate if name.startswith("text.") else self.learning_rate
                is_matrix = name.endswith(("weight", "generator")) and parameter.ndim > 1
                groups.setdefault((rate, self.weight_decay * is_matrix), []).append(parameter)
        if not groups:
            raise UserError("model.freeze leaves nothing to train")
        self.average.track([parameter for group in groups.values() for parameter in group])
        return torch.optim.AdamW(
            [
                {"params": group, "lr": rate, "peak_lr": rate, "weight_decay": decay}
                for (rate, decay), group in groups.items()
            ],
            fused=True,
        )

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if gradient_clip_val:  # Lightning's own refuses fused optimisers under mixed precision
            torch.nn.utils.clip_grad_norm_(self.average.parameters, gradient_clip_val, foreach=True)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        trainer, part = self.trainer, batch_idx % self.trainer.accumulate_grad_batches
        # Dropout and the learning rate are functions of the step, so a resumed run has no state to recover for them.
        reseed(self.device, self.data.seed, self.global_step, self.global_rank, part)
        if part == 0:
            every: int = trainer.log_every_n_steps or self.data.epoch_steps  # type: ignore[attr-defined]
            if (self.global_step + 1) % min(every, self.data.epoch_steps) == 0:  # at least once an epoch
                self._step_diagnostics, self._step_loss = self._diagnostics(), 0.0
            if self.schedule == "linear":
                limits = [(trainer.max_epochs or 0) * self.data.epoch_steps, trainer.max_steps]
                factor = rate_factor(self.global_step, min(limit for limit in limits if limit > 0))
                for group in trainer.optimizers[0].param_groups:
                    group["lr"] = group["peak_lr"] * factor

    def training_step(self, batch: Batch) -> Tensor:
        output = self.model(batch)
        with torch.autocast(self.device.type, enabled=False):
            loss = self.objective(output, batch)
        if self._step_diagnostics is not None:
            self._step_diagnostics.update(output, labelled(batch.labels))
            self._step_loss += loss.item()
        # DDP averages over ranks and Lightning over accumulated batches, where these shares have to be added.
        shares = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return loss if shares == 1 else loss * shares

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches:
            return
        if self.averaging:
            self.average.update(self.global_step, self.averaging * self.data.epoch_steps)
        if self._step_diagnostics is not None:
            values = {"loss": sum(from_all_ranks(self._step_loss)), **self._step_diagnostics.compute()}
            if not np.isfinite(values["loss"]):
                raise UserError(f"the loss is {values['loss']} at step {self.global_step}: lower model.learning_rate")
            self._step_diagnostics = None
            self.record({f"train/{name}": value for name, value in values.items()})

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit":
            self.average.swap()
            train = self.data.split("train")
            self.model.network.refit(
                lambda: (self.model.prepare(train.batch(chunk).to(self.device)) for chunk in train.chunks())
            )
        self.on_test_start()

    def on_test_start(self) -> None:
        self._evaluation, self._pieces = self._diagnostics(), list[Piece]()

    def validation_step(self, batch: Batch) -> None:
        # Final scores are float32 on any hardware, so that a model card's can be reproduced.
        mixed = self.trainer.state.fn == "fit" and torch.is_autocast_enabled(self.device.type)
        with torch.autocast(self.device.type, enabled=mixed):
            output = self.model(batch)
        self._evaluation.update(output, labelled(batch.labels))
        self._pieces.append(_piece(batch, output))

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._conclude("val")
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self.scores.items()})

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit":
            self.average.swap()
            if not self.trainer.sanity_checking:
                self.record(self.scores)

    def on_test_epoch_end(self) -> None:
        self._conclude("test")
        self.log_dict(self.scores | {"step": float(self.global_step)})  # Trainer.test returns what is logged this way

    @torch.no_grad()
    def predict_from(self, modality: str, name: SplitName) -> Predictions:
        """A split's predictions with every other modality absent, on this rank alone."""
        split, model = self.data.split(name), self.model.eval()
        batches = (split.batch(chunk).only([modality]).to(self.device) for chunk in split.chunks())
        return self._gathered(name, [_piece(batch, model(batch)) for batch in batches])

    def record(self, values: dict[str, float]) -> None:
        """Straight to the loggers, by optimiser step. `self.log` would cost as much as a small step does."""
        for logger in self.loggers:
            logger.log_metrics({"epoch": self.current_epoch, **values}, step=self.global_step)

    def _diagnostics(self) -> Diagnostics:
        return Diagnostics([task.name for task in self.model.tasks], self.device)

    def _conclude(self, split: SplitName) -> None:
        pieces = [piece for pieces in from_all_ranks(self._pieces) for piece in pieces]
        self.predictions = self._gathered(split, pieces)
        diagnostics = {f"{split}/{name}": value for name, value in self._evaluation.compute().items()}
        self.scores = self.predictions.scores() | diagnostics

    def _gathered(self, split: SplitName, pieces: list[Piece]) -> Predictions:
        return Predictions.gather(self.data, split, self.model.tasks, pieces).calibrated(self.model.temperatures)


def _piece(batch: Batch, output: Output) -> Piece:
    chosen = labelled(batch.labels)
    logits = {task: values[chosen].cpu().numpy() for task, values in output.logits.items()}
    return batch.rows[chosen].cpu().numpy(), logits
