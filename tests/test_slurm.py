"""`qmtl submit`, `qmtl status` and what a job meets on a cluster, without one. test_cluster.py has a real one."""

import errno
import fcntl
import json
import os
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from qmtl import files, status
from tests.conftest import fit, qmtl
from tests.test_resuming import interrupt

SIGNALLED = "--trainer.callbacks+=tests.test_resuming.SignalAt"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script of this name on the PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)

    return write


def test_arguments_reach_the_tasks_as_text(planted, tmp_path, stand_in, capsys):
    out = str(tmp_path / "a 'b' \"c\" $(touch x) `y`; z\nQMTL_JOB\n")
    options = ["--dry-run", "--gpus-per-node=a100:4", "-p", "gpu", "--setup=export SITE=here"]
    assert qmtl("submit", *options, "--program=run 'my image' qmtl", "--", "fit", *planted, "--out", out) == 0
    printed = capsys.readouterr().out
    for part in ("--ntasks-per-node=4", "--gpus-per-node=a100:4", "--signal=B:USR1@120", "-p gpu"):
        assert part in printed
    stand_in("sbatch", 'exec bash -c "$(cat)"')
    stand_in("srun", 'while [[ $1 = -* ]]; do shift; done; exec "$@"')
    stand_in("run", f'printf \'%s\\0\' "$SITE" "$@" > {tmp_path}/received')
    subprocess.run(["bash", "-c", printed], check=True, capture_output=True)
    received = (tmp_path / "received").read_text().split("\0")
    assert (received[:4], received[-2]) == (["here", "my image", "qmtl", "fit"], out)
    assert received.count("--out") == 1


def test_a_site_file_holds_options_that_the_command_line_overrides(planted, monkeypatch, capsys):
    monkeypatch.setenv("QMTL_SITE", str(files.shipped("slurm") / "site.yaml"))
    assert qmtl("submit", "--dry-run", "--time=30", "--partition=debug", "--setup=mine", "--", "fit", *planted) == 0
    command, _, script = capsys.readouterr().out.partition("\n")
    assert "--time=30 " in command
    assert "--partition=gpu --account=my-project --cpus-per-task=8 --partition=debug" in command  # the last counts
    assert "module load apptainer\nmine\n" in script
    assert "qmtl=(apptainer exec --nv" in script


@pytest.mark.parametrize(
    "command",
    [
        ["fit", "--model.teacher=later"],
        ["fit", "--model.teacher=[meld-base, later]", "--leave_out=null"],
        ["fit", "--data.val=later.csv"],
        ["fit", "--extend=later"],
        ["finetune", "later"],
        ["test", "later"],
        ["study", "--finetune=later"],
    ],
)
def test_with_a_dependency_only_what_is_still_to_come_goes_unchecked(planted, refused, capsys, command):
    job = ["--dry-run", "--", *command, *planted]
    assert "later" in refused("submit", *job)
    assert qmtl("submit", "--dependency=afterok:1", *job) == 0
    assert "checked when the job starts: later" in capsys.readouterr().err
    assert "nonsense" in refused("submit", "--dependency=afterok:1", *job, "--trainer.nonsense=1")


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


@pytest.fixture
def shown(capsys):
    def run(folder):
        capsys.readouterr()
        assert qmtl("status", folder) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


def test_status_follows_a_run_to_its_end(planted, tmp_path, shown, capsys):
    job, run = [*planted, "--trainer.max_epochs=3", "--report=false", SIGNALLED], tmp_path / "runs" / "one"
    interrupt(run, job, "step", 12)
    assert "Running on CPU, in 32-true" in capsys.readouterr().err
    assert f"{run} stopped epoch 2 of 3 up to 0:00:" in shown(tmp_path)
    with FileLock(run / ".lock"):
        assert f"{run} running epoch 2 of 3" in shown(run)
    metrics = fit(run, *job)
    assert f"{run} finished epoch 3 of 3 val/score {metrics['val/score']:.3f}" in shown(tmp_path)
    assert json.loads((run / "status.json").read_text()).items() >= {"device": "CPU", "precision": "32-true"}.items()


@pytest.mark.parametrize(
    ("queue", "log", "expected"),
    [
        ("7|PENDING|Dependency", None, "is queued: Dependency"),
        ("7|PENDING|Resources", "Job 7: started on a", "is requeued: Resources"),
        ("7|RUNNING|None", "Job 7: started on a", " running "),
        ("7|CANCELLED|None", "Job 7: started on a", "has stopped: cancelled"),
        ("7|OUT_OF_MEMORY|None", "Job 7: started on a", "has failed: OUT_OF_MEMORY"),
        ("", "qmtl: error: old\nJob 7: started on a\nqmtl: error on rank 1: new\n", "has failed: new"),
        ("", None, "has failed: it never started"),
    ],
)
def test_status_asks_slurm_and_the_log(planted, tmp_path, stand_in, shown, capsys, queue, log, expected):
    stand_in("sbatch", "echo '7;cluster'")
    stand_in("squeue", f"echo -n '{queue}'")
    assert qmtl("submit", "--parsable", "--", "fit", *planted, "--out", tmp_path / "run") == 0
    assert capsys.readouterr().out == "7\n"
    if log:
        (tmp_path / "run/slurm-7.out").write_text(log)
    assert expected in shown(tmp_path)
    assert "run/slurm-7.out" in shown(tmp_path)


def test_status_counts_a_studys_runs_and_imports_nothing_heavy(tmp_path):
    status.note_group(tmp_path, 3)
    files.write_json(tmp_path / "runs/a/run.json", {"qmtl": "0.1"})
    files.write_json(tmp_path / "runs/a/metrics.json", {"val/score": 0.5})
    done = subprocess.run([sys.executable, "-Ximporttime", "-m", "qmtl", "status", tmp_path], capture_output=True)
    assert b"stopped 1 of 3 runs" in b" ".join(done.stdout.split())
    assert b"torch" not in done.stderr


@pytest.mark.parametrize(
    ("capability", "message"),
    [
        (None, "has no CUDA"),
        (RuntimeError("The NVIDIA driver on your system is too old."), "too old. For a driver before 580"),
        ((7, 0), "no kernels for the V100. For a driver before 580 or a GPU before the T4, install torch's cu126"),
    ],
)
def test_a_job_that_cannot_use_its_gpus_stops(planted, tmp_path, monkeypatch, refused, capability, message):
    def ask(_):
        if isinstance(capability, Exception):
            raise capability
        return capability

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", ask)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    for command in ("fit", "prepare"):
        assert message in refused(command, *planted, "--out", tmp_path)
    assert qmtl("prepare", *planted, "--trainer.accelerator=cpu") == 0


def test_without_flock_a_lock_still_excludes_and_does_not_outlive_its_holder(tmp_path, monkeypatch):
    def lacking(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", lacking)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.3)
    (alias := tmp_path / "alias").symlink_to(tmp_path)
    marker = files.lease_path(tmp_path / "lock")
    with files.locked(tmp_path / "lock"):
        with pytest.raises(TimeoutError), files.locked(alias / "lock", timeout=0):
            pass
        left_by_a_kill = marker.read_bytes()  # its process seems alive, as one on another host must
    marker.write_bytes(left_by_a_kill)
    with files.locked(tmp_path / "lock", timeout=3):
        assert marker.read_bytes() != left_by_a_kill
