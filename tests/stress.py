"""Signals, kills and outages at random moments. Too slow for `make test`.

tests/cluster.sh python -m tests.stress signals    # USR1 to a two-node SLURM job, start-up included
python -m tests.stress kills                       # kill -9, then a full disk and a read-only one (as root)
python -m tests.stress tracked                     # TERM and USR1 to the whole process tree, with W&B on
python -m tests.stress outage                      # W&B's server goes away in the middle of a run
"""

import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from qmtl import __main__
from qmtl.training.checkpoints import newest_checkpoint
from tests import made_up
from tests.conftest import start
from tests.test_resuming import outcome
from tests.test_training import history
from tests.waiting import ended, wait_for
from tests.waiting import run as slurm
from tests.wandb_server import Server

TIMES, TIMES_TRACKED = 20, 100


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


def _latest(run):
    return max((int(path.stem[5:]) for path in run.glob("checkpoints/step-*.ckpt")), default=0)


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
                wait_for(lambda step=step: _latest(folder / name) > step)
                time.sleep(random.uniform(0, 0.3))
                process.kill()
            previous, step = step, (newest_checkpoint(folder / name / "checkpoints") or {"step": 0})["step"]
            assert step > previous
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


def _serve(folder):
    """The client may contact this server and nothing else."""
    server = Server()
    os.environ.update({f"WANDB_X_DISABLE_{probe}": "true" for probe in ("STATS", "META", "MACHINE_INFO")})
    os.environ.update({name: str(folder / name) for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR")})
    os.environ.update(server.environment, WANDB_ERROR_REPORTING="false")
    return server


def _program(log, *arguments):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    sys.argv[1:] = map(str, arguments)
    __main__.run()


def _check_tracked(server, out, whole):
    found = server.runs[json.loads((out / "run.json").read_text())["id"]]
    assert outcome(out) == outcome(whole)
    for key in ("train/loss", "val/score"):
        assert found.series(key) == [(int(row["step"]), float(row[key])) for row in history(out) if row[key]], key
    assert [row["_step"] for row in found.rows] == list(range(len(found.rows)))
    assert sum("test/predictions" in row for row in found.rows) == 1
    assert (found.endings[-1], f"model-{found.fields['name']}" in server.committed) == (0, True)


def tracked(folder, job):
    """Runs follow one another until the signals are used up. Each comes between W&B's start and the last upload."""
    server, context = _serve(folder), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.test_training", "torch._dynamo", "datasets"])
    job = [
        *job,
        "--trainer.max_epochs=3",
        "--trainer.limit_train_batches=30",
        "--trainer.log_every_n_steps=1",
        "--wandb.project=p",
    ]

    def starts(name):
        return sum(path.read_text().count('{"start"') for path in (folder / name).glob("wandb/journal-*.jsonl"))

    def attempt(name, seconds=None):
        """How long it ran with W&B on, or None if it was signalled. It is forked, to save the imports."""
        before = starts(name)
        process = context.Process(target=_program, args=(folder / "log", *job, "--out", folder / name))
        process.start()
        wait_for(lambda: starts(name) > before)
        began = time.monotonic()
        process.join(seconds)
        if not process.is_alive():
            assert process.exitcode == 0, (folder / "log").read_text()[-3000:]
            return time.monotonic() - began
        number, root = random.choice([signal.SIGTERM, signal.SIGUSR1]), psutil.Process(process.pid)
        for member in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)
        process.join()
        assert process.exitcode in (0, 75, 143, -number), (folder / "log").read_text()[-3000:]
        return None

    usual, sent = attempt("whole"), 0
    # Most signals come early in an attempt, so that a run takes several.
    for count in itertools.count(1):
        while not (folder / f"{count}/metrics.json").exists():
            sent += attempt(str(count), usual * random.random() ** 3 if sent < TIMES_TRACKED else None) is None
        _check_tracked(server, folder / str(count), folder / "whole")
        assert len(server.runs) == count + 1
        print(f"{sent} signals so far", flush=True)
        if sent == TIMES_TRACKED:
            break
    saved = (folder / "log").read_text().count("Stopped by")
    print(f"{sent} signals to {count} runs, {saved} of them in training: the same weights, and each step once in W&B")


def outage(folder, job):
    server = _serve(folder)
    for name in ("whole", "cut"):
        began = time.monotonic()
        with start(*job, "--wandb.project=p", "--out", folder / name) as process:
            if name == "cut":
                wait_for(lambda: len(server.runs) == 2 and list(server.runs.values())[1].rows)
                assert not (folder / "cut/metrics.json").exists(), "the run was too short"
                server.stop()
            said = process.communicate()[1]
        after = time.time() - (folder / name / "metrics.json").stat().st_mtime
        print(f"{name}: {time.monotonic() - began:.0f} s, of which {after:.0f} s came after metrics.json")
        assert process.returncode == 0, said
    assert "qmtl sync" in said
    server.start()
    start("sync", folder / "cut").communicate()
    _check_tracked(server, folder / "cut", folder / "whole")
    print("a later sync lost nothing")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        table = made_up.feature_table(Path(temporary) / "table.csv", conversations=600)
        arguments = ["fit", *table, "--trainer.max_epochs=20", "--early_stopping.patience=30", "--report=false"]
        {one.__name__: one for one in (signals, kills, tracked, outage)}[sys.argv[1]](Path(temporary), arguments)
