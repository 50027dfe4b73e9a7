"""Paired differences, with intervals that count both the choice of conversations and the spread over seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from qmtl.evaluation.predictions import FEW, Predictions
from qmtl.tasks.task import Score

RESAMPLES = 1000


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    estimate: float
    low: float
    high: float

    def show(self, score: Score) -> str:
        """As a difference in this score: +1.2 [-0.3, +2.7]."""
        return "{} [{}, {}]".format(*(score.show(value, "+") for value in self))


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

    def minus(self, other: Samples) -> Interval:
        differences = self.values - other.values  # every model is scored on the same resamples
        seeds, estimate = len(differences), float(differences[:, 0].mean())
        over_items = differences[:, 1:].mean(0).var(ddof=1)
        over_seeds = differences[:, 0].var(ddof=1) / seeds if seeds > 1 else 0.0
        variance = over_items + over_seeds
        if variance == 0:
            return Interval(estimate, estimate, estimate)
        # Welch and Satterthwaite: few seeds widen the interval as far as they dominate it.
        freedom = variance**2 / (over_items**2 / max(self.conversations - 1, 1) + over_seeds**2 / max(seeds - 1, 1))
        margin = float(stats.t.ppf(0.975, freedom) * np.sqrt(variance))
        return Interval(estimate, estimate - margin, estimate + margin)


def few_conversations(count: int) -> str:
    """A sentence of warning, if one is due."""
    return f" Only {count} conversations are scored, so read the intervals as rough." if count < FEW else ""


def resample(runs: Sequence[Sequence[Predictions]]) -> dict[str, Samples]:
    """From predictions by fold, then by seed, to each score's samples, averaged over folds. `nll` is over all tasks."""
    collected = defaultdict(list)
    conversations = 0
    for fold, seeds in enumerate(runs):
        count = int(seeds[0].conversations.max()) + 1
        draws = np.random.default_rng(fold).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        draws = np.vstack([np.ones(count, draws.dtype), draws])
        by_seed = [_scores(predictions, draws) for predictions in seeds]
        for key in by_seed[0]:  # a fold may have no label of some task
            if all(key in scores for scores in by_seed):  # a run of format 1 has no joint NLL
                collected[key].append([scores[key] for scores in by_seed])
        conversations += count
    return {key: Samples(np.mean(folds, axis=0), conversations) for key, folds in collected.items()}


def _scores(predictions: Predictions, draws: np.ndarray) -> dict[str, np.ndarray]:
    def mean(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        known = ~np.isnan(values)
        total, count = (draws @ np.bincount(groups[known], part, draws.shape[1]) for part in (values[known], None))
        return total / np.maximum(count, 1)

    scores: dict[str, np.ndarray] = {}
    for part in predictions.headline_parts:
        found = part.task.resampled(part.targets, part.decisions, part.conversations, draws)
        found["nll"] = mean(part.task.surprise(part.values, part.targets), part.conversations)
        scores |= {f"{part.name}/{key}": value for key, value in found.items()}
    scores["nll"] = np.mean([scores[f"{part.name}/nll"] for part in predictions.headline_parts], axis=0)
    if not np.isnan(predictions.joint_surprise).all():
        scores["joint_nll"] = mean(predictions.joint_surprise, predictions.conversations)
    return scores
