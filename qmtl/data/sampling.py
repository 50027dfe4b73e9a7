"""Which conversations each step sees: a function of the seed and the epoch alone, never of the hardware."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from qmtl.data.batch import Batch, EncodedSplit, tensors


def epoch_order(groups: list[np.ndarray], weights: list[float], seed: int, epoch: int) -> np.ndarray:
    """A shuffle in which each group's conversations appear `weight` times on average."""
    random = np.random.default_rng([seed, epoch])
    draws = [
        np.resize(random.permutation(group), math.ceil(weight * len(group)))
        for group, weight in zip(groups, weights, strict=True)
    ]
    return random.permutation(np.concatenate(draws))


def share_out(conversations: np.ndarray, costs: np.ndarray, parts: int) -> list[np.ndarray]:
    """Divide a step's conversations into parts of near-equal cost: the dearest first, to the lightest part."""
    if parts == 1:
        return [conversations]
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for conversation in conversations[np.argsort(-costs[conversations], kind="stable")]:
        load, part = loads[0]
        shares[part].append(conversation)
        heapq.heapreplace(loads, (load + costs[conversation], part))
    return [np.array(share, np.int64) for share in shares]


@dataclass
class TrainingBatches:
    """One rank's batches for `steps` of an epoch, `accumulate` to a step."""

    encoded: EncodedSplit
    order: Callable[[], np.ndarray]
    batch_size: int
    steps: range
    rank: int = 0
    world_size: int = 1
    accumulate: int = 1

    def __len__(self) -> int:
        return len(self.steps) * self.accumulate

    def __iter__(self) -> Iterator[Batch]:
        order, split, parts = self.order(), self.encoded.split, self.world_size * self.accumulate
        for step in self.steps:
            chosen = order[step * self.batch_size : (step + 1) * self.batch_size]
            # Every rank can count the whole step's labels, so the loss needs no collective to be scaled right.
            rows = split.rows(chosen)
            labels = tensors({name: targets[rows] for name, targets in split.targets.items()}) if parts > 1 else None
            for share in share_out(chosen, self.encoded.costs, parts)[self.rank :: self.world_size]:
                batch = self.encoded.batch(share)
                if labels is not None:
                    batch.step_labels, batch.step_labelled = labels, int(split.labelled[rows].sum())
                yield batch


class EvaluationBatches:
    """One rank's batches of a split. Ranks take whole batches, so the arithmetic is the same at any world size."""

    def __init__(self, encoded: EncodedSplit, rank: int = 0, world_size: int = 1, even: bool = True) -> None:
        chunks = encoded.chunks()
        self.encoded = encoded
        self.chunks = (chunks + [np.empty(0, np.int64)] * (-len(chunks) % world_size * even))[rank::world_size]

    def __len__(self) -> int:
        return len(self.chunks)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.encoded.batch, self.chunks)
