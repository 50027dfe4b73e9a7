"""Rows from lines of text that are still being written, as on stdin."""

import codecs
import csv
import json
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from qmtl.data.columns import Columns
from qmtl.data.schema import fold
from qmtl.data.text_files import MAX_CELL, split_line
from qmtl.errors import UserError


def rows_of_lines(file: BinaryIO, columns: Columns, encoding: str | None) -> Iterator[Any]:
    """The first line decides whether they are JSON objects, a table under its header, or plain texts."""
    lines = _decoded(file, encoding or "utf-8")
    if (first := next(lines, None)) is None:
        return
    numbered = enumerate(chain([first], lines), 1)
    if first.lstrip().startswith('{"') or isinstance(_parsed(first), dict):
        for number, line in numbered:
            if not isinstance(row := _parsed(line), dict) and line.strip():
                raise UserError(f"stdin, line {number}: it is not a JSON object, as the first line is")
            yield from [row] if line.strip() else []
    elif separator := next((mark for mark in ",\t;" if _is_header(split_line(first, mark), columns)), None):
        yield from _table(split_line(first, separator), lines, separator)
    else:
        yield from (line for _, line in numbered)


def _decoded(file: BinaryIO, encoding: str) -> Iterator[str]:
    try:
        decode = codecs.getdecoder(encoding)
    except LookupError as error:
        raise UserError(f"there is no encoding {encoding!r}") from error
    for number, line in enumerate(iter(partial(file.readline, MAX_CELL + 1), b""), 1):
        if len(line) > MAX_CELL:
            raise UserError(f"stdin, line {number}: it is longer than the limit of {MAX_CELL:,} bytes")
        try:
            yield decode(line)[0].removeprefix("\ufeff")
        except UnicodeError as error:
            raise UserError(f"stdin, line {number}: it is not {encoding}; name its encoding with --encoding") from error


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_header(cells: list[str], columns: Columns) -> bool:
    return not columns.content.isdisjoint(map(fold, cells))


def _table(header: list[str], lines: Iterator[str], separator: str) -> Iterator[dict[str, str]]:
    reader = csv.reader(lines, delimiter=separator, strict=True)
    try:
        for cells in filter(None, reader):
            if len(cells) != len(header):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
            yield dict(zip(header, cells, strict=True))
    except csv.Error as error:
        raise UserError(f"stdin, line {reader.line_num + 1}: {error}") from error
