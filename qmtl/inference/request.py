"""What is asked of a model, and how rows are read for it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qmtl import console
from qmtl.data.columns import SPOKEN, Columns, Mapped
from qmtl.data.dialogues import Dialogue, Table
from qmtl.data.schema import Conversation, Turn
from qmtl.data.tables import Row
from qmtl.encoders.settings import ENCODED, wants_transcripts
from qmtl.errors import UserError
from qmtl.tasks.classification import Classification
from qmtl.tasks.columns import LabelColumn

if TYPE_CHECKING:
    from qmtl.encoders.speech import Transcriber

Prediction = dict[str, Any]


@dataclass(frozen=True)
class Request:
    widths: Mapping[str, int]  # of all the model's streams
    renamed: Mapped | None
    modalities: Collection[str]  # those that are read
    given: Sequence[Classification] = ()
    explain: bool = False
    transcriber: Callable[[], Transcriber] | None = None  # it imports torch, so it is made only for a clip

    @cached_property
    def columns(self) -> Columns:
        spoken = SPOKEN if self.transcriber else ()
        return Columns.for_model(self.renamed, self.widths, [task.name for task in self.given], spoken)

    def of(self, table: Table) -> Request:
        """The request as it applies to this table."""
        return self if wants_transcripts(self.modalities, "text" in table.roles) else replace(self, transcriber=None)

    def transcribed(self, conversations: Sequence[Conversation]) -> Sequence[Conversation]:
        if not self.transcriber or not any(turn.audio and not turn.text for turns in conversations for turn in turns):
            return conversations
        filled, failures = self.transcriber().fill(conversations)
        for path, why in failures.items():
            console.say(f"Predicting without a transcript of {path}: {why}")
        return filled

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
        turns = (turn for turn in turns if turn.text or not turn.audio or not self.transcriber)
        found = {name for turn in turns for name in ENCODED if getattr(turn, name)}
        for note in table.notes():
            console.say_once(note)
        if unread := sorted(found - self.widths.keys()):
            say = console.say_once if table.before else console.say
            say(f"The model reads only {', '.join(self.widths)}: the rows' {' and '.join(unread)} is not used")


def with_transcript(prediction: Prediction, given: Turn, read: Turn) -> Prediction:
    return prediction if given.text == read.text else {"id": given.id, "transcript": read.text} | prediction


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
