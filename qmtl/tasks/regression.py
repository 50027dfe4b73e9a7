"""One number for each turn, predicted with a spread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from qmtl.names import number
from qmtl.tasks.task import Label, Measure, Rule, Score, Task, from_torchmetrics

if TYPE_CHECKING:
    from torch import Tensor

COVERAGE, HALF_WIDTH = 0.9, 1.6449  # an interval, and how many of a normal's standard deviations it reaches
_LOG_SPREADS = (-7, 4)


@dataclass(frozen=True, kw_only=True)
class Regression(Task):
    """Outputs are a mean and a log spread, in standard units. Values are the mean and spread in the labels' own."""

    kind: str = "regression"
    centre: float = 0.0
    scale: float = 1.0

    scores: ClassVar = {
        "ccc": Score("CCC", is_share=False),
        "pearson": Score("Pearson r", is_share=False),
        "mae": Score("MAE", is_share=False, is_error=True),
    }
    continuous: ClassVar = True

    @property
    def width(self) -> int:
        return 2

    @classmethod
    def parse(cls, cell: str | tuple[str, ...]) -> Label:
        value = None if isinstance(cell, tuple) else number(cell.replace(",", "."))
        if value is None or abs(value) > 1e30:
            raise ValueError("a number")
        return float(value)

    def encode(self, labels: Sequence[Label | None]) -> np.ndarray:
        return np.array(labels, np.float64)

    def decode(self, targets: np.ndarray) -> list[Any]:
        return [None if math.isnan(value) else value for value in targets.tolist()]

    def known(self, targets: Any) -> Any:
        return targets == targets

    def describe(self, targets: np.ndarray) -> str:
        return f"{len(targets):,} numbers" + (f" from {targets.min():g} to {targets.max():g}" if len(targets) else "")

    def fitted(self, targets: np.ndarray) -> Self:
        return replace(self, centre=float(targets.mean()), scale=float(targets.std()) or 1.0)

    def losses(
        self, outputs: Tensor, targets: Tensor, class_weights: Tensor, allowed: Tensor | None, smoothing: float
    ) -> Tensor:
        """Squared error trains the mean. The spread has a loss of its own, so that it cannot excuse hard turns."""
        errors = outputs[:, 0] - ((targets - self.centre) / self.scale).nan_to_num().to(outputs.dtype)
        log_spreads = outputs[:, 1].clamp(*_LOG_SPREADS)
        return errors.square() / 2 + 0.1 * (log_spreads + (errors.detach() * (-log_spreads).exp()).square() / 2)

    def disagreement(self, outputs: Tensor, taught: Tensor) -> Tensor:
        return (outputs[:, 0] - (taught[:, 0] - self.centre) / self.scale).square() / 2

    def calibrate(self, outputs: np.ndarray, targets: np.ndarray, tilt: np.ndarray) -> Rule:
        """The temperature widens the spread until the intervals cover as they say, whatever the errors' shape."""
        means, spreads = self.values(outputs, Rule()).T
        level = min(1, COVERAGE * (1 + 1 / len(targets)))  # conformal: a new turn is one more than these
        reach = np.quantile(np.abs(targets - means) / spreads, level, method="inverted_cdf")
        return Rule(round(float(reach) / HALF_WIDTH + 1e-4, 4))  # upwards, so that it covers the turn that set it

    def values(self, outputs: np.ndarray, rule: Rule) -> np.ndarray:
        spreads = np.exp(outputs[:, 1].clip(*_LOG_SPREADS)) * rule.temperature
        return np.stack([self.centre + self.scale * outputs[:, 0], self.scale * spreads], axis=1)

    def decide(self, values: np.ndarray, rule: Rule) -> np.ndarray:
        return values[:, 0]

    def answers(self, values: np.ndarray, decisions: np.ndarray) -> list[dict[str, Any]]:
        return [{"value": mean, "std": spread} for mean, spread in values.tolist()]

    def signals(self, targets: np.ndarray) -> np.ndarray:
        return (targets[:, None] - self.centre) / self.scale

    def outputs_from(self, means: np.ndarray) -> np.ndarray:
        return np.hstack([means, np.zeros_like(means)])

    def surprise(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        means, spreads = values.T
        return np.log(spreads * math.sqrt(2 * math.pi)) + ((targets - means) / spreads) ** 2 / 2

    def measures(self) -> dict[str, Measure]:
        names = {"ccc": "concordance_corrcoef", "pearson": "pearson_corrcoef", "mae": "mean_absolute_error"}
        return {score: from_torchmetrics(f"regression.{name}") for score, name in names.items()}

    def evaluate(self, targets: np.ndarray, values: np.ndarray, decisions: np.ndarray) -> dict[str, float]:
        covered = np.abs(targets - values[:, 0]) <= HALF_WIDTH * values[:, 1]
        return super().evaluate(targets, values, decisions) | {"coverage": float(covered.mean())}
