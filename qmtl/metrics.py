"""The incompatibility metric, for torchmetrics."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from qmtl import quantum


class QuantumRelativeEntropy(Metric):
    """The mean over turns of I(A -> B), for every ordered pair of tasks. See `quantum.incompatibility`.

    >>> z, x = torch.eye(2) + 0j, torch.tensor([[1, 1], [1, -1 + 0j]]) / 2**0.5
    >>> metric = QuantumRelativeEntropy(["sarcasm", "sentiment"])
    >>> metric.update(torch.tensor([[[1.0, 0.0], [0.5, 0.5]]]), torch.stack([z, x]))
    >>> round(metric.compute()["sarcasm_to_sentiment"].item(), 4)
    0.6931
    """

    is_differentiable = True
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, tasks: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tasks = list(tasks)
        self.add_state("total", torch.zeros(len(tasks), len(tasks), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, outcomes: Tensor, bases: Tensor) -> None:
        """Add turns, given each task's outcome probabilities (turns, tasks, d) and the bases (tasks, d, d)."""
        gains = quantum.pairwise_gains(outcomes, bases)
        self.total = self.total + gains.sum(0, dtype=torch.float64)
        self.count = self.count + len(outcomes)

    def compute(self) -> dict[str, Tensor]:
        mean = self.total / self.count.clamp(min=1)
        return {
            f"{first}_to_{second}": mean[a, b] for (a, first), (b, second) in permutations(enumerate(self.tasks), 2)
        }
