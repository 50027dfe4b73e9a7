"""The one reader of tables: CSV, TSV, .xlsx, JSON Lines, Parquet and `datasets` folders, as people save them."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from qmtl import console
from qmtl.data.schema import fold
from qmtl.errors import UserError

MAX_CELL = 2_000_000  # characters
MAX_WORKBOOK = 2 * 2**30  # bytes, unpacked
HEADER_WITHIN = 50  # rows
_ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "cp1252",
    "cp1251",
    "cp932",
    "gb18030",
)

Source = str | Path | Iterable[Mapping[str, Any] | str]
Numbered = Iterator[tuple[int, Sequence[Any]]]


class Row(NamedTuple):
    """One row, with its cells under folded column names."""

    file: str
    number: int
    cells: Mapping[str, Any]
    lacks: int = 0  # how many cells it has fewer than the header

    def text(self, column: str) -> str:
        value = self.cells.get(column)
        if isinstance(value, str):
            if len(value) > MAX_CELL:
                raise self.error(f"{column} is longer than the limit of {MAX_CELL:,} characters")
            return value.strip()
        if value is None or (isinstance(value, float) and value != value):
            return ""
        if isinstance(value, list | dict | bytes):
            raise self.error(f"{column} holds a {type(value).__name__}, where text or a number is expected")
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def integer(self, column: str) -> int:
        digits = self.text(column).removesuffix(".0")
        if not digits.isdecimal() or len(digits) > 18:
            raise self.error(f"{column} is {digits[:40]!r}, not a whole number")
        return int(digits)

    def choice(self, column: str, options: Collection[str]) -> str | None:
        """The option that the cell spells, or None if it is empty."""
        value = fold(self.text(column)).removesuffix(".0")
        if value and value not in options:
            raise self.error(f"{column} is {self.text(column)[:40]!r}, not one of {', '.join(options)}")
        return value or None

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.file}, row {self.number}: {problem}")


def read_table(source: Source, required: Collection[str] = (), any_of: Collection[str] = ()) -> Iterator[Row]:
    """Stream the rows that are not blank. The header is the first row with all `required` columns and `any_of`.

    `source` is a file, or a table in memory: a DataFrame, a `datasets.Dataset`, or mappings or texts, one for each row.
    """
    if not isinstance(source, str | Path):
        return _Header(Path("input"), frozenset(required), frozenset(any_of)).records(_held_records(source))
    path = Path(source)
    if not path.exists():
        raise UserError(f"{path} does not exist")
    header = _Header(path, frozenset(required), frozenset(any_of))
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".parquet":
        return header.rows(_arrow_rows(path))
    if suffix in (".xlsx", ".xlsm"):
        return header.rows(_sheet_rows(path, header))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return header.records(_json_records(path))
    if suffix in (".xls", ".ods", ".pkl", ".pickle", ".gz", ".zip"):
        raise UserError(f"{path}: cannot read {suffix} files; save it as CSV, .xlsx, JSON Lines or Parquet")
    return header.unbroken(header.rows(_delimited_rows(path, header)))


def open_text(path: Path) -> TextIO:
    import chardet

    data = path.read_bytes()
    found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, prefer_superset=True)
    return io.TextIOWrapper(io.BytesIO(data), encoding=found["encoding"] or "utf-8", newline="")


def read_json(path: Path) -> Any:
    try:
        return json.load(open_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def record_row(file: str, number: int, record: object) -> Row:
    if not isinstance(record, Mapping):
        raise UserError(f"{file}, row {number}: expected an object with named fields, not a {type(record).__name__}")
    return Row(file, number, {fold(str(name)): value for name, value in record.items()})


class _Header(NamedTuple):
    path: Path
    required: frozenset[str]
    any_of: frozenset[str]

    def fits(self, names: Iterable[object]) -> bool:
        folded = {fold(str(name)) for name in names}
        return self.required <= folded and self.has_content(folded)

    def has_content(self, names: Iterable[str]) -> bool:
        return not self.any_of or not self.any_of.isdisjoint(names)

    def missing(self, candidates: Iterable[Iterable[object]]) -> UserError:
        named = [[fold(str(cell))[:30] for cell in cells if cell] for cells in candidates]
        best = max(filter(None, named), key=lambda names: len((self.required | self.any_of) & set(names)), default=[])
        lacking = ", ".join(sorted(self.required - set(best))) or " or ".join(sorted(self.any_of))
        found = f"found {', '.join(best[:20])}" if best else "the file is empty"
        return UserError(f"{self.path}: no column named {lacking} ({found})")

    def rows(self, table: Numbered) -> Iterator[Row]:
        top = list(islice(table, HEADER_WITHIN))
        start = next((index for index, (_, cells) in enumerate(top) if self.fits(cells)), None)
        if start is None:
            raise self.missing(cells for _, cells in top)
        file, names = str(self.path), [fold(str(cell or "")) for cell in top[start][1]]
        if titles := sum(not all(map(_blank, cells)) for _, cells in top[:start]):
            _say_once(f"{file}: row {top[start][0]} is taken as the header, and the {titles} above it as a title")
        first_row = top[start + 1][1] if start + 1 < len(top) else []
        while not names[-1] and all(map(_blank, first_row[len(names) - 1 : len(names)])):  # a trailing separator
            names.pop()
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"{file}, row {top[start][0]}: the column {repeated[0]} appears twice")
        for number, cells in chain(top[start + 1 :], table):
            row = Row(file, number, dict(zip(names, cells, strict=False)), max(0, len(names) - len(cells)))
            if not all(map(_blank, cells[len(names) :])):
                raise row.error(f"more cells than the header's {len(names)}: put quotes around text with a separator")
            if not all(map(_blank, cells)) and not (isinstance(cells[0], str) and list(cells) == top[start][1]):
                yield row

    def unbroken(self, rows: Iterator[Row]) -> Iterator[Row]:
        """A line may leave out its last, empty cells. It is refused if it looks like the rest of the line before."""
        lacked = 0
        for row in rows:
            if row.lacks and ((lacked and len(row.cells) == lacked + 1) or not self.has_content(row.cells)):
                raise row.error("fewer cells than the header: fill the row out, or quote text that has a line break")
            lacked = row.lacks
            yield row

    def records(self, records: Iterator[tuple[int, object]]) -> Iterator[Row]:
        names: set[str] = set()
        for number, record in records:
            row = record_row(str(self.path), number, record)
            names.update(row.cells)
            if row.cells:
                yield row
        if not self.fits(names):
            raise self.missing([sorted(names)])


@cache
def _say_once(message: str) -> None:
    console.say(message)


def _quotes_are_text(path: Path) -> bool:
    """Whether a TSV was written without quoting: its lines are whole rows, though a quote in it opens no whole cell."""
    tabs, stray = set(), False
    for line in dropwhile(lambda line: "\t" not in line, filter(str.strip, open_text(path))):
        cells = line.rstrip("\r\n").split("\t")
        tabs.add(len(cells))
        stray |= any(cell.startswith('"') and not re.fullmatch(r'"(?:[^"]|"")*+"', cell) for cell in cells)
    return stray and len(tabs) == 1


def _blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _delimited_rows(path: Path, header: _Header) -> Numbered:
    csv.field_size_limit(MAX_CELL)
    file, number = open_text(path), 0
    try:
        top = list(islice(file, HEADER_WITHIN))
        if len(first := "".join(top[:1]).strip().lower()) == 5 and first.startswith("sep="):
            top[0] = "\n"  # Excel's hint
        # The last separator occurs in no text: it reads a table of one column, commas and all.
        splits = [
            (mark, next(csv.reader([line[:100_000]], delimiter=mark), [])) for line in top for mark in "\x1f,;\t|"
        ]
        separator = next((mark for mark, cells in splits if header.fits(cells)), None)
        if separator is None:
            raise header.missing(cells for _, cells in reversed(splits[:5]))
        quote = None if separator == "\t" and _quotes_are_text(path) else '"'
        reader = csv.reader(chain(top, file), delimiter=separator, quotechar=quote, strict=True, skipinitialspace=True)
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        cause = (
            f"a cell is over {MAX_CELL:,} characters" if "limit" in str(error) else "a quote is not closed or doubled"
        )
        raise UserError(f"{path}, row {number + 1}: {cause}") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not text in one encoding: save it as UTF-8") from error


def _sheet_rows(path: Path, header: _Header) -> Numbered:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK:
                raise UserError(f"{path} unpacks to over {MAX_WORKBOOK >> 30} GB: save it as CSV or Parquet")
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{path} is not an .xlsx workbook: {error}") from error
    sheets = [sheet for sheet in book if any(map(header.fits, islice(sheet.values, HEADER_WITHIN)))]
    if len(sheets) > 1:
        raise UserError(f"{path}: the sheets {', '.join(sheet.title for sheet in sheets)} all fit; keep one")
    sheet = (sheets or book.worksheets)[0]
    sheet.reset_dimensions()  # some programs record too small a size
    yield from enumerate(map(list, sheet.values), 1)
    book.close()


def _json_records(path: Path) -> Iterator[tuple[int, object]]:
    file, number = open_text(path), 0
    try:
        for number, line in enumerate(file, 1):
            if number == 1 and line.lstrip().startswith("["):
                yield from enumerate(json.loads(line + file.read()), 1)
            elif line.strip():
                yield number, json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, row {number}: not valid JSON: {error}") from error


def _arrow_rows(path: Path) -> Numbered:
    import datasets
    import pyarrow.parquet

    try:
        if path.is_dir():
            dataset = datasets.Dataset.load_from_disk(str(path))
            features, batches = dataset.features, dataset.data.table.to_batches(1024)
        else:
            file = pyarrow.parquet.ParquetFile(path)
            features, batches = datasets.Features.from_arrow_schema(file.schema_arrow), file.iter_batches(1024)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is neither a Parquet file nor one split saved by `datasets`: {error}") from error

    yield 0, list(features)
    for number, record in enumerate(_named_labels(features, batches), 1):
        yield number, list(record.values())


def _named_labels(features: Mapping[str, Any], batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    def cell(feature: Any, value: Any) -> Any:
        if isinstance(value, list) and hasattr(getattr(feature, "feature", None), "names"):
            return [cell(feature.feature, item) for item in value]
        if hasattr(feature, "names"):  # a ClassLabel
            return feature.names[value] if value is not None and value >= 0 else None
        return value

    for record in chain.from_iterable(batch.to_pylist() for batch in batches):
        yield {name: cell(feature, record[name]) for name, feature in features.items()}


def _held_records(table: Any) -> Iterator[tuple[int, object]]:
    if hasattr(table, "iterrows"):  # a DataFrame iterates over its column names, and has several kinds of "missing"
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif hasattr(table, "features"):
        table = _named_labels(table.features, table.with_format("arrow").iter(1024))
    return enumerate(({"text": record} if isinstance(record, str) else record for record in table), 1)
