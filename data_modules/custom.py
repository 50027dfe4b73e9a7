"""A user's own table: one row for each turn, and a column of labels for each task."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from qmtl.data.hashing import file_hashes
from qmtl.data.holdout import hold_out
from qmtl.data.overlap import utterance_hash
from qmtl.data.rows import Columns
from qmtl.data.schema import Conversation, SplitName, Task, Turn, fold
from qmtl.data.tables import read_table
from qmtl.datamodule import ConversationData
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.models.model import ModelSpec
from qmtl.saving.migrations import LabelColumnOfFormat1
from qmtl.tasks.columns import LabelColumn, label_columns
from qmtl.tasks.labelling import Labelling

_SPLIT_NAMES: dict[str, SplitName] = {"train": "train", "val": "val", "validation": "val", "dev": "val", "test": "test"}


class Custom(ConversationData):
    """Tables in CSV, TSV, .xlsx, JSON Lines or Parquet, or `datasets` folders. `tasks` names the label columns.

    In Python a table may also be a DataFrame, a `datasets.Dataset` or a list of dicts, and `train` a `DatasetDict`.

    Args:
        train: The training table.
        val: The validation table. By default, 15% of the training conversations.
        test: The test table. With neither this nor `val`, another 15% of the training conversations.
        columns: The table's own names for text, id, conversation, speaker, audio, image and video.
        features: Columns of precomputed vectors. Each is a modality of its own.
        name: What the data is called in a joint run's scores and on the model card.
        kinds: By task: classification, ordinal, regression, multilabel, or a list of grades from lowest to highest.
        label_map: By task, what to read some labels as. With null, a label is missing.
    """

    def __init__(
        self,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        columns: dict[str, str] | None = None,
        features: list[str] | None = None,
        name: str = "custom",
        kinds: dict[str, str | list[Any]] | None = None,
        label_map: dict[str, dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name, self._renamed, self.columns = name, columns, Columns(columns, features or ())
        given: dict[SplitName, Any] = {"train": train, "val": val, "test": test}
        if isinstance(whole := given["train"], Mapping) and "train" in whole:
            given = {split: given[split] for split in ("val", "test") if given[split] is not None}
            given = {_SPLIT_NAMES[key]: table for key, table in whole.items() if key in _SPLIT_NAMES} | given
        self.tables = {
            split: Path(table).expanduser() if isinstance(table, str | Path) else table
            for split, table in given.items()
            if table is not None
        }
        self.has_test = "test" in self.tables or "val" not in self.tables
        self.kinds = {fold(task): kind for task, kind in (kinds or {}).items()}
        self.label_map = {fold(task): renamed for task, renamed in (label_map or {}).items()}
        self.expected: Mapping[str, Task] = {}  # the tasks of the model that is being tested

    @property
    def benchmark(self) -> str:
        split: SplitName = "test" if "test" in self.tables else "train"
        role = "tested-on" if split == "test" else "trained-on" if "val" in self.tables else "carved-from"
        if isinstance(path := self.tables[split], Path):
            contents = sorted(map(str, path.glob("*.arrow"))) if path.is_dir() else [str(path)]
            return f"{self.name}/{role}-{int(file_hashes(contents).sum()):016x}"
        turns = [(turn.id, _content(turn), dict(turn.labels)) for turns in self._table(split) for turn in turns]
        return f"{self.name}/{role}-{xxhash.xxh3_64_hexdigest(repr(turns).encode())}"

    @property
    def split_names(self) -> Sequence[SplitName]:
        return ("test",) if self.tables.keys() == {"test"} else super().split_names

    def expecting(self, model: ModelSpec) -> Self:
        return self._but(
            expected={task.name: task for task in model.tasks},
            wanted_tasks=self.wanted_tasks or [task.name for task in model.tasks if not task.twin_of],
            columns=Columns(self._renamed, self.columns.features or model.widths.keys() - set(ENCODED)),
        )

    def available_tasks(self) -> list[Task]:
        self._table(self.split_names[0])
        return self._labelling.tasks

    def read(self, split: SplitName) -> list[Conversation]:
        if split == "test" and not self.has_test:
            raise UserError("there is no test table: pass --data.test FILE")
        return self._table(split) if split != "train" and split in self.tables else self._carved[split]

    @cached_property
    def _labelling(self) -> Labelling:
        if not (names := self.wanted_tasks):
            raise UserError("name the columns that hold labels: --data.tasks '[COLUMN, ...]'")
        if odd := [name for name in names if re.search(r"/|^(id|explanation|no_input)$", name)]:
            raise UserError(f"the task {odd[0]!r} cannot be reported under that name: rename the column")
        kinds = {name: task.kind for name, task in self.expected.items() if name in names} | self.kinds
        columns: Sequence[LabelColumn] = label_columns(names, kinds, self.label_map)
        if self.rules == 1:
            columns = list(map(LabelColumnOfFormat1, names))
        return Labelling(columns, self.notes, self.expected, trains="train" in self.tables)

    @cached_property
    def _carved(self) -> dict[SplitName, list[Conversation]]:
        parts: dict[SplitName, list[Conversation]] = {"train": self._table("train")}
        missing: tuple[SplitName, ...] = (
            () if "val" in self.tables else ("val",) if "test" in self.tables else ("test", "val")
        )
        for split in missing:
            # A repeated conversation stays on one side.
            ties = [[tuple(map(_content, turns))] for turns in parts["train"]]
            parts["train"], parts[split] = hold_out(parts["train"], 0.15, ties)
            if not parts[split]:
                raise UserError(
                    "the training table has too few distinct conversations to hold some out: pass --data.val"
                )
        return parts

    @cached_property
    def _read(self) -> dict[SplitName, list[Conversation]]:
        return {}

    def _table(self, split: SplitName) -> list[Conversation]:
        if split not in self.tables:
            raise UserError(f"pass the table as --data.{split} FILE")
        if split not in self._read:
            if split != self.split_names[0]:
                self._table(self.split_names[0])  # it decides the kinds
            table, labelling = self.tables[split], self._labelling
            required = {*labelling.names, *self.columns.required, *self.columns.features}
            folder = table.absolute().parent if isinstance(table, Path) else Path.cwd()
            places: list[str | int] = []
            turns, cells = [], []
            for index, row in enumerate(read_table(table, required, self.columns.content)):
                places.append(self.columns.conversation(row) or index)
                turns.append(self.columns.turn(row, index, folder))
                cells.append(labelling.cells(row.cells, row.error))
            conversations = defaultdict(list)
            for place, turn, labels in zip(places, turns, labelling.labels(cells), strict=True):
                conversations[place].append(turn._replace(labels=labels))
            self._read[split] = list(conversations.values())
        return self._read[split]


def _content(turn: Turn) -> Hashable:
    vectors = (vector.tobytes() for vector in turn.features.values())
    return utterance_hash(turn.text) or turn.text, turn.audio, turn.vision, *vectors
