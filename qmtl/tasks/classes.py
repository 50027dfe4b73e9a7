"""What the kinds with named classes share: matching them, calibrating their logits, and choosing offsets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qmtl.names import label_key, match_classes
from qmtl.tasks.task import NEVER, Label, Rule, Task

SOFTENING = 2  # the temperature at which a student is compared with its teacher
_LISTED = 30  # classes


@dataclass(frozen=True)
class WithClasses(Task):
    def covering(self, labels: Iterable[Label]) -> Self:
        new = {label_key(name): name for name, place in self.lookup(labels).items() if place is None}
        return replace(self, classes=(*self.classes, *new.values())) if new else self

    def lookup(self, labels: Iterable[Label | None]) -> dict[str, int | None]:
        """The place of each class that the labels name."""
        groups = (label if isinstance(label, tuple) else (label,) for label in dict.fromkeys(labels))
        names = list(dict.fromkeys(str(name) for group in groups for name in group if name is not None))
        return dict(zip(names, match_classes(names, self.classes), strict=True))

    def places(self, other: Task) -> list[int | None]:
        return match_classes(self.classes, other.classes)

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return self.signals(targets).sum(0, dtype=np.int64)

    def describe(self, targets: np.ndarray) -> str:
        parts = [f"{name} {count:,}" for name, count in zip(self.classes, self.counts(targets), strict=True)]
        return ", ".join(parts[:_LISTED]) + (f", and {len(parts) - _LISTED} more" if len(parts) > _LISTED else "")

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def shift_direction(self, tilt: np.ndarray) -> np.ndarray:
        """The one way in which validation data may move the shift from the tilt."""
        raise NotImplementedError

    def offset_candidates(self, rates: np.ndarray) -> Iterator[np.ndarray]:
        """A small family, so that a few hundred validation turns can choose within it. The plainest comes first."""
        raise NotImplementedError

    def calibrate(self, outputs: np.ndarray, targets: np.ndarray, tilt: np.ndarray) -> Rule:
        from scipy.optimize import minimize

        direction, signals, possible = self.shift_direction(tilt), self.signals(targets), outputs > NEVER / 2

        def rule(point: np.ndarray) -> Rule:
            return Rule(float(np.exp(point[0])), (tilt + point[1] * direction).tolist())

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            values = self.values(outputs, trial := rule(point))
            excess = (self.probabilities(values) - signals) * possible / trial.temperature
            gradient = -np.array([np.vdot(excess, outputs - trial.shift), excess.sum(0) @ direction])
            # The prior keeps a handful of items, all right, from making the model certain.
            return np.nansum(self.surprise(values, targets)) + point @ point, gradient + 2 * point

        best = rule(minimize(loss, np.zeros(2), jac=True, bounds=[(-3, 3), (-9, 9)], tol=1e-10).x)
        return Rule(round(best.temperature, 4), np.round(best.shift, 4).tolist())

    def choose_offsets(self, values: np.ndarray, targets: np.ndarray, preference: np.ndarray) -> Sequence[float]:
        rates = self.probabilities(values).mean(0).clip(0.5 / len(values), 1 - 0.5 / len(values))
        candidates = [np.round(offsets + preference, 4).tolist() for offsets in self.offset_candidates(rates)]
        measure, sign = self.measures()[self.score], -1 if self.scores[self.score].is_error else 1
        merits = sign * np.array([measure(targets, self.decide(values, Rule(offsets=one))) for one in candidates])
        merits[0] += 2 / len(targets)  # a turn or two of luck is no reason to leave the plain rule
        return candidates[int(merits.argmax())]
