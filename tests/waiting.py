"""Waiting for a job, and making a job wait."""

import re
import subprocess
import time
from pathlib import Path

import pytorch_lightning as pl

from qmtl import interrupts


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def ended(job, seconds=300):
    """The final states of a job's tasks."""
    wait_for(lambda: not run("squeue", "-h", "-j", job), seconds)
    return set(re.findall(r"JobState=(\w+)", run("scontrol", "show", "job", job)))


class Hold(pl.Callback):
    """From step 12 on, renames a file `hold` beside the run to `held`, and waits for a signal or for that to go."""

    def on_after_backward(self, trainer, module):
        hold = Path(trainer.default_root_dir).parent / "hold"
        if trainer.global_step >= 12 and trainer.is_global_zero and hold.exists():
            held = hold.rename(hold.with_name("held"))
            wait_for(lambda: interrupts.received or not held.exists())
