"""One split of a corpus: its turns, and their conversations, speakers and labels as columns."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import xxhash

from qmtl.data.schema import MAX_TURNS, Conversation, Task, Turn
from qmtl.errors import UserError


@dataclass(frozen=True, eq=False)
class Split:
    turns: Sequence[Turn]
    lengths: np.ndarray  # of its conversations
    speaker: np.ndarray  # numbered within the conversation, by first appearance; -1 if unknown
    source: np.ndarray  # which data set of a joint run
    tasks: Sequence[Task]  # with any classes that only this split has
    targets: Mapping[str, np.ndarray]
    left_out: Mapping[str, int] = field(default_factory=dict)  # how many of each task's labels `without` removed

    @classmethod
    def of(
        cls, conversations: Sequence[Conversation], tasks: Sequence[Task] = (), sources: Sequence[str] = ("",)
    ) -> Split:
        turns, lengths = list(chain.from_iterable(conversations)), np.fromiter(map(len, conversations), np.int64)
        if lengths.max(initial=0) > MAX_TURNS:
            first = conversations[int(lengths.argmax())][0]
            raise UserError(
                f"the conversation that starts with turn {first.id} is over the limit of {MAX_TURNS:,} turns"
            )
        speaker = np.fromiter(chain.from_iterable(map(_number_speakers, conversations)), np.int64)
        source = np.fromiter((sources.index(turn.source) for turn in turns), np.int64)
        encoded = [_encode(task, turns, source) for task in tasks]
        targets = {task.name: column for task, column in encoded}
        return cls(turns, lengths, speaker, source, [task for task, _ in encoded], targets)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Conversation c is turns offsets[c] to offsets[c + 1]."""
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def conversation(self) -> np.ndarray:
        return np.arange(len(self)).repeat(self.lengths)

    @cached_property
    def position(self) -> np.ndarray:
        return np.arange(len(self.turns)) - self.offsets[self.conversation]

    @cached_property
    def labelled(self) -> np.ndarray:
        return np.any(
            [np.zeros(len(self.turns), bool), *(task.known(self.targets[task.name]) for task in self.tasks)], 0
        )

    @cached_property
    def ids(self) -> np.ndarray:
        return np.array([turn.id[:256].encode() for turn in self.turns])

    @cached_property
    def keys(self) -> np.ndarray:
        """What recognises a turn in another run: its conversation's text so far or, where it has none, its id."""
        keys, repeats, so_far = [], Counter[int](), 0
        for turn, position in zip(self.turns, self.position.tolist(), strict=True):
            so_far = xxhash.xxh3_64_intdigest((turn.text or turn.id).encode(), so_far if position else 0)
            keys.append((so_far + repeats[so_far]) % 2**64)
            repeats[so_far] += 1
        return np.array(keys, np.uint64)

    def conversations(self) -> list[Conversation]:
        return [list(self.turns[start:stop]) for start, stop in pairwise(self.offsets.tolist())]

    def known_targets(self, task: Task) -> np.ndarray:
        return self.targets[task.name][task.known(self.targets[task.name])]

    def rows(self, conversations: np.ndarray) -> np.ndarray:
        lengths = self.lengths[conversations]
        return np.arange(lengths.sum()) + (self.offsets[conversations] - lengths.cumsum() + lengths).repeat(lengths)

    def without(self, rows: np.ndarray) -> Split:
        """The split with the labels of the marked turns removed. They stay as context."""
        left_out = {task.name: int(task.known(self.targets[task.name])[rows].sum()) for task in self.tasks}
        targets = {task.name: unlabelled(task, self.targets[task.name], rows) for task in self.tasks}
        return replace(self, targets=targets, left_out=Counter(self.left_out) + Counter(left_out))

    def only(self, conversations: np.ndarray) -> Split:
        rows = self.rows(conversations)
        turns, targets = [self.turns[row] for row in rows], {name: found[rows] for name, found in self.targets.items()}
        return Split(turns, self.lengths[conversations], self.speaker[rows], self.source[rows], self.tasks, targets)

    def with_tasks(self, names: Sequence[str]) -> Split:
        tasks = [task for task in self.tasks if task.name in names]
        return replace(self, tasks=tasks, targets={task.name: self.targets[task.name] for task in tasks})


def unlabelled(task: Task, targets: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of the targets in which these rows are missing."""
    targets = targets.copy()
    targets[rows] = task.encode([None])
    return targets


def _number_speakers(conversation: Conversation) -> Iterator[int]:
    numbers = {"": -1}
    return (numbers.setdefault(turn.speaker.casefold(), len(numbers) - 1) for turn in conversation)


def _encode(task: Task, turns: Sequence[Turn], source: np.ndarray) -> tuple[Task, np.ndarray]:
    """Each data set's spellings are matched to the classes by themselves."""
    parts = [np.flatnonzero(source == number) for number in np.unique(source)]
    labels = [[turns[row].labels.get(task.column) for row in rows.tolist()] for rows in parts]
    for part in labels:
        task = task.covering(label for label in part if label is not None)
    targets = task.encode([None]).repeat(len(turns), 0)
    for rows, part in zip(parts, labels, strict=True):
        targets[rows] = task.encode(part)
    return task, targets
