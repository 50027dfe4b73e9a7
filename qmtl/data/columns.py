"""Which of a table's columns plays each role: what the user says, and otherwise what its names and values say."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from qmtl.data.schema import SplitName, folded
from qmtl.data.tables import Column, Row
from qmtl.data.vectors import stream_name
from qmtl.errors import UserError

Mapped = Mapping[str, str | int | Sequence[str | int] | None]

# For each role, the names under which it is recognised, in order of preference.
USUAL = {
    "text": ("text", "utterance", "sentence", "tweet", "response", "content", "message", "comment", "review"),
    "id": ("id",),
    "conversation": (
        *("conversation", "conversation_id", "conv_id", "dialogue", "dialogue_id", "dialog", "dialog_id"),
        *("chat_id", "thread_id"),
    ),
    "turn": ("turn", "turn_id", "turn_number", "turn_index", "turn_idx", "utterance_id", "utterance_idx", "utterance"),
    "context": ("context", "history"),
    "speaker": ("speaker", "speaker_id", "role"),
    "split": ("split", "mode", "set", "subset", "partition"),
    "audio": ("audio",),
    "image": ("image",),
    "video": ("video",),
}
FEATURE = "features of "  # with a stream's name, the role of its column
INPUTS = ("text", "audio", "image", "video")
SPOKEN = ("audio", "video")  # the inputs that can be transcribed
SPLIT_NAMES: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "devel", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_READS = {"text": ("text",), "audio": SPOKEN, "vision": ("image", "video")}
_SEVERAL = ("conversation", "context")


class Columns:
    """What is asked of a table.

    Args:
        mapped: The column of a role, task or feature, by name or by position. None leaves a role unfilled.
        tasks: Those whose labels are read.
        features: The columns of vectors or sequences.
        inputs: The roles of which a row can make do with any one.
        usual: The names under which each role is recognised.
    """

    def __init__(
        self,
        mapped: Mapped | None = None,
        tasks: Collection[str] = (),
        features: Collection[str] = (),
        inputs: Collection[str] = INPUTS,
        usual: Mapping[str, Sequence[str]] = USUAL,
    ) -> None:
        self.usual, features = usual, [folded(name) for name in features]
        given = {folded(key): _columns(value) for key, value in (mapped or {}).items()}
        if unknown := given.keys() - {*USUAL, *tasks, *features}:
            raise UserError(
                f"cannot map a column to {', '.join(sorted(unknown))}: it is no task, and none of {', '.join(USUAL)}"
            )
        if several := [key for key, columns in given.items() if len(columns) > 1 and key not in _SEVERAL]:
            raise UserError(f"{several[0]} is one column: only {' and '.join(_SEVERAL)} may be several")
        self.tasks = {name: (given.get(name) or [name])[0] for name in tasks}
        # A model's `audio_features` may have come from a column `audio`, unless it reads sound files too.
        plain = {stream_name(name): [name] for name in _READS if name not in inputs}
        self.features = {stream_name(name): given.get(name) or [name, *plain.get(name, ())] for name in features}
        self.given = {role: columns for role, columns in given.items() if role in USUAL.keys() - {*features, *tasks}}
        self.named = {*self.tasks.values(), *(column for columns in self.given.values() for column in columns)}
        self._taken = self.named | {columns[0] for columns in self.features.values()}
        self.content = {*chain(*self.features.values(), *map(self._options, inputs))}

    @classmethod
    def for_model(
        cls,
        mapped: Mapped | None,
        streams: Collection[str],
        tasks: Collection[str] = (),
        inputs: Collection[str] = (),
        usual: Mapping[str, Sequence[str]] = USUAL,
    ) -> Columns:
        """What a model with these streams reads."""
        inputs = [*inputs, *(role for name in streams for role in _READS.get(name, ()))]
        return cls(mapped, tasks, [name for name in streams if name not in _READS], inputs, usual)

    def _options(self, role: str) -> Sequence[Column]:
        return self.given.get(role, [name for name in self.usual.get(role, ()) if name not in self._taken])

    def roles(self, rows: Iterable[Row]) -> dict[str, Sequence[Column]]:
        """The columns of each role that is filled, after a look at all the rows."""
        numbering = set(self._options("turn"))
        names: dict[Column, set[str] | None] = {}  # each column's values, while they might be names of splits
        for row in rows:
            for column, value in row.cells.items():
                if (values := names.setdefault(column, set())) is not None and _word(value):
                    values.add(_word(value))
                    names[column] = values if len(values) <= len(SPLIT_NAMES) else None
            numbering -= {column for column in numbering if not (_word(row.cells.get(column)) or "0").isdecimal()}

        found: dict[str, Sequence[Column]] = dict(self.given)
        found |= {FEATURE + name: [c for c in columns if c in names][:1] for name, columns in self.features.items()}
        for role in [role for role in self.usual if role not in self.given]:
            options: Iterable[Column] = [column for column in self._options(role) if column in names]
            if role == "turn":
                options = [column for column in options if column in numbering]
            elif role == "split":
                options = (column for column, values in names.items() if _names_splits(column, values or set()))
            elif role == "context" and found.get("conversation"):  # the rows above are the context already
                continue
            used = self._taken.union(*found.values())
            found[role] = [column for column in options if column not in used][:1]
        return {role: columns for role, columns in found.items() if columns}


def _columns(value: Any) -> list[Column]:
    values = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if any(isinstance(column, int) and column < 1 for column in values):
        raise UserError("columns are numbered from 1")
    return [column if isinstance(column, int) else folded(str(column)) for column in values]


def _word(value: object) -> str:
    if isinstance(value, str | int | float):
        return str(value)[:40].strip().lower().removesuffix(".0")
    return "" if value is None else "?"


def _names_splits(column: Column, values: set[str]) -> bool:
    """Under a usual name, one value is enough, so that a misspelt split is refused and not trained on."""
    splits = {SPLIT_NAMES.get(value) for value in values}
    if column in USUAL["split"]:
        return bool(splits - {None}) and (None not in splits or "train" in splits or column == "split")
    return "train" in splits and None not in splits and len(splits) > 1
