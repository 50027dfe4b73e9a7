"""The one LightningModule, which trains every network."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from qmtl import console
from qmtl.data.batch import Batch
from qmtl.data.corpus import Corpus
from qmtl.encoders import Encoders
from qmtl.errors import UserError, check_range
from qmtl.evaluation.evaluation import Evaluation
from qmtl.models import QPM, Network, Output
from qmtl.models.model import Model, ModelSpec
from qmtl.models.network import built
from qmtl.names import listed
from qmtl.report.card import save_with_card
from qmtl.saving.format import SavedModel
from qmtl.saving.provenance import provenance
from qmtl.saving.transfer import kept_rows, transfer
from qmtl.tasks.calibration import Calibration, Leanings
from qmtl.tasks.joint import choose_links
from qmtl.training.diagnostics import Diagnostics, from_all_ranks
from qmtl.training.distillation import check_teacher, teacher_values
from qmtl.training.evaluator import Evaluator
from qmtl.training.heads_first import fit_heads
from qmtl.training.objective import Objective, preferences
from qmtl.training.optimisation import WeightAverage, adamw, rate_factor, reseed


class MultitaskModule(Evaluator):
    """Learns all of a DataModule's tasks together. The model is built in `setup`, once the data's shape is known.

    Args:
        network: Which network, and its sizes. The default is QPM, or the network of `init`.
        learning_rate: AdamW's, for the network.
        encoder_learning_rate: AdamW's, for a tuned encoder. The default is 5e-4 with LoRA and 2e-5 without.
        weight_decay: AdamW's, for matrices.
        schedule: `linear` warms up over 8% of the steps, then falls to 0 at the epoch limit.
        averaging: Validate and save a moving average of the weights, over about this many epochs. 0 turns it off.
        task_weights: Each task's weight in the loss and in `val/score`. The default is 1.
        class_weights: Weights by task, then by class. Decisions lean as they do, and probabilities do not.
        class_balance: Also weight classes by their frequency to the power of minus this. 1 balances them fully.
        label_smoothing: The share of each label that is spread over all classes.
        incompatibility_weight: Adds the mean relative entropy to the loss: a penalty above 0, a reward below.
        freeze: Parts that are not trained: `encoder`, or a network's, such as channels, context, bases or heads.
        teacher: A saved model to distil, or a list of them.
        teacher_share: How much of the loss is agreement with the teacher, and not with the labels.
        teach_unlabelled: Learn from the teacher on every training turn, and not only where a task has a label.
        joint: Predict single-label tasks together, wherever the data labels them together.
        calibration: `full` fits probabilities and decisions to the validation data. `temperature` only scales the
            final model's logits, and decides by the largest.
        objective: A loss of your own, from the network's output and the batch.
        init: A saved model to start from.
        heads_first: Fit the heads alone to the training data, before the first step.
    """

    objective: Callable[[Output, Batch], Tensor]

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
        teacher: list[str] | str | None = None,
        teacher_share: float = 0.75,
        joint: bool = True,
        calibration: Literal["full", "temperature"] = "full",
        objective: Callable | None = None,
        init: str | None = None,
        heads_first: bool = False,
        teach_unlabelled: bool = True,
    ) -> None:
        super().__init__()
        # A checkpoint holds the network with its model, and neither code nor the paths of other models.
        self.save_hyperparameters(ignore=["network", "objective", "teacher", "init"])
        check_range("model", 0, learning_rate=learning_rate, encoder_learning_rate=encoder_learning_rate)
        check_range("model", 0, weight_decay=weight_decay, averaging=averaging, class_balance=class_balance)
        check_range("model", 0, 1, label_smoothing=label_smoothing, teacher_share=teacher_share)
        for weights in (task_weights or {}, *(class_weights or {}).values()):
            check_range("model", 0, **{f"weights[{name}]": weight for name, weight in weights.items()})
        self.teacher_names, self.teacher_share = listed(teacher), teacher_share
        self.teach_unlabelled = bool(teacher and teacher_share and teach_unlabelled)
        self.parent = SavedModel.read(init) if init else None
        self.network = network or (self.parent.spec.network if self.parent else QPM())  # as settings
        self.learning_rate, self.encoder_learning_rate = learning_rate, encoder_learning_rate
        self.weight_decay, self.schedule, self.averaging = weight_decay, schedule, averaging
        self.task_weights, self.class_weights = task_weights or {}, class_weights or {}
        self.loss_settings = class_balance, label_smoothing, incompatibility_weight
        self.frozen_parts, self.joint, self.calibrates_fully = freeze or [], joint, calibration == "full"
        if objective is not None:
            self.objective = objective
        self.heads_first = heads_first
        self.about: dict[str, Any] = {}  # for the model card
        self.before: dict[str, float] = {}  # how a fine-tuned model validated at its start, by `TASK/SCORE`
        self.average = WeightAverage()
        self._step_diagnostics: Diagnostics | None = None

    @cached_property
    def teachers(self) -> list[SavedModel]:
        try:
            return list(map(SavedModel.read, self.teacher_names))
        except UserError as error:
            raise UserError(f"model.teacher must be trained first: {error}") from error

    @property
    def ancestors(self) -> list[SavedModel]:
        """The models whose training data this one learns from."""
        return [model for model in (self.parent, *self.teachers) if model]

    @property
    def leanings(self) -> Leanings | None:
        return getattr(self.objective, "leanings", Leanings()) if self.calibrates_fully else None

    def loss(self, output: Output, batch: Batch) -> Tensor:
        """This batch's share of its step's loss. Override it to add a term, or to replace the loss."""
        return self.objective(output, batch)

    def saved(self) -> SavedModel:
        with self.average.showing():
            weights = {name: weight.to("cpu", copy=True) for name, weight in self.model.learned().items()}
        return SavedModel(self.model.spec, weights, self.calibration, self.seen, {**self.about, "metrics": self.scores})

    def save(self, folder: str | Path) -> None:
        """Write the model as it stands, with its card, for `qmtl.load`."""
        save_with_card(self.saved(), Path(folder).expanduser())

    # Getting ready.

    def check(self, corpus: Corpus, encoders: Encoders) -> None:
        """Find what would go wrong with this data, before anything is extracted or queued."""
        names, network = [task.name for task in corpus.tasks], self.network
        if unknown := (self.task_weights.keys() | self.class_weights.keys()) - set(names):
            raise UserError(f"weights are given for {', '.join(sorted(unknown))}, but the tasks are {', '.join(names)}")
        for task in corpus.tasks:
            preferences(task, self.class_weights)
        frozen_text = "text" in corpus.modalities and not encoders.tuned_among(["text"])
        if network.reads_words and not (frozen_text and encoders.text.words):
            raise UserError(
                f"{type(network).__name__} reads words: it needs text, a frozen encoder and encoders.text.words"
            )
        network.check(corpus.modalities, corpus.tasks)
        if self.loss_settings[-1] and (not isinstance(network, QPM) or network.single_task):
            raise UserError("model.incompatibility_weight needs QPM, which measures each task in a basis")
        if self._has_own_objective and (self.teacher_names or self.class_weights or self.loss_settings[-1]):
            raise UserError("model.objective replaces the loss that a teacher, class weights or a penalty are part of")
        sketch = built(network, dict.fromkeys(corpus.modalities, 1), corpus.tasks)
        parts = [name for name, _ in sketch.named_children()] + ["encoder"] * encoders.tuned
        if unknown := set(self.frozen_parts) - set(parts):
            raise UserError(
                f"model.freeze: there is no part {', '.join(sorted(unknown))}; there are {', '.join(parts)}"
            )
        for teacher in self.teachers:
            check_teacher(teacher, corpus)

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        corpus = self.data.corpus
        self.check(corpus, self.data.encoders)
        self.data.draw_unlabelled(self.teach_unlabelled)
        if is_new := not hasattr(self, "model"):
            self.model = self._new_model()
        elif [(task.name, task.classes) for task in corpus.tasks] != [
            (task.name, task.classes) for task in self.model.spec.tasks
        ]:
            raise UserError("this module has other tasks or classes: save it, and start a new one with init=FOLDER")
        if not self._has_own_objective:
            spec, taught = self.model.spec, teacher_values(self.teachers, corpus, self.data.device)
            settings = self.class_weights, *self.loss_settings, taught, self.teacher_share, self.teach_unlabelled
            self.objective = Objective(corpus, spec.tasks, spec.links, *settings)
        self.seen, self.about = provenance(corpus, [self, *self.ancestors])
        self.about |= {"distilled": bool(self.teachers), "seed": self.data.seed}
        encoders = list(self.model.tuned.values())
        for name in self.frozen_parts:
            for part in encoders if name == "encoder" else [self.model.network.get_submodule(name)]:
                part.requires_grad_(False)
        for encoder in encoders if self._mixed and self.model.spec.encoders.tuning.method == "lora" else ():
            encoder.halve()  # a new model's were loaded so
        if is_new and self.parent:
            self.before = self.to(self.data.device)._inherited_scores(self.parent)
        if is_new and self.heads_first:
            fit_heads(self.to(self.data.device).model, self.loss, self.data.encoded["train"], self.data.order(0))
        self.train()

    def _inherited_scores(self, parent: SavedModel) -> dict[str, float]:
        """Each task's headline score where the parent knew the task, with decisions chosen as they will be after."""
        if not (tasks := [task for task in self.model.spec.tasks if kept_rows(parent, task)]):
            return {}
        evaluation = self.evaluate("val")
        scores = evaluation.predictions(evaluation.calibration(Leanings() if self.calibrates_fully else None)).scores()
        keys = (f"{task.name}/{task.score}" for task in tasks)
        return {key: scores[f"val/{key}"] for key in keys if f"val/{key}" in scores}

    @property
    def _mixed(self) -> bool:
        return self.trainer.precision == "bf16-mixed"

    @property
    def _has_own_objective(self) -> bool:
        return hasattr(self, "objective") and type(self.objective) is not Objective

    def _new_model(self) -> Model:
        corpus, train = self.data.corpus, self.data.encoded["train"]
        tasks = [
            replace(task.fitted(train.split.known_targets(task)), weight=self.task_weights.get(task.name, task.weight))
            for task in corpus.tasks
        ]
        widths = {name: train.streams[name].width if name in train.streams else 0 for name in corpus.modalities}
        # A loss of the user's own would leave the links untrained.
        linked = self.joint and not self.network.single_task and not self._has_own_objective
        links = choose_links(tasks, train.split.targets) if linked else ()
        reseed(self.device, self.data.seed)
        spec = ModelSpec(self.network, tasks, widths, self.data.pinned_encoders, links)
        inherited = self.parent.weights if self.parent else ()
        model = Model(spec, trainable=True, inherited=inherited, device=self.data.device, mixed=self._mixed)
        model.fit_statistics(train)
        if self.parent is not None:
            console.say("\n  ".join(["Fine-tuning:", *transfer(self.parent, model)]))
        return model

    def configure_optimizers(self) -> torch.optim.Optimizer:
        lora = self.model.spec.encoders.tuning.method == "lora"
        encoder_rate = self.encoder_learning_rate if self.encoder_learning_rate is not None else 5e-4 if lora else 2e-5
        return adamw(self.model, self.learning_rate, encoder_rate, self.weight_decay)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if gradient_clip_val:  # Lightning's own refuses fused optimisers under mixed precision
            by_value = gradient_clip_algorithm == "value"
            clip = torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_
            clip(self.average.parameters, gradient_clip_val, foreach=True)

    # Training.

    def on_train_start(self) -> None:
        groups = self.trainer.optimizers[0].param_groups
        self.average.track([parameter for group in groups for parameter in group["params"]])
        for group in groups:
            group.setdefault("peak_lr", group["lr"])

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        trainer, data, step = self.trainer, self.data, self.global_step
        # Dropout and the learning rate are functions of the step, so a resumed run has no state to recover for them.
        reseed(self.device, data.seed, step, self.global_rank, part := batch_idx % trainer.accumulate_grad_batches)
        if part == 0:
            every: int = trainer.log_every_n_steps or data.epoch_steps  # type: ignore[attr-defined]
            if (step + 1) % min(every, data.epoch_steps) == 0:  # at least once an epoch
                self._step_diagnostics, self._step_loss = Diagnostics(self.model), 0.0
            if self.schedule == "linear":
                limits = [(trainer.max_epochs or 0) * data.epoch_steps, trainer.max_steps]
                factor = rate_factor(step, min(limit for limit in limits if limit > 0))
                for group in trainer.optimizers[0].param_groups:
                    group["lr"] = group["peak_lr"] * factor

    def training_step(self, batch: Batch) -> Tensor:
        output = self.model(batch)
        with torch.autocast(self.device.type, enabled=False):
            loss = self.loss(output, batch)
        if self._step_diagnostics is not None:
            self._step_diagnostics.update(output, batch.labelled)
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
            self.report({f"train/{name}": value for name, value in values.items()})

    def on_train_end(self) -> None:
        self.average.show(True)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit":
            self.average.show(True)
            train = self.data.encoded["train"]
            self.model.network.refit(
                lambda: (self.model.prepare(train.batch(chunk).to(self.device)) for chunk in train.chunks())
            )
        super().on_validation_start()

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.average.show(False)

    def calibrate(self, validation: Evaluation) -> Calibration:
        fits = self.trainer.state.fn == "fit" and self.calibrates_fully
        return validation.calibration(self.leanings) if fits else self.calibration

    def report(self, scores: Mapping[str, float]) -> None:
        """While fitting, straight to the loggers, by optimiser step. `self.log` costs as much as a small step does."""
        if self.trainer.state.fn != "fit":
            super().report(scores)
        elif not self.trainer.sanity_checking:
            self.trainer.callback_metrics.update(zip(scores, torch.tensor(list(scores.values())), strict=True))
            for logger in self.loggers:
                logger.log_metrics({"epoch": self.current_epoch, **scores}, step=self.global_step)

    # Lightning's checkpoints. They hold the model that was scored and, apart from it, what training goes on from.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        with self.average.showing():
            config, tensors = self.saved().parts()
            checkpoint["qmtl"] = {"config": config, "tensors": tensors, "unaveraged": self.average.aside}
        others = {name: value for name, value in checkpoint["state_dict"].items() if not name.startswith("model.")}
        checkpoint["state_dict"] = others | {f"model.{name}": tensors[name] for name in self.model.learned()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = SavedModel.from_parts(checkpoint["qmtl"]["config"], checkpoint["qmtl"]["tensors"])
        resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        if not resuming:
            self.model, self.network = Model(saved.spec, trainable=True, inherited=saved.weights), saved.spec.network
        self.calibration, self.seen, self.about = saved.calibration, saved.seen, dict(saved.about)
        self.scores = dict(saved.about["metrics"])
        self.average = WeightAverage(checkpoint["qmtl"]["unaveraged"] if resuming else [], shown=True)
        published = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        checkpoint["state_dict"] = published | checkpoint["state_dict"]
