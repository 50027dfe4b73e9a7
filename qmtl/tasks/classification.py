"""One class for each turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from qmtl.tasks.classes import SOFTENING, WithClasses
from qmtl.tasks.task import NEVER, Label, Measure, Rule, Score, Task, from_torchmetrics

if TYPE_CHECKING:
    from torch import Tensor

NO_LABEL = -100  # what torch's losses ignore
_F1_SCORES = {"f1_weighted": Score("weighted F1"), "f1_macro": Score("macro F1"), "accuracy": Score("accuracy")}


@dataclass(frozen=True, kw_only=True)
class Classification(WithClasses):
    """Targets are the classes' places, and values are log-probabilities."""

    kind: str = "classification"

    scores: ClassVar = _F1_SCORES
    exclusive: ClassVar = True

    @classmethod
    def parse(cls, cell: str | tuple[str, ...]) -> Label:
        if isinstance(cell, tuple):
            raise ValueError("one class")
        return cell

    def encode(self, labels: Sequence[Label | None]) -> np.ndarray:
        places = {name: place for name, place in self.lookup(labels).items() if place is not None}
        return np.array([NO_LABEL if label is None else places[str(label)] for label in labels], np.int64)

    def decode(self, targets: np.ndarray) -> list[Any]:
        return [self.classes[place] if place >= 0 else None for place in targets.tolist()]

    def known(self, targets: Any) -> Any:
        return targets >= 0

    def translate(self, targets: np.ndarray, other: Task) -> np.ndarray:
        places = [NO_LABEL if place is None else place for place in other.places(self)]
        return np.array([*places, NO_LABEL])[targets.clip(min=-1)]

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets, minlength=self.width)

    def rarity(self, targets: np.ndarray) -> np.ndarray:
        return 1 / self.counts(targets).clip(min=1)

    def turn_weights(self, targets: Tensor, class_weights: Tensor) -> Tensor:
        return class_weights[targets.clamp(min=0)] * (targets >= 0)

    def losses(
        self, outputs: Tensor, targets: Tensor, class_weights: Tensor, allowed: Tensor | None, smoothing: float
    ) -> Tensor:
        from torch.nn.functional import nll_loss

        log_probabilities = outputs.log_softmax(-1)
        losses = nll_loss(log_probabilities, targets, reduction="none")
        if not smoothing:
            return losses
        spread = (
            log_probabilities.mean(-1) if allowed is None else (log_probabilities * allowed).sum(-1) / allowed.sum(-1)
        )
        return losses.lerp(-spread, smoothing)

    def disagreement(self, outputs: Tensor, taught: Tensor) -> Tensor:
        surprise = -((taught / SOFTENING).softmax(-1) * (outputs / SOFTENING).log_softmax(-1)).sum(-1)
        return surprise * SOFTENING**2  # softening shrinks gradients by as much

    def values(self, outputs: np.ndarray, rule: Rule) -> np.ndarray:
        scaled = np.where(outputs > NEVER / 2, (outputs - rule.shift) / rule.temperature, NEVER)
        return scaled - log_sum(scaled, -1)[..., None]

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values)

    def shift_direction(self, tilt: np.ndarray) -> np.ndarray:
        return tilt - tilt.mean()  # a teacher or smoothing leaves only a part of the tilt

    def offset_candidates(self, rates: np.ndarray) -> Iterator[np.ndarray]:
        """F1 rewards rare classes, so the prior is discounted: not at all, in part, or wholly."""
        return (-discount * np.log(rates) for discount in (0, 0.125, 0.25, 0.375, 0.5, 0.75, 1))

    def decide(self, values: np.ndarray, rule: Rule) -> np.ndarray:
        return (values + rule.offsets).argmax(1)

    def answers(self, values: np.ndarray, decisions: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"label": label, "probabilities": dict(zip(self.classes, row, strict=True))}
            for label, row in zip(self.decode(decisions), self.probabilities(values).tolist(), strict=True)
        ]

    def signals(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None] == np.arange(self.width)

    def outputs_from(self, means: np.ndarray) -> np.ndarray:
        return np.log(means)

    def surprise(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        own = values[np.arange(len(targets)), targets]
        return np.where(own > NEVER / 2, -own, np.nan)

    def confusion(self, targets: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """Counts at [true class, predicted class]."""
        return np.bincount(targets * self.width + decisions, minlength=self.width**2).reshape(self.width, self.width)

    def measures(self) -> dict[str, Measure]:
        def measure(name: str) -> Measure:
            return lambda targets, decisions: float(
                _f1_scores(*map(self.counts, (targets[targets == decisions], targets, decisions)))[name]
            )

        return {name: measure(name) for name in _F1_SCORES}

    def evaluate(self, targets: np.ndarray, values: np.ndarray, decisions: np.ndarray) -> dict[str, float]:
        error = from_torchmetrics("classification.multiclass_calibration_error", num_classes=self.width)
        found = super().evaluate(targets, values, decisions) | {
            "ece": error(targets, self.probabilities(values).clip(0, 1))
        }
        unknown = int(np.isnan(self.surprise(values, targets)).sum())
        return found | ({"unknown": unknown} if unknown else {})

    def resampled(
        self, targets: np.ndarray, decisions: np.ndarray, groups: np.ndarray, draws: np.ndarray
    ) -> dict[str, np.ndarray]:
        from scipy import sparse

        def by_class(chosen: np.ndarray, classes: np.ndarray) -> np.ndarray:
            return draws @ sparse.csr_array((chosen.astype(float), (groups, classes)), (draws.shape[1], self.width))

        everyone = np.ones(len(targets))
        return _f1_scores(
            by_class(targets == decisions, targets), by_class(everyone, targets), by_class(everyone, decisions)
        )


def log_sum(values: np.ndarray, axis: int) -> np.ndarray:
    """log sum exp, without the import and the checks that SciPy's costs."""
    top = values.max(axis, keepdims=True)
    return np.log(np.exp(values - top).sum(axis)) + top.squeeze(axis)


def _f1_scores(hits: np.ndarray, support: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """From how often each class (the last axis) was got right, was the label, and was predicted.

    As in scikit-learn, the macro average skips a class that is neither present nor predicted.
    """
    f1 = 2 * hits / np.maximum(support + predicted, 1)
    count = np.maximum(support.sum(-1), 1)
    return {
        "f1_weighted": (f1 * support).sum(-1) / count,
        "f1_macro": f1.sum(-1) / np.maximum((support + predicted > 0).sum(-1), 1),
        "accuracy": hits.sum(-1) / count,
    }
