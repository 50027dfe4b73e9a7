"""The Python interface, as a notebook uses it."""

import logging
import os
import signal
import warnings

import datasets
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from sklearn.metrics import f1_score

import qmtl as package
from qmtl import UserError
from qmtl.models import Classical
from qmtl.training.module import MultitaskModule
from tests.conftest import fit, qmtl
from tests.made_up_labels import mixed_rows, mixed_table, settings
from tests.test_resuming import outcome

ROWS = mixed_rows(150)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return package.fit(**settings(pd.DataFrame(ROWS), out=tmp_path_factory.mktemp("frame")))


def test_a_frame_a_dataset_a_list_and_the_command_line_give_one_result(run, tmp_path):
    for name, table in {"dataset": datasets.Dataset.from_list(ROWS), "list": ROWS}.items():
        assert package.fit(**settings(table, out=tmp_path / name)).metrics == run.metrics
    flags = [*mixed_table(tmp_path / "t.csv", 150), "--data.tasks=[mood, sign]", "--data.kinds={}"]
    fit(tmp_path / "flags", *flags, "--trainer.max_epochs=2", "--report=false")
    assert (tmp_path / "flags/metrics.json").read_bytes() == (run.path / "metrics.json").read_bytes()


def test_a_dataset_dict_keeps_its_splits(tmp_path):
    parts = {"train": ROWS[:90], "validation": ROWS[90:120], "test": ROWS[120:]}
    whole = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()})
    metrics = package.fit(**settings(whole, epochs=1, out=tmp_path)).metrics
    assert metrics["val/mood/count"] == sum(bool(row["mood"]) for row in parts["validation"])


def test_a_run_gives_its_predictions_with_gold_labels_and_its_model(run, tmp_path):
    found = [row for row in package.Run(run.path).predictions("test") if row["mood"]["gold"]]
    assert [row["mood"]["gold"] for row in found] == [ROWS[int(row["id"])]["mood"] for row in found]
    gold, labels = ([row["mood"][key] for row in found] for key in ("gold", "label"))
    assert f1_score(gold, labels, average="weighted") == pytest.approx(run.metrics["test/mood/f1_weighted"])
    predicted = run.model.predict(pd.DataFrame(ROWS))
    assert [predicted[int(row["id"])]["mood"]["label"] for row in found] == labels
    assert np.load(run.path / "predictions/test.npz")["classes/sign"].tolist() == ["down", "up"]
    fresh = mixed_rows(30, seed=1)
    assert package.test(run, data={"test": fresh}, keep_seen=True, out=tmp_path).metrics["test/sign/count"] > 20


class PressCtrlC(pl.Callback):
    step = None

    def on_after_backward(self, trainer, module):
        if trainer.global_step == PressCtrlC.step:
            PressCtrlC.step = None
            signal.raise_signal(signal.SIGINT)


def test_calls_leave_the_process_as_it_was_and_ctrl_c_saves(run, tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        loggers = [logging.getLogger(name) for name in ("", "pytorch_lightning", "lightning_fabric")]
        logs = [(logger.level, list(logger.handlers)) for logger in loggers]
        return handlers, logs, dict(os.environ), list(warnings.filters), torch.get_rng_state().tolist()

    before, job = state(), settings(ROWS, trainer={"callbacks": [PressCtrlC()]}, out=tmp_path)
    PressCtrlC.step = 6
    with pytest.raises(KeyboardInterrupt, match="resumes"):
        package.fit(**job)
    assert (tmp_path / "checkpoints/step-000000007.ckpt").exists()
    assert not package.Run(tmp_path).finished
    assert package.fit(**job).metrics == run.metrics
    with pytest.raises(UserError, match="learning_rat"):
        package.fit(**settings(ROWS, model={"learning_rat": 1}))
    with pytest.raises(UserError, match="name the columns that hold labels"):
        package.fit(data=pd.DataFrame(ROWS))
    assert state() == before


def test_compare_pairs_the_items_that_runs_share(run, tmp_path, capsys):
    tested = sorted(int(row["id"]) for row in run.predictions())
    kept = [ROWS[row] | {"id": str(row)} for row in range(150) if row // 3 in {row // 3 for row in tested[:12]}]
    other = package.fit(**settings(ROWS, model={"network": Classical(), "learning_rate": 0}, out=tmp_path / "other"))
    part = package.test(other, data={"test": kept}, keep_seen=True, out=tmp_path / "part")
    whole, shared = (package.compare(run, second).differences[0] for second in (other, part))
    assert whole.difference == pytest.approx(
        run.metrics["test/mood/f1_weighted"] - other.metrics["test/mood/f1_weighted"]
    )
    assert whole.low < whole.difference < whole.high
    assert (shared.items, shared.other_value) == (
        part.metrics["test/mood/count"],
        part.metrics["test/mood/f1_weighted"],
    )
    assert qmtl("compare", run.path, run.path, "--csv", tmp_path / "gaps.csv") == 0
    assert "+0.0 [+0.0, +0.0]" in capsys.readouterr().out
    assert (pd.read_csv(tmp_path / "gaps.csv")["difference"] == 0).all()


def test_a_study_returns_its_numbers(tmp_path):
    job = settings(ROWS, epochs=1, out=tmp_path)
    results = package.study(seeds=1, grid={"model.learning_rate": [0, 0.02]}, baselines=["majority"], **job)
    found = package.Run(tmp_path / "runs/QPM-seed0")
    assert found.settings["model"]["learning_rate"] == 0.02
    assert results.samples["QPM"]["sign/accuracy"].mean == pytest.approx(found.metrics["test/sign/accuracy"])
    assert "Only" in repr(results)


def only_mood(output, batch):
    return torch.nn.functional.cross_entropy(output.logits["mood"], batch.labels["mood"])


class Doubled(MultitaskModule):
    def __init__(self, factor: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def loss(self, output, batch):
        return self.factor * super().loss(output, batch)


def first_loss(folder):
    return pd.read_csv(folder / "metrics.csv")["train/loss"][0]


def test_a_loss_or_a_module_of_ones_own(tmp_path):
    job = [*mixed_table(tmp_path / "t.csv", 60), "--data.tasks=[mood, sign]", "--data.kinds={}", "--report=false"]
    job += ["--trainer.max_steps=1", "--trainer.log_every_n_steps=1"]
    fit(tmp_path / "plain", *job)
    fit(tmp_path / "doubled", *job, "--model=tests.test_api.Doubled", "--model.factor=2")
    fit(tmp_path / "again", "--config", tmp_path / "doubled/config.yaml")
    assert first_loss(tmp_path / "again") == first_loss(tmp_path / "doubled") == 2 * first_loss(tmp_path / "plain")
    fit(tmp_path / "named", *job, "--model.objective=tests.test_api.only_mood")
    brief = {"max_steps": 1, "log_every_n_steps": 1}
    own = {"objective": lambda *given: only_mood(*given), "class_path": Doubled, "factor": 2}
    package.fit(**settings(mixed_rows(60), model=own, trainer=brief, out=tmp_path / "given"))
    assert first_loss(tmp_path / "given") == 2 * first_loss(tmp_path / "named") < first_loss(tmp_path / "plain")


def test_a_finished_run_is_extended_as_if_it_had_never_stopped(tmp_path, refused):
    job = [*mixed_table(tmp_path / "t.csv", 90), "--report=false"]
    fit(tmp_path / "long", *job, "--trainer.max_epochs=3")
    fit(tmp_path / "short", *job, "--trainer.max_epochs=1")
    before, extend = outcome(tmp_path / "short"), f"--extend={tmp_path / 'short'}"
    fit(tmp_path / "extended", extend, "--trainer.max_epochs=3")
    assert (outcome(tmp_path / "extended"), outcome(tmp_path / "short")) == (outcome(tmp_path / "long"), before)
    assert "higher limit" in refused("fit", extend, "--out", tmp_path / "same")
    assert "model.averaging" in refused("fit", extend, "--model.averaging=0", "--out", tmp_path / "same")


def test_lightnings_loggers_limits_and_dry_run(tmp_path, refused, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = [*mixed_table(tmp_path / "t.csv", 90), "--report=false"]
    logger = ["--trainer.logger=TensorBoardLogger", f"--trainer.logger.save_dir={tmp_path}"]
    metrics = fit(
        tmp_path / "timed",
        *job,
        *logger,
        "--trainer.max_time=00:00:00:01",
        "--trainer.max_epochs=-1",
        "--early_stopping.patience=9999",
    )
    events = EventAccumulator(str(tmp_path / "lightning_logs/version_0")).Reload()
    assert max(event.value for event in events.Scalars("val/score")) == pytest.approx(metrics["val/score"])
    assert qmtl("fit", *job, "--trainer.fast_dev_run=true", "--out", tmp_path / "dry") == 0
    assert not (tmp_path / "dry").exists()
    assert "resuming inexact" in refused("fit", *job, "--trainer.overfit_batches=1")
    assert qmtl("fit", "--help") == 0
    listed = capsys.readouterr().out
    assert "--trainer.max_time" in listed
    assert not {"fsdp", "deepspeed", "overfit_batches"} & set(listed.lower().replace("trainer.", " ").split())
