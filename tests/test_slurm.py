"""`qmtl submit`. The tests that take `cluster` run on real slurmctld and slurmd's, which tests/cluster.sh starts."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl

from qmtl import interrupts
from tests import made_up
from tests.conftest import qmtl
from tests.test_resuming import outcome


class WaitForSignal(pl.Callback):
    """Holds a job at step 12 once for each `hold` file that the test lays in its folder."""

    def on_after_backward(self, trainer, module):
        hold = Path(trainer.default_root_dir).parent / "hold"
        if trainer.global_step >= 12 and trainer.is_global_zero and hold.exists():
            hold.unlink()
            wait_for(lambda: interrupts.received)


def wait_for(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def cluster():
    if not os.environ.get("QMTL_IN_NAMESPACE"):
        pytest.skip("needs root and SLURM (Debian: slurm-wlm munge iproute2); `make test` then starts a cluster")


@pytest.fixture
def submit(cluster, capsys):
    def run(*arguments):
        assert qmtl("submit", *arguments) == 0
        return re.search(r"Submitted job (\d+)", capsys.readouterr().out)[1]

    return run


def ended(job):
    wait_for(lambda: not slurm("squeue", "-h", "-j", job))
    return set(re.findall(r"JobState=(\w+)", slurm("scontrol", "show", "job", job)))


def test_two_nodes_survive_the_time_limit_pre_emption_and_scancel(submit, planted, tmp_path):
    job = [
        "--nodes",
        2,
        "--",
        "fit",
        *planted,
        "--trainer.max_epochs=3",
        "--trainer.callbacks+=tests.test_slurm.WaitForSignal",
    ]
    assert ended(submit(*job, "--out", tmp_path / "whole")) == {"COMPLETED"}
    out, hold = tmp_path / "it's 100% $(broken)", tmp_path / "hold"

    number = submit(*job, "--out", out)
    log = out / f"slurm-{number}.out"
    for stops, command in enumerate([("scancel", "--batch", "--signal=USR1"), ("scontrol", "requeue"), ("scancel",)]):
        hold.touch()
        wait_for(lambda: not hold.exists())
        slurm(*command, number)
        wait_for(lambda stops=stops: log.read_text().count("Stopped by") > stops)
    assert ended(number) == {"CANCELLED"}
    assert re.findall(r"Resuming at step (\d+)", log.read_text()) == ["13", "14"]
    assert ended(submit(*job, "--out", out)) == {"COMPLETED"}
    assert outcome(out) == outcome(tmp_path / "whole")


def test_a_study_of_five_folds_runs_as_a_job_array(submit, tiny, tmp_path):
    data = [
        "--config",
        "mustard",
        "--config",
        tiny,
        "--data.root",
        made_up.mustard(tmp_path / "data"),
        "--trainer.max_epochs=1",
    ]
    assert qmtl("prepare", *data) == 0
    assert ended(submit("--", "study", *data, "--seeds", 1, "--out", tmp_path)) == {"COMPLETED"}
    assert len(list(tmp_path.glob("slurm-*_*.out"))) == len(list(tmp_path.glob("runs/QPM-fold*/metrics.json"))) == 5
    assert (tmp_path / "results.csv").exists()


def test_arguments_reach_the_tasks_as_text(planted, tmp_path, capsys):
    """The dry run's script is run here, with a stand-in for srun that records its arguments."""
    out = str(tmp_path / "a 'b' \"c\" $(touch x) `y`; z")
    options = [
        "--dry-run",
        "--gpus-per-node",
        "a100:4",
        "-p",
        "gpu",
        "--setup",
        "export SITE=here",
        "--program",
        "run 'my image' qmtl",
    ]
    assert qmtl("submit", *options, "--", "fit", *planted, "--out", out) == 0
    command, *script, _ = capsys.readouterr().out.splitlines()
    assert all(
        part in command for part in ("--ntasks-per-node=4", "--gpus-per-node=a100:4", "--signal=B:USR1@120", "-p gpu")
    )
    (tmp_path / "srun").write_text(
        "#!/usr/bin/env python3\nimport json, os, sys\nprint(json.dumps([os.environ['SITE'], *sys.argv[2:]]))"
    )
    (tmp_path / "srun").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    received = json.loads(
        subprocess.run(["bash", "-c", "\n".join(script)], env=environment, capture_output=True, check=True).stdout
    )
    assert (received[:5], received[-1]) == (["here", "run", "my image", "qmtl", "fit"], out)


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        (["--gpus-per-node", "4", "--tasks-per-node", "2"], [], "do not match"),
        (["--gres=gpu:2"], ["--trainer.devices=4"], "the job has 2 tasks"),
        (["--nodes", "2"], ["--trainer.num_nodes=3"], "the job has 2 nodes"),
        (["--ntasks=8"], [], "--tasks-per-node"),
        (["--time", "2:00"], [], "no time to work"),
        ([], ["--data.train=absent.csv"], "absent.csv does not exist"),
        ([], ["--early_stopping.monitor=val/f1"], "val/TASK/SCORE"),
        ([], ["--model.freeze=[nose]"], "no part nose"),
        ([], ["--config=classical", "--model.incompatibility_weight=1"], "needs QPM"),
        ([], ["--model.nonsense=1"], "nonsense"),
    ],
)
def test_mistakes_are_caught_before_queueing(planted, refused, options, flags, message):
    assert message in refused("submit", "--dry-run", *options, "--", "fit", *planted, *flags)
