"""Where qmtl keeps things, and how it writes them without ever leaving half a file."""

import errno
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from qmtl.errors import UserError

PACKAGE = Path(__file__).parent
RELEASED = PACKAGE / "released"
EXPORT = "export.json"  # it marks a folder that `qmtl export` wrote
LEASE_SECONDS = 60.0  # on a file system without flock, how long a killed process keeps a lock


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


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock that a killed process does not leave behind. After `timeout` seconds, raises TimeoutError."""
    from filelock import FileLock

    lock = FileLock(path, fallback_to_soft=False)  # its fallback is a marker file, which outlives a job on another host
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        lock = _lease(path)
        lock.acquire(timeout + LEASE_SECONDS if timeout > 0 else timeout)
    try:
        yield
    finally:
        lock.release()


def lease_path(lock: Path) -> Path:
    return lock.with_name(f"{lock.name}.lease")


@cache  # it must see a lease stay unrenewed, over any number of tries
def _lease(lock: Path) -> Any:
    from filelock import SoftFileLease

    return SoftFileLease(lease_path(lock), lease_duration=LEASE_SECONDS)
