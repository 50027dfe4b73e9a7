"""What is asked of a model, and how rows are read for it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from qmtl import console
from qmtl.data.columns import Columns, Mapped
from qmtl.data.dialogues import Dialogue, Table
from qmtl.data.tables import Row
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.tasks.classification import Classification
from qmtl.tasks.columns import LabelColumn

Prediction = dict[str, Any]


@dataclass(frozen=True)
class Request:
    widths: Mapping[str, int]  # of all the model's streams
    renamed: Mapped | None
    modalities: Collection[str]  # those that are read
    given: Sequence[Classification] = ()
    explain: bool = False

    @cached_property
    def columns(self) -> Columns:
        return Columns.for_model(self.renamed, self.widths, [task.name for task in self.given])

    def file(self, path: Path, encoding: str | None = None) -> Table:
        if path.exists() and not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is a pipe, and a table is read twice: save it to a file, or give - for stdin")
        return Table(path, self.columns, encoding, widths=self.widths)

    def table(self, rows: Sequence[Any], before: int = 0) -> Table:
        """Of texts and mappings, which follow `before` others."""
        (text,) = self.columns.given.get("text") or ["text"]
        records = [{text: row} if isinstance(row, str) else row for row in rows]
        table = Table(records, self.columns, widths=self.widths, before=before)
        if bare := next((row for row in table.rows() if self.columns.content.isdisjoint(row.cells)), None):
            raise bare.error(f"it has none of {', '.join(map(str, table.inputs))}")
        return table

    def batches(self, table: Table, size: int) -> Iterator[list[Dialogue]]:
        for batch in table.batches(size):
            yield [_with_given(dialogue, table.name, self.given) for dialogue in batch]

    def check(self, table: Table, size: int) -> None:
        """Find any bad row, and say what is taken for granted or not used."""
        turns = (turn for batch in self.batches(table, size) for dialogue in batch for turn in dialogue.turns)
        found = {name for turn in turns for name in ENCODED if getattr(turn, name)}
        for note in table.notes():
            console.say_once(note)
        if unread := sorted(found - self.widths.keys()):
            say = console.say_once if table.before else console.say
            say(f"The model reads only {', '.join(self.widths)}: the rows' {' and '.join(unread)} is not used")


def _with_given(dialogue: Dialogue, file: str, tasks: Sequence[Classification]) -> Dialogue:
    if not tasks:
        return dialogue
    pairs = zip(dialogue.turns, dialogue.rows, strict=True)
    turns = [turn._replace(labels=_given_labels(Row(file, number, turn.labels), tasks)) for turn, number in pairs]
    return dialogue._replace(turns=turns)


def _given_labels(row: Row, tasks: Sequence[Classification]) -> dict[str, str]:
    labels = {}
    for task in tasks:
        if (cell := LabelColumn(task.name).cell(row.cells.get(task.name))) is not None:
            if (place := task.lookup([str(cell)])[str(cell)]) is None:
                raise row.error(f"{task.name} is {str(cell)[:40]!r}, not one of {', '.join(task.classes)}")
            labels[task.name] = task.classes[place]
    return labels
