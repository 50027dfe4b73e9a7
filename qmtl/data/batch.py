"""The one typed batch, and the encoded split that it is gathered from."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qmtl.data.split import Split, unlabelled
from qmtl.data.streams import AlignedStream, RawStream, Stream

_RESIDENT_BYTES = 256 * 2**20


def send(values: Tensor, device: torch.device | str) -> Tensor:
    """Copy to a device. A copy from the host need not wait for the GPU's queue, as by default it does."""
    return values.to(device, non_blocking=values.is_cpu)


@dataclass
class Batch:
    """Whole conversations, their turns held flat, with no padding."""

    offsets: Tensor  # (conversations + 1,): conversation c is turns offsets[c] to offsets[c + 1]
    position: Tensor  # (turns,): how many turns of its conversation come before each turn
    speaker: Tensor  # (turns,): numbered within the conversation, by first appearance; -1 if unknown
    features: dict[str, Tensor]  # stream -> (turns, width), zero where absent
    present: dict[str, Tensor]  # stream -> (turns,)
    labels: dict[str, Tensor]  # task -> its targets
    labelled: Tensor  # (turns,): those with any label
    source: Tensor  # (turns,): which data set of a joint run
    rows: Tensor  # (turns,): each turn's place in its split
    # For word-level networks, stream -> all the turns' vectors (vectors, width), and how many each has (turns,).
    sequences: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    inputs: dict[str, list[list[Any]]] = field(default_factory=dict)  # for tuned encoders, by conversation and turn
    step_labels: dict[str, Tensor] | None = None  # of the whole step, if ranks or accumulated batches share it
    step_labelled: int = 0  # how many of the whole step's turns have a label
    idle: bool = False  # its one turn only stands in, for a rank that has no share of the step

    def __len__(self) -> int:
        return len(self.position)

    def to(self, device: torch.device | str) -> Batch:
        def move(value: Any) -> Any:
            if isinstance(value, Tensor):
                return send(value, device)
            if isinstance(value, dict):
                return {name: move(item) for name, item in value.items()}
            return tuple(map(move, value)) if isinstance(value, tuple) else value

        return Batch(**{item.name: move(getattr(self, item.name)) for item in fields(self)})

    def only(self, modalities: Container[str]) -> Batch:
        """The batch with every other modality absent."""
        present = {name: mask for name, mask in self.present.items() if name in modalities}
        sequences = {name: pair for name, pair in self.sequences.items() if name in modalities and "text" in modalities}
        return replace(self, present=present, sequences=sequences)

    def neighbours(self, lags: Tensor) -> tuple[Tensor, Tensor]:
        """For each turn and lag, the turn that many before it (after it, if negative), and whether there is one."""
        own = torch.arange(count := self.position.shape[0], device=lags.device)[:, None]
        # A turn of another conversation, or the batch's first or last, has the wrong position.
        exists = self.position[(own - lags).clamp(0, count - 1)] == self.position[:, None] - lags
        return own - lags * exists, exists


@dataclass(frozen=True, eq=False)
class EncodedSplit:
    """A split with its streams, from which any set of conversations is gathered into a batch."""

    split: Split
    streams: Mapping[str, Stream]
    sequences: Mapping[str, Stream | AlignedStream] = field(default_factory=dict)
    inputs: Mapping[str, RawStream] = field(default_factory=dict)
    skipped: Mapping[tuple[str, str], str] = field(default_factory=dict)  # (stream, file) -> why
    device: torch.device | None = None  # where features are held, if they are small enough

    @cached_property
    def present(self) -> dict[str, np.ndarray]:
        return {name: stream.present for streams in (self.inputs, self.streams) for name, stream in streams.items()}

    @cached_property
    def costs(self) -> np.ndarray:
        """The work in each conversation: its tokens under a tuned encoder, otherwise its turns."""
        if not self.inputs:
            return self.split.lengths
        return np.add.reduceat(np.sum([stream.costs for stream in self.inputs.values()], 0), self.split.offsets[:-1])

    def chunks(self, budget: int = 1024) -> list[np.ndarray]:
        """All conversations in order, in groups that cost about `budget` each."""
        groups = (self.costs.cumsum() - self.costs) // budget
        return np.split(np.arange(len(self.split)), np.flatnonzero(np.diff(groups)) + 1)

    def batch(self, conversations: np.ndarray) -> Batch:
        """The batch of these conversations. For none, it is one unlabelled turn: an idle rank still takes its step."""
        split, idle = self.split, not len(conversations)
        rows = np.zeros(1, np.int64) if idle else split.rows(conversations)
        index, offsets = torch.from_numpy(rows), np.append(np.flatnonzero(split.position[rows] == 0), len(rows))
        targets = {name: column[rows] for name, column in split.targets.items()}
        if idle:
            targets = {task.name: unlabelled(task, targets[task.name], rows) for task in split.tasks}
        if self._resident:
            features = {name: held.index_select(0, send(index, held.device)) for name, held in self._resident.items()}
        else:
            features = tensors({name: stream.means(rows) for name, stream in self.streams.items()})
        gathered = {name: stream.gather(rows) for name, stream in self.sequences.items()}
        return Batch(
            offsets=torch.from_numpy(offsets),
            position=torch.from_numpy(split.position[rows]),
            speaker=torch.from_numpy(split.speaker[rows]),
            features=features,
            present=tensors({name: present[rows] for name, present in self.present.items()}),
            labels=tensors(targets),
            labelled=torch.from_numpy(split.labelled[rows] & (not idle)),
            source=torch.from_numpy(split.source[rows]),
            rows=index,
            step_labelled=int(split.labelled[rows].sum()),
            idle=idle,
            sequences={
                name: (torch.from_numpy(flat), torch.from_numpy(counts)) for name, (flat, counts) in gathered.items()
            },
            inputs={
                name: [[stream.items[row] for row in turns] for turns in np.split(rows, offsets[1:-1])]
                for name, stream in self.inputs.items()
            },
        )

    @cached_property
    def _resident(self) -> dict[str, Tensor]:
        count = len(self.split.turns)
        if self.device is None or 4 * count * sum(stream.width for stream in self.streams.values()) > _RESIDENT_BYTES:
            return {}
        pieces = np.array_split(np.arange(count), count // 1024 + 1)  # a sequence is far larger than its mean
        return {
            name: torch.from_numpy(np.concatenate([stream.means(rows) for rows in pieces])).to(self.device)
            for name, stream in self.streams.items()
        }


def tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
