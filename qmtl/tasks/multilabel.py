"""Any number of classes for each turn."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from qmtl.tasks.classes import SOFTENING, WithClasses
from qmtl.tasks.task import NEVER, Label, Measure, Rule, Score, Task, from_torchmetrics

if TYPE_CHECKING:
    from torch import Tensor

_MISSING = -1  # fills the row of a turn with no label


@dataclass(frozen=True, kw_only=True)
class Multilabel(WithClasses):
    """Targets are rows of 0 and 1, and values are each class's logit."""

    kind: str = "multilabel"
    base_logits: Sequence[float] = ()  # of the classes' rates in training

    scores: ClassVar = {"f1_macro": Score("macro F1"), "f1_micro": Score("micro F1")}

    @classmethod
    def parse(cls, cell: str | tuple[str, ...]) -> tuple[str, ...]:
        """A list, or text such as `joy, fear`, `4|27` or `['joy', 'fear']`."""
        if isinstance(cell, tuple):
            return cell
        names = re.split(r"[,;|]|(?<=') (?=')", cell[1:-1] if cell[0] + cell[-1] in ("[]", "()", "{}") else cell)
        return tuple(filter(None, (name.strip(" '\"") for name in names)))

    def encode(self, labels: Sequence[Label | None]) -> np.ndarray:
        places = {name: place for name, place in self.lookup(labels).items() if place is not None}
        targets = np.zeros((len(labels), self.width), np.int8)
        for row, label in zip(targets, labels, strict=True):
            if label is None:
                row[:] = _MISSING
            else:
                row[[places[str(name)] for name in (label if isinstance(label, tuple) else [label])]] = 1
        return targets

    def decode(self, targets: np.ndarray) -> list[Any]:
        return [None if row[0] == _MISSING else list(compress(self.classes, row)) for row in targets.tolist()]

    def known(self, targets: Any) -> Any:
        return targets[:, 0] != _MISSING

    def translate(self, targets: np.ndarray, other: Task) -> np.ndarray:
        absent = targets[:, :1].clip(max=0)  # no, unless the whole label is missing
        return np.hstack([targets, absent])[:, [-1 if place is None else place for place in self.places(other)]]

    def fitted(self, targets: np.ndarray) -> Self:
        return replace(self, base_logits=np.round(-np.log(self.rarity(targets)), 4).tolist())

    def starting_outputs(self) -> Sequence[float]:
        return self.base_logits or super().starting_outputs()

    def rarity(self, targets: np.ndarray) -> np.ndarray:
        counts = self.counts(targets)
        return (len(targets) - counts + 0.5) / (counts + 0.5)

    def losses(
        self, outputs: Tensor, targets: Tensor, class_weights: Tensor, allowed: Tensor | None, smoothing: float
    ) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        # Smoothing adds as much doubt as it would to one label, and not that much to each of many.
        chances = targets.clamp(min=0).to(outputs.dtype) * (1 - smoothing) + smoothing / self.width
        chances = chances if allowed is None else chances * allowed
        return binary_cross_entropy_with_logits(outputs, chances, pos_weight=class_weights, reduction="none").sum(-1)

    def disagreement(self, outputs: Tensor, taught: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        chances = (taught / SOFTENING).sigmoid()
        return binary_cross_entropy_with_logits(outputs / SOFTENING, chances, reduction="none").sum(-1) * SOFTENING**2

    def values(self, outputs: np.ndarray, rule: Rule) -> np.ndarray:
        return np.where(outputs > NEVER / 2, (outputs - rule.shift) / rule.temperature, NEVER)

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(values / 2)) / 2

    def shift_direction(self, tilt: np.ndarray) -> np.ndarray:
        return np.ones_like(tilt)  # a temperature alone would draw every rare class towards one half

    def offset_candidates(self, rates: np.ndarray) -> Iterator[np.ndarray]:
        """One threshold for all classes, which falls for the rarer ones or does not."""
        rarity = np.log(rates).mean() - np.log(rates)
        return (level + lean * rarity for level, lean in product(np.arange(0, 2.6, 0.25), (0, 0.25, 0.5)))

    def decide(self, values: np.ndarray, rule: Rule) -> np.ndarray:
        return (values + rule.offsets > 0).astype(np.int8)

    def answers(self, values: np.ndarray, decisions: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"labels": labels, "probabilities": dict(zip(self.classes, row, strict=True))}
            for labels, row in zip(self.decode(decisions), self.probabilities(values).tolist(), strict=True)
        ]

    def signals(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def outputs_from(self, means: np.ndarray) -> np.ndarray:
        return np.log(means) - np.log1p(-means)

    def surprise(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (np.logaddexp(0, np.where(targets, -values, values)) * (values > NEVER / 2)).sum(1)

    def measures(self) -> dict[str, Measure]:
        options = {"num_labels": self.width, "validate_args": False}
        return {
            f"f1_{average}": from_torchmetrics("classification.multilabel_f1_score", average=average, **options)
            for average in ("macro", "micro")
        }

    def evaluate(self, targets: np.ndarray, values: np.ndarray, decisions: np.ndarray) -> dict[str, float]:
        unknown = int(((values <= NEVER / 2) & (targets > 0)).any(1).sum())
        return super().evaluate(targets, values, decisions) | ({"unknown": unknown} if unknown else {})

    def resampled(
        self, targets: np.ndarray, decisions: np.ndarray, groups: np.ndarray, draws: np.ndarray
    ) -> dict[str, np.ndarray]:
        def by_class(marks: np.ndarray) -> np.ndarray:
            sums = np.zeros((draws.shape[1], self.width))
            np.add.at(sums, groups, marks)
            return draws @ sums

        doubled_hits, marked = by_class(2 * targets * decisions), by_class(targets + decisions)
        return {
            "f1_macro": (doubled_hits / marked.clip(min=1)).mean(1),
            "f1_micro": doubled_hits.sum(1) / marked.sum(1).clip(min=1),
        }
