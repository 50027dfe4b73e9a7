"""A bar for the steps, a line for each epoch, how long epochs take, and the notes that `qmtl status` reads."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from qmtl import cluster, console, hardware, interrupts, status
from qmtl.training.module import MultitaskModule
from qmtl.training.selection import BestEpoch

_LISTED = 8  # tasks
_NOTE_SECONDS = 5


class Stopwatch(pl.Callback):
    """The seconds in each epoch's training steps."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.started = time.perf_counter()
        self.seconds.append(0)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.seconds[-1] = time.perf_counter() - self.started


class Progress(pl.Callback):
    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.bar = console.progress(f"Epoch {trainer.current_epoch + 1}", int(trainer.num_training_batches), "batch")

    def on_test_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.bar = console.progress("Testing", int(trainer.num_test_batches[0]), "batch")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()

    on_test_batch_end = on_train_batch_end

    def on_test_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.bar.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, MultitaskModule)
        self.bar.close()
        if module.scores:
            scores = (
                f"{part.name} {module.scores[f'val/{part.name}/{part.score}']:.3f}"
                for part in module.predictions.headline_parts[:_LISTED]
            )
            console.say(
                f"Epoch {trainer.current_epoch + 1:>3}  val: {'  '.join(scores)}  nll {module.scores['val/nll']:.3f}"
            )


class Standing(pl.Callback):
    """Keeps the run's status.json up to date."""

    def __init__(self, folder: Path, best: BestEpoch) -> None:
        self.folder, self.best = folder, best
        self.notes: dict[str, Any] = {}

    @contextmanager
    def noted(self, trainer: pl.Trainer) -> Iterator[None]:
        """Around an attempt: where it runs, and how it ends."""
        device, count = hardware.describe(trainer.strategy.root_device), trainer.num_nodes * trainer.num_devices
        console.say(f"Running on {f'{count} x ' * (count > 1)}{device}, in {trainer.precision}")
        self._write(device=device, processes=count, precision=trainer.precision)
        try:
            yield
        except (interrupts.Interrupted, KeyboardInterrupt, SystemExit) as stop:
            self._write(state="stopped", why=f"by {stop if isinstance(stop, interrupts.Interrupted) else 'SIGINT'}")
            raise
        except Exception as error:
            self._write(state="failed", why=str(error).partition("\n")[0] or repr(error))
            raise
        self._write(state="finished")

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.began_at, self.first_step = time.monotonic(), trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any) -> None:
        self._advance(trainer, pl_module)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if isinstance(module, MultitaskModule):
            if self.best.merit == self.best.merit_of(module.scores):
                self.notes |= {"monitor": self.best.monitor, "best": module.scores[self.best.monitor]}
            self._advance(trainer, module)

    def _advance(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, MultitaskModule)
        step, each = trainer.global_step, module.data.epoch_steps
        steps = min((limit for limit in (trainer.max_steps, (trainer.max_epochs or 0) * each) if limit > 0), default=0)
        pace = (time.monotonic() - self.began_at) / max(1, step - self.first_step)
        self.notes |= {"step": step, "steps": steps, "epoch": math.ceil(step / each), "epochs": math.ceil(steps / each)}
        self.notes["seconds_left"] = (steps - step) * pace if steps else None
        if time.monotonic() - self.written_at >= _NOTE_SECONDS:
            self._write()

    def _write(self, **notes: Any) -> None:
        self.written_at = time.monotonic()
        self.notes |= {"state": "running", "job": cluster.job_id(), "log": os.environ.get("QMTL_LOG")} | notes
        if console.rank() == 0:
            status.note(self.folder, **self.notes)
