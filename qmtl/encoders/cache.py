"""The feature cache: a folder of immutable Arrow shards for each encoder and its settings, keyed by content.

Processes coordinate through file locks alone. Ranks and unrelated jobs therefore share the work in the same way, and
no collective waits while it is done. A shard's name ends in its checksum, which is checked before it is used.
"""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from qmtl import console, files
from qmtl.data.streams import Stream
from qmtl.encoders import hub
from qmtl.encoders.frozen import Extractor
from qmtl.encoders.settings import Encoder
from qmtl.errors import UserError

FORMAT = 2  # raise it when the same settings come to give other features


def cached_bytes(encoder: Encoder, dtype: torch.dtype) -> int:
    size = 0
    for path in _folder(encoder.modality, encoder, dtype).glob("*.arrow"):
        with suppress(OSError):
            size += path.stat().st_size
    return size


def _folder(stream: str, encoder: Encoder, dtype: torch.dtype) -> Path:
    settings = asdict(encoder) | {"name": None, "words": None}
    settings |= {"revision": hub.identity(encoder), "precision": str(dtype)}
    digest = xxhash.xxh3_64_hexdigest(json.dumps([FORMAT, settings], sort_keys=True).encode())
    return files.cache_folder() / "features" / f"{stream}-{digest}"


class FeatureCache:
    def __init__(self, stream: str, extractor: Extractor[Any]) -> None:
        self.stream, self.extractor = stream, extractor
        self.folder = _folder(stream, extractor.settings, extractor.dtype)
        self.width = 0
        self.failures: dict[int, str] = {0: "missing"}  # why an item has no vectors, or that it was CUT
        self._opened: set[Path] = set()
        self._unchecked: dict[Path, tuple[pa.Buffer, np.ndarray]] = {}  # shards not needed so far, and their keys
        self._blocks: list[np.ndarray] = []
        self._keys, self._spans = np.zeros(1, np.uint64), np.zeros((1, 3), np.int64)  # key 0: no item

    def missing(self, items: Sequence[str], keys: np.ndarray) -> dict[int, str]:
        """The distinct items that are not cached yet."""
        return {int(keys[index]): items[index] for index in np.flatnonzero(~self._holds(keys)).tolist()}

    def fill(self, missing: dict[int, str]) -> None:
        """Extract these items, or wait for the process that is extracting them."""
        lots = defaultdict(list)
        for key in sorted(missing):
            lots[self.extractor.lot(missing[key], key)].append(key)
        with console.progress(f"Extracting {self.stream}", len(missing), "item") as bar:
            while lots:
                for lot in sorted(lots, key=lambda lot: -len(lots[lot])):
                    try:
                        with files.locked(self.folder / "locks" / str(lot), timeout=0):
                            self._fill_lot(np.array(lots[lot], np.uint64), missing)
                    except TimeoutError:
                        continue
                    except OSError as error:
                        raise UserError(f"cannot write the cache {self.folder}: {error}. Set QMTL_CACHE") from error
                    bar.update(len(lots.pop(lot)))
                if lots:
                    time.sleep(0.1)

    def vectors(self, keys: np.ndarray) -> Stream:
        if not self._holds(keys).all():
            raise UserError(f"features written to the cache {self.folder} are gone or damaged: check its disk")
        return Stream(self._blocks, self._spans[np.searchsorted(self._keys, keys)], self.width)

    def _holds(self, keys: np.ndarray) -> np.ndarray:
        self._take_in(keys)
        return _among(self._keys, keys)

    def _fill_lot(self, keys: np.ndarray, items: dict[int, str]) -> None:
        keys = keys[~self._holds(keys)]
        for start in range(0, len(keys), self.extractor.shard_size):
            shard = keys[start : start + self.extractor.shard_size]
            self._write(shard, *self.extractor.extract([items[key] for key in shard.tolist()]))

    def _write(self, keys: np.ndarray, arrays: list[np.ndarray], failures: list[str]) -> None:
        from datasets.arrow_writer import ArrowWriter

        offsets = np.cumsum([0, *(array.size for array in arrays)])
        table = pa.table(
            {
                "key": keys,
                "width": [array.shape[1] for array in arrays],
                "values": pa.LargeListArray.from_arrays(offsets, np.concatenate([array.ravel() for array in arrays])),
                "failure": failures,
            }
        )
        stream = pa.BufferOutputStream()
        writer = ArrowWriter(stream=stream)
        writer.write_table(table, writer_batch_size=len(table))
        writer.finalize(close_stream=False)
        content = memoryview(stream.getvalue())
        files.write(self.folder / f"{uuid.uuid4().hex}-{xxhash.xxh3_64_hexdigest(content)}.arrow", content)

    def _take_in(self, wanted: np.ndarray) -> None:
        """Check and index the shards that hold any of these keys. The rest of a large cache is never read."""
        for path in set(self.folder.glob("*.arrow")) - self._opened:
            self._opened.add(path)
            with suppress(OSError), pa.memory_map(str(path)) as file:
                content = file.read_buffer()
                try:
                    self._unchecked[path] = content, _parsed(content)["key"].to_numpy()
                except pa.ArrowException, OSError, ValueError, KeyError, StopIteration:
                    _discard(path)
        keys, spans, wanted = [self._keys], [self._spans], np.sort(wanted)
        for path, (content, its_keys) in list(self._unchecked.items()):
            if not len(wanted) or not _among(wanted, its_keys).any():
                continue
            del self._unchecked[path]
            if not path.stem.endswith(xxhash.xxh3_64_hexdigest(content)):
                _discard(path)
                continue
            shard = _parsed(content)
            self.width = max(self.width, int(shard["width"].to_numpy().max()))
            width = max(self.width, 1)
            edges = shard["values"].offsets.to_numpy() // width
            keys.append(its_keys)
            spans.append(np.stack([np.full(len(shard), len(self._blocks)), edges[:-1], edges[1:]], axis=1))
            self._blocks.append(shard["values"].values.to_numpy().reshape(-1, width))
            failures = zip(its_keys.tolist(), shard["failure"].to_pylist(), strict=True)
            self.failures |= {key: why for key, why in failures if why}
        if len(keys) > 1:
            self._keys, first = np.unique(np.concatenate(keys), return_index=True)
            self._spans = np.concatenate(spans)[first]


def _parsed(content: pa.Buffer) -> pa.RecordBatch:
    shard = pa.ipc.open_stream(content).read_next_batch()
    shard.validate()
    return shard


def _among(ordered: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return ordered[np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)] == keys


def _discard(shard: Path) -> None:
    console.say(f"The cache's {shard} is damaged: its items are extracted again")
    with suppress(OSError):
        shard.unlink()
