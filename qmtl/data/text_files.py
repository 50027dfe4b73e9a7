"""Text files as people save them: decoded, and divided into cells or JSON values."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from qmtl import console
from qmtl.errors import UserError

MAX_CELL = 2_000_000  # characters
HEADER_WITHIN = 50  # rows
MAX_UNPACKED = 2 * 2**30  # bytes
ONE_COLUMN = "\x1f"  # a separator that occurs in no text: it reads a table of one column, commas and all
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Unicode, and what Windows writes in each region. Offered every encoding, chardet misreads short files.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1257))),
    *("gb18030", "big5hkscs"),
)
_SPACE = re.compile(r"\s*")


def read_text(path: Path, encoding: str | None = None) -> str:
    import chardet

    data, guessed = _unpacked(path), encoding is None
    if encoding is None:
        found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, prefer_superset=True)
        if (encoding := found["encoding"]) is None:
            raise UserError(f"{path} is not a table: it holds {found['mime_type']} data")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise UserError(f"there is no encoding named {encoding}: try utf-8, or a code page such as cp1252") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text throughout: save it as UTF-8, or name its encoding") from error
    if guessed and not encoding.lower().startswith("utf") and (odd := re.search(r"[^\0-\x7f]", text)):
        sample = " ".join(text[max(odd.start() - 20, 0) : odd.start() + 40].split())
        console.say_once(f"{path} is read as {encoding}: {sample!r}. If that is garbled, name its encoding")
    return text


def _unpacked(path: Path) -> bytes:
    try:
        if path.suffix.lower() not in UNPACKERS:
            return path.read_bytes()
        with UNPACKERS[path.suffix.lower()](path) as file:
            data = file.read(MAX_UNPACKED + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if len(data) > MAX_UNPACKED:
        raise UserError(f"{path} unpacks to over {MAX_UNPACKED >> 30} GB: unpack it first")
    return data


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Lines with their endings. Files that were joined keep a byte-order mark at the start of each."""
    return [line.removeprefix("\ufeff") for line in io.StringIO(read_text(path, encoding), newline="")]


def json_values(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """The JSON values in a file, each with the line on which it starts: one for JSON, and many for JSON Lines."""
    text, decoder, line, start, end = read_text(path, encoding), json.JSONDecoder(), 1, 0, 0
    while (end := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, end), end
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, row {line}: not valid JSON: {error}") from error
        yield line, value


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator), [])


def delimited_rows(path: Path, lines: Sequence[str], separator: str, header: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's number and cells. `header` is the index of a line that has all the columns."""
    csv.field_size_limit(MAX_CELL)
    quote, number = None if _quotes_are_text(lines[header:], separator) else '"', 0
    if quote is None and separator != "\t":
        console.say_once(f"{path}: each line is a whole row, so its quotation marks are read as text")
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, strict=True, skipinitialspace=True)
    try:
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        cause = (
            f"a cell is over {MAX_CELL:,} characters" if "limit" in str(error) else "a quote is not closed or doubled"
        )
        raise UserError(f"{path}, row {number + 1}: {cause}") from error


def _quotes_are_text(lines: Sequence[str], separator: str) -> bool:
    """Whether a file was written without quoting: a quote opens no whole cell, in a line that is a whole row."""
    width = lines[0].count(separator)
    if not width or any(line.count(separator) > width for line in lines):
        return False
    lines = [line.rstrip("\r\n") for line in lines if line.strip()]
    stray = [index for index, line in enumerate(lines) if '"' in line and any(map(_stray, line.split(separator)))]
    pairs = [(lines[index], lines[min(index + 1, len(lines) - 1)]) for index in stray]
    if not pairs or not all(line.count(separator) == width and separator in after for line, after in pairs):
        return False
    if separator == "\t":
        return True
    # Text has commas of its own, so the row must also end, or the next begin, as rows without a quote do.
    plain = [line for line in lines if '"' not in line]
    ends = {line.rpartition(separator)[2] for line in plain}
    starts = Counter(line.partition(separator)[0] for line in plain)
    breaks = ((line.rpartition(separator)[2], after.partition(separator)[0]) for line, after in pairs)
    return all(end in ends or start.isdecimal() or starts[start] > 1 for end, start in breaks)


def _stray(cell: str) -> bool:
    return cell.startswith('"') and not re.fullmatch(r'"(?:[^"]|"")*+"', cell)
