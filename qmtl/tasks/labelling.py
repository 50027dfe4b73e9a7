"""Reading the label columns of a user's tables. The first table decides each task's kind and classes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from qmtl.errors import UserError
from qmtl.tasks.columns import Cell, Kind, LabelColumn
from qmtl.tasks.task import Label, Task

Cells = tuple[Cell | None, ...]  # a row's, one for each task
Complaint = Callable[[str], Exception]  # from a problem to an error that names the row


class Labelling:
    """Call `cells` for each of a table's rows, and then `labels` for them all.

    Args:
        notes: Where to add what a user should hear.
        expected: The tasks of a model that is being tested. Their classes serve if there is no training table.
    """

    def __init__(
        self, columns: Sequence[LabelColumn], notes: list[str], expected: Mapping[str, Task], trains: bool
    ) -> None:
        self.columns, self.notes, self.expected, self.trains = columns, notes, expected, trains
        self.names = [column.name for column in columns]
        self.tasks: list[Task] = []
        self._kinds: list[Kind] = []
        self._complaints: dict[Cells, Complaint] = {}  # for the first row with each combination
        self._markers = Counter[tuple[str, str]]()

    def cells(self, row: Mapping[Any, Any], complaint: Complaint) -> Cells:
        cells = tuple(column.cell(row.get(column.name)) for column in self.columns)
        self._complaints.setdefault(cells, complaint)
        for column, cell in zip(self.columns, cells, strict=True):
            if cell is None and column.is_marker(row.get(column.name)):
                self._markers[column.name, row[column.name].strip()] += 1
        return cells

    def labels(self, rows: Sequence[Cells]) -> list[Mapping[str, Label]]:
        """Each row's labels by task. Rows with equal labels share one mapping."""
        counts = [
            Counter(cells[index] for cells in rows if cells[index] is not None) for index in range(len(self.names))
        ]
        first = not self._kinds
        if first:
            self._kinds = list(map(self._kind, self.columns, counts, strict=True))
        parsed = list(map(self._parsed, range(len(counts)), counts, strict=True))
        if first:
            self.tasks = list(map(self._task, self.columns, self._kinds, counts, parsed, strict=True))
        for (name, marker), count in self._markers.items():
            self.notes.append(
                f"{count:,} {name} labels are {marker!r}, and count as missing. "
                f'--data.label_map \'{{{name}: {{"{marker}": "{marker}"}}}}\' keeps it as a class'
            )
        shared = {
            cells: MappingProxyType(
                {name: own[cell] for name, own, cell in zip(self.names, parsed, cells, strict=True) if cell is not None}
            )
            for cells in self._complaints
        }
        self._complaints, self._markers = {}, Counter()
        return [shared[cells] for cells in rows]

    def _kind(self, column: LabelColumn, cells: Counter[Any]) -> Kind:
        if not cells:
            raise UserError(f"the column {column.name} has no label in it")
        kind, remark = column.kind_of(cells)
        self.notes += filter(None, [remark])
        return kind

    def _parsed(self, index: int, cells: Counter[Any]) -> dict[Cell, Label]:
        parse, parsed = self.columns[index].parser(self._kinds[index]), {}
        for cell in cells:
            try:
                parsed[cell] = parse(cell)
            except ValueError as error:
                complaint = next(complaint for row, complaint in self._complaints.items() if row[index] == cell)
                raise complaint(f"{self.names[index]} is {str(cell)[:40]!r}, not {error}") from None
        return parsed

    def _task(self, column: LabelColumn, kind: Kind, cells: Counter[Any], parsed: Mapping[Cell, Label]) -> Task:
        labels = Counter[Label]()
        for cell, count in cells.items():
            labels[parsed[cell]] += count
        model = self.expected.get(column.name)
        if model and kind == model.kind and (not self.trains or model.kind == "ordinal"):
            return replace(model, weight=1.0).covering(labels if self.trains else ())
        return column.task(kind, labels)
