"""A bar for the steps, a line for each epoch, and how long epochs take."""

import time
from typing import Any

import pytorch_lightning as pl

from qmtl import console
from qmtl.training.module import MultitaskModule

_LISTED = 8  # tasks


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
