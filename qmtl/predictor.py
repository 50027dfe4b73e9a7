"""Prediction, as a stream, without Lightning."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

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
_TURNS_AT_ONCE = 1024


class Predictor:
    """A saved model, ready for rows. A row is a text, or a mapping with the columns of a `custom` table."""

    def __init__(self, model: str | Path, device: str | None = None) -> None:
        self.device = torch.device(device) if device else hardware.default_device()
        self.model = SavedModel.read(model).restore().to(self.device)
        self.encoder = SplitEncoder(self.model.encoders, list(self.model.widths), self.device)

    def predict(self, rows: Rows, columns: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        """One prediction for each row, in order. Rows with the same `conversation` are each other's context."""
        return self._all(rows, columns, explain=False)

    def explain(self, rows: Rows, columns: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        """Predictions, each with an `explanation`: modality shares, entanglement, or what else the network offers."""
        return self._all(rows, columns, explain=True)

    def stream(self, path: str | Path, columns: Mapping[str, str] | None = None) -> Iterator[dict[str, Any]]:
        """Predictions for a table of any length, in order, a few conversations at a time."""
        path, layout = Path(path), self._columns(columns)
        if not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is not a file")
        return self._stream(
            lambda: read_table(path, layout.required, layout.content), layout, path.absolute().parent, explain=False
        )

    def _all(self, rows: Rows, columns: Mapping[str, str] | None, *, explain: bool) -> list[dict[str, Any]]:
        if hasattr(rows, "iterrows"):  # a DataFrame iterates over its column names
            rows = rows.to_dict("records")  # type: ignore[attr-defined]
        given = [rows] if isinstance(rows, str | Mapping) else rows
        layout = self._columns(columns)
        table = [
            record_row("input", number, {layout.names["text"]: row} if isinstance(row, str) else row)
            for number, row in enumerate(given, 1)
        ]
        if blank := next((row for row in table if layout.content.isdisjoint(row.cells)), None):
            raise blank.error(f"it has none of {', '.join(sorted(layout.content))}")
        return list(self._stream(lambda: table, layout, Path.cwd(), explain=explain))

    def _columns(self, renamed: Mapping[str, str] | None) -> Columns:
        layout = Columns(renamed, [name for name in self.model.widths if name not in ENCODED])
        read = {"text": ["text"], "audio": ["audio", "video"], "vision": ["image", "video"]}
        layout.content = {layout.names[role] for name in self.model.widths for role in read.get(name, [])} | set(
            layout.features
        )
        return layout

    def _stream(
        self, read: Callable[[], Iterable[Row]], layout: Columns, folder: Path, *, explain: bool
    ) -> Iterator[dict[str, Any]]:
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
                yield from self._in_order(held.values(), explain)
                held, start, count = {}, index + 1, 0
        if held:
            yield from self._in_order(held.values(), explain)

    @torch.inference_mode()
    def _in_order(self, held: Iterable[tuple[list[int], Conversation]], explain: bool) -> list[dict[str, Any]]:
        places, conversations = zip(*held, strict=True)
        split = Split(conversations)
        self.encoder.directly(split, self.model.widths)
        for (modality, path), why in split.skipped.items():
            console.say(f"Predicting without the {modality} of {path}: {why}")
        outputs = (self.model(split.batch(chunk).to(self.device)) for chunk in split.chunks())
        answers = [answer for output in outputs for answer in self._answers(output, explain)]
        return [{"id": split.turns[row].id, **answers[row]} for row in np.argsort(np.concatenate(places))]

    def _answers(self, output: Output, explain: bool) -> list[dict[str, Any]]:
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
