import csv
from itertools import chain

import numpy as np
import pytest
import torch

from data_modules import MELD
from qmtl.data.sampling import TrainingBatches
from qmtl.errors import UserError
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


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_loss_and_its_gradient_equal_a_float64_reference(planted, seed, everywhere):
    job, random = set_up(*planted, "--data.tasks=[second]"), np.random.default_rng(seed)
    train = job.data.encoded["train"]
    taught = random.normal(0, 3, (len(train.split.turns), 3)).astype(np.float32)
    settings = {"taught": {"second": taught}, "teacher_share": 0.6, "teach_unlabelled": everywhere}
    objective = Objective(job.corpus, job.corpus.tasks, **settings)
    batch = train.batch(random.permutation(len(train.split))[:20])
    logits = torch.from_numpy(random.normal(size=(len(batch), 3))).requires_grad_()

    known = batch.labels["second"] >= 0
    assert not known.all()
    chosen, entropy = known | everywhere, torch.nn.functional.cross_entropy
    targets = (torch.from_numpy(taught).double() / 2).softmax(-1)[batch.rows]
    expected = 0.4 * entropy(logits, batch.labels["second"]) + 2.4 * entropy(logits[chosen] / 2, targets[chosen])
    found = objective(Output({"second": logits.float()}), batch).double()
    for ours, theirs in ((found, expected), [torch.autograd.grad(loss, logits) for loss in (found, expected)]):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_a_steps_loss_is_the_same_on_more_ranks_than_it_has_conversations(planted, teacher):
    job = set_up(*planted, f"--model.teacher={teacher}")
    module, train = job.module.eval(), job.data.encoded["train"]

    def total(ranks):
        shares = (TrainingBatches(train, lambda: np.arange(3), 3, range(1), rank, ranks) for rank in range(ranks))
        return sum(module.loss(module.model(batch), batch).item() for batch in chain(*shares))

    assert total(5) == pytest.approx(total(1), rel=1e-5)


def test_several_teachers_teach_their_mean(planted, teacher, tmp_path):
    fit(tmp_path, *planted, "--trainer.max_steps=2")
    one, other, both = (
        set_up(*planted, f"--model.teacher={named}") for named in (teacher, tmp_path, f"[{teacher}, {tmp_path}]")
    )
    first, second, mean = (job.module.objective.losses["first"].taught for job in (one, other, both))
    torch.testing.assert_close(mean, (first + second) / 2)
    assert not torch.allclose(first, second, atol=0.1)
    assert {one.identities["teacher"], other.identities["teacher"]} < set(both.identities.values())


def test_a_student_learns_from_conversations_that_have_no_label(planted, teacher, tmp_path):
    with planted[3].open() as file:
        rows = [row if number < 9 else [*row[:4], "", ""] for number, row in enumerate(csv.reader(file))]
    student = [*planted, *QUICK, f"--model.teacher={teacher}", f"--data.val={planted[3]}", "--keep_seen=true"]
    student.append(f"--data.train={made_up.write_table(tmp_path / 'few.csv', rows)}")
    taught, alone = (fit(tmp_path / flag, *student, f"--model.teach_unlabelled={flag}") for flag in ("true", "false"))
    assert taught["val/score"] > alone["val/score"] + 0.1


def test_melds_transcripts_leave_out_what_it_holds_out(tmp_path):
    root = made_up.meld(tmp_path, texts={"dev": ["Oh."], "test": ["Who moved my green chair again?"]})
    scenes = {
        (1, 1): ["Oh."] * 14,
        (1, 2): ["Not me.", "who moved my GREEN chair, again"],
        (2, 1): ["This episode is for validation."],
        (3, 1): ["And this one for testing."],
    }
    lines = [[text, "Ross Lake", 1, *place, n] for place, texts in scenes.items() for n, text in enumerate(texts)]
    lines.append(["[A door opens.]", "Scene Directions", 1, 1, 1, 14])
    header = ["text", "speaker", "season", "episode", "scene", "utterance"]
    data = MELD(str(root), transcripts=str(made_up.write_table(tmp_path / "lines.csv", [header, *lines])))
    added = data.read("train")[len(MELD(str(root)).read("train")) :]
    assert [[(turn.text, turn.speaker, dict(turn.labels)) for turn in turns] for turns in added] == [
        [("Oh.", "Ross", {})] * 7
    ] * 2
    assert data.read("test") == MELD(str(root)).read("test")
    made_up.write_table(tmp_path / "lines.csv", [header, *lines[:2], lines[0]])
    with pytest.raises(UserError, match=r"lines\.csv, row 4: utterance 0 of its scene appears twice"):
        data.read("train")
    with pytest.raises(UserError, match=r"absent\.csv is not a file.*EmilHvitfeldt/friends"):
        MELD(str(root), transcripts="absent.csv").read("train")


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
