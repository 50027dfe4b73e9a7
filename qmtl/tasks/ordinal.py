"""One grade for each turn, where a near miss is better than a far one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from qmtl.names import number
from qmtl.tasks.classification import Classification
from qmtl.tasks.regression import Regression
from qmtl.tasks.task import Label, Measure, Score, from_torchmetrics, measured_on_draws

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Ordinal(Classification):
    """Classes in order. Distances count steps from one grade to the next."""

    kind: str = "ordinal"

    scores: ClassVar = {"kappa": Score("kappa", is_share=False), **Classification.scores, **Regression.scores}

    def covering(self, labels: Iterable[Label]) -> Self:
        wider = super().covering(labels)
        if wider is self or None in map(number, wider.classes):
            return wider
        return replace(wider, classes=tuple(sorted(wider.classes, key=lambda name: number(name) or 0)))

    def losses(
        self, outputs: Tensor, targets: Tensor, class_weights: Tensor, allowed: Tensor | None, smoothing: float
    ) -> Tensor:
        """Cross-entropy plus the ranked probability score. Both are least at the true probabilities."""
        import torch

        at_most = torch.arange(self.width, device=targets.device) >= targets[:, None]
        distance = (outputs.softmax(-1).cumsum(-1) - at_most.to(outputs.dtype)).square().sum(-1)
        return super().losses(outputs, targets, class_weights, allowed, smoothing) + distance

    def measures(self) -> dict[str, Measure]:
        return super().measures() | self._distances()

    def resampled(
        self, targets: np.ndarray, decisions: np.ndarray, groups: np.ndarray, draws: np.ndarray
    ) -> dict[str, np.ndarray]:
        by_class = super().resampled(targets, decisions, groups, draws)
        return by_class | measured_on_draws(self._distances(), targets, decisions, groups, draws)

    def _distances(self) -> dict[str, Measure]:
        def on_places(measure: Measure) -> Measure:
            return lambda targets, decisions: measure(targets.astype(float), decisions.astype(float))

        options = {"num_classes": self.width, "weights": "quadratic", "validate_args": False}
        return {"kappa": from_torchmetrics("classification.multiclass_cohen_kappa", **options)} | {
            name: on_places(measure) for name, measure in Regression(self.name).measures().items()
        }
