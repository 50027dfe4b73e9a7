import csv
import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn import metrics as sk

import qmtl as package
from data_modules import Custom
from qmtl import files
from qmtl.data.sampling import share_out
from qmtl.recipes import shipped_recipes
from qmtl.training.module import MultitaskModule
from tests import made_up
from tests.conftest import fit, qmtl, set_up, start

NETWORKS = [name for name, path in shipped_recipes().items() if path.parent.name in ("model", "ablation")]


def history(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


def demo_table():
    return next(files.cache_folder().glob("data/demo-*/demo.csv"))


def test_the_run_folder(demo_run):
    expected = {"config.yaml", "metrics.json", "metrics.csv", "report.html", "checkpoints", "model", "run.json"}
    assert expected <= {path.name for path in demo_run.iterdir()}
    assert {path.name for path in (demo_run / "model").iterdir()} == {"config.json", "model.safetensors", "README.md"}
    metrics = json.loads((demo_run / "metrics.json").read_text())
    for split in ("train", "val", "test"):
        logged = {
            key for row in history(demo_run) for key, value in row.items() if value and key.startswith(f"{split}/qre/")
        }
        assert len(logged) == 6
    best = max(float(row["val/score"]) for row in history(demo_run) if row["val/score"])
    assert metrics["val/score"] == best


@pytest.mark.parametrize("recipe", NETWORKS)
def test_every_network_fits_saves_loads_and_predicts(recipe, tiny, tmp_path):
    tasks = ["--data.tasks", "[sarcasm]"] if recipe == "decision-fusion" else []
    arguments = ["--config", "demo", "--config", tiny, "--config", recipe, *tasks, "--trainer.max_epochs", "1"]
    fit(tmp_path, *arguments)
    predicted = {row["id"]: row["sarcasm"] for row in package.load(tmp_path).stream(demo_table())}
    scored = package.Run(tmp_path).predictions("test")
    assert len(scored)
    for row in scored:
        assert predicted[row["id"]]["probabilities"] == pytest.approx(row["sarcasm"]["probabilities"], abs=1e-4)
        assert predicted[row["id"]]["label"] == row["sarcasm"]["label"]


def test_a_network_that_cannot_apply_says_so_before_training(tiny, tmp_path, refused):
    command = ["fit", "--config", "demo", "--config", tiny, "--out", tmp_path / "run"]
    assert "2 or more modalities" in refused(*command, "--config", "efnn", "--data.modalities", "[text]")
    assert "two classes" in refused(*command, "--config", "decision-fusion")
    assert not (tmp_path / "run").exists()


def test_it_learns_and_scores_as_scikit_learn_does(planted, tmp_path):
    arguments = [*planted, "--model.network.dropout", 0, "--model.learning_rate", 0.02, "--early_stopping.patience", 3]
    metrics = fit(tmp_path, *arguments)
    assert metrics["test/first/accuracy"] > 0.8
    assert int(history(tmp_path)[-2]["epoch"]) + 1 == metrics["best_epoch"] + 3
    for part in package.Run(tmp_path).stored("test").parts:
        expected = {
            f"f1_{average}": sk.f1_score(part.targets, part.decisions, average=average)
            for average in ("weighted", "macro")
        }
        expected["accuracy"] = sk.accuracy_score(part.targets, part.decisions)
        expected["nll"] = sk.log_loss(part.targets, np.exp(part.values), labels=range(len(part.task.classes)))
        assert {key: metrics[f"test/{part.name}/{key}"] for key in expected} == pytest.approx(expected)


def test_the_seed_and_config_yaml_reproduce_a_run(planted, tmp_path):
    first = fit(tmp_path / "first", *planted, "--trainer.max_epochs", 2)
    assert fit(tmp_path / "again", "--config", tmp_path / "first" / "config.yaml") == first
    assert fit(tmp_path / "other", *planted, "--trainer.max_epochs", 2, "--seed_everything", 1) != first


def test_a_finished_run_is_never_overwritten(planted, tmp_path, refused):
    fit(tmp_path, *planted, "--trainer.max_epochs", 1)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    fit(tmp_path, *planted, "--trainer.max_epochs", 1)
    assert "trainer.max_epochs was 1 and is now 2" in refused(
        "fit", *planted, "--trainer.max_epochs", 2, "--out", tmp_path
    )
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written
    (tmp_path / "run.json").unlink()
    assert "not a qmtl run's" in refused("fit", *planted, "--out", tmp_path)


def test_with_test_false_the_test_split_is_unread(tiny, tmp_path):
    (made_up.meld(tmp_path) / "MELD.Raw" / "test_sent_emo.csv").unlink()
    metrics = fit(
        tmp_path / "run",
        "--config",
        "meld",
        "--config",
        tiny,
        "--data.root",
        tmp_path,
        "--test",
        "false",
        "--trainer.max_epochs",
        1,
    )
    assert not [key for key in metrics if key.startswith("test/")]


def test_the_loss_is_the_weighted_cross_entropy(planted):
    settings = [
        "--model.task_weights",
        "{second: 3}",
        "--model.class_weights",
        "{first: {A: 5}}",
        "--model.label_smoothing",
        "0",
    ]
    job = set_up(*planted, *settings, "--model.joint=false")
    batch = job.data.encoded["train"].batch(np.arange(20))
    logits = {"first": torch.randn(len(batch), 2), "second": torch.randn(len(batch), 3)}
    entropy = torch.nn.functional.cross_entropy
    expected = entropy(logits["first"], batch.labels["first"], torch.tensor([5.0, 1])) + 3 * entropy(
        logits["second"], batch.labels["second"]
    )
    torch.testing.assert_close(job.module.objective(package.models.Output(logits), batch), expected)


def test_incompatibility_can_be_penalised_or_rewarded(planted, tmp_path):
    found = [
        fit(tmp_path / str(weight), *planted, "--trainer.max_epochs", 2, f"--model.incompatibility_weight={weight}")[
            "val/qre/first_to_second"
        ]
        for weight in (5, 0, -5)
    ]
    assert found == sorted(set(found))


def test_features_too_large_to_hold_give_the_same_run(planted, tmp_path, monkeypatch):
    held = fit(tmp_path / "held", *planted, "--trainer.max_epochs", 2)
    monkeypatch.setattr("qmtl.data.batch._RESIDENT_BYTES", 0)
    assert fit(tmp_path / "mapped", *planted, "--trainer.max_epochs", 2) == held


@pytest.mark.parametrize("recipe", ["qpm", "classical", "tuned"])
def test_a_step_never_waits_for_its_device(recipe, tiny, monkeypatch):
    """A meta tensor has no values, so whatever would read one back from a GPU fails here."""
    job = set_up("--config=demo", f"--config={tiny}", f"--config={recipe}")
    module, batch = job.module.to("meta"), next(iter(job.data.train_dataloader())).to("meta")
    with pytest.raises(RuntimeError, match="meta"):
        batch.position.max().item()
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it has no meta form
    module.objective(module.model(batch), batch).backward()
    assert all(parameter.grad.is_meta for parameter in module.model.network.heads.parameters())


def test_work_is_shared_out_evenly():
    costs = np.random.default_rng(0).integers(1, 25, 32)
    shares = share_out(np.arange(32), costs, 4)
    assert sorted(np.concatenate(shares)) == list(range(32))
    assert np.ptp([costs[share].sum() for share in shares]) <= 3


@pytest.mark.filterwarnings("ignore")
def test_a_plain_trainer_works(planted, tmp_path):
    data, module = Custom(str(planted[3]), features=["x", "y"], tasks=["first", "second"]), MultitaskModule()
    stopping = pl.callbacks.EarlyStopping("val/score", mode="max")
    trainer = pl.Trainer(max_epochs=2, default_root_dir=tmp_path, callbacks=[stopping], accelerator="cpu")
    trainer.fit(module, datamodule=data)
    (scores,) = trainer.test(module, datamodule=data)
    assert scores["test/first/count"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "nope"], "neither a file nor a recipe"),
        (["--model.learning_rat", "1"], "learning_rat"),
        (["--model.network.state_dim", "0"], "state_dim is 0"),
        (["--model.network.state_dim", "4000"], "over the limit"),
        (["--data.tasks", "[third]"], "no column named third"),
        (["--model.task_weights", "{third: 1}"], "weights are given for third"),
        (["--trainer.precision", "bf16-true"], "bf16-mixed"),
        (["--trainer.devices", "0"], "trainer's settings"),
        (["--model.label_smoothing", "2"], "from 0 to 1"),
        (["--data.tasks", "first"], "'[a, b]'"),
        (["--model.network.state_dim", "x"], "error: model.network.state_dim: Expected type: int. Got value: x"),
        (["--trainer.callbacks+=nope.Own"], "error: trainer.callbacks: No module named 'nope'"),
        (["--data.batchsize", "3"], "error: data: Option 'batchsize' is not accepted"),
        (["--trainer.num_nodes", "2"], "qmtl submit"),
        (["--early_stopping.monitor", "test/score"], "chosen on a val/ score"),
    ],
)
def test_a_mistake_gets_one_line(planted, tmp_path, refused, arguments, message):
    assert message in refused("fit", *planted, *arguments, "--out", tmp_path)


def test_users_text_stays_text_in_the_report_and_the_log(tiny, tmp_path):
    rows = [
        ["text", "speaker", "=task"],
        *([f"<script>alert({n})</script>", "<b>", ("<i>", "=1+1")[n % 3 > 0]] for n in range(40)),
    ]
    table = made_up.write_table(tmp_path / "t.csv", rows)
    fit(
        tmp_path / "run",
        "--config",
        "custom",
        "--config",
        tiny,
        "--data.train",
        table,
        "--data.tasks",
        "['=task']",
        "--report=true",
        "--trainer.max_epochs",
        1,
    )
    page = (tmp_path / "run" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<i>|https?:", page)
    assert r"\<i\>" in (tmp_path / "run" / "model" / "README.md").read_text()


def test_help_and_list_import_nothing_heavy(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    out, imports = start("--help").communicate()
    assert "finetune" in out
    assert "torch" not in imports and "numpy" not in imports
    assert qmtl("list") == 0
    assert {"demo", "meld", "meld-tuned", "mustard", "memotion", "joint", "custom"} <= set(
        capsys.readouterr().out.split()
    )
