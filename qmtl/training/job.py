"""Whole jobs: from a configuration to a finished run folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.loggers import WandbLogger

from qmtl import console, files, interrupts
from qmtl.data.schema import SPLITS, SplitName
from qmtl.datamodule import ConversationData, summary
from qmtl.encoders import hub
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.models.saved import CARD, SavedModel
from qmtl.report.card import model_card
from qmtl.report.run import run_report
from qmtl.training import launch, tracking
from qmtl.training.checkpoints import Checkpoints, StopDuringEvaluation
from qmtl.training.logs import History
from qmtl.training.module import MultitaskModule
from qmtl.training.progress import Progress, Stopwatch
from qmtl.training.run_folder import RunFolder, flatten
from qmtl.training.selection import BestEpoch


@dataclass
class Job:
    config: dict[str, Any]  # complete: it is what config.yaml holds
    module: MultitaskModule
    data: ConversationData
    trainer_options: dict[str, Any]
    best: BestEpoch
    wandb: tracking.Wandb
    out: Path
    start: SavedModel | None = None  # the model to fine-tune, or to test
    scoring_only: bool = False

    @property
    def splits(self) -> tuple[SplitName, ...]:
        if self.scoring_only:
            return ("test",)
        return SPLITS if self.config["test"] and self.data.has_test else ("train", "val")

    def check(self) -> None:
        self.check_inputs()
        RunFolder(self.out).check(self.config)

    def check_inputs(self) -> None:
        """Read the data and fetch the encoders, and find all that can be found wrong without heavy work."""
        launch.check_options(self.trainer_options)
        self.data.encoders.check()
        if (
            self.module.schedule == "linear"
            and max(self.trainer_options["max_epochs"] or -1, self.trainer_options["max_steps"]) < 1
        ):
            raise UserError("model.schedule linear needs trainer.max_epochs or trainer.max_steps")
        if self.scoring_only:
            assert self.start is not None
            self.data.conform(self.start.tasks, list(self.start.widths))
        for name in self.splits:
            self.data.split(name)
        if not self.scoring_only:
            self.module.check(self.data)
            self.best.check(self.data)
        self.data.check_media()
        for modality in set(self.data.modalities) & set(ENCODED):
            encoder = getattr(self.data.encoders, modality)
            if Path(encoder.name).expanduser().is_dir():
                encoder.name = str(Path(encoder.name).expanduser().absolute())
            encoder.revision = hub.identity(encoder)
        self.config["encoders"] = asdict(self.data.encoders)

    def run(self) -> dict[str, float]:
        """Train or test, resuming if the folder holds an unfinished run. Returns the contents of metrics.json."""
        self.check_inputs()
        folder, digest = RunFolder(self.out), self.data.digest()
        folder.check(self.config, digest)
        if (metrics := folder.metrics()) is not None:
            console.say(f"{self.out} has already finished, and is left as it is")
            return metrics
        self.history = History(self.out / "metrics.csv")
        self.stopwatch = Stopwatch()
        with ExitStack() as self._stack:
            callbacks = [_Opening(self, folder), StopDuringEvaluation(), self.stopwatch]
            if self.trainer_options["enable_progress_bar"] is not False:
                callbacks.append(Progress())
            if not self.scoring_only:
                callbacks += [
                    self.best,
                    Checkpoints(self.out / "checkpoints", self.config["checkpoint_minutes"], self.best, self.history),
                ]
            self.trainer = launch.make_trainer(
                self.trainer_options, self.out, callbacks, tuned=self.data.encoders.tuned
            )
            self._stack.enter_context(folder.claimed(self.config, digest))
            self._stack.enter_context(_launching(self.out))
            metrics = self._score(self.start) if self.scoring_only and self.start else self._train()
            if self.trainer.is_global_zero:
                self._finish(metrics)
            self.trainer.strategy.barrier()
        return metrics

    def _train(self) -> dict[str, float]:
        module, data = self.module, self.data
        module.parent = self.start
        self.trainer.fit(module, datamodule=data)
        weights = self.best.weights or {name: weight.cpu() for name, weight in module.model.learned().items()}
        saved = SavedModel(module.network, data.tasks, module.model.widths, data.encoders, weights)
        # What is scored is the model as a user will load it.
        module.model = saved.restore()
        self.trainer.validate(module, datamodule=data, verbose=False)
        saved.temperatures = module.model.temperatures = module.predictions.fit_temperatures()
        self.predictions = [module.predictions.calibrated(saved.temperatures)]
        metrics = module.scores | self.predictions[0].scores() | {"best_epoch": self.best.epoch + 1}
        if "test" in self.splits:
            metrics |= self._test()
        if self.trainer.is_global_zero:
            self._save(saved, metrics)
        return metrics

    def _score(self, saved: SavedModel) -> dict[str, float]:
        self.module.model, self.predictions = saved.restore(), []
        return self._test()

    def _test(self) -> dict[str, float]:
        self.trainer.test(self.module, datamodule=self.data, verbose=False)
        self.predictions.append(self.module.predictions)
        return self.module.scores

    def _save(self, saved: SavedModel, metrics: dict[str, float]) -> None:
        saved.seen = dict(self.start.seen) if self.start else {}
        for benchmark, hashes in self.data.fingerprints().items():
            saved.seen[benchmark] = np.union1d(hashes, saved.seen.get(benchmark, hashes))
        ancestors = self.start.about if self.start else {}
        saved.about = {
            "data": [*ancestors.get("data", []), *(member.benchmark for member in self.data.members.values())],
            "terms": list(dict.fromkeys([*ancestors.get("terms", []), self.data.terms])),
            "seed": self.data.seed,
            "metrics": metrics,
        }
        files.write_json(self.out / "timing.json", {"epoch_seconds": self.stopwatch.seconds})
        saved.save(self.out / "model")
        files.write(self.out / "model" / CARD, model_card(saved))

    def _finish(self, metrics: dict[str, float]) -> None:
        self.history.write()
        for predictions in self.predictions:
            predictions.save(self.out)
        if self.config["report"]:
            final, modalities = self.predictions[-1], self.data.modalities
            alone = {name: self.module.predict_from(name, final.split) for name in modalities if len(modalities) > 1}
            files.write(
                self.out / "report.html",
                run_report(self.out.name, final, alone, metrics, self.history.rows, flatten(self.config)),
            )
        for logger in self.trainer.loggers:
            if isinstance(logger, WandbLogger):
                tracking.publish(
                    logger.experiment, self.predictions[-1], metrics, None if self.scoring_only else self.out / "model"
                )
        files.write_json(self.out / "metrics.json", metrics)

    def open(self, folder: RunFolder) -> None:
        """What every rank does once the features are extracted and it is time to log."""
        summary.describe_coverage(self.data, self.splits)
        self._stack.enter_context(interrupts.deferred())
        self.trainer.loggers = [
            self.history,
            *self._stack.enter_context(tracking.tracked(self.wandb, self.out, folder.id, self.config)),
        ]


class _Opening(pl.Callback):
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder = job, folder

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        if not trainer.loggers:
            self.job.open(self.folder)


@contextmanager
def _launching(out: Path) -> Iterator[None]:
    """Tell the ranks that Lightning may start, by rerunning this command, whose they are and where the run is."""
    values = {"QMTL_LAUNCHER": str(os.getpid()), "QMTL_OUT": str(out)}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
