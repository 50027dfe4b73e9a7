"""Streams: named, ragged inputs. Each turn has no vector, one or many, or an input for an encoder that is tuned."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Stream:
    """Each turn's vectors, left in the blocks (often memory-mapped) where they lie."""

    blocks: Sequence[np.ndarray]  # each (vectors, width)
    spans: np.ndarray  # (turns, 3): block, start and stop; start == stop where a turn has none
    width: int

    @classmethod
    def of(cls, items: Sequence[np.ndarray | None], width: int) -> "Stream":
        arrays = [np.empty((0, width), np.float32) if item is None else item.reshape(-1, width) for item in items]
        stops = np.cumsum([0, *map(len, arrays)])
        return cls([np.concatenate(arrays)], np.stack([0 * stops[1:], stops[:-1], stops[1:]], axis=1), width)

    @cached_property
    def counts(self) -> np.ndarray:
        return self.spans[:, 2] - self.spans[:, 1]

    @cached_property
    def present(self) -> np.ndarray:
        return self.counts > 0

    def gather(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The turns' vectors, one after another, and how many each turn has."""
        pieces = [self.blocks[block][start:stop] for block, start, stop in self.spans[rows].tolist() if stop > start]
        return np.concatenate(pieces) if pieces else np.empty((0, self.width), np.float32), self.counts[rows]

    def means(self, rows: np.ndarray) -> np.ndarray:
        """One vector for each turn, zero where it has none."""
        flat, counts = self.gather(rows)
        if (counts == 1).all():
            return flat
        values, some = np.zeros((len(rows), self.width), flat.dtype), counts > 0
        if some.any():
            values[some] = np.add.reduceat(flat, (counts.cumsum() - counts)[some]) / counts[some, None]
        return values


@dataclass(frozen=True, eq=False)
class RawStream:
    """What a tuned encoder reads of each turn, such as its token ids."""

    items: Sequence[Any]
    present: np.ndarray
    costs: np.ndarray  # the work that each turn takes, in tokens
