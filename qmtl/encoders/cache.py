"""The feature cache: a folder of immutable Arrow shards for each encoder and its settings, keyed by content.

Processes coordinate through file locks alone. Ranks and unrelated jobs therefore share the work in the same way, and
no collective waits while it is done.
"""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from qmtl import console, files
from qmtl.data.split import Vectors
from qmtl.encoders import hub
from qmtl.encoders.frozen import Extractor, Features
from qmtl.errors import UserError

FORMAT = 1  # raise it when the same settings come to give other features


class FeatureCache:
    def __init__(self, stream: str, extractor: Extractor[Any]) -> None:
        self.stream, self.extractor = stream, extractor
        settings = asdict(extractor.settings)
        settings |= {
            "name": None,
            "words": None,
            "revision": hub.identity(extractor.settings),
            "precision": str(extractor.dtype),
        }
        digest = xxhash.xxh3_64_hexdigest(json.dumps([FORMAT, settings], sort_keys=True).encode())
        self.folder = files.cache_folder() / "features" / f"{stream}-{digest}"
        self.width = 0
        self.failures: dict[int, str] = {}
        self._opened: set[str] = set()
        self._blocks: list[np.ndarray] = []
        self._keys, self._spans = np.zeros(1, np.uint64), np.zeros((1, 3), np.int64)  # key 0: no item
        self._refresh()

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
                        with FileLock(self.folder / "locks" / str(lot), timeout=0):
                            self._fill_lot(np.array(lots[lot], np.uint64), missing)
                    except Timeout:
                        continue
                    except OSError as error:
                        raise UserError(f"cannot write the cache {self.folder}: {error}. Set QMTL_CACHE") from error
                    bar.update(len(lots.pop(lot)))
                if lots:
                    time.sleep(0.1)
        self._refresh()

    def vectors(self, keys: np.ndarray) -> Vectors:
        return Vectors(self._blocks, self._spans[np.searchsorted(self._keys, keys)], self.width)

    def _holds(self, keys: np.ndarray) -> np.ndarray:
        return self._keys[np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)] == keys

    def _fill_lot(self, keys: np.ndarray, items: dict[int, str]) -> None:
        self._refresh()
        keys = keys[~self._holds(keys)]
        for start in range(0, len(keys), self.extractor.shard_size):
            shard = keys[start : start + self.extractor.shard_size]
            self._write(shard, self.extractor([items[key] for key in shard.tolist()]))

    def _write(self, keys: np.ndarray, features: list[Features]) -> None:
        from datasets.arrow_writer import ArrowWriter

        arrays = [np.empty((0, 0), np.float32) if isinstance(item, str) else item for item in features]
        offsets = np.cumsum([0, *(array.size for array in arrays)])
        table = pa.table(
            {
                "key": keys,
                "width": [array.shape[1] for array in arrays],
                "values": pa.LargeListArray.from_arrays(offsets, np.concatenate([array.ravel() for array in arrays])),
                "failure": [item if isinstance(item, str) else "" for item in features],
            }
        )
        with files.replacing(self.folder / f"{uuid.uuid4().hex}.arrow") as draft, draft.open("wb") as file:
            writer = ArrowWriter(stream=file)
            writer.write_table(table, writer_batch_size=len(table))
            writer.finalize(close_stream=False)

    def _refresh(self) -> None:
        """Map the shards that have appeared since the last look."""
        keys, spans = [self._keys], [self._spans]
        for path in self.folder.glob("*.arrow"):
            if path.name in self._opened:
                continue
            self._opened.add(path.name)
            try:
                with pa.memory_map(str(path)) as file:
                    shard = pa.ipc.open_stream(file).read_next_batch()
            except (pa.ArrowException, OSError, StopIteration):
                continue  # a damaged shard's items count as missing, and are extracted again
            self.width = max(self.width, int(shard["width"].to_numpy().max()))
            width = max(self.width, 1)
            edges = shard["values"].offsets.to_numpy() // width
            keys.append(shard["key"].to_numpy())
            spans.append(np.stack([np.full(len(shard), len(self._blocks)), edges[:-1], edges[1:]], axis=1))
            self._blocks.append(shard["values"].values.to_numpy().reshape(-1, width))
            for row in np.flatnonzero(np.diff(edges) == 0):
                self.failures[int(keys[-1][row])] = shard["failure"][row].as_py()
        if len(keys) > 1:
            self._keys, first = np.unique(np.concatenate(keys), return_index=True)
            self._spans = np.concatenate(spans)[first]
