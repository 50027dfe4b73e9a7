"""Jobs on a real SLURM cluster of separate hosts, and what takes W&B's client long. `make test-cluster` runs these."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from qmtl import files
from qmtl.status import survey
from tests import made_up
from tests.conftest import fit, qmtl
from tests.test_distributed import losses
from tests.test_resuming import outcome
from tests.waiting import ended, run, wait_for

pytestmark = pytest.mark.skipif("QMTL_CLUSTER" not in os.environ, reason="`make test-cluster` starts the cluster")
CLUSTER = Path(__file__).with_name("cluster.sh")
HELD = "--trainer.callbacks+=tests.waiting.Hold"


@pytest.fixture(scope="module", autouse=True)
def separate_hosts():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GLOO_SOCKET_IFNAME")
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        patch.setenv("QMTL_TIMEOUT", "30")
        yield


def submit(*arguments):
    return run("qmtl", "submit", "--parsable", *arguments).strip()


def states(folder):
    return [status.state for status in survey(folder)]


@pytest.fixture(scope="module")
def job(planted):
    return ["--nodes", 2, "--", "fit", *planted, "--trainer.max_epochs=3", HELD]


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed") / "run"
    assert ended(submit(*job, "--out", out)) == {"COMPLETED"}
    return outcome(out)


class Held:
    """A job that waits at step 12, or at its first step after that, for the test to disturb it."""

    def __init__(self, job, folder, *options):
        self.out, self.folder = folder / "it's 100% $(broken)", folder
        (folder / "hold").touch()
        self.number = submit(*options, *job, "--out", self.out)
        self.wait()
        self.hosts = run("scontrol", "show", "hostnames", run("squeue", "-hj", self.number, "-o%N").strip()).split()

    def wait(self):
        wait_for(lambda: not (self.folder / "hold").exists())

    def release(self):
        (self.folder / "held").unlink()

    @property
    def log(self):
        return (self.out / f"slurm-{self.number}.out").read_text()


def test_the_time_limit_pre_emption_and_requeueing_resume_and_scancel_does_not(job, undisturbed, tmp_path):
    held = Held(job, tmp_path)
    urgent = ["sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=true"]
    for command in (["scancel", "--batch", "--signal=USR1", held.number], urgent, ["scontrol", "requeue", held.number]):
        assert states(held.out) == ["running"]
        (tmp_path / "hold").touch()
        run(*command)
        wait_for(lambda: states(held.out) == ["requeued"])
        held.wait()
    run("scancel", held.number)
    assert ended(held.number) == {"CANCELLED"}
    assert states(held.out) == ["stopped"]
    assert re.findall(r"Job \d+: stopped by (.*)", held.log) == ["the time limit", "pre-emption", "SLURM", "SLURM"]
    assert re.findall(r"Resuming at step (\d+)", held.log) == ["13", "14", "15"]
    assert ended(submit(*job, "--out", held.out)) == {"COMPLETED"}
    assert outcome(held.out) == undisturbed


@contextmanager
def crashed(host):
    run(CLUSTER, "crash", host)
    yield
    run(CLUSTER, "boot", host)


@contextmanager
def unplugged(host):
    """It goes on running, and still holds its locks."""
    run("ip", "link", "set", host, "down")
    yield
    run("ip", "link", "set", host, "up")


@contextmanager
def parted(hosts):
    """These hosts cannot reach each other, though SLURM reaches them all."""
    for host in hosts:
        run("ip", "link", "set", host, "type", "bridge_slave", "isolated", "on")
    yield
    for host in hosts:
        run("ip", "link", "set", host, "type", "bridge_slave", "isolated", "off")


@pytest.mark.parametrize(("mishap", "which"), [(crashed, 0), (crashed, 1), (unplugged, 0)])
def test_a_job_that_loses_a_node_resumes_on_others(job, undisturbed, tmp_path, mishap, which):
    held = Held(job, tmp_path)
    with mishap(held.hosts[which]):
        held.release()
        ending = ended(held.number)
    assert (ending, held.log.count("Resuming at step 8")) == ({"COMPLETED"}, 1)
    assert outcome(held.out) == undisturbed


def test_a_job_survives_a_cut_link_that_slurm_cannot_see(job, undisturbed, tmp_path):
    held = Held(job, tmp_path)
    with parted(held.hosts):
        held.release()
        wait_for(lambda: "Requeueing" in held.log)
    assert ended(held.number) == {"COMPLETED"}
    assert "the other ranks do not answer" in held.log
    assert outcome(held.out) == undisturbed


def test_a_link_that_stays_cut_is_retried_only_so_often(job, tmp_path):
    with parted(["n1", "n2", "n3", "n4"]):
        ending = ended(number := submit("--setup=export QMTL_RETRIES=1", *job, "--out", tmp_path))
    log = (tmp_path / f"slurm-{number}.out").read_text()
    assert (ending, log.count("started on"), states(tmp_path)) == ({"FAILED"}, 2, ["failed"])
    assert "again after 1 retries" in log


def test_eight_ranks_on_four_hosts_follow_the_loss_of_one(planted, tmp_path):
    job = [*planted, "--data.batch_size=11", "--model.network.dropout=0", "--model.class_balance=0.5"]
    job += ["--trainer.max_steps=50", "--trainer.log_every_n_steps=1", "--early_stopping.patience=50"]
    layout = ["--nodes=4", "--tasks-per-node=2", "--setup=export QMTL_TIMEOUT=600"]
    assert ended(submit(*layout, "--", "fit", *job, "--out", tmp_path / "eight"), 900) == {"COMPLETED"}
    expected = fit(tmp_path / "one", *job)
    assert len(losses(tmp_path / "one")) == 50
    assert losses(tmp_path / "eight") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    assert json.loads((tmp_path / "eight/metrics.json").read_text()) == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_chain_finishes_unattended_through_a_requeue(tiny, tmp_path, monkeypatch):
    """The script that docs/clusters.md shows, with tiny encoders."""
    page = (files.PACKAGE.parent / "docs/clusters.md").read_text()
    (script,) = re.findall(r"```bash\n(.*?)```", page, re.DOTALL)
    small = shlex.join([f"--config={tiny}", "--encoders.tuning.frozen_layers=1", "--data.batch_size=1"])
    script = script.replace("--data.root data/meld", f"--data.root data/meld {small}").replace(
        "--out runs/teacher", f"--out runs/teacher --trainer.max_steps=14 {HELD}"
    )
    script = script.replace("--out runs/student", "--out runs/student --trainer.max_steps=3")
    monkeypatch.chdir(tmp_path)
    made_up.meld(tmp_path / "data/meld")
    (tmp_path / "site.yaml").write_text("partition: normal\ntime: 1:00:00\n")
    files.write(tmp_path / "runs/hold", "")
    run("bash", "-c", script.replace(" --gpus-per-node 1", ""))
    wait_for((tmp_path / "runs/held").exists)
    student, teacher, test = survey(tmp_path / "runs")
    assert (student.state, teacher.state, test.state) == ("queued", "running", "queued")
    run("scancel", "--batch", "--signal=USR1", teacher.notes["job"])
    assert ended(test.notes["job"], 600) == {"COMPLETED"}
    assert states(tmp_path / "runs") == ["finished"] * 3
    assert "Resuming at step 13" in Path(teacher.notes["log"]).read_text()


def test_a_chain_ends_with_a_job_that_fails(planted, tmp_path):
    first = submit("--setup=false", "--", "fit", *planted, "--out", tmp_path / "a")
    second = submit(f"--dependency=afterok:{first}", "--", "test", tmp_path / "a", *planted, "--out", tmp_path / "b")
    assert (ended(first), ended(second)) == ({"FAILED"}, {"CANCELLED"})
    assert states(tmp_path) == ["failed", "failed"]


def test_tasks_get_the_set_ups_variables_and_their_gpus_cpus(planted, tmp_path):
    options = ["--export=NONE", "--gpus-per-node=1", "--cpus-per-gpu=2", "--setup=export SITE=here"]
    program = "--program=sh -c 'echo seen $SITE $OMP_NUM_THREADS'"
    assert ended(number := submit(*options, program, "--", "fit", *planted, "--out", tmp_path)) == {"COMPLETED"}
    assert "seen here 2" in (tmp_path / f"slurm-{number}.out").read_text()


def test_a_job_that_is_given_a_gpu_does_not_train_without_it(planted, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert ended(submit("--gpus-per-node=1", "--", "fit", *planted, "--out", tmp_path)) == {"FAILED"}
    assert "cannot use the GPU" in survey(tmp_path)[0].why


def test_an_interactive_shell_runs_one_process_and_its_srun_several(planted, tmp_path):
    command = shlex.join(["qmtl", "fit", *map(str, planted), "--trainer.max_steps=1"])
    typed = (
        f"{command} --trainer.devices=1 --out one; srun --overlap --nodes=2 --nodelist=n[2-3] -n2 {command} --out two"
    )
    shell = shlex.join(["srun", "--nodes=4", "--ntasks=4", "--pty", "bash", "-c", f"[ ! -t 0 ] || {{ {typed}; }}"])
    subprocess.run(["script", "-qec", shell, "/dev/null"], cwd=tmp_path, check=True, timeout=300)
    assert [(status.state, status.notes["processes"]) for status in survey(tmp_path)] == [
        ("finished", 1),
        ("finished", 2),
    ]


def test_a_rank_says_whom_it_waits_for_and_gives_up(planted, tmp_path):
    only_the_first = ["sh", "-c", '[ "$SLURM_PROCID" = 1 ] || QMTL_TIMEOUT=35 exec "$@"', "sh"]
    command = ["srun", "--nodes=2", *only_the_first, "qmtl", "fit", *map(str, planted), "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert re.search(r"Rank 0 of 2, on (n\d), is waiting for the others at \1:\d+", done.stderr)
    assert done.returncode == 76


def test_a_study_runs_as_a_job_array(planted, tmp_path):
    study = ["study", *planted, "--trainer.max_epochs=1", "--seeds=2", "--baselines=majority", "--out", tmp_path]
    assert ended(submit("--", *study)) == {"COMPLETED"}
    assert len(list(tmp_path.glob("slurm-*_*.out"))) == 2
    assert states(tmp_path) == ["finished"] * 3
    assert (tmp_path / "results.csv").exists()


def test_a_sweeps_trials_survive_a_requeue(server, planted, tmp_path):
    server.trials = [(f"drawn{n}", {"model.learning_rate": n / 1000}) for n in (1, 2, 3)]
    (tmp_path / "hold").touch()
    sweep = ["sweep", "team/p/s", "--trials=2", *planted, "--trainer.max_epochs=2", HELD, "--out", tmp_path]
    number = submit("--partition=login", "--at-once=1", "--", *sweep)
    wait_for((tmp_path / "held").exists)
    run("scontrol", "requeue", f"{number}_0")
    assert ended(number) == {"COMPLETED"}
    assert (len(server.trials), states(tmp_path)) == (1, ["finished"] * 3)
    assert "Resuming at step 13" in (tmp_path / f"slurm-{number}_0.out").read_text()
    for n in (1, 2):
        found = server.runs[f"drawn{n}"]
        assert found.config["model.learning_rate"] == found.config["model"]["learning_rate"] == n / 1000
        assert (found.fields["sweep"], found.endings[-1], "preempting" in found.endings) == ("s", 0, False)
        assert [step for step, _ in found.series("val/score")] == [9, 18]
        assert not any(key.startswith("test/") for key in found.summary)


def test_wandbs_own_agent_runs_the_shipped_sweep(server, tiny, tmp_path):
    server.sweep = yaml.safe_load((files.shipped("configs") / "sweep.yaml").read_text())
    data = ["--config", str(tiny), f"--data.root={made_up.meld(tmp_path / 'data')}", "--trainer.max_epochs=1"]
    server.sweep["command"] += data
    drawn = {name: space.get("min", space.get("values", [0])[0]) for name, space in server.sweep["parameters"].items()}
    server.trials = [("trial", drawn)]
    subprocess.run(["wandb", "agent", "--count=1", "team/p/sweep"], cwd=tmp_path, check=True, timeout=600)
    found = server.runs["trial"]
    assert (found.fields["sweep"], found.endings) == ("sweep", [0])
    assert drawn.items() <= found.config.items()
    assert server.sweep["metric"]["name"] in found.summary


def test_the_stop_button_stops_and_saves(server, planted, tmp_path, capsys):
    server.stop_pressed = True
    (tmp_path / "hold").touch()
    assert qmtl("fit", *planted, HELD, "--wandb.project=p", "--out", tmp_path / "run") == 130
    assert "Stop button" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoints/step-000000013.ckpt").exists()
    assert [found.endings for found in server.runs.values()] == [[255]]
