"""Prediction, as a stream, without Lightning."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from qmtl import console, hardware
from qmtl.data.batch import EncodedSplit
from qmtl.data.rows import Columns
from qmtl.data.schema import Conversation, Turn, fold
from qmtl.data.split import Split
from qmtl.data.tables import Row, read_table, record_row
from qmtl.encoders.encode import StreamEncoder
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.saving.format import SavedModel
from qmtl.tasks.classification import Classification
from qmtl.tasks.columns import LabelColumn

Rows = Iterable[Mapping[str, Any] | str]
Renamed = Mapping[str, str] | None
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
        self.model, self.calibration = saved.restore().to(self.device), saved.calibration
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
    ) -> Iterator[Prediction]:
        """Predictions for a table of any length, in order, a few conversations at a time."""
        path, layout, request = Path(path), self._columns(columns), self._request(modalities, given, explain)
        if path.exists() and not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is a pipe, and a table is read twice: save it to a file")
        read = partial(read_table, path, {*layout.required, *(task.name for task in request.given)}, layout.content)
        return self._stream(read, layout, path.absolute().parent, request)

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
        if hasattr(rows, "iterrows"):  # a DataFrame iterates over its column names
            rows = rows.to_dict("records")  # type: ignore[attr-defined]
        layout, table = self._columns(columns), []
        for number, given in enumerate([rows] if isinstance(rows, str | Mapping) else rows, 1):
            table.append(
                record_row("input", number, {layout.names["text"]: given} if isinstance(given, str) else given)
            )
            if layout.content.isdisjoint(table[-1].cells):
                raise table[-1].error(f"it has none of {', '.join(sorted(layout.content))}")
        if absent := [task.name for task in request.given if all(task.name not in row.cells for row in table)]:
            raise UserError(f"{absent[0]} is given, but no row has it")
        return list(self._stream(lambda: table, layout, Path.cwd(), request))

    def _columns(self, renamed: Renamed) -> Columns:
        layout = Columns(renamed, [name for name in self.spec.widths if name not in ENCODED])
        read = {"text": ["text"], "audio": ["audio", "video"], "vision": ["image", "video"]}
        roles = [role for name in self.spec.widths for role in read.get(name, [])]
        layout.content = {*(layout.names[role] for role in roles), *layout.features}
        return layout

    def _stream(
        self, read: Callable[[], Iterable[Row]], layout: Columns, folder: Path, request: _Request
    ) -> Iterator[Prediction]:
        def turn_of(row: Row, index: int) -> Turn:
            turn = layout.turn(row, index, folder)
            return turn._replace(labels=_given_labels(row, request.given)) if request.given else turn

        # A first pass finds bad rows before anything is printed, and where each conversation ends: they may interleave.
        last_rows, found = {}, set[str]()
        for index, row in enumerate(read()):
            turn = turn_of(row, index)
            found.update(name for name in ENCODED if getattr(turn, name))
            last_rows[layout.conversation(row)] = index
        if unread := sorted(found - self.spec.widths.keys()):
            console.say(
                f"The model reads only {', '.join(self.spec.widths)}: the rows' {' and '.join(unread)} is not used"
            )
        last_rows.pop("", None)
        held: dict[str | int, tuple[list[int], Conversation]] = {}
        start = count = reach = 0
        for index, row in enumerate(read()):
            name = layout.conversation(row)
            places, turns = held.setdefault(name or index, ([], []))
            places.append(index - start)
            turns.append(turn_of(row, index))
            count, reach = count + 1, max(reach, last_rows.get(name, index))
            if count >= _TURNS_AT_ONCE and reach == index:
                yield from self._in_order(held.values(), request)
                held, start, count = {}, index + 1, 0
        if held:
            yield from self._in_order(held.values(), request)

    @torch.inference_mode()
    def _in_order(self, held: Iterable[tuple[list[int], Conversation]], request: _Request) -> list[Prediction]:
        places, conversations = zip(*held, strict=True)
        encoded = self.encoder.directly(Split.of(conversations, request.given), self.spec.widths)
        for (modality, path), why in encoded.skipped.items():
            console.say(f"Predicting without the {modality} of {path}: {why}")
        answers = [answer for chunk in encoded.chunks() for answer in self._answers(encoded, chunk, request)]
        return [answers[row] for row in np.argsort(np.concatenate(places))]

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


def _given_labels(row: Row, tasks: Sequence[Classification]) -> dict[str, str]:
    labels = {}
    for task in tasks:
        if (cell := LabelColumn(task.name).cell(row.cells.get(task.name))) is not None:
            if (place := task.lookup([str(cell)])[str(cell)]) is None:
                raise row.error(f"{task.name} is {str(cell)[:40]!r}, not one of {', '.join(task.classes)}")
            labels[task.name] = task.classes[place]
    return labels
