"""A user's own table: one row for each turn, and a column of labels for each task."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from qmtl.data.holdout import hold_out
from qmtl.data.overlap import utterance_hash
from qmtl.data.rows import Columns
from qmtl.data.schema import Conversation, SplitName, Task, Turn, class_key, clean, labels
from qmtl.data.tables import read_table
from qmtl.datamodule import ConversationData
from qmtl.encoders.hashing import file_hashes
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError

MAX_CLASSES = 1000


class _Table(NamedTuple):
    conversations: list[Conversation]
    first_rows: dict[tuple[str, str], int]  # where each (task, label) first appears


class Custom(ConversationData):
    """Tables in CSV, TSV, .xlsx, JSON Lines or Parquet, or `datasets` folders. `tasks` names the label columns.

    Args:
        train: The training table.
        val: The validation table. By default, 15% of the training conversations.
        test: The test table. With neither this nor `val`, another 15% of the training conversations.
        columns: The table's own names for text, id, conversation, speaker, audio, image and video.
        features: Columns of precomputed vectors. Each is a modality of its own.
        name: What the data is called in a joint run's scores and on the model card.
    """

    def __init__(
        self,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        columns: dict[str, str] | None = None,
        features: list[str] | None = None,
        name: str = "custom",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name, self._renamed, self.columns = name, columns, Columns(columns, features or ())
        given: dict[SplitName, str | None] = {"train": train, "val": val, "test": test}
        self.paths = {split: Path(path).expanduser() for split, path in given.items() if path}
        self.has_test = bool(test or not val)
        self._tables: dict[SplitName, _Table] = {}

    @property
    def benchmark(self) -> str:
        path = self.paths.get("test") or self.paths["train"]
        contents = sorted(map(str, path.glob("*.arrow"))) if path.is_dir() else [str(path)]
        role = "tested-on" if "test" in self.paths else "trained-on" if "val" in self.paths else "carved-from"
        return f"{self.name}/{role}-{int(file_hashes(contents).sum()):016x}"

    def available_tasks(self) -> list[Task]:
        tasks = []
        for name in self._task_names:
            counts = Counter(
                turn.labels[name]
                for turns in self._table("train").conversations
                for turn in turns
                if name in turn.labels
            )
            spellings = {class_key(label): label for label, _ in reversed(counts.most_common())}
            if not 2 <= len(spellings) <= MAX_CLASSES:
                raise UserError(
                    f"{self.paths['train']}: {name} has {len(spellings)} labels; a task needs 2 to {MAX_CLASSES}"
                )
            tasks.append(Task(name, tuple(label for _, label in sorted(spellings.items()))))
        return tasks

    def conform(self, tasks: Sequence[Task], modalities: Sequence[str]) -> None:
        self.wanted_tasks = self.wanted_tasks or [task.name for task in tasks if not task.twin_of]
        if not self.columns.features:
            self.columns = Columns(self._renamed, [name for name in modalities if name not in ENCODED])
        if "train" not in self.paths:  # the classes are then the model's
            self.tasks = [task for task in tasks if task.name in self.wanted_tasks]
        super().conform(tasks, modalities)

    def read(self, split: SplitName) -> list[Conversation]:
        if split == "test" and not self.has_test:
            raise UserError("there is no test table: pass --data.test FILE")
        own = split if split in self.paths else "train"
        known = {task.name: set(map(class_key, task.classes)) for task in self.tasks}
        for (task, label), row in self._table(own).first_rows.items():
            if task in known and class_key(label) not in known[task]:
                raise UserError(
                    f"{self.paths[own]}, row {row}: the {task} label {label[:40]!r} was never seen in training"
                )
        return self._carved[split] if own == "train" else self._table(own).conversations

    @cached_property
    def _task_names(self) -> list[str]:
        if not self.wanted_tasks:
            raise UserError("name the columns that hold labels: --data.tasks '[COLUMN, ...]'")
        if odd := [name for name in self.wanted_tasks if re.search(r"/|^(id|explanation)$", name)]:
            raise UserError(f"the task {odd[0]!r} cannot be reported under that name: rename the column")
        return self.wanted_tasks

    @cached_property
    def _carved(self) -> dict[SplitName, list[Conversation]]:
        parts: dict[SplitName, list[Conversation]] = {"train": self._table("train").conversations}
        missing: tuple[SplitName, ...] = (
            () if "val" in self.paths else ("val",) if "test" in self.paths else ("test", "val")
        )
        for split in missing:
            # A repeated conversation stays on one side.
            ties = [[tuple(map(_content, turns))] for turns in parts["train"]]
            parts["train"], parts[split] = hold_out(parts["train"], 0.15, ties)
            if not parts[split]:
                raise UserError(
                    f"{self.paths['train']} has too few distinct conversations to hold some out: pass --data.val"
                )
        return parts

    def _table(self, split: SplitName) -> _Table:
        if split not in self.paths:
            raise UserError(f"pass the table as --data.{split} FILE")
        if split not in self._tables:
            path, first_rows = self.paths[split], dict[tuple[str, str], int]()
            conversations: dict[str | int, Conversation] = defaultdict(list)
            required = {*self._task_names, *self.columns.required, *self.columns.features}
            folder = path.absolute().parent
            for index, row in enumerate(read_table(path, required, self.columns.content)):
                known = labels(**{task: _label(row.text(task)) for task in self._task_names})
                for pair in known.items():
                    first_rows.setdefault(pair, row.number)
                turn = self.columns.turn(row, index, folder)._replace(labels=known)
                conversations[self.columns.conversation(row) or index].append(turn)
            self._tables[split] = _Table(list(conversations.values()), first_rows)
        return self._tables[split]


def _content(turn: Turn) -> Hashable:
    vectors = (vector.tobytes() for vector in turn.features.values())
    return utterance_hash(turn.text) or turn.text, turn.audio, turn.vision, *vectors


def _label(cell: str) -> str:
    """pandas writes the classes 0 and 1 as 0.0 and 1.0 once a cell is empty."""
    return cell.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", cell) else clean(cell)
