"""Rows from lines of text that are still being written, as on stdin."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, zip_longest
from typing import Any, BinaryIO

from qmtl.data.columns import USUAL, Columns
from qmtl.data.schema import folded
from qmtl.data.text_files import HEADER_WITHIN, MAX_CELL, split_line
from qmtl.errors import UserError

_SEPARATORS = ",\t;|"
_ROLES = {name for names in USUAL.values() for name in names}
Numbered = Iterator[tuple[int, str]]


def rows_of_lines(file: BinaryIO, columns: Columns, encoding: str | None) -> Iterator[Any]:
    """The first line that is not blank decides whether they are JSON objects, a table, or plain texts."""
    lines = enumerate(_decoded(file, encoding or "utf-8"), 1)
    number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    whole = chain([(number, first)] * bool(number), lines)
    if re.match(r'\s*(\{\s*"|\[\s*\{|[\[{]\s*$)', first):
        yield from _objects(whole)
    elif mark := next((mark for mark in _SEPARATORS if _names(first, mark) & columns.content), None):
        yield from _table(split_line(first, mark), (line for _, line in lines), mark, number)
    else:
        yield from [""] * (number - 1)  # so that each text's id is its line's
        yield from _texts(whole)


def _objects(lines: Numbered) -> Iterator[dict[str, Any]]:
    for number, line in lines:
        if isinstance(row := _parsed(line), dict):
            yield row
        elif line.strip():
            raise UserError(f"stdin, line {number}: it is not a JSON object, and JSON on stdin has one on each line")


def _texts(lines: Numbered) -> Iterator[str]:
    for number, line in lines:
        if number <= HEADER_WITHIN and any(len(_names(line, mark) & _ROLES) > 1 for mark in _SEPARATORS):
            raise UserError(f"stdin, line {number}: it is a table's header, which on stdin must come first")
        yield line


def _decoded(file: BinaryIO, encoding: str) -> Iterator[str]:
    try:
        decode = codecs.getdecoder(encoding)
    except LookupError as error:
        raise UserError(f"there is no encoding {encoding!r}") from error
    for number, line in enumerate(iter(partial(file.readline, MAX_CELL + 1), b""), 1):
        if len(line) > MAX_CELL:
            raise UserError(f"stdin, line {number}: it is longer than the limit of {MAX_CELL:,} bytes")
        try:
            yield from io.StringIO(decode(line)[0].removeprefix("\ufeff"), newline=None)  # a lone \r ends a line too
        except UnicodeError as error:
            raise UserError(f"stdin, line {number}: it is not {encoding}; name its encoding with --encoding") from error


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return None


def _names(line: str, separator: str) -> set[str]:
    return set(map(folded, split_line(line, separator)))


def _table(header: list[str], lines: Iterator[str], separator: str, above: int) -> Iterator[dict[str, str]]:
    csv.field_size_limit(MAX_CELL)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in filter(any, reader):
            if any(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
            yield dict(zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise UserError(f"stdin, line {above + reader.line_num}: {error}") from error
