"""Where qmtl keeps things, and how it writes them without ever leaving half a file."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qmtl.errors import UserError

PACKAGE = Path(__file__).parent
RELEASED = PACKAGE / "released"


def released() -> list[str]:
    return sorted(path.parent.name for path in RELEASED.glob("*/config.json"))


def shipped(folder: str) -> Path:
    """`configs` or `slurm`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder


def cache_folder() -> Path:
    return Path(os.environ.get("QMTL_CACHE") or "~/.cache/qmtl").expanduser().absolute()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`, which is synced and takes its place once the block has succeeded."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write(target: Path, content: str | bytes | memoryview) -> None:
    with replacing(target) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(target: Path, content: Any) -> None:
    write(target, json.dumps(content, indent=2) + "\n")
