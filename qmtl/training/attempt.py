"""Running a job, from wherever its folder stands to a finished run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.loggers import WandbLogger

from qmtl import console, files, interrupts
from qmtl.datamodule import summary
from qmtl.models.saved import CARD, SavedModel
from qmtl.report.card import model_card
from qmtl.report.run import run_report
from qmtl.scoring.predictions import Predictions
from qmtl.training import launch, tracking
from qmtl.training.callback import Callback
from qmtl.training.checkpoints import Checkpoints, StopDuringEvaluation
from qmtl.training.job import Job
from qmtl.training.logs import History
from qmtl.training.progress import Progress, Stopwatch
from qmtl.training.run_folder import RunFolder, flatten


def run_job(job: Job) -> dict[str, float]:
    """Train or test, resuming if the folder holds an unfinished run. Returns the contents of metrics.json."""
    job.check_inputs()
    folder, digest = RunFolder(job.out), job.data.digest()
    folder.check(job.config, digest)
    if (metrics := folder.metrics()) is not None:
        console.say(f"{job.out} has already finished, and is left as it is")
        return metrics
    attempt = _Attempt(job, folder)
    with folder.claimed(job.config, digest), _launching(job.out):
        return attempt.run()


class _Attempt(Callback):
    """One process's go at a job. It is a callback so that its logs open once the ranks exist."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder, self.module, self.data = job, folder, job.module, job.data
        self.history, self.stopwatch = History(job.out / "metrics.csv"), Stopwatch()
        self.predictions: list[Predictions] = []
        self.held = ExitStack()
        callbacks: list[pl.Callback] = [self, StopDuringEvaluation(), self.stopwatch]
        if job.trainer_options["enable_progress_bar"] is not False:
            callbacks.append(Progress())
        if not job.scoring_only:
            minutes = job.config["checkpoint_minutes"]
            callbacks += [job.best, Checkpoints(job.out / "checkpoints", minutes, job.best, self.history)]
        self.trainer = launch.make_trainer(job.trainer_options, job.out, callbacks, tuned=job.data.encoders.tuned)

    def run(self) -> dict[str, float]:
        with self.held:
            if self.job.scoring_only and self.job.start:
                self.module.model = self.job.start.restore()
                metrics = self._test()
            else:
                metrics = self._train()
            if self.trainer.is_global_zero:
                self._finish(metrics)
            self.trainer.strategy.barrier()
        return metrics

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if trainer.loggers:
            return
        summary.describe_coverage(self.data, self.job.splits)
        self.module.setup(stage)  # a teacher can take minutes, and until now a signal stops the job at once
        self.held.enter_context(interrupts.deferred())
        tracked = tracking.tracked(self.job.wandb, self.job.out, self.folder.id, self.job.config)
        trainer.loggers = [self.history, *self.held.enter_context(tracked)]

    def _train(self) -> dict[str, float]:
        module, data, best = self.module, self.data, self.job.best
        module.parent = self.job.start
        self.trainer.fit(module, datamodule=data)
        weights = best.weights or {name: weight.cpu() for name, weight in module.model.learned().items()}
        saved = SavedModel(module.network, data.tasks, module.model.widths, data.encoders, weights)
        # What is scored is the model as a user will load it.
        module.model = saved.restore()
        self.trainer.validate(module, datamodule=data, verbose=False)
        saved.temperatures = module.model.temperatures = module.predictions.fit_temperatures()
        self.predictions.append(module.predictions.calibrated(saved.temperatures))
        metrics = module.scores | self.predictions[0].scores() | {"best_epoch": best.epoch + 1}
        if "test" in self.job.splits:
            metrics |= self._test()
        if self.trainer.is_global_zero:
            self._save(saved, metrics)
        return metrics

    def _test(self) -> dict[str, float]:
        self.trainer.test(self.module, datamodule=self.data, verbose=False)
        self.predictions.append(self.module.predictions)
        return self.module.scores

    def _save(self, saved: SavedModel, metrics: dict[str, float]) -> None:
        ancestors, out = self.job.ancestors, self.job.out
        for seen in (*(model.seen for model in ancestors), self.data.fingerprints()):
            for benchmark, hashes in seen.items():
                saved.seen[benchmark] = np.union1d(hashes, saved.seen.get(benchmark, hashes))

        def inherited(key: str, own: Iterable[str]) -> list[str]:
            return list(dict.fromkeys([*(item for model in ancestors for item in model.about.get(key, [])), *own]))

        saved.about = {
            "data": inherited("data", (member.benchmark for member in self.data.members.values())),
            "terms": inherited("terms", [self.data.terms]),
            "distilled": self.module.teacher is not None,
            "seed": self.data.seed,
            "metrics": metrics,
        }
        files.write_json(out / "timing.json", {"epoch_seconds": self.stopwatch.seconds})
        saved.save(out / "model")
        files.write(out / "model" / CARD, model_card(saved))

    def _finish(self, metrics: dict[str, float]) -> None:
        job, final, modalities = self.job, self.predictions[-1], self.data.modalities
        self.history.write()
        for predictions in self.predictions:
            predictions.save(job.out)
        if job.config["report"]:
            alone = {name: self.module.predict_from(name, final.split) for name in modalities if len(modalities) > 1}
            page = run_report(job.out.name, final, alone, metrics, self.history.rows, flatten(job.config))
            files.write(job.out / "report.html", page)
        for logger in self.trainer.loggers:
            if isinstance(logger, WandbLogger):
                tracking.publish(logger.experiment, final, metrics, None if job.scoring_only else job.out / "model")
        files.write_json(job.out / "metrics.json", metrics)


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
