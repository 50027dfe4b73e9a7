"""Messages, progress and tables. Only results go to stdout."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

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
    interval = 0.1 if sys.stderr.isatty() else 30
    delay = 0 if sys.stderr.isatty() else interval
    hidden = not shown or rank() != 0
    return tqdm(
        desc=description, total=total, unit=unit, leave=False, mininterval=interval, delay=delay, disable=hidden
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 240).print(table)
