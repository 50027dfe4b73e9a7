"""Recording a step's forward and backward passes as a CUDA graph, and replaying it.

A small step is thousands of kernels, and Python takes longer to launch each than a GPU takes to run it. A recording
has fixed shapes, so a batch is padded to one of a few. The padding depends on the batch alone, and a replay computes
what a plain step does, so it makes no difference to a run which of its steps were replayed.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qmtl.data.batch import Batch, send, with_tensors
from qmtl.encoders.attention import rounded
from qmtl.models import QPM, Classical
from qmtl.models.model import Model

# Larger steps keep a GPU busy by themselves, and a recording would hold their memory a second time.
_MOST_TURNS = 1024
_MOST_WORK = 2**39  # tokens times the encoder's weights


def can_replay(model: Model, device: torch.device) -> bool:
    """These networks give each turn the same arithmetic, whatever its conversation's length."""
    plain_encoder = model.tuned.keys() <= {"text"} and not (model.text and model.text.tuning.checkpointing)
    return device.type == "cuda" and type(model.spec.network) in (QPM, Classical) and plain_encoder


class _Loss(nn.Module):
    def __init__(self, model: Model, objective: Any) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> Tensor:
        output = self.model(batch)
        with torch.autocast(batch.position.device.type, enabled=False):
            return self.objective(output, batch)


class Replays:
    """A step of a new shape runs plainly. The next of that shape is recorded, and the rest replay it."""

    def __init__(self, model: Model, objective: Any) -> None:
        self.plainly, self.text = _Loss(model, objective), model.text
        self.parameters = dict(self.plainly.named_parameters())
        self.trained = {name: value for name, value in self.parameters.items() if value.requires_grad}
        self.gradients = list(map(torch.empty_like, self.trained.values()))
        device = self.gradients[0].device
        self.value = torch.zeros((), device=device)
        self.missing = {task.name: send(torch.from_numpy(task.encode([None])), device) for task in model.spec.tasks}
        self.most_tokens = _MOST_WORK // sum(value.numel() for value in self.parameters.values())
        self.met: set[Hashable] = set()
        self.recordings: dict[Hashable, tuple[list[Tensor], Callable[[], None]]] = {}
        self.recorder = Recorder(device)

    def shaped(self, batch: Batch) -> Batch | None:
        """The batch as tensors alone, with unlabelled lone turns after its own. None if it is too large."""
        if (turns := rounded(len(batch), 1, 32)) > _MOST_TURNS:
            return None
        inputs = {}
        if self.text and "text" in batch.inputs:
            held, *others = self.text.windowing.passes(batch.inputs["text"], self.most_tokens)
            if others:
                return None
            inputs["text"] = self.text.packed(held, turns, coarse=True)
        bare = replace(batch, offsets=batch.offsets[:0], labels={}, sequences={}, inputs={})
        if not (more := turns - len(batch)):
            return replace(bare, labels=batch.labels, inputs=inputs)
        labels = {
            name: torch.cat([own, self.missing[name].expand(more, *own.shape[1:])])
            for name, own in batch.labels.items()
        }
        padded = with_tensors(bare, lambda own: nn.functional.pad(own, (0, 0) * (own.ndim - 1) + (0, more)))
        return replace(padded, offsets=bare.offsets, labels=labels, inputs=inputs)

    def loss(self, shaped: Batch) -> Tensor:
        """A replayed loss does not require gradients: they are ready for `hand_over_gradients`."""
        given = _tensors(shaped)
        key = self.plainly.model.training, *(value.shape for value in given)
        # A callback may freeze or thaw a part.
        same = all(value.requires_grad == (name in self.trained) for name, value in self.parameters.items())
        if same and key in self.met and key not in self.recordings:
            held = with_tensors(shaped, torch.clone)
            if replay := self.recorder.record(partial(self._step, held)):
                self.recordings[key] = _tensors(held), replay
        self.met.add(key)
        if not same or key not in self.recordings:
            return self.plainly(shaped)
        places, replay = self.recordings[key]
        torch._foreach_copy_(places, given)
        replay()
        return self.value

    def hand_over_gradients(self) -> None:
        for parameter, gradient in zip(self.trained.values(), self.gradients, strict=True):
            parameter.grad = gradient

    def _step(self, held: Batch) -> None:
        # New leaves, since autograd ties a parameter to the stream that first used it. A new batch has nothing cached.
        leaves = {name: value.detach().requires_grad_() for name, value in self.trained.items()}
        loss = torch.func.functional_call(self.plainly, leaves, with_tensors(held, Tensor.detach))
        with torch.autocast(loss.device.type, enabled=False):
            found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        torch._foreach_copy_([self.value, *self.gradients], [loss.detach(), *found])


class Recorder:
    """Its recordings share their working memory, so each must leave its results outside it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.possible: bool | None = None

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        if self.possible is None:
            self.possible = self._never_waits(step)
        if not self.possible:
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            step()
        return graph.replay

    def _never_waits(self, step: Callable[[], None]) -> bool:
        """An encoder that reads values back, as a mixture of experts does, cannot be recorded."""
        torch.cuda.synchronize(self.device)
        with torch.random.fork_rng([self.device]), torch.cuda.stream(self.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            except RuntimeError:
                return False
            finally:
                torch.cuda.set_sync_debug_mode("default")
                self.stream.synchronize()
        return True


def _tensors(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    with_tensors(batch, lambda value: found.append(value) or value)  # type: ignore[func-returns-value]
    return found
