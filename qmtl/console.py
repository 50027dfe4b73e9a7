"""Messages, progress and tables. Only results go to stdout."""

import io
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from tqdm import tqdm

_quiet = False


def rank() -> int:
    """This process's place in the job, known before any process group exists."""
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


@contextmanager
def quiet() -> Iterator[None]:
    global _quiet
    before, _quiet = _quiet, True
    try:
        yield
    finally:
        _quiet = before


def say(message: str) -> None:
    if rank() == 0 and not _quiet:
        tqdm.write(message, file=sys.stderr)


@cache
def say_once(message: str) -> None:
    say(message)


def progress(description: str, total: int | None, unit: str, *, shown: bool = True) -> tqdm:
    # A log file gets a line now and then, not ten redraws a second.
    interval, delay = (0.1, 0) if sys.stderr.isatty() or "ipykernel" in sys.modules else (30, 30)
    hidden = not shown or rank() != 0
    return tqdm(
        desc=description, total=total, unit=unit, leave=False, mininterval=interval, delay=delay, disable=hidden
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(table_text(header, rows))


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 240
    options: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    Console(file=(text := io.StringIO()), width=width, color_system=None, **options).print(table)
    return text.getvalue().removesuffix("\n")
