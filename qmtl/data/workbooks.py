"""Excel's workbooks, as rows of cells."""

import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from qmtl.data.text_files import HEADER_WITHIN, MAX_UNPACKED
from qmtl.errors import UserError


def sheet_rows(path: Path, is_header: Callable[[Sequence[Any]], bool]) -> Iterator[tuple[int, list[Any]]]:
    """The rows of the sheet that has a header. A cell that is merged down a column has its value in each row."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                raise UserError(f"{path} unpacks to over {MAX_UNPACKED >> 30} GB: save it as CSV or Parquet")
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{path} is not an .xlsx workbook: {error}") from error
    sheets = [sheet for sheet in book if any(map(is_header, islice(sheet.values, HEADER_WITHIN)))]
    if len(sheets) > 1:
        raise UserError(f"{path}: the sheets {', '.join(sheet.title for sheet in sheets)} all fit; keep one")
    sheet = (sheets or book.worksheets)[0]
    sheet.reset_dimensions()  # some programs record too small a size
    with sheet._get_source() as xml:  # a sheet that is streamed does not list its merged cells
        areas = re.findall(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"', xml.read())
    merged: dict[int, dict[int, int]] = {}  # first row -> column -> last row
    for letters, first, last in areas:
        merged.setdefault(int(first), {})[openpyxl.utils.column_index_from_string(letters.decode()) - 1] = int(last)
    above: dict[int, tuple[Any, int]] = {}
    for number, values in enumerate(sheet.values, 1):
        cells = dict(enumerate(values)) | {column: value for column, (value, last) in above.items() if number <= last}
        above |= {column: (cells.get(column), last) for column, last in merged.get(number, {}).items()}
        yield number, [cells.get(column) for column in range(max(cells, default=-1) + 1)]
    book.close()
