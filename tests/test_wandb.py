"""The real client, offline. Its only address is a closed port on loopback."""

import json
import struct

import yaml
from wandb.proto.wandb_internal_pb2 import Record

from qmtl import files
from tests import made_up
from tests.conftest import fit
from tests.test_resuming import interrupt
from tests.test_training import history

BLOCK = 32768


def records(path):
    """A .wandb file is a 7-byte header, then LevelDB's log framing around protocol buffers."""
    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if BLOCK - position % BLOCK < 7:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or a last fragment
            yield Record.FromString(pending)
            pending = b""


def test_the_series_can_be_read_back_across_a_resume(planted, tmp_path, capsys):
    arguments = [
        *planted,
        "--trainer.max_epochs=3",
        "--wandb.project=p",
        "--trainer.callbacks+=tests.test_resuming.SignalAt",
    ]
    interrupt(tmp_path, arguments, "step", 12)
    fit(tmp_path, *arguments)
    said = capsys.readouterr().err
    assert "no API key" in said
    assert f"wandb sync {tmp_path}/wandb/offline-run-*" in said
    logged = [record for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    assert {record.run.run_id for record in logged if record.HasField("run")} == {
        json.loads((tmp_path / "run.json").read_text())["id"]
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in logged
    ]
    for key in ("train/qre/first_to_second", "val/qre/second_to_first", "val/qre_random_bases"):
        expected = [(int(row["step"]), float(row[key])) for row in history(tmp_path) if row[key]]
        assert [(row["trainer/global_step"], row[key]) for row in rows if key in row] == expected
        assert len(expected) == 3
    assert {"test/predictions", "test/qre_heat_map", "test/first/confusion_table"} <= {
        key for row in rows for key in row
    }
    assert "model" in {record.artifact.type for record in logged}
    assert {"data", "model", "trainer"} <= {item.key for record in logged for item in record.run.config.update}


def test_with_a_key_but_no_network_it_logs_offline(planted, tmp_path, monkeypatch, capsys):
    import wandb

    wandb.teardown()
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    fit(tmp_path, *planted, "--trainer.max_epochs=1", "--wandb.project=p")
    wandb.teardown()
    assert "cannot be reached" in capsys.readouterr().err
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))


def test_it_is_off_unless_a_project_is_named(demo_run):
    assert not (demo_run / "wandb").exists()


def test_the_sweep_passes_flags_that_fit_takes_and_optimises_a_validation_score(tiny, tmp_path):
    sweep = yaml.safe_load((files.shipped("configs") / "sweep.yaml").read_text())
    flags = [f"--{name}={space.get('min', space.get('values', [0])[0])}" for name, space in sweep["parameters"].items()]
    data = ["--config", tiny, "--data.root", made_up.meld(tmp_path / "data"), "--trainer.max_epochs=1"]
    metrics = fit(tmp_path / "run", *sweep["command"][3:-1], *flags, *data, "--wandb.mode=offline")
    assert sweep["metric"]["name"] in metrics
    assert not any(key.startswith("test/") for key in metrics)
