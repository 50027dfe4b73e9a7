import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from qmtl import interrupts
from qmtl.cli import main
from qmtl.cli.training import parse_job
from tests import made_up, wandb_server

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def sealed(tmp_path_factory):
    """No test uses the network, the user's cache or their W&B account."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("QMTL_CACHE", "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / name.lower()))
        for name in ("STATS", "META", "MACHINE_INFO"):
            patch.setenv(f"WANDB_X_DISABLE_{name}", "true")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A recipe that swaps in tiny random encoders."""
    return made_up.tiny_encoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("QMTL_TEST_DATA"):
        pytest.skip("set QMTL_TEST_DATA to a folder with meld, mustard and memotion")
    return Path(os.environ["QMTL_TEST_DATA"])


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """Flags for a table of feature vectors, with missing labels and conversations of mixed lengths."""
    return made_up.feature_table(tmp_path_factory.mktemp("planted") / "table.csv")


@pytest.fixture(scope="session")
def demo_run(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "run"
    fit(out, "--config", "demo", "--config", tiny, "--trainer.max_epochs", 3, "--report=true")
    return out


@pytest.fixture
def server(monkeypatch):
    """W&B's, on loopback."""
    started = wandb_server.Server()
    for name, value in started.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(interrupts, "received", 0)
    yield started
    started.stop()


def qmtl(*arguments):
    return main([str(argument) for argument in arguments])


def fit(out, *arguments, command=("fit",)):
    assert qmtl(*command, "--report=false", *arguments, "--out", out) == 0
    return json.loads((out / "metrics.json").read_text())


def set_up(*arguments):
    """A job whose module has its model and its objective, and has not trained."""
    job = parse_job("fit", list(map(str, arguments)))
    job.module.trainer = pl.Trainer(accelerator="cpu", logger=False)
    job.module.trainer.datamodule = job.data
    job.module.setup("fit")
    return job


def start(*arguments, **options):
    """The real program, in a process of its own."""
    command = [sys.executable, "-m", "qmtl", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture
def refused(capsys):
    """Run a command that must fail, and return its one-line message."""

    def run(*arguments):
        capsys.readouterr()
        assert qmtl(*arguments) == 1
        error = capsys.readouterr().err
        assert "Traceback" not in error
        return error.splitlines()[-1]

    return run
