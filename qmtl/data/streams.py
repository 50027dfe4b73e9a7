"""Streams: named, ragged inputs. Each turn has no vector, one or many, or an input for an encoder that is tuned."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qmtl.data.schema import Turn
from qmtl.data.vectors import by_word, pooled
from qmtl.errors import UserError


@dataclass(frozen=True, eq=False)
class Stream:
    """Each turn's vectors, left in the blocks (often memory-mapped) where they lie."""

    blocks: Sequence[np.ndarray]  # each (vectors, width)
    spans: np.ndarray  # (turns, 3): block, start and stop; start == stop where a turn has none
    width: int

    @classmethod
    def of(cls, items: Sequence[np.ndarray | None], width: int) -> Stream:
        arrays = [np.empty((0, width), np.float32) if item is None else item.reshape(-1, width) for item in items]
        spans = [(block, 0, len(array)) for block, array in enumerate(arrays)]
        return cls(arrays, np.array(spans, np.int64).reshape(-1, 3), width)

    @classmethod
    def given(cls, turns: Sequence[Turn], name: str, width: int) -> Stream:
        """The turns' precomputed features, each as one vector."""
        vectors = [turn.features.get(name) for turn in turns]
        if any(vector is not None and vector.shape[-1] != width for vector in vectors):
            raise UserError(f"the column {name} must have {width} numbers in every row")
        return cls.of([None if vector is None else pooled(vector) for vector in vectors], width)

    @classmethod
    def where(cls, vectors: np.ndarray, present: np.ndarray) -> Stream:
        """One of these vectors for each turn that is marked."""
        starts = np.arange(len(vectors))
        return cls([vectors], np.stack([0 * starts, starts, starts + present], axis=1), vectors.shape[1])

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
class AlignedStream:
    """Features with a vector for each of a turn's tokens: its word's. A turn without tokens has one."""

    features: Sequence[np.ndarray]  # each turn's vector or sequence
    words: Sequence[tuple[np.ndarray, int]]  # for each turn: each token's word or -1, and the number of words
    present: np.ndarray

    def gather(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pieces = [by_word(self.features[row], *self.words[row]) for row in rows.tolist()]
        return np.concatenate(pieces), np.fromiter(map(len, pieces), np.int64)


@dataclass(frozen=True, eq=False)
class RawStream:
    """What a tuned encoder reads of each turn, such as its token ids."""

    items: Sequence[Any]
    present: np.ndarray
    costs: np.ndarray  # the work that each turn takes, in tokens
