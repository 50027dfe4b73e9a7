"""The one reader of tables: CSV, TSV, .xlsx, JSON, Parquet, `datasets` folders and tables in memory."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qmtl import console
from qmtl.data import records
from qmtl.data.schema import folded
from qmtl.data.text_files import (
    HEADER_WITHIN,
    MAX_CELL,
    ONE_COLUMN,
    UNPACKERS,
    delimited_rows,
    json_values,
    read_lines,
    split_line,
)
from qmtl.data.workbooks import sheet_rows
from qmtl.errors import UserError
from qmtl.tasks import Label
from qmtl.tasks.regression import Regression

_TOTALS = ("total", "totals", "grand_total", "sum", "average", "mean")
_UNIT = re.compile(r"\(.*\)|\[[^\W\d].*\]|-")

Column = str | int  # a folded name, or a position counted from 1
Source = str | Path | Iterable[Any]
Numbered = Iterator[tuple[int, Sequence[Any]]]


class Row(NamedTuple):
    """One row, with its cells under folded column names."""

    file: str
    number: int
    cells: Mapping[Any, Any]
    nested: bool = False  # whether it is a turn of a dialogue, all of whose turns have this number

    def text(self, column: Column) -> str:
        value = self.cells.get(column)
        if isinstance(value, str):
            if len(value) > MAX_CELL:
                raise self.error(f"{column} is longer than the limit of {MAX_CELL:,} characters")
            return value.strip()
        if value is None or (isinstance(value, float) and value != value):
            return ""
        if isinstance(value, list | dict | bytes | np.ndarray):
            raise self.error(f"{column} holds a {type(value).__name__}, where text or a number is expected")
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def integer(self, column: Column) -> int:
        digits = self.text(column).removesuffix(".0")
        if not digits.isdecimal() or len(digits) > 18:
            raise self.error(f"{column} is {digits[:40]!r}, not a whole number")
        return int(digits)

    def choice(self, column: Column, options: Collection[str]) -> str | None:
        """The option that the cell spells, or None if it is empty."""
        value = folded(self.text(column)).removesuffix(".0")
        if value and value not in options:
            raise self.error(f"{column} is {self.text(column)[:40]!r}, not one of {', '.join(options)}")
        return value or None

    def coded[Meaning](self, column: Column, legend: Mapping[str, Meaning]) -> Meaning | None:
        """What the cell's code stands for, or None if it is empty."""
        return legend.get(self.choice(column, legend) or "")

    def rating(self, column: Column) -> Label | None:
        """The cell's number, or None if it is empty."""
        try:
            return Regression.parse(cell) if (cell := self.text(column)) else None
        except ValueError:
            raise self.error(f"{column} is {cell[:40]!r}, not a number") from None

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.file}, row {self.number}: {problem}")


def read_table(
    source: Source,
    required: Collection[Column] = (),
    any_of: Collection[Column] = (),
    encoding: str | None = None,
    before: int = 0,
    advice: str = "",
) -> Iterator[Row]:
    """Stream the rows that are not blank. The header is the first row with all `required` columns and `any_of`.

    `source` is a file, or a table in memory: a DataFrame, a `datasets.Dataset`, or mappings or texts, one for each row.
    A file needs no header if all the `required` columns are positions. Rows in memory are numbered from `before`.
    `advice` says what to do about a column that is not there.
    """
    header = _Header("input", frozenset(required), frozenset(any_of), advice)
    if not isinstance(source, str | Path):
        return header.from_records((before + number, record) for number, record in records.held_records(source))
    path, header = Path(source), header._replace(file=str(source))
    if not path.exists():
        raise UserError(f"{path} does not exist")
    suffix = (path.with_suffix("") if path.suffix.lower() in UNPACKERS else path).suffix.lower()
    if path.is_dir() or suffix == ".parquet":
        return header.from_records(records.arrow_records(path))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return header.from_records(records.json_records(path, encoding))
    if suffix in (".xlsx", ".xlsm"):
        return _without_summaries(header.rows(sheet_rows(path, header.fits)), header)
    if suffix in (".xls", ".ods", ".pkl", ".pickle", ".zip", ".npz", ".npy", ".h5"):
        raise UserError(f"{path}: a {suffix} file is not read as a table; use CSV, .xlsx, JSON Lines or Parquet")
    return _text_rows(path, read_lines(path, encoding), header, plain=suffix in (".txt", ""))


def read_json(path: Path) -> Any:
    return next(json_values(path), (0, None))[1]


def record_row(file: str, number: int, record: object) -> Row:
    if isinstance(record, str):
        return Row(file, number, {"text": record})
    if not isinstance(record, Mapping):
        raise UserError(f"{file}, row {number}: expected an object with named fields, not a {type(record).__name__}")
    return Row(file, number, {folded(str(name)): value for name, value in record.items()})


class _Header(NamedTuple):
    file: str
    required: frozenset[Column]
    any_of: frozenset[Column]
    advice: str

    @property
    def positions(self) -> list[int]:
        return [column for column in self.required if isinstance(column, int)]

    @property
    def optional(self) -> bool:
        return bool(self.required) and len(self.positions) == len(self.required)

    def fits(self, names: Sequence[object]) -> bool:
        columns = {*(folded(str(name)) for name in names), *range(1, len(names) + 1)}
        return self.required <= columns and self.has_content(columns)

    def has_content(self, columns: Iterable[Column]) -> bool:
        return not self.any_of or not self.any_of.isdisjoint(columns)

    def missing(self, candidates: Iterable[Sequence[object]]) -> UserError:
        named = [[folded(str(cell))[:30] for cell in cells if cell] for cells in candidates]
        best = max(filter(None, named), key=lambda names: len((self.required | self.any_of) & set(names)), default=[])
        if not best:
            return UserError(f"{self.file} is empty")
        if max(self.positions, default=0) > len(best):
            return UserError(f"{self.file} has no column {max(self.positions)}: it has {len(best)}")
        lacking = ", ".join(sorted(map(str, self.required - {*best, *self.positions})))
        lacking = lacking or ("text" if "text" in self.any_of else " or ".join(sorted(map(str, self.any_of))))
        return UserError(
            f"{self.file}: no column named {lacking} (found {', '.join(best[:20])}). {self.advice}".strip()
        )

    def rows(self, table: Numbered, lines: bool = False) -> Iterator[Row]:
        """A line of text may leave out its last, empty cells, unless it looks like the rest of the line before."""
        top = list(islice(table, HEADER_WITHIN))
        start = next((index for index, (_, cells) in enumerate(top) if self.fits(cells)), None)
        if start is None:
            raise self.missing(cells for _, cells in top)
        header, lacked = top[start][1], 0
        names: Sequence[Column]
        if self.optional and "text" not in (folded(str(cell)) for cell in header):
            names, header, start = range(1, max(len(cells) for _, cells in top) + 1), [], -1
        else:
            if titles := sum(not all(map(_blank, cells)) for _, cells in top[:start]):
                console.say_once(f"{self.file}: row {top[start][0]} is the header, and the {titles} above it a title")
            names = self._names(*top[start], top[start + 1][1] if start + 1 < len(top) else [])
        spellings = {case(str(cell)) for cell in header if cell for case in (str, str.lower, str.upper, str.title)}
        positions = self.positions
        for number, cells in chain(top[start + 1 :], table):
            if all(map(_blank, cells)) and not len(cells) == len(names) == 1:  # in one column, "" is an empty text
                continue
            if len(spellings.intersection(cells)) > 1 and self.fits(cells):  # another file was joined on
                names = self._names(number, cells, names)
                continue
            found = dict(zip(names, cells, strict=False))
            row, lacks = Row(self.file, number, _with_positions(found, cells, positions)), len(names) - len(cells)
            if not all(map(_blank, cells[len(names) :])):
                raise row.error(f"more cells than the header's {len(names)}: put quotes around text with a separator")
            if lines and lacks > 0 and ((lacked and len(cells) == lacked + 1) or not self.has_content(row.cells)):
                raise row.error("fewer cells than the header: fill the row out, or quote text that has a line break")
            lacked = max(lacks, 0)
            yield row

    def _names(self, number: int, cells: Sequence[Any], below: Sequence[Any]) -> list[str]:
        names = [folded(str(cell or "")) for cell in cells]
        while not names[-1] and all(map(_blank, below[len(names) - 1 : len(names)])):  # a trailing separator
            names.pop()
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"{self.file}, row {number}: the column {repeated[0]} appears twice")
        return names

    def from_records(self, table: records.Records) -> Iterator[Row]:
        names: dict[str, None] = {}
        for number, record in table:
            turns = records.nested_turns(record)
            for item in [record] if turns is None else turns:
                cells = record_row(self.file, number, item).cells
                names |= dict.fromkeys(cells)
                if cells:
                    cells = _with_positions(cells, list(cells.values()), self.positions)
                    yield Row(self.file, number, cells, nested=turns is not None)
        if not self.fits(list(names)):
            raise self.missing([list(names)])


def _with_positions(found: Mapping[Any, Any], cells: Sequence[Any], positions: Sequence[int]) -> Mapping[Any, Any]:
    return {**found, **{place: cells[place - 1] for place in positions if place <= len(cells)}} if positions else found


def _blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _without_summaries(rows: Iterator[Row], header: _Header) -> Iterator[Row]:
    """A spreadsheet's row of units under the header, and its total at the end, are not data."""

    def cells(row: Row) -> list[str]:
        return [str(cell).strip() for cell in row.cells.values() if not _blank(cell)]

    def holds_units(row: Row) -> bool:
        """A lone cell that is the row's input, such as the text "(laughs)", is data."""
        is_input = any(not _blank(row.cells.get(column)) for column in header.any_of or header.required)
        return len(cells(row)) >= (2 if is_input else 1) and all(map(_UNIT.fullmatch, cells(row)))

    held = next(rows, None)
    if held and holds_units(held):
        console.say_once(f"{held.file}: row {held.number} is skipped, as it holds units")
        held = next(rows, None)
    if held is None:
        return
    for row in rows:
        yield held
        held = row
    title, *sums = cells(held) or [""]
    if folded(title).rstrip(":") in _TOTALS and sums and all(re.fullmatch(r"-?[\d.,]+%?", cell) for cell in sums):
        console.say_once(f"{held.file}: row {held.number} is skipped, as it holds a total")
    else:
        yield held


def _text_rows(path: Path, lines: list[str], header: _Header, plain: bool) -> Iterator[Row]:
    if lines and re.fullmatch(r"sep=.", lines[0].strip().lower()):
        lines[0] = "\n"  # Excel's hint
    top = lines[:HEADER_WITHIN]
    marks = [ONE_COLUMN, *",;\t|"]
    if header.optional:  # with no names to find, the separator is the one that divides the lines alike
        widths = {mark: [len(split_line(line, mark)) for line in top if line.strip()] for mark in "\t,;|"}
        shares = {mark: max(map(found.count, set(found) - {1}), default=0) for mark, found in widths.items()}
        marks = [max(shares, key=shares.__getitem__)] if 2 * max(shares.values()) > len(widths[","]) else marks[:1]
    splits = [(index, mark, split_line(line, mark)) for index, line in enumerate(top) for mark in marks]
    start, separator = next(((index, mark) for index, mark, cells in splits if header.fits(cells)), (None, ""))
    headless = start is None or (start > 0 and separator == ONE_COLUMN)  # a word further down is no header
    if plain and headless and not header.required and "text" in header.any_of and not all("\t" in line for line in top):
        texts = ((index, line) for index, line in enumerate(lines) if line.strip())
        return (Row(str(path), index + 1, {"id": index, "text": line}) for index, line in texts)
    if start is None:
        raise header.missing(sorted((cells for *_, cells in splits[: len(marks)]), key=len, reverse=True))
    return _without_summaries(header.rows(delimited_rows(path, lines, separator, start), lines=True), header)
