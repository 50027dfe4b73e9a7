"""The joint distribution of several single-label tasks.

A link between A and B has the distribution of sequential measurement, averaged over both orders:

    P(a, b) = (P(a) P(b | a) + P(b) P(a | b)) / 2 = P(a) P(b) lift(a, b)

Over more tasks, P is proportional to the product of each task's own probabilities and the lifts along a tree of links.
So its cost grows with the number of tasks, and not with the number of combinations of their classes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from qmtl.tasks.classification import log_sum
from qmtl.tasks.task import NEVER, Task

Link = tuple[str, str]
ByTask = Mapping[str, np.ndarray]
MAX_PAIRS = 2500  # of classes, in one link
_TOLERATED = 1.0  # nats by which a pair may be rarer than chance before that sways a decision
_EVERY_LINK_UP_TO = 6  # links, which is four tasks


def pair_counts(first: Task, second: Task, targets: ByTask) -> np.ndarray:
    """How often each pair of classes labels one turn."""
    a, b = targets[first.name], targets[second.name]
    pairs = (a * second.width + b)[first.known(a) & second.known(b)]
    return np.bincount(pairs, minlength=first.width * second.width).reshape(first.width, second.width)


def smoothed_lifts(counts: np.ndarray) -> np.ndarray:
    """log(observed / expected), drawn towards 0 where there is little to go by."""
    expected = counts.sum(1, keepdims=True) * counts.sum(0) / max(counts.sum(), 1)
    return np.log((counts + 1) / (expected + 1))


def choose_links(tasks: Sequence[Task], targets: ByTask) -> tuple[Link, ...]:
    """The pairs that are labelled together, the most informative first. Of many, a tree is kept (Chow and Liu)."""
    information = {}
    for first, second in combinations([task for task in tasks if task.exclusive], 2):
        if first.width * second.width <= MAX_PAIRS and (counts := pair_counts(first, second, targets)).any():
            information[first.name, second.name] = (counts * smoothed_lifts(counts)).sum()
    links = sorted(information, key=lambda link: -information[link])
    return tuple(links if len(links) <= _EVERY_LINK_UP_TO else spanning(links))


def spanning(links: Iterable[Link]) -> list[Link]:
    """The links, without those that would close a loop."""
    groups: dict[str, set[str]] = {}
    kept = []
    for first, second in links:
        if second not in groups.get(first, ()):
            merged = groups.get(first, {first}) | groups.get(second, {second})
            groups |= dict.fromkeys(merged, merged)
            kept.append((first, second))
    return kept


def both_ways(links: Iterable[Link]) -> list[Link]:
    return [pair for first, second in links for pair in ((first, second), (second, first))]


@dataclass(frozen=True)
class Joint:
    """For each turn, in logarithms: tasks' own probabilities (turns, classes), and lifts (turns, classes, classes)."""

    own: ByTask
    lifts: Mapping[Link, np.ndarray]

    @classmethod
    def of(cls, own: ByTask, conditionals: Mapping[Link, np.ndarray]) -> Joint:
        """`conditionals` has log P(b | a) at [turn, a, b], for both orders of each link of a tree."""

        def gain(first: str, second: str) -> np.ndarray:
            return np.where(own[second][:, None] > NEVER / 2, conditionals[first, second] - own[second][:, None], 0)

        return cls(own, {(a, b): np.logaddexp(gain(a, b), gain(b, a).mT) - np.log(2) for a, b in conditionals})

    def coupled(self, power: float) -> Joint:
        return Joint(self.own, {link: power * lift for link, lift in self.lifts.items()})

    def given(self, targets: ByTask) -> Joint:
        """With every other class ruled out, wherever a target is known."""
        own = dict(self.own)
        for name, known in targets.items():
            other = (known[:, None] >= 0) & (known[:, None] != np.arange(own[name].shape[1]))
            own[name] = np.where(other, 10 * NEVER, own[name])
        return Joint(own, self.lifts)

    def marginals(self) -> dict[str, np.ndarray]:
        return {name: belief - log_sum(belief, 1)[:, None] for name, belief in self._beliefs(log_sum).items()}

    def surprise(self, targets: ByTask) -> np.ndarray:
        """-log P of each turn's known targets together."""
        return self._log_total() - self.given(targets)._log_total()

    def decide(self, offsets: Mapping[str, Sequence[float]]) -> dict[str, np.ndarray]:
        """The best combination of classes.

        A lift counts only against a pair, and only against one that is far rarer than chance. Any milder leaning would
        undo the offsets, which were chosen for each task's own score.
        """
        own = {name: values + offsets[name] for name, values in self.own.items()}
        penalties = {link: (lift + _TOLERATED).clip(max=0) for link, lift in self.lifts.items()}
        return {name: belief.argmax(1) for name, belief in Joint(own, penalties)._beliefs(np.max).items()}

    def _log_total(self) -> np.ndarray:
        # Every task of one tree knows that tree's total, so each link has had it counted once too often.
        totals = {name: log_sum(belief, 1) for name, belief in self._beliefs(log_sum).items()}
        return sum(totals.values()) - sum(totals[a] for a, b in self.lifts if a < b)  # type: ignore[return-value]

    def _beliefs(self, reduce: Callable[[np.ndarray, int], np.ndarray]) -> dict[str, np.ndarray]:
        """Belief propagation: for each task's classes, the sum or the maximum over all the other tasks'."""

        def gathered(task: str, besides: str | None = None) -> np.ndarray:
            return self.own[task] + sum(message(a, b) for a, b in self.lifts if b == task and a != besides)

        @cache
        def message(sender: str, receiver: str) -> np.ndarray:
            return reduce(gathered(sender, receiver)[:, :, None] + self.lifts[sender, receiver], 1)

        return {task: gathered(task) for task in self.own}
