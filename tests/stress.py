"""Signals and kills at random moments, start-up included. Too slow for `make test`.

tests/cluster.sh python -m tests.stress signals    # USR1 to a two-node SLURM job
python -m tests.stress kills                       # kill -9, then a full disk and a read-only one (as root)
"""

import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from qmtl.training.checkpoints import newest_checkpoint
from tests import made_up
from tests.conftest import start
from tests.test_resuming import outcome
from tests.test_slurm import ended, slurm, wait_for

TIMES = 20


def signals(folder, job):
    def submit(name):
        return re.search(
            r"job (\d+)", start("submit", "--nodes", 2, "--", *job, "--out", folder / name).communicate()[0]
        )[1]

    assert ended(submit("whole")) == {"COMPLETED"}
    number, sent = submit("signalled"), 0
    log, begun = folder / "signalled" / f"slurm-{number}.out", 0
    while sent < TIMES:
        attempt = f"Restarts={sent} "
        wait_for(
            lambda attempt=attempt: re.search(
                f"(?s)JobState=RUNNING.*{attempt}", slurm("scontrol", "show", "job", number)
            )
        )
        if sent % 2:  # every other signal waits for training to begin, however slow the start
            wait_for(lambda begun=begun: log.read_text().count("test:") > begun)
        time.sleep(random.uniform(0.3, 1.5 if sent % 2 else 5))
        begun = log.read_text().count("test:")
        slurm("scancel", "--batch", "--signal=USR1", number)
        sent += 1
    assert ended(number) == {"COMPLETED"}
    assert outcome(folder / "signalled") == outcome(folder / "whole")
    saved = log.read_text().count("Stopped by")
    print(
        f"{sent} signals, {saved} of them in training and the rest in start-up: the job finished, bit for bit the same"
    )


def kills(folder, job):
    def run(name):
        return start(*job, "--checkpoint_minutes=0", "--out", folder / name)  # it is always writing

    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", str(disk := Path(tempfile.mkdtemp(dir=folder)))], check=True
    )
    try:
        name, step = f"{disk.name}/killed", 0
        for _ in range(TIMES):
            with run(name) as process:
                next(line for line in process.stderr if line.startswith("test:"))
                time.sleep(random.uniform(0.1, 0.4))
                process.kill()
            previous, step = step, (newest_checkpoint(folder / name / "checkpoints") or {"step": 0})["step"]
            assert step >= previous
        print(f"{TIMES} kills, up to step {step}: a checkpoint loaded after each")
        subprocess.run(
            ["fallocate", "-l", str(shutil.disk_usage(disk).free - 30_000), str(disk / "filler")], check=True
        )
        print(run(name).communicate()[1].splitlines()[-1])
        (disk / "filler").unlink()
        subprocess.run(["mount", "-o", "remount,ro", str(disk)], check=True)
        print(run(name).communicate()[1].splitlines()[-1])
        subprocess.run(["mount", "-o", "remount,rw", str(disk)], check=True)
        assert newest_checkpoint(folder / name / "checkpoints")["step"] >= step
        for finishing in (name, "whole"):
            start(*job, "--out", folder / finishing).communicate()
        assert outcome(folder / name) == outcome(folder / "whole")
        print("the run then finished, bit for bit the same")
    finally:
        subprocess.run(["umount", str(disk)], check=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        table = made_up.feature_table(Path(temporary) / "table.csv", conversations=600)
        arguments = ["fit", *table, "--trainer.max_epochs=20", "--early_stopping.patience=30"]
        {"signals": signals, "kills": kills}[sys.argv[1]](Path(temporary), arguments)
