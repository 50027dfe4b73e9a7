"""Prediction, as a stream, without Lightning."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from qmtl import console, hardware
from qmtl.data.rows import Columns
from qmtl.data.schema import Conversation
from qmtl.data.split import Split
from qmtl.data.tables import Row, read_table, record_row
from qmtl.encoders.encode import SplitEncoder
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.models.network import Output
from qmtl.models.saved import SavedModel

Rows = Iterable[Mapping[str, Any] | str]
Renamed = Mapping[str, str] | None
Modalities = Collection[str] | None
Prediction = dict[str, Any]
_TURNS_AT_ONCE = 1024


class _Request(NamedTuple):
    modalities: Modalities
    explain: bool


class Predictor:
    """A saved model, ready for rows. A row is a text, or a mapping with the columns of a `custom` table."""

    def __init__(self, model: str | Path, device: str | None = None) -> None:
        self.device = hardware.named_device(device)
        self.model = SavedModel.read(model).restore().to(self.device)
        self.encoder = SplitEncoder(self.model.encoders, list(self.model.widths), self.device)

    def predict(self, rows: Rows, columns: Renamed = None, modalities: Modalities = None) -> list[Prediction]:
        """One prediction for each row, in order. Rows with the same `conversation` are each other's context.

        `columns` gives the rows' own names, as in `{"text": "Utterance"}`. `modalities` keeps only some of them.
        """
        return self._all(rows, columns, _Request(modalities, explain=False))

    def explain(self, rows: Rows, columns: Renamed = None, modalities: Modalities = None) -> list[Prediction]:
        """Predictions, each with an `explanation`: modality shares, entanglement, or what else the network offers."""
        return self._all(rows, columns, _Request(modalities, explain=True))

    def stream(self, path: str | Path, columns: Renamed = None, modalities: Modalities = None) -> Iterator[Prediction]:
        """Predictions for a table of any length, in order, a few conversations at a time."""
        path, layout = Path(path), self._columns(columns)
        if path.exists() and not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is a pipe, and a table is read twice: save it to a file")
        read = partial(read_table, path, layout.required, layout.content)
        return self._stream(read, layout, path.absolute().parent, _Request(modalities, explain=False))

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
        return list(self._stream(lambda: table, layout, Path.cwd(), request))

    def _columns(self, renamed: Renamed) -> Columns:
        layout = Columns(renamed, [name for name in self.model.widths if name not in ENCODED])
        read = {"text": ["text"], "audio": ["audio", "video"], "vision": ["image", "video"]}
        roles = [role for name in self.model.widths for role in read.get(name, [])]
        layout.content = {*(layout.names[role] for role in roles), *layout.features}
        return layout

    def _stream(
        self, read: Callable[[], Iterable[Row]], layout: Columns, folder: Path, request: _Request
    ) -> Iterator[Prediction]:
        # A first pass finds bad rows before anything is printed, and where each conversation ends: they may interleave.
        last_rows = {}
        for index, row in enumerate(read()):
            layout.turn(row, index, folder)
            last_rows[layout.conversation(row)] = index
        last_rows.pop("", None)
        held: dict[str | int, tuple[list[int], Conversation]] = {}
        start = count = reach = 0
        for index, row in enumerate(read()):
            name = layout.conversation(row)
            places, turns = held.setdefault(name or index, ([], []))
            places.append(index - start)
            turns.append(layout.turn(row, index, folder))
            count, reach = count + 1, max(reach, last_rows.get(name, index))
            if count >= _TURNS_AT_ONCE and reach == index:
                yield from self._in_order(held.values(), request)
                held, start, count = {}, index + 1, 0
        if held:
            yield from self._in_order(held.values(), request)

    @torch.inference_mode()
    def _in_order(self, held: Iterable[tuple[list[int], Conversation]], request: _Request) -> list[Prediction]:
        places, conversations = zip(*held, strict=True)
        split = Split(conversations)
        self.encoder.directly(split, self.model.widths)
        for (modality, path), why in split.skipped.items():
            console.say(f"Predicting without the {modality} of {path}: {why}")
        if unknown := set(request.modalities or ()) - set(self.model.widths):
            raise UserError(f"the model has no modality {', '.join(unknown)}: it reads {', '.join(self.model.widths)}")
        batches = (split.batch(chunk).only(request.modalities or self.model.widths) for chunk in split.chunks())
        outputs = (self.model(batch.to(self.device)) for batch in batches)
        answers = [answer for output in outputs for answer in self._answers(output, request.explain)]
        return [{"id": split.turns[row].id, **answers[row]} for row in np.argsort(np.concatenate(places))]

    def _answers(self, output: Output, explain: bool) -> list[Prediction]:
        columns: dict[str, list[Any]] = {}
        for task in self.model.tasks:
            probabilities = (output.logits[task.name] / self.model.temperatures[task.name]).softmax(-1)
            columns[task.name] = [
                {"label": task.classes[best], "probabilities": dict(zip(task.classes, row, strict=True))}
                for best, row in zip(probabilities.argmax(-1).tolist(), probabilities.tolist(), strict=True)
            ]
        if explain:
            values = {name: value.tolist() for name, value in output.explain().items()}
            columns["explanation"] = [
                {name: value[row] for name, value in values.items()} for row in range(len(probabilities))
            ]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
