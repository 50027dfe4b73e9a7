"""Frozen-feature training on MELD: `qmtl fit` against a bare loop, against stock Lightning, and against its floor."""

import copy
import json
import statistics

import numpy as np
import pytorch_lightning as pl
import torch

from benchmarks.common import best_of, data_root, report, report_floor, scratch, seconds, without_determinism
from qmtl import console, hardware
from qmtl.cli.training import parse_job
from qmtl.jobs.attempt import run_job
from qmtl.saving.format import SavedModel
from qmtl.training.diagnostics import Diagnostics

EPOCHS = 12


class BareEpochs(pl.Callback):
    """Times a bare loop after each of the job's epochs, so that a slow spell of the machine falls on both."""

    def __init__(self, job):
        self.job, self.seconds = job, []

    def on_train_start(self, trainer, module):
        self.epoch = bare_epoch(self.job, module.device)

    def on_train_epoch_end(self, trainer, module):
        self.seconds.append(seconds(self.epoch))


def fitted(*flags):
    """A finished job, its median epoch, and the bare loop's."""
    limits = [f"--trainer.max_epochs={EPOCHS}", f"--early_stopping.patience={EPOCHS}", "--test=false"]
    job = parse_job("fit", ["--config=meld", f"--data.root={data_root('meld')}", f"--out={scratch()}", *limits, *flags])
    job.trainer_options["callbacks"] = [bare := BareEpochs(job)]
    with console.quiet():
        run_job(job)
    job.module.model = SavedModel.read(job.out).restore()
    ours = json.loads((job.out / "timing.json").read_text())["epoch_seconds"]
    return job, statistics.median(ours), statistics.median(bare.seconds)


def bare_epoch(job, device):
    model, objective = copy.deepcopy(job.module.model).to(device).train(), job.module.objective.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def epoch():
        for batch in job.data.train_dataloader():
            batch = batch.to(device)
            optimizer.zero_grad()
            (loss := objective(model(batch), batch)).backward()
            optimizer.step()
        loss.item()

    return epoch


def stock_epoch(job):
    """Eager Lightning as one would write it: a DataLoader, self.log, and the default optimiser."""

    class Stock(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.objective = job.module.model, job.module.objective

        def training_step(self, batch):
            self.log("loss", loss := self.objective(self.model(batch), batch), batch_size=len(batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.model.parameters())

    without_determinism()
    split = job.data.encoded["train"]
    loader = torch.utils.data.DataLoader(
        range(len(split.split)), 16, shuffle=True, collate_fn=lambda chosen: split.batch(np.array(chosen))
    )
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return lambda: pl.Trainer(max_epochs=1, devices=1, default_root_dir=scratch(), **quiet).fit(Stock(), loader)


def diagnostics_seconds(job, device):
    batch = next(iter(job.data.train_dataloader())).to(device)
    output = job.module.model.to(device)(batch)

    def log():
        diagnostics = Diagnostics(job.module.model)
        diagnostics.update(output, batch.labelled)
        diagnostics.compute()

    return best_of(5, log)[0]


def main():
    device = hardware.default_device()
    for name, flags in {"d = 64": [], "d = 256": ["--model.network.state_dim=64"]}.items():
        job, ours, bare = fitted(*flags)
        stock = statistics.median(map(seconds, [stock_epoch(job)] * 6))
        report(f"an epoch through qmtl fit, {name}", ours, bare, "bare loop")
        report("", ours, stock, "stock Lightning")
        logged = 1 + job.data.epoch_steps / job.trainer_options["log_every_n_steps"]
        cost = logged * diagnostics_seconds(job, device)
        report("  of which logging incompatibility", cost, note=f"{cost / ours:.1%}")
        # The counter takes a complex product for a real one, where it is four. So this floor is too high, if anything.
        report_floor(ours, bare_epoch(job, device), device, factor=4)
