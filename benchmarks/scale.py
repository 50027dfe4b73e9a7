"""Inputs far from the usual: 10 and 100 times MELD's rows, one very long conversation, a huge cell, many tasks."""

import csv
import json
from pathlib import Path

import numpy as np

from benchmarks.common import command, data_root, report, scratch, seconds, timed
from data_modules import MELD
from tests.made_up import write_table


def repeated(times):
    """MELD with its training dialogues repeated. Their texts are the same, so the cache holds their features."""
    root = scratch()
    for path in Path(data_root("meld")).rglob("*_sent_emo.csv"):
        header, *rows = csv.reader(path.read_text("utf-8").splitlines())
        copies = range(times if "train" in path.name else 1)
        write_table(
            root / path.name,
            [header, *([*row[:5], int(row[5]) + 10_000 * copy, *row[6:]] for copy in copies for row in rows)],
        )
    return root


def main():
    command("prepare", "--config=meld", f"--data.root={data_root('meld')}")
    for times in (1, 10, 100):
        root, run = repeated(times), scratch()
        _, memory = command("fit", "--config=meld", f"--data.root={root}", "--trainer.max_epochs=1", "--out", run)
        report(f"{times}x MELD: reading", seconds(lambda root=root: MELD(str(root)).read_corpus(["train"])))
        report(
            f"{times}x MELD: an epoch",
            json.loads((run / "timing.json").read_text())["epoch_seconds"][0],
            note=f"{memory:.0f} MB",
        )

    texts, random = (
        [turn.text for turn in MELD(data_root("meld")).corpus["train"].turns[:5000]],
        np.random.default_rng(0),
    )
    cases = {
        "a conversation of 5,000 turns": (2, [[1, text] for text in texts]),
        "a cell of 1 MB": (2, [[0, "so " * 333_333], *enumerate(texts[:99])]),
        "5,000 single turns, 20 tasks": (20, list(enumerate(texts))),
    }
    for name, (count, rows) in cases.items():
        tasks = [f"task{number}" for number in range(count)]
        table = write_table(
            scratch() / "t.csv",
            [["conversation", "text", *tasks], *([*row, *random.integers(3, size=count)] for row in rows)],
        )
        flags = [
            f"--data.train={table}",
            f"--data.val={table}",
            f"--data.tasks={json.dumps(tasks)}",
            "--trainer.max_epochs=1",
        ]
        timed(f"fit one epoch: {name}", "fit", "--config=custom", *flags, "--out", scratch())
