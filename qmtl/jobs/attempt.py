"""Running a job, from wherever its folder stands to a finished run."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import pytorch_lightning as pl
import torch

from qmtl import console, files, interrupts
from qmtl.errors import UserError
from qmtl.evaluation.evaluation import Evaluation
from qmtl.evaluation.predictions import Predictions
from qmtl.jobs.job import Job
from qmtl.parsing import without_paths
from qmtl.report.card import save_with_card
from qmtl.report.run import write_run_report
from qmtl.saving.format import SavedModel
from qmtl.tasks.calibration import Calibration, Leanings
from qmtl.training import launch, ranks, summary, tracking
from qmtl.training.checkpoints import Checkpoints, StopDuringEvaluation
from qmtl.training.evaluator import Evaluator
from qmtl.training.folder import flatten
from qmtl.training.logs import History
from qmtl.training.panels import closing_panels
from qmtl.training.progress import Progress, Standing, Stopwatch


def run_job(job: Job) -> dict[str, float]:
    """Train or test, resuming if the folder holds an unfinished run. Returns the contents of metrics.json."""
    job.check()
    if (metrics := job.folder.metrics()) is not None:
        console.say(f"{job.out} has already finished, and is left as it is")
        return metrics
    summary.describe_labels(job.corpus, list(job.corpus.splits)[:1])
    attempt = _Attempt(job)
    command = attempt.command_for_other_ranks()
    with job.folder.claimed(job.settings, job.identities), ranks.other_ranks(attempt.trainer, command):
        return attempt.run()


class _Final(Evaluator):
    """The model as a user will load it. Its validation settles the calibration, and is not part of the series."""

    def __init__(self, saved: SavedModel, leanings: Leanings | None, device: torch.device) -> None:
        super().__init__(saved.restore(device), saved.calibration)
        self.leanings = leanings

    def calibrate(self, validation: Evaluation) -> Calibration:
        return validation.calibration(self.leanings)

    def report(self, scores: Mapping[str, float]) -> None:
        if self.trainer.testing:
            super().report(scores)


class _OnceRanksExist(pl.Callback):
    def __init__(self, act: Callable[[pl.LightningModule, str], None]) -> None:
        self.pending = [act]

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        if self.pending:
            self.pending.pop()(module, stage)


class _Attempt:
    """One process's go at a job."""

    def __init__(self, job: Job) -> None:
        self.job, self.data = job, job.data
        self.history, self.stopwatch = History(job.out / "metrics.csv"), Stopwatch()
        self.tracked: list[tracking.Tracker] = []
        self.standing, self.held = Standing(job.out, job.best), ExitStack()
        callbacks = [_OnceRanksExist(self._begin), StopDuringEvaluation(), self.stopwatch]
        if job.trainer_options["enable_progress_bar"] is not False:
            callbacks.append(Progress())
        if not job.scoring_only:
            origin, minutes = job.origin.path / "checkpoints" if job.origin else None, job.asked["checkpoint_minutes"]
            saving = Checkpoints(job.out / "checkpoints", minutes, job.validations.due, job.best, self.history, origin)
            callbacks += [job.validations, job.best, saving, self.standing]
        self.trainer = launch.make_trainer(job.trainer_options, job.out, callbacks, tuned=job.data.encoders.tuned)

    def command_for_other_ranks(self) -> list[str]:
        job = self.job
        own = [
            key
            for key, value in flatten(job.settings).items()
            if ", in memory>" in str(value) or "__main__." in str(value)
        ]
        if own and ranks.left_to_start(self.trainer):
            raise UserError(
                f"other devices' processes cannot reach {own[0]}, which only this one has: put it in a file"
            )
        verb = ["test", job.settings["init"]] if job.scoring_only else ["fit"]
        return [*verb, f"--config={job.out / 'config.yaml'}", f"--out={job.out}"]

    def run(self) -> dict[str, float]:
        with self.held, self.standing.noted(self.trainer):
            saved = self.job.tested or self._train()
            final = _Final(
                saved, None if self.job.tested else self.job.module.leanings, self.trainer.strategy.root_device
            )
            metrics, predictions = dict[str, float](), list[Predictions]()
            for split, evaluate in (("val", self.trainer.validate), ("test", self.trainer.test)):
                if split in self.data.corpus.splits:
                    evaluate(final, datamodule=self.data, verbose=False)
                    metrics |= final.scores | ({"best_epoch": self.job.best.epoch + 1} if split == "val" else {})
                    metrics |= final.predictions.caveats()
                    predictions.append(final.predictions)
            if self.job.module.parent and not self.job.tested:
                metrics |= {f"before/{key}": score for key, score in self.job.module.before.items()}
                summary.describe_gains(saved.spec.tasks, metrics)
            if self.trainer.is_global_zero:
                if not self.job.tested:
                    about = {**saved.about, "metrics": metrics}
                    save_with_card(replace(saved, calibration=final.calibration, about=about), self.job.out / "model")
                    files.write_json(self.job.out / "timing.json", {"epoch_seconds": self.stopwatch.seconds})
                self._finish(final, predictions, metrics)
            self.trainer.strategy.barrier()
        return metrics

    def _begin(self, module: pl.LightningModule, stage: str) -> None:
        job = self.job
        summary.describe_coverage(self.data)
        module.setup(stage)  # a teacher can take minutes, and until now a signal stops the job at once
        self.held.enter_context(interrupts.deferred())
        shared = without_paths(job.settings)
        for logger in self.trainer.loggers:
            logger.log_hyperparams(flatten(shared))
        self.tracked = self.held.enter_context(
            tracking.tracked(job.wandb, job.out, job.folder.about().get("id", ""), shared)
        )
        self.trainer.loggers = [*self.trainer.loggers, self.history, *self.tracked]

    def _train(self) -> SavedModel:
        module = self.job.module
        self.trainer.fit(module, datamodule=self.data)
        saved = module.saved()
        del module.model  # the one that is scored is built anew, and two may not fit
        return replace(saved, weights=self.job.best.weights or saved.weights)

    def _finish(self, final: Evaluator, predictions: list[Predictions], metrics: dict[str, float]) -> None:
        job, last, modalities = self.job, predictions[-1], self.data.corpus.modalities
        self.history.write()
        files.write(job.out / "splits.json", json.dumps(self.data.corpus.sides()))
        for found in predictions:
            found.save(job.out)
        if job.asked["report"]:
            if len(modalities) > 1:
                final.to(self.trainer.strategy.root_device)  # Lightning has moved it to the CPU
            singly = modalities if len(modalities) > 1 else ()
            alone = {name: final.evaluate(last.split, name).predictions(final.calibration) for name in singly}
            write_run_report(job.out, self.data, last, alone, metrics, self.history.rows, flatten(job.settings))
        for logger in self.tracked:
            panels = closing_panels(last, metrics, self.data.corpus[last.split].turns if job.wandb.text else ())
            model = None if job.scoring_only else job.out / "model"
            logger.publish(panels, metrics, model)
        files.write_json(job.out / "metrics.json", metrics)
