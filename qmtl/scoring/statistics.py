"""Paired differences, with intervals that count both the choice of conversations and the spread over seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from qmtl.metrics import count_scores
from qmtl.scoring.predictions import Predictions, Scored

RESAMPLES = 1000


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    estimate: float
    low: float
    high: float


@dataclass
class Samples:
    """One score of one model. `values` is (seeds, 1 + RESAMPLES): as observed, then on resampled conversations."""

    values: np.ndarray
    conversations: int

    @property
    def mean(self) -> float:
        return float(self.values[:, 0].mean())

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return float(self.values[:, 0].std(ddof=1)) if len(self.values) > 1 else None

    def minus(self, other: "Samples") -> Interval:
        differences = self.values - other.values  # every model is scored on the same resamples
        seeds, estimate = len(differences), differences[:, 0].mean()
        over_items = differences[:, 1:].mean(0).var(ddof=1)
        over_seeds = differences[:, 0].var(ddof=1) / seeds if seeds > 1 else 0.0
        variance = over_items + over_seeds
        if variance == 0:
            return Interval(estimate, estimate, estimate)
        # Welch and Satterthwaite: few seeds widen the interval as far as they dominate it.
        freedom = variance**2 / (over_items**2 / max(self.conversations - 1, 1) + over_seeds**2 / max(seeds - 1, 1))
        margin = stats.t.ppf(0.975, freedom) * np.sqrt(variance)
        return Interval(float(estimate), float(estimate - margin), float(estimate + margin))


def resample(runs: Sequence[Sequence[Predictions]]) -> dict[str, Samples]:
    """From predictions by fold, then by seed, to each score's samples, averaged over folds. `nll` is over all tasks."""
    collected = defaultdict(list)
    conversations = 0
    for fold, seeds in enumerate(runs):
        count = len(seeds[0].data.split(seeds[0].split))
        draws = np.random.default_rng(fold).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        weights = np.vstack([np.ones(count), draws])
        by_seed = [_scores(predictions, weights) for predictions in seeds]
        for key in by_seed[0]:
            collected[key].append([scores[key] for scores in by_seed])
        conversations += count
    return {key: Samples(np.mean(folds, axis=0), conversations) for key, folds in collected.items()}


def _scores(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    parts = predictions.headline_parts()
    scores = {f"{part.name}/{key}": value for part in parts for key, value in _weighted(part, weights).items()}
    return scores | {"nll": np.mean([scores[f"{part.name}/nll"] for part in parts], axis=0)}


def _weighted(part: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
    def by_class(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
        shape = weights.shape[1], len(part.task.classes)
        return weights @ sparse.csr_array((values.astype(float), (part.conversations, classes)), shape)

    ones = np.ones(len(part.labels))
    support = by_class(ones, part.labels)
    scores = count_scores(by_class(part.predicted == part.labels, part.labels), support, by_class(ones, part.predicted))
    return scores | {"nll": by_class(part.losses, part.labels).sum(1) / np.maximum(support.sum(1), 1)}
