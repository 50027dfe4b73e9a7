"""Prediction, as a stream, without Lightning."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from qmtl import console, hardware
from qmtl.data.batch import EncodedSplit
from qmtl.data.columns import Columns, Mapped
from qmtl.data.dialogues import CONTEXT, Dialogue, Table
from qmtl.data.records import held_records
from qmtl.data.schema import fold
from qmtl.data.split import Split
from qmtl.data.tables import Row
from qmtl.encoders.encode import StreamEncoder
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.saving.format import SavedModel
from qmtl.tasks.classification import Classification
from qmtl.tasks.columns import LabelColumn

Rows = Iterable[Mapping[str, Any] | str]
Renamed = Mapped | None
Modalities = Collection[str] | None
Prediction = dict[str, Any]
_TURNS_AT_ONCE = 1024


class _Request(NamedTuple):
    modalities: Collection[str]
    given: Sequence[Classification]
    explain: bool


class Predictor:
    """A saved model, ready for rows. A row is a text, or a mapping with the columns of a `custom` table."""

    def __init__(self, model: str | Path, device: str | None = None, encoders: Mapping[str, str] | None = None) -> None:
        saved, self.device = SavedModel.read(model).with_encoders(encoders or {}), hardware.named_device(device)
        self.model, self.calibration = saved.restore(self.device), saved.calibration
        self.spec = self.model.spec
        self.encoder = StreamEncoder(self.spec.encoders, list(self.spec.widths), self.device)

    def predict(
        self, rows: Rows, columns: Renamed = None, modalities: Modalities = None, given: Collection[str] = ()
    ) -> list[Prediction]:
        """One prediction for each row, in order. Rows with the same `conversation` are each other's context.

        Args:
            rows: Texts, mappings, a DataFrame or a `datasets.Dataset`.
            columns: The rows' own names, as in `{"text": "Utterance"}`.
            modalities: Read only these.
            given: Tasks whose labels the rows already hold. The other tasks are predicted in the light of them.
        """
        return self._all(rows, columns, self._request(modalities, given, explain=False))

    def explain(
        self, rows: Rows, columns: Renamed = None, modalities: Modalities = None, given: Collection[str] = ()
    ) -> list[Prediction]:
        """Predictions, each with an `explanation`: relative entropies, order effects, and what the network offers."""
        return self._all(rows, columns, self._request(modalities, given, explain=True))

    def stream(
        self,
        path: str | Path,
        columns: Renamed = None,
        modalities: Modalities = None,
        given: Collection[str] = (),
        explain: bool = False,
        encoding: str | None = None,
    ) -> Iterator[Prediction]:
        """Predictions for a table of any length, in order, a few conversations at a time."""
        path, request = Path(path), self._request(modalities, given, explain)
        if path.exists() and not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is a pipe, and a table is read twice: save it to a file")
        return self._stream(Table(path, self._columns(columns, request), encoding, widths=self.spec.widths), request)

    def _request(self, modalities: Modalities, given: Collection[str], explain: bool) -> _Request:
        if unknown := set(modalities or ()) - set(self.spec.widths):
            raise UserError(f"the model has no modality {', '.join(unknown)}: it reads {', '.join(self.spec.widths)}")
        linked = {name: self.model.tasks[name] for link in self.spec.links for name in link}
        names = list(map(fold, [given] if isinstance(given, str) else given))
        if unlinked := [name for name in names if name not in linked]:
            raise UserError(
                f"{unlinked[0]} cannot be given: the model predicts {', '.join(linked) or 'no tasks'} jointly"
            )
        return _Request(modalities or self.spec.widths, [cast(Classification, linked[name]) for name in names], explain)

    def _all(self, rows: Rows, columns: Renamed, request: _Request) -> list[Prediction]:
        layout, listed = self._columns(columns, request), [rows] if isinstance(rows, str | Mapping) else rows
        (text,) = layout.given.get("text") or ["text"]
        records = [{text: record} if isinstance(record, str) else record for _, record in held_records(listed)]
        if not records:
            return []
        table = Table(records, layout, widths=self.spec.widths)
        if bare := next((row for row in table.rows() if layout.content.isdisjoint(row.cells)), None):
            raise bare.error(f"it has none of {', '.join(map(str, table.inputs))}")
        return list(self._stream(table, request))

    def _columns(self, renamed: Renamed, request: _Request) -> Columns:
        return Columns.for_model(renamed, self.spec.widths, [task.name for task in request.given])

    def _stream(self, table: Table, request: _Request) -> Iterator[Prediction]:
        def batches() -> Iterator[list[Dialogue]]:
            for batch in table.batches(_TURNS_AT_ONCE):
                yield [_with_given(dialogue, table.name, request.given) for dialogue in batch]

        # A first pass finds bad rows before anything is printed.
        turns = (turn for batch in batches() for dialogue in batch for turn in dialogue.turns)
        found = {name for turn in turns for name in ENCODED if getattr(turn, name)}
        for note in table.notes():
            console.say_once(note)
        if unread := sorted(found - self.spec.widths.keys()):
            console.say(
                f"The model reads only {', '.join(self.spec.widths)}: the rows' {' and '.join(unread)} is not used"
            )
        for batch in batches():
            yield from self._in_order(batch, request)

    @torch.inference_mode()
    def _in_order(self, dialogues: Sequence[Dialogue], request: _Request) -> list[Prediction]:
        split = Split.of([dialogue.turns for dialogue in dialogues], request.given)
        encoded, places = self.encoder.directly(split, self.spec.widths), np.concatenate([d.places for d in dialogues])
        for (modality, path), why in encoded.skipped.items():
            console.say(f"Predicting without the {modality} of {path}: {why}")
        answers = [answer for chunk in encoded.chunks() for answer in self._answers(encoded, chunk, request)]
        return [answers[row] for row in places.argsort() if places[row] != CONTEXT]

    def _answers(self, encoded: EncodedSplit, chunk: np.ndarray, request: _Request) -> list[Prediction]:
        split, rows, tasks = encoded.split, encoded.split.rows(chunk), self.spec.tasks
        output = self.model(encoded.batch(chunk).only(request.modalities).to(self.device))
        given = {name: targets[rows] for name, targets in split.targets.items()}
        answers = self.calibration.interpret(tasks, self.model.arrays(output), given).by_turn(tasks)
        found = [{"id": split.turns[row].id, **answer} for row, answer in zip(rows.tolist(), answers, strict=True)]
        heard = np.any([encoded.present[name][rows] for name in request.modalities], axis=0)
        for index in np.flatnonzero(~heard).tolist():
            found[index]["no_input"] = True
        if request.explain:
            values = {name: value.tolist() for name, value in self.model.explain(output).items()}
            for index, prediction in enumerate(found):
                prediction["explanation"] = {name: column[index] for name, column in values.items()}
        return found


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
