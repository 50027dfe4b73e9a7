"""The blocks that networks are assembled from. Parameters are real tensors: complex ones break too many tools."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.data.schema import Task

SPEAKERS = 10  # slots


class Named[Block: nn.Module](nn.Module):
    """A block for each task or modality, under a user's name for it. Fine-tuning matches blocks by that name."""

    def __init__(self, blocks: Mapping[str, Block]) -> None:
        super().__init__()
        self.blocks = dict(blocks)
        for name, block in blocks.items():
            self.add_module(self.slot(name), block)

    @staticmethod
    def slot(name: str) -> str:
        return "for_" + name.replace(".", "%2E")  # torch forbids dots, and names such as "type"

    def __getitem__(self, name: str) -> Block:
        return self.blocks[name]

    def __iter__(self) -> Iterator[tuple[str, Block]]:
        return iter(self.blocks.items())


class Amplitudes(nn.Module):
    """Free complex numbers. With `phase` off they are real."""

    def __init__(self, values: Tensor, phase: bool = True) -> None:
        super().__init__()
        self.parts = nn.Parameter(torch.view_as_real(values + 0j)[..., : 1 + phase].clone())

    def forward(self) -> Tensor:
        return as_complex(self.parts)


class ComplexEmbedding(nn.Module):
    """Features to amplitudes r exp(i theta), not yet normalised.

    The map is linear, so the embedding of a turn's mean feature is the superposition of its tokens' embeddings.
    """

    def __init__(self, width: int, dim: int, phase: bool = True) -> None:
        super().__init__()
        self.dim = dim
        self.linear = nn.Linear(width, dim * (1 + phase))

    def forward(self, features: Tensor) -> Tensor:
        return as_complex(self.linear(features).unflatten(-1, (self.dim, -1)))


class Unitary(nn.Module):
    """A learned unitary, which starts as the identity. With `phase` off it is a rotation."""

    def __init__(self, dim: int, phase: bool = True) -> None:
        super().__init__()
        self.phase = phase
        self.generator = nn.Parameter(torch.zeros(dim, dim))

    def forward(self) -> Tensor:
        generator = self.generator if self.phase else self.generator - self.generator.mT
        # Adam moves every entry about as far. This keeps the angle of a step the same at any dimension.
        return quantum.unitary(generator * len(generator) ** -0.5)


class Window(nn.Module):
    """The turns that serve as context, each weighted by its distance and by whether it has the same speaker."""

    lags: Tensor

    def __init__(self, past: int, future: int = 0) -> None:
        super().__init__()
        lags = [*range(1, past + 1), *range(-future, 0)]
        self.blind = not lags  # one slot is left, which is always empty
        self.register_buffer("lags", torch.tensor(lags or [0]), persistent=False)
        self.by_lag = nn.Parameter(torch.zeros(len(self.lags)))
        self.same_speaker = nn.Parameter(torch.zeros(()))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each slot's turn, whether it exists, and its weight. All are (turns, slots)."""
        turns, exists = batch.neighbours(self.lags)
        exists = exists & (not self.blind)
        same = exists & (batch.speaker[turns] == batch.speaker[:, None]) & (batch.speaker[:, None] >= 0)
        return turns, exists, (self.by_lag + self.same_speaker * same).softmax(-1)


def gather_context(values: Tensor, empty: Tensor, turns: Tensor, usable: Tensor) -> Tensor:
    """`values` of each slot's turn, (turns, slots, ...), and `empty` where the slot is not usable."""
    index = torch.where(usable, turns, len(values))
    return torch.cat([values, empty[None]]).index_select(0, index.flatten()).unflatten(0, index.shape)


class Head(nn.Module):
    """A readout to one task's outputs. Fine-tuning matches the rows of `classes` by class name."""

    def __init__(self, width: int, task: Task, hidden: int = 0) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(width, hidden), nn.GELU()) if hidden else None
        self.classes = nn.Linear(hidden or width, task.width)
        self.classes.bias.data += torch.tensor(task.starting_outputs())

    def forward(self, readout: Tensor) -> Tensor:
        return self.classes(readout if self.hidden is None else self.hidden(readout))


class Heads(Named[Head]):
    def __init__(self, width: int, tasks: Sequence[Task], hidden: int = 0) -> None:
        super().__init__({task.name: Head(width, task, hidden) for task in tasks})

    def forward(self, readouts: Tensor) -> dict[str, Tensor]:
        """From one readout (turns, width), or one for each task (turns, tasks, width)."""
        own = readouts.unbind(1) if readouts.ndim == 3 else [readouts] * len(self.blocks)
        return {name: head(readout) for (name, head), readout in zip(self, own, strict=True)}


class Observable(nn.Module):
    """A regression as an observable: its expectation value, and the logarithm of its standard deviation, scaled."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.eigenvalues = nn.Parameter(torch.randn(dim) / (3 * dim) ** 0.5)
        self.offsets = nn.Parameter(torch.zeros(2))

    def spectrum(self) -> Tensor:
        # Probabilities are about 1 / d, so this makes a step move the expectation as far as it moves a head's logits.
        return (self.eigenvalues - self.eigenvalues.mean()) * (len(self.eigenvalues) / 2) + self.offsets[0]

    def forward(self, outcomes: Tensor) -> Tensor:
        expectation, variance = quantum.moments(outcomes, self.spectrum())
        return torch.stack(
            [expectation, (variance / len(self.eigenvalues) * 12 + 1e-6).log() / 2 + self.offsets[1]], -1
        )


class Imprint(nn.Module):
    """What learning a task's class does to the state that the next task reads: at first, nothing."""

    GAIN = 8  # a class must reshape the state within the few hundred steps that small data gives

    def __init__(self, task: Task, dim: int) -> None:
        super().__init__()
        self.classes = nn.Embedding.from_pretrained(torch.zeros(task.width, dim), freeze=False)

    def forward(self) -> Tensor:
        return self.GAIN * self.classes.weight


def readout(outcomes: Tensor, dim: int | None = None) -> Tensor:
    """Outcome probabilities as a head learns best from them: on the scale of amplitudes, and 0 for a uniform state."""
    return ((dim or outcomes.shape[-1]) * outcomes + 1e-6).sqrt() - 1


def variation(first: Tensor, second: Tensor) -> Tensor:
    """The total variation between two distributions."""
    return (first - second).abs().sum(-1) / 2


def speaker_slots(batch: Batch) -> Tensor:
    """0 for an unknown speaker, then in order of appearance. A crowd shares the last slot."""
    return (batch.speaker + 1).clamp(max=SPEAKERS - 1)


def as_complex(parts: Tensor) -> Tensor:
    """From (..., 2), or from the real part alone, (..., 1)."""
    return torch.view_as_complex(parts) if parts.shape[-1] == 2 else parts[..., 0] + 0j
