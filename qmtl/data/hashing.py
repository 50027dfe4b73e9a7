"""Content hashes, which key the feature cache."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from qmtl import files
from qmtl.errors import UserError

_REMEMBERED_FROM = 32 * 2**20  # bytes; less is as quick to read again


def text_hashes(texts: Sequence[str]) -> np.ndarray:
    """0 stands for no text."""
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) if text else 0 for text in texts), np.uint64)


def file_hashes(paths: Sequence[str]) -> np.ndarray:
    """0 stands for a file that cannot be read. Gigabytes of clips are read again only once one of them is touched."""
    stamps = [(path, *_stamp(path)) for path in paths]
    memo = files.cache_folder() / "hashes" / xxhash.xxh3_128_hexdigest(repr(stamps).encode())
    with suppress(OSError):
        if (kept := memo.read_bytes())[:8] == xxhash.xxh3_64_digest(kept[8:]):
            return np.frombuffer(kept, np.uint64, offset=8).copy()
    with ThreadPoolExecutor(8) as pool:
        hashes = np.fromiter(pool.map(_file_hash, paths), np.uint64)
    sizes = np.array([stamp[1] for stamp in stamps])
    if sizes.sum() >= _REMEMBERED_FROM and hashes[sizes > 0].all():  # a failure to read may pass
        with suppress(UserError):  # a cache shared read-only still serves
            files.write(memo, xxhash.xxh3_64_digest(hashes.tobytes()) + hashes.tobytes())
    return hashes


def _stamp(path: str) -> tuple[int, int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError, ValueError:
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # no program can set ctime back


def _file_hash(path: str) -> int:
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return int(hashlib.file_digest(file, xxhash.xxh3_64).hexdigest(), 16)
    return 0
