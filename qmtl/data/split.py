"""A split as columns, from which any set of conversations is gathered into a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch

from qmtl.data.batch import NO_LABEL, Batch, send
from qmtl.data.schema import MAX_TURNS, Conversation, Task, Turn, class_key
from qmtl.errors import UserError

_RESIDENT_BYTES = 256 * 2**20


@dataclass
class Vectors:
    """Each turn's vectors, left in the blocks (often memory-mapped) where they lie."""

    blocks: Sequence[np.ndarray]  # each (vectors, width)
    spans: np.ndarray  # (turns, 3): block, start and stop; start == stop where a turn has none
    width: int

    @classmethod
    def of(cls, items: Sequence[np.ndarray | None], width: int) -> "Vectors":
        arrays = [np.empty((0, width), np.float32) if item is None else item.reshape(-1, width) for item in items]
        stops = np.cumsum([0, *map(len, arrays)])
        return cls([np.concatenate(arrays)], np.stack([0 * stops[1:], stops[:-1], stops[1:]], axis=1), width)

    @cached_property
    def counts(self) -> np.ndarray:
        return self.spans[:, 2] - self.spans[:, 1]

    def gather(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The turns' vectors, one after another, and how many each turn has."""
        spans = self.spans[rows]
        pieces = [self.blocks[block][start:stop] for block, start, stop in spans.tolist() if stop > start]
        flat = np.concatenate(pieces) if pieces else np.empty((0, self.width), np.float32)
        return flat, spans[:, 2] - spans[:, 1]

    def dense(self, rows: np.ndarray) -> np.ndarray:
        """One vector for each turn, zero where it has none."""
        flat, counts = self.gather(rows)
        if counts.all():
            return flat
        values = np.zeros((len(rows), self.width), np.float32)
        values[counts > 0] = flat
        return values


class Split:
    """Conversations with their labels as numbers. Encoding fills in `features`, `words` and `tokens`."""

    def __init__(
        self, conversations: Sequence[Conversation], tasks: Sequence[Task] = (), sources: Sequence[str] = ("",)
    ) -> None:
        self.turns: list[Turn] = list(chain.from_iterable(conversations))
        self.lengths = np.fromiter(map(len, conversations), np.int64)
        if self.lengths.max(initial=0) > MAX_TURNS:
            first = conversations[int(self.lengths.argmax())][0]
            raise UserError(
                f"the conversation that starts with turn {first.id} is over the limit of {MAX_TURNS:,} turns"
            )
        self.offsets = np.concatenate([[0], self.lengths.cumsum()])
        self.position = np.arange(len(self.turns)) - self.offsets[:-1].repeat(self.lengths)
        self.speaker = np.fromiter(chain.from_iterable(map(_number_speakers, conversations)), np.int64)
        self.source = np.fromiter((sources.index(turn.source) for turn in self.turns), np.int64)
        self.labels = np.empty((len(self.turns), len(tasks)), np.int64)
        for column, task in enumerate(tasks):
            self.labels[:, column] = _number_labels(self.turns, task)
        self.features: dict[str, Vectors] = {}
        self._resident: dict[str, torch.Tensor] = {}
        self.words: Vectors | None = None
        self.tokens: list[list[int]] | None = None
        self.skipped: dict[tuple[str, str], str] = {}  # (modality, file) -> why
        self.left_out = np.zeros(len(tasks), np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    def present(self) -> dict[str, np.ndarray]:
        found = {modality: vectors.counts > 0 for modality, vectors in self.features.items()}
        return found if self.tokens is None else {"text": np.array([bool(turn.text) for turn in self.turns]), **found}

    def costs(self) -> np.ndarray:
        """The work in each conversation: its tokens under a tuned encoder, otherwise its turns."""
        if self.tokens is None:
            return self.lengths
        return np.add.reduceat(np.fromiter(map(len, self.tokens), np.int64), self.offsets[:-1])

    def rows(self, conversations: np.ndarray) -> np.ndarray:
        lengths = self.lengths[conversations]
        return np.arange(lengths.sum()) + (self.offsets[conversations] - lengths.cumsum() + lengths).repeat(lengths)

    def keep_on(self, device: torch.device) -> None:
        """Hold the features on the device, if they are small enough. Larger ones stay memory-mapped."""
        size = 4 * len(self.turns) * sum(vectors.width for vectors in self.features.values())
        if not self._resident and size <= _RESIDENT_BYTES:
            rows = np.arange(len(self.turns))
            self._resident = {
                name: torch.from_numpy(vectors.dense(rows)).to(device) for name, vectors in self.features.items()
            }

    def batch(self, conversations: np.ndarray) -> Batch:
        """The batch of these conversations. For none, it is one unlabelled turn: an idle rank still takes its step."""
        idle = not len(conversations)
        rows = np.zeros(1, np.int64) if idle else self.rows(conversations)
        index, offsets = torch.from_numpy(rows), np.append(np.flatnonzero(self.position[rows] == 0), len(rows))
        if self._resident:
            features = {name: held.index_select(0, send(index, held.device)) for name, held in self._resident.items()}
        else:
            features = {name: torch.from_numpy(vectors.dense(rows)) for name, vectors in self.features.items()}
        batch = Batch(
            offsets=torch.from_numpy(offsets),
            position=torch.from_numpy(self.position[rows]),
            speaker=torch.from_numpy(self.speaker[rows]),
            features=features,
            present={name: torch.from_numpy(vectors.counts[rows] > 0) for name, vectors in self.features.items()},
            labels=torch.from_numpy(np.full_like(self.labels[rows], NO_LABEL) if idle else self.labels[rows]),
            source=torch.from_numpy(self.source[rows]),
            rows=index,
        )
        if self.words is not None:
            batch.words, batch.word_counts = map(torch.from_numpy, self.words.gather(rows))
        if self.tokens is not None:
            batch.tokens = [[self.tokens[row] for row in turns] for turns in np.split(rows, offsets[1:-1])]
            batch.present["text"] = torch.tensor([bool(self.turns[row].text) for row in rows])
        return batch

    def chunks(self, budget: int = 1024) -> list[np.ndarray]:
        """All conversations in order, in groups that cost about `budget` each."""
        costs = self.costs()
        groups = (costs.cumsum() - costs) // budget
        return np.split(np.arange(len(self)), np.flatnonzero(np.diff(groups)) + 1)


def _number_speakers(conversation: Conversation) -> Iterator[int]:
    numbers = {"": -1}
    return (numbers.setdefault(turn.speaker.casefold(), len(numbers) - 1) for turn in conversation)


def _number_labels(turns: Sequence[Turn], task: Task) -> list[int]:
    numbers = {class_key(name): number for number, name in enumerate(task.classes)}
    column = task.twin_of or task.name
    return [numbers[class_key(turn.labels[column])] if column in turn.labels else NO_LABEL for turn in turns]
