"""The check to run on a machine with a GPU: fit, resume and test there, and predict as the CPU does."""

import json

import numpy as np
import torch

import qmtl
from benchmarks import training, tuning
from benchmarks.common import command, scratch
from tests.test_resuming import interrupt, outcome
from tests.test_training import demo_table


def main():
    if not torch.cuda.is_available():
        print("torch finds no GPU")
        return
    for recipes in (["--config=demo"], ["--config=demo", "--config=tuned"]):
        whole, resumed, tested = scratch(), scratch(), scratch()
        arguments = [*recipes, "--trainer.max_epochs=3", "--trainer.callbacks+=tests.test_resuming.SignalAt"]
        command("fit", *arguments, "--out", whole)
        interrupt(resumed, arguments, "step", 8)
        command("fit", *arguments, "--out", resumed)
        command("test", whole, "--config=demo", "--out", tested)
        scores = [json.loads((run / "metrics.json").read_text())["test/score"] for run in (whole, tested)]
        cpu, gpu = (
            [list(row["emotion"]["probabilities"].values()) for row in qmtl.load(whole, device).stream(demo_table())]
            for device in ("cpu", "cuda")
        )
        print(*recipes, f"resumed bit for bit: {outcome(whole) == outcome(resumed)}; test scores: {scores}")
        print(f"  largest difference in probability from the CPU: {np.abs(np.subtract(cpu, gpu)).max():.1e}")
    training.main()
    tuning.main()
