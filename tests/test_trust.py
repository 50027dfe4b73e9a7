"""Results that would be wrong without a word. Everything here goes through the command line, as a user's job does."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qmtl import hardware
from tests import made_up
from tests.conftest import fit, qmtl
from tests.test_resuming import interrupt

BRIEF = ["--trainer.max_epochs=1", "--report=false"]
SIGNAL = "--trainer.callbacks+=tests.test_resuming.SignalAt"


@pytest.fixture(scope="module")
def reviews(tiny, tmp_path_factory):
    """A text model with the classes neg and pos, on an encoder in a local folder, and the flags that trained it."""
    folder = tmp_path_factory.mktemp("reviews")
    (shutil.copytree(tiny.parent / "text", folder / "encoder") / "reviews.json").write_text("{}")
    rows = [[f"{('hate', 'love')[number % 2]} {number}", ("neg", "pos")[number % 2]] for number in range(40)]
    table = made_up.write_table(folder / "t.csv", [["text", "mood"], *rows])
    flags = ["--config=custom", f"--data.train={table}", "--data.tasks=[mood]", *BRIEF]
    flags.append(f"--encoders.text.name={folder / 'encoder'}")
    fit(folder / "run", *flags)
    return folder, flags


def predicted(capsys, *arguments):
    capsys.readouterr()
    assert qmtl("predict", *arguments) == 0
    out, said = capsys.readouterr()
    return list(map(json.loads, out.splitlines())), said


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_output_that_cannot_be_written_is_an_error_and_a_closed_pipe_is_not(planted, tmp_path):
    fit(tmp_path, *planted, *BRIEF)
    (tmp_path / "one.jsonl").write_text(
        json.dumps({"x": next(csv.DictReader(planted[3].read_text().splitlines()))["x"]})
    )
    command = [sys.executable, "-m", "qmtl", "predict", tmp_path / "model", tmp_path / "one.jsonl"]
    options = {"env": {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}, "text": True}
    reading, writing = os.pipe()
    os.close(reading)
    with Path("/dev/full").open("w") as full:
        failed, closed = (
            subprocess.run(command, stdout=out, stderr=subprocess.PIPE, **options) for out in (full, writing)
        )
    assert (failed.returncode, "No space left" in failed.stderr) == (1, True)
    assert (closed.returncode, closed.stderr) == (0, "")


def test_a_replaced_model_or_teacher_is_noticed(planted, tmp_path, refused):
    fit(model := tmp_path / "model", *planted, *BRIEF)
    fit(tmp_path / "tested", *planted, command=("test", model))
    student = [*planted, *BRIEF, f"--model.teacher={model}", SIGNAL]
    interrupt(tmp_path / "student", student, "step", 3)
    shutil.rmtree(model)
    fit(model, *planted, *BRIEF, "--seed_everything=1")
    assert "model has changed" in refused("test", model, *planted, "--out", tmp_path / "tested")
    assert "teacher has changed" in refused("fit", *student, "--out", tmp_path / "student")


def test_renamed_classes_are_changed_data(tmp_path, refused):
    job = [*made_up.feature_table(table := tmp_path / "t.csv"), *BRIEF]
    fit(tmp_path / "run", *job)
    table.write_text(table.read_text().replace(",b,", ",c,"))
    assert "data has changed" in refused("fit", *job, "--out", tmp_path / "run")


@pytest.mark.parametrize("role", ["train", "test"])
def test_with_no_class_in_common_a_test_is_refused(reviews, tmp_path, refused, role):
    table = made_up.write_table(tmp_path / "t.csv", [["text", "mood"], *([f"x {n}", n % 2] for n in range(40))])
    flags = ["--config=custom", f"--data.{role}={table}", "--data.tasks=[mood]"]
    assert "--data.label_map" in refused("test", reviews[0] / "run", *flags, "--out", tmp_path / "refused")
    scores = fit(
        tmp_path / "run", *flags, "--data.label_map={mood: {0: neg, 1: pos}}", command=("test", reviews[0] / "run")
    )
    assert "test/mood/unknown" not in scores


@pytest.mark.parametrize("command", ["fit", "test"])
def test_an_unknown_class_is_an_error_and_is_counted(reviews, tmp_path, command):
    table = made_up.write_table(tmp_path / "t.csv", [["text", "mood"], ["a", "pos"], ["b", "meh"], ["c", "meh"]])
    start, flags = (("fit",), reviews[1]) if command == "fit" else (("test", reviews[0] / "run"), ["--config=custom"])
    scores = fit(tmp_path / "run", *flags, f"--data.test={table}", command=start)
    assert (scores["test/mood/count"], scores["test/mood/unknown"]) == (3, 2)
    assert scores["test/mood/accuracy"] <= 1 / 3


def test_task_weights_count_alike_in_fit_and_test(planted, tmp_path):
    job = [*planted, "--model.task_weights={second: 5}"]
    expected = fit(tmp_path / "run", *job, *BRIEF)["test/score"]
    for name, flags in {"given": job, "stored": planted}.items():
        assert fit(tmp_path / name, *flags, command=("test", tmp_path / "run"))["test/score"] == expected


def test_the_last_steps_are_validated(planted, tmp_path):
    fit(tmp_path, *planted, "--trainer.max_steps=13", "--trainer.limit_train_batches=7", "--report=false")
    rows = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert [row["step"] for row in rows if row["val/score"]] == ["7", "13"]


def test_a_run_keeps_its_features_on_another_kind_of_node(reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    monkeypatch.setenv("QMTL_CACHE", str(tmp_path / "first"))
    job = [*reviews[1], "--data.batch_size=4", SIGNAL]
    expected = fit(tmp_path / "whole", *job)
    interrupt(tmp_path / "run", job, "step", 2)
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    monkeypatch.setenv("QMTL_CACHE", str(tmp_path / "second"))
    assert fit(tmp_path / "run", *job) == expected


def test_every_row_of_a_one_column_table_gets_its_prediction(reviews, tmp_path, capsys):
    (tmp_path / "t.csv").write_text('text\nlove it\n""\ntext\nhate it\nfine\n')
    found, _ = predicted(capsys, reviews[0] / "run", tmp_path / "t.csv")
    assert [(row["id"], "no_input" in row) for row in found] == [(str(number), number == 1) for number in range(5)]


def test_a_row_without_input_is_marked_and_unused_media_are_named(reviews, demo_run, tmp_path, capsys):
    table = made_up.write_table(tmp_path / "t.csv", [["text", "image"], ["", "gone.png"], ["love it", ""]])
    found, said = predicted(capsys, demo_run, table)
    assert ([row.get("no_input") for row in found], "gone.png: missing" in said) == ([True, None], True)
    assert "vision is not used" in predicted(capsys, reviews[0] / "run", table)[1]


def test_settings_without_effect_are_refused_or_named(reviews, tiny, tmp_path, refused, capsys):
    demo = ["fit", "--config=demo", f"--config={tiny}", *BRIEF, "--out", tmp_path / "run"]
    assert "no text to tune" in refused(*demo, "--config=tuned", "--data.modalities=[audio]")
    test = ["test", reviews[0] / "run", *reviews[1][:3]]
    assert "max_tokens" in refused(*test, "--encoders.text.max_tokens=9", "--out", tmp_path / "run")
    fit(tmp_path / "run", "--model.learning_rate=1", command=test)
    assert "No effect on this test: model.learning_rate" in capsys.readouterr().err
    idle = ["model.teacher_share", "model.encoder_learning_rate", "model.network.window", "encoders.vision.frames"]
    assert qmtl("prepare", *reviews[1], *(f"--{name}=1" for name in idle)) == 0
    assert f"No effect on this run: {', '.join(idle)}\n" in capsys.readouterr().err


def test_a_shared_model_names_no_folder_and_takes_its_encoder_anew(reviews, tmp_path, monkeypatch, capsys, refused):
    folder, _ = reviews
    assert not [path for path in (folder / "run/model").iterdir() if bytes(folder) in path.read_bytes()]
    expected, _ = predicted(capsys, folder / "run", "--text=love it")
    monkeypatch.setenv("QMTL_CACHE", str(tmp_path / "elsewhere"))
    assert "--encoders.text.name" in refused("predict", folder / "run", "--text=love it")
    moved = shutil.copytree(folder / "encoder", tmp_path / "moved")
    assert predicted(capsys, folder / "run", "--text=love it", f"--encoders.text.name={moved}")[0] == expected


def test_the_card_calls_calibrated_only_what_is(planted, tmp_path):
    rows = list(csv.reader(planted[3].read_text().splitlines()))
    val = made_up.write_table(tmp_path / "val.csv", [rows[0], *([*row[:5], ""] for row in rows[1:40])])
    fit(tmp_path / "run", *planted, *BRIEF, f"--data.val={val}")
    card = (tmp_path / "run/model/README.md").read_text()
    assert "calibrated on validation data for first." in card
    assert "not known to be calibrated for second." in card


def test_wandb_gets_neither_text_nor_paths_unless_asked(reviews, tmp_path):
    def sent(name, *flags):
        fit(tmp_path / name, *reviews[1], "--wandb.project=p", "--wandb.mode=offline", *flags)
        return b"".join(path.read_bytes() for path in (tmp_path / name / "wandb").rglob("*") if path.is_file())

    private = sent("private")
    assert b"love " not in private and b"hate " not in private
    assert bytes(reviews[0]) not in private
    assert b"love " in sent("asked", "--wandb.text=true")


def test_an_encoder_without_its_tokenizer_is_never_used(reviews, tmp_path, refused):
    half = shutil.copytree(reviews[0] / "encoder", tmp_path / "half", ignore=shutil.ignore_patterns("token*", "vocab*"))
    assert "tokenizer" in refused("fit", *reviews[1], f"--encoders.text.name={half}", "--out", tmp_path / "run")


def test_zeroed_bytes_in_the_cache_change_no_score(reviews, tmp_path, monkeypatch):
    monkeypatch.setenv("QMTL_CACHE", str(tmp_path / "cache"))
    expected = fit(tmp_path / "whole", *reviews[1])
    with max((tmp_path / "cache").rglob("*.arrow"), key=lambda path: path.stat().st_size).open("r+b") as shard:
        shard.seek(-1600, os.SEEK_END)
        shard.write(bytes(512))
    assert fit(tmp_path / "mended", *reviews[1]) == pytest.approx(expected, abs=1e-4)


def test_more_seconds_than_whisper_hears_are_refused(tiny, tmp_path, refused):
    import transformers

    whisper = shutil.copytree(tiny.parent / "audio", tmp_path / "whisper")
    transformers.WhisperFeatureExtractor().save_pretrained(whisper)
    flags = ["--data.modalities=[audio]", f"--encoders.audio.name={whisper}", "--encoders.audio.max_seconds=60"]
    assert "at most 30 s" in refused("prepare", "--download-only", "--config=demo", *flags)
