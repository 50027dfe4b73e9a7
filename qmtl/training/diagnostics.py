"""Incompatibility and its references, averaged over labelled turns and over ranks."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, distributed

from qmtl.metrics import QuantumRelativeEntropy
from qmtl.models import Output

Item = TypeVar("Item")


def from_all_ranks(item: Item) -> list[Item]:
    if not distributed.is_initialized():
        return [item]
    items = [item] * distributed.get_world_size()
    with torch.inference_mode(False):
        distributed.all_gather_object(items, item)
    return items


class Diagnostics:
    def __init__(self, tasks: Sequence[str], device: torch.device) -> None:
        self.relative_entropy = QuantumRelativeEntropy(tasks).to(device)
        self.sums: dict[str, Tensor] = {}
        self.count = 0

    @torch.no_grad()
    def update(self, output: Output, chosen: Tensor) -> None:
        with torch.autocast(chosen.device.type, enabled=False):
            if output.outcomes is not None and output.bases is not None:
                self.relative_entropy.update(output.outcomes[chosen], output.bases)
            for name, values in output.explain().items():
                self.sums[name] = values[chosen].sum(dtype=torch.float64) + self.sums.get(name, 0)
        self.count += int(chosen.sum())

    def compute(self) -> dict[str, float]:
        """Every rank must call this, and all get the same answer."""
        totals: Counter[str] = Counter()
        for sums in from_all_ranks({"count": self.count} | {name: float(total) for name, total in self.sums.items()}):
            totals.update(sums)
        count = max(totals.pop("count"), 1)
        pairs = self.relative_entropy.compute() if self.relative_entropy.update_called else {}
        return {f"qre/{pair}": float(value) for pair, value in pairs.items()} | {
            name: total / count for name, total in totals.items()
        }
