"""The real client, against a stand-in for the server on loopback."""

import csv
import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from unittest.mock import Mock

import psutil
import pytest

from qmtl import files, interrupts
from qmtl.saving.format import SavedModel
from qmtl.training import tracking, uploader
from qmtl.training.tracking import Wandb, tracked
from tests.conftest import fit
from tests.test_resuming import interrupt
from tests.test_training import history
from tests.waiting import wait_for

SIGNALLED = "--trainer.callbacks+=tests.test_resuming.SignalAt"


def attempt(folder, **settings):
    return tracked(Wandb("p", **settings), folder, "id", {})


def log(loggers, steps):
    for step in steps:
        loggers[0].log_metrics({"loss": -step}, step)


def each_once(steps):
    return [(step, -step) for step in range(steps)]


def sync_as_told(said):
    (command,) = {line.partition("log: ")[2] for line in said.splitlines() if line.startswith("To upload")}
    subprocess.run(f"{shlex.quote(sys.executable)} -m {command}", shell=True, check=True, capture_output=True)


def client_processes():
    (process,) = (child for child in psutil.Process().children() if "upload.py" in str(child.cmdline()))
    return process.children()


def test_a_requeued_run_is_one_run_with_each_step_once_and_nothing_private(server, planted, tmp_path, refused):
    arguments = [*planted, "--trainer.max_epochs=3", "--wandb.project=p", "--wandb.tags=[a, b]", "--wandb.notes=n"]
    before = dict(os.environ)
    interrupt(tmp_path, [*arguments, SIGNALLED], "validation", 18)  # its last step is logged, and then redone
    metrics = fit(tmp_path, *arguments, SIGNALLED)
    assert dict(os.environ) == before

    ((name, run),) = server.runs.items()
    assert (name, run.endings) == (json.loads((tmp_path / "run.json").read_text())["id"], ["preempting", 1, 0])
    for key in ("train/qre/first_to_second", "val/qre/second_to_first", "val/qre_random_bases"):
        assert run.series(key) == [(int(row["step"]), float(row[key])) for row in history(tmp_path) if row[key]]
        assert len(run.series(key)) == 3
    assert {"test/predictions", "test/qre_heat_map", "test/first/confusion_table"} <= set(run.rows[-1])
    assert run.summary["test/score"] == metrics["test/score"]
    assert (run.fields["tags"], run.fields["notes"], run.config["trainer"]["max_epochs"]) == (["a", "b"], "n", 3)
    assert server.files[f"/model-{name}/model.safetensors"] == (tmp_path / "model/model.safetensors").read_bytes()
    assert "table.csv" in str(run.config)
    for private in (tmp_path.parent, sys.prefix, files.PACKAGE.parent, "--trainer"):
        assert str(private).encode() not in server.received

    artifact = f"wandb:team/p/model-{name}"
    assert SavedModel.read(artifact).checksum == SavedModel.read(tmp_path).checksum
    server.committed.clear()
    assert fit(tmp_path / "test", *planted, "--report=false", command=("test", f"{artifact}:v0")) == {
        key: value for key, value in metrics.items() if key.startswith("test/")
    }
    assert "cannot fetch wandb:team/p/model-other" in refused("test", "wandb:team/p/model-other", *planted)


def test_offline_attempts_sync_as_one_unbroken_run(server, tmp_path, monkeypatch, capsys):
    """The first is synced before the second, which redoes some steps, and a kill has cut a line short."""
    for steps in (range(5), range(3, 8)):
        with monkeypatch.context() as patch:
            patch.delenv("WANDB_API_KEY")
            with attempt(tmp_path) as loggers:
                log(loggers, steps)
        with loggers[0].path.open("a") as journal:
            journal.write('{"row": {"lo')
        said = capsys.readouterr().err
        assert "no API key" in said
        assert f"wandb sync {tmp_path}/wandb/offline-run-*" in said
        sync_as_told(said)
        assert server.runs["id"].series("loss") == each_once(steps.stop)


def test_an_outage_delays_a_run_briefly_and_loses_nothing(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracking, "UPLOAD_SECONDS", 1)
    with attempt(tmp_path) as loggers:
        wait_for(loggers[0].path.with_suffix(".online").exists)
        server.stop()
        log(loggers, range(9))
        loggers[0].publish({"page": ("html", {"data": "<p>"})}, {"score": 1}, None)
    server.start()
    sync_as_told(capsys.readouterr().err)
    run = server.runs["id"]
    assert (run.series("loss"), run.summary["score"], run.endings) == (each_once(9), 1, [0])


def test_with_a_key_but_no_network_it_logs_offline(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    with attempt(tmp_path) as loggers:
        log(loggers, range(3))
    assert "cannot be reached" in capsys.readouterr().err
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))


def test_term_to_the_whole_process_tree_is_reported_as_pre_emption(server, tmp_path):
    with suppress(interrupts.Interrupted), attempt(tmp_path) as loggers:
        log(loggers, range(3))
        wait_for(loggers[0].path.with_suffix(".online").exists)
        (service,) = client_processes()
        for process in (service.parent(), service):
            process.terminate()
        log(loggers, range(3, 6))
        raise interrupts.Interrupted(signal.SIGTERM)
    assert (server.runs["id"].series("loss"), server.runs["id"].endings) == (each_once(6), ["preempting", 1])


def test_a_client_that_hangs_is_left_behind_and_the_upload_can_be_redone(server, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(uploader, "SECONDS_AFTER_A_SIGNAL", 0)
        with attempt(tmp_path) as loggers:
            wait_for(lambda: "id" in server.runs)
            (service,) = client_processes()
            service.parent().suspend()
            log(loggers, range(300))
            patch.setattr(interrupts, "received", signal.SIGTERM)
    wait_for(lambda: not service.is_running() or service.status() == "zombie")
    sync_as_told(capsys.readouterr().err)
    assert (server.runs["id"].series("loss"), server.runs["id"].endings[-1]) == (each_once(300), 0)


def test_it_is_off_unless_a_project_is_named(demo_run):
    assert not (demo_run / "wandb").exists()


@pytest.mark.parametrize("asked", [False, True])
def test_text_is_sent_only_when_asked(tiny, tmp_path, monkeypatch, asked):
    monkeypatch.setattr(tracking, "Uploader", Mock())  # the journal is all that it reads
    demo = ["--config=demo", "--config", tiny, "--data.modalities=[text]", "--trainer.max_steps=1", "--report=false"]
    fit(tmp_path, *demo, "--wandb.project=p", f"--wandb.text={asked}")
    (journal,) = tmp_path.glob("wandb/journal-*.jsonl")
    dialogues = (files.PACKAGE.parent / "data_modules/demo/dialogues.csv").read_text()
    texts = [json.dumps(row["text"]) for row in csv.DictReader(dialogues.splitlines())]
    assert any(text in journal.read_text() for text in texts) == asked
