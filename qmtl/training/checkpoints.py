"""Stopping, saving and resuming, bit for bit.

A checkpoint is always taken just before an optimiser step, and one is taken before each epoch's last. So a resumed
run has at least one step left in its epoch, after which validation comes as usual. A run that is stopped during
validation or testing needs to save nothing: it redoes that one step.
"""

import io
import time
import zipfile
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import distributed

from qmtl import console, files, interrupts
from qmtl.errors import UserError
from qmtl.training.callback import Callback
from qmtl.training.logs import History
from qmtl.training.module import MultitaskModule
from qmtl.training.selection import BestEpoch

FORMAT = 1
KEPT = 2
_LOG_SECONDS = 5  # between rewrites of metrics.csv, whose rows are safe in the checkpoint


def newest_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The newest checkpoint that is whole."""
    paths = sorted(folder.glob("step-*.ckpt"), reverse=True)
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:
                if damaged := archive.testzip():  # torch.load does not check what it reads
                    raise ValueError(f"{damaged} fails its checksum")
            state = torch.load(path, map_location="cpu", weights_only=True)
            version = state["format"]
        except Exception as error:
            console.say(f"Passing over the damaged checkpoint {path}: {str(error).splitlines()[0]}")
            continue
        files.check_format(version, FORMAT, path)
        return state
    if paths:
        raise UserError(f"every checkpoint in {folder} is damaged: delete them to start again")
    return None


def agreed_signal(device: torch.device) -> int:
    """The stop signal that any rank has received, or 0."""
    if not distributed.is_initialized():
        return interrupts.received
    number = torch.tensor(interrupts.received, device=device)
    distributed.all_reduce(number, distributed.ReduceOp.MAX)
    return int(number)


class StopDuringEvaluation(Callback):
    def on_validation_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any) -> None:
        if number := agreed_signal(pl_module.device):
            raise interrupts.Interrupted(number)

    on_test_batch_start = on_validation_batch_start


class Checkpoints(Callback):
    def __init__(self, folder: Path, every_minutes: float, best: BestEpoch, history: History) -> None:
        self.folder, self.interval, self.best, self.history = folder, 60 * every_minutes, best, history
        self.saved_at, self.log_written_at = time.monotonic(), -float("inf")

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, MultitaskModule)
        state = newest_checkpoint(self.folder)
        if state is None:
            return
        module.model.load_state_dict(state["weights"], strict=False)
        module.average.values = [value.to(module.device) for value in state["average"]]
        trainer.optimizers[0].load_state_dict(state["optimizer"])
        self.best.load_state_dict(state["best"])
        self.history.rows = state["history"]
        module.data.resumed_at = state["epoch"], state["epoch_step"]
        # Lightning's own loop state would replay the epoch's first batches, and could skip a validation.
        epochs: Any = trainer.fit_loop.epoch_progress.current
        epochs.processed = epochs.completed = state["epoch"]
        trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = state["step"]
        console.say(f"Resuming at step {state['step']:,}, in epoch {state['epoch'] + 1}")

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, batch_idx: int) -> None:
        assert isinstance(module, MultitaskModule)
        if batch_idx % trainer.accumulate_grad_batches:
            return
        steps_left = int(trainer.num_training_batches - batch_idx) // trainer.accumulate_grad_batches
        last = steps_left == 1 or trainer.global_step + 1 == trainer.max_steps
        number = agreed_signal(module.device)
        if trainer.is_global_zero and (number or last or time.monotonic() - self.saved_at >= self.interval):
            self._save(trainer, module, module.data.epoch_steps - steps_left)
        if number:
            trainer.strategy.barrier()
            raise interrupts.Interrupted(number)

    def _save(self, trainer: pl.Trainer, module: MultitaskModule, epoch_step: int) -> None:
        state = {
            "format": FORMAT,
            "step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "epoch_step": epoch_step,
            "weights": module.model.learned(),
            "average": module.average.values,
            "optimizer": trainer.optimizers[0].state_dict(),
            "best": self.best.state_dict(),
            "history": self.history.rows,
        }
        buffer = io.BytesIO()
        torch.save(state, buffer)  # writing to a file itself, torch would hide the reason for a failure
        newest = self.folder / f"step-{trainer.global_step:09d}.ckpt"
        files.write(newest, buffer.getbuffer())
        # Any later file was passed over as damaged, and any draft was left by a kill.
        keep = sorted(path for path in self.folder.glob("step-*.ckpt") if path <= newest)[-KEPT:]
        for path in {*self.folder.glob("step-*.ckpt"), *self.folder.glob(".*.draft")} - set(keep):
            path.unlink()
        self.saved_at = time.monotonic()
        if interrupts.received or self.saved_at - self.log_written_at >= _LOG_SECONDS:
            self.history.write()
            self.log_written_at = self.saved_at
