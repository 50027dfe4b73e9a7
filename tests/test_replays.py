"""Recorded steps, with a stand-in for CUDA's graphs that runs the step again on the tensors that it was given."""

from itertools import islice

import numpy as np
import pytest
import torch

from qmtl.training import replays
from tests import made_up
from tests.conftest import fit, set_up

NO_DROPOUT = ["--model.network.dropout=0", "--trainer.precision=32-true"]


class StandIn:
    replayed = 0

    def __init__(self, device):
        pass

    def record(self, step):
        def replay():
            StandIn.replayed += 1
            step()

        return replay


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(replays, "Recorder", StandIn)
    monkeypatch.setattr(StandIn, "replayed", 0)


def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(
        "qmtl.training.module.can_replay", lambda model, _: replays.can_replay(model, torch.device("cuda"))
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["--config=qpm", "--model.network.lookahead=1", "--model.incompatibility_weight=0.5"],
        ["--config=classical"],
        ["--config=tuned"],
        ["--config=tuned", "--encoders.tuning.method=full"],
    ],
)
def test_a_replay_has_the_plain_steps_loss_and_gradients(tiny, flags):
    job = set_up("--config=demo", f"--config={tiny}", "--data.batch_size=3", *flags)
    module = job.module.eval()
    steps = replays.Replays(module.model, module.objective)
    for value in steps.trained.values():
        value.data += 0.02 * torch.randn_like(value)
    for batch in islice(job.data.train_dataloader(), 5):
        expected = module.objective(module.model(batch), batch)
        gradients = torch.autograd.grad(expected, list(steps.trained.values()))
        torch.testing.assert_close(found := steps.loss(steps.shaped(batch)), expected)
        if not found.requires_grad:
            torch.testing.assert_close(steps.gradients, list(gradients), atol=1e-4, rtol=1e-3)
    assert StandIn.replayed >= 2


def test_a_run_learns_the_same_with_replays(planted, tmp_path, monkeypatch):
    job = [*planted, *NO_DROPOUT, "--trainer.max_epochs=2"]
    plain = fit(tmp_path / "plain", *job)
    as_on_a_gpu(monkeypatch)
    assert fit(tmp_path / "replayed", *job)["val/nll"] == pytest.approx(plain["val/nll"], rel=1e-4)
    assert StandIn.replayed > 0


@pytest.mark.parametrize("flag", ["--config=qmnn", "--trainer.accumulate_grad_batches=2"])
def test_other_steps_are_not_replayed(planted, tmp_path, monkeypatch, flag):
    as_on_a_gpu(monkeypatch)
    fit(tmp_path, *planted, flag, "--trainer.max_epochs=1")
    assert StandIn.replayed == 0


def test_a_part_that_is_frozen_midway_gets_no_gradient(planted):
    job = set_up(*planted)
    steps = replays.Replays(job.module.model, job.module.objective)
    shaped = steps.shaped(next(iter(job.data.train_dataloader())))
    assert [steps.loss(shaped).requires_grad for _ in range(2)] == [True, False]
    heads = job.module.model.network.heads.requires_grad_(False)
    steps.loss(shaped).backward()
    assert all(value.grad is None for value in heads.parameters())


def test_dialogues_come_in_few_shapes(tiny, tmp_path):
    data = made_up.meld(tmp_path, (600, 2, 2), lengths=(1, 19))
    job = set_up("--config=meld-tuned", f"--config={tiny}", f"--data.root={data}")
    steps = replays.Replays(job.module.model, job.module.objective)
    shapes = [str([part.shape for part in replays._tensors(steps.shaped(b))]) for b in job.data.train_dataloader()]
    assert len(np.unique(shapes)) <= len(shapes) / 4
