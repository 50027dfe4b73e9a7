"""The one exception that the command line prints without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A problem that the user can mend: bad input, a wrong setting, a full disk."""


def check_range(section: str, low: float, high: float = float("inf"), **settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not low <= value <= high:
            allowed = f"at least {low:g}" if high == float("inf") else f"from {low:g} to {high:g}"
            raise UserError(f"{section}.{name} is {value}, and must be {allowed}")


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{error.name} is not installed: in qmtl's folder, run pip install '.[{name}]'") from error
