"""Frozen-feature training on MELD: `qmtl fit` against a bare loop, against stock Lightning, and against its floor."""

import json
import statistics

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import best_of, data_root, report, scratch, seconds
from qmtl import console, hardware
from qmtl.cli.training import parse_job
from qmtl.training.attempt import run_job
from qmtl.training.diagnostics import Diagnostics
from qmtl.training.objective import labelled


def fitted(*flags):
    """A finished job, and its median epoch."""
    arguments = [
        "--config=meld",
        f"--data.root={data_root('meld')}",
        "--trainer.max_epochs=6",
        "--test=false",
        f"--out={scratch()}",
    ]
    job = parse_job("fit", [*arguments, "--early_stopping.patience=6", *flags])
    with console.quiet():
        run_job(job)
    return job, statistics.median(json.loads((job.out / "timing.json").read_text())["epoch_seconds"])


def bare_epoch(job, device):
    model, objective = job.module.model.to(device).train(), job.module.objective.to(device)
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

    split = job.data.split("train")
    loader = torch.utils.data.DataLoader(
        range(len(split)), 16, shuffle=True, collate_fn=lambda chosen: split.batch(np.array(chosen))
    )
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return lambda: pl.Trainer(max_epochs=1, devices=1, default_root_dir=scratch(), **quiet).fit(Stock(), loader)


def diagnostics_seconds(job, device):
    batch = next(iter(job.data.train_dataloader())).to(device)
    output = job.module.model.to(device)(batch)

    def log():
        diagnostics = Diagnostics(list(output.logits), device)
        diagnostics.update(output, labelled(batch.labels))
        diagnostics.compute()

    return best_of(5, log)[0]


def main():
    device = hardware.default_device()
    for name, flags in {"d = 64": [], "d = 256": ["--model.network.state_dim=64"]}.items():
        job, ours = fitted(*flags)
        bare, stock = (
            statistics.median(seconds(epoch) for _ in range(6)) for epoch in (bare_epoch(job, device), stock_epoch(job))
        )
        report(f"an epoch through qmtl fit, {name}", ours, bare, "bare loop")
        report("", ours, stock, "stock Lightning")
        logged = 1 + job.data.epoch_steps / job.trainer_options["log_every_n_steps"]
        cost = logged * diagnostics_seconds(job, device)
        report("  of which logging incompatibility", cost, note=f"{cost / ours:.1%}")
        with FlopCounterMode(display=False) as counter:
            bare_epoch(job, device)()
        square = torch.randn(1024, 1024, device=device)
        rate = 2 * 1024**3 / best_of(10, lambda square=square: (square @ square)[0, 0].item())[0]
        # The counter takes a complex product for a real one, where it is four.
        report(
            "  floor: its matrix products, at most",
            4 * counter.get_total_flops() / rate,
            note=f"at {rate / 1e9:.0f} GFLOP/s",
        )
