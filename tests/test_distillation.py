import csv

import numpy as np
import pytest
import torch

from qmtl.models import Output
from qmtl.saving.format import SavedModel
from qmtl.training import distillation
from qmtl.training.objective import Objective
from tests import made_up
from tests.conftest import fit, set_up

QUICK = ["--trainer.max_epochs=8", "--model.learning_rate=0.02", "--model.network.dropout=0", "--report=false"]


@pytest.fixture(scope="module")
def teacher(planted, tmp_path_factory):
    fit(out := tmp_path_factory.mktemp("teacher"), *planted, *QUICK)
    return out


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_and_its_gradient_equal_a_float64_reference(planted, seed):
    job, random = set_up(*planted, "--data.tasks=[second]"), np.random.default_rng(seed)
    train = job.data.encoded["train"]
    taught = random.normal(0, 3, (len(train.split.turns), 3)).astype(np.float32)
    objective = Objective(job.corpus, job.corpus.tasks, taught={"second": taught}, teacher_share=0.6)
    batch = train.batch(random.permutation(len(train.split))[:20])
    logits = torch.from_numpy(random.normal(size=(len(batch), 3))).requires_grad_()

    known = batch.labels["second"] >= 0
    entropy, targets = torch.nn.functional.cross_entropy, (torch.from_numpy(taught).double() / 2).softmax(-1)
    expected = 0.4 * entropy(logits, batch.labels["second"]) + 2.4 * entropy(
        logits[known] / 2, targets[batch.rows[known]]
    )
    found = objective(Output({"second": logits.float()}), batch).double()
    for ours, theirs in ((found, expected), [torch.autograd.grad(loss, logits) for loss in (found, expected)]):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_a_student_follows_its_teacher_and_not_wrong_labels(planted, teacher, tmp_path, monkeypatch):
    with planted[3].open() as file:
        rows = [[*row[:4], {"a": "b", "b": "a"}.get(row[4], row[4]), row[5]] for row in csv.reader(file)]
    student = [*planted, *QUICK, f"--model.teacher={teacher}", f"--data.val={planted[3]}", "--keep_seen=true"]
    student.append(f"--data.train={made_up.write_table(tmp_path / 'flipped.csv', rows)}")
    assert fit(tmp_path / "taught", *student, "--model.teacher_share=1")["val/first/accuracy"] > 0.8
    monkeypatch.delattr(distillation, "_predict")  # its answers are cached now
    assert fit(tmp_path / "alone", *student, "--model.teacher_share=0")["val/first/accuracy"] < 0.6


def test_what_the_teacher_trained_on_counts_as_seen(tiny, tmp_path):
    data = ["--config=mustard", f"--config={tiny}", f"--data.root={made_up.mustard(tmp_path / 'data')}"]
    data += ["--trainer.max_steps=1", "--report=false"]
    fit(tmp_path / "teacher", *data, "--config=tuned", "--data.fold=1")
    scores = fit(tmp_path / "student", *data, f"--model.teacher={tmp_path / 'teacher'}")
    assert scores["test/sarcasm/left_out"] > 0
    assert set(SavedModel.read(tmp_path / "student").seen) == {"mustard/fold-0", "mustard/fold-1"}


def test_a_teacher_must_exist_and_know_every_class(teacher, tiny, refused):
    assert "model.teacher must be trained first" in refused("prepare", "--config=meld-distilled")
    message = refused("prepare", "--config=demo", f"--config={tiny}", f"--model.teacher={teacher}")
    assert "model.teacher has no sentiment class negative, neutral, positive" in message
