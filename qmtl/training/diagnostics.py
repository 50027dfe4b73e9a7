"""Incompatibility and its references, averaged over labelled turns and over ranks."""

from collections import Counter

import torch
from torch import Tensor, distributed

from qmtl.models import Output
from qmtl.models.model import Model


def from_all_ranks[Item](item: Item) -> list[Item]:
    if not distributed.is_initialized():
        return [item]
    items = [item] * distributed.get_world_size()
    with torch.inference_mode(False):
        distributed.all_gather_object(items, item)
    return items


class Diagnostics:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.totals = Counter[str]()

    @torch.no_grad()
    def update(self, output: Output, chosen: Tensor) -> None:
        with torch.autocast(chosen.device.type, enabled=False):
            values = self.model.explain(output) | {"count": chosen.float()}
        sums = torch.stack(list(values.values()))[:, chosen].sum(1, dtype=torch.float64)
        self.totals.update(dict(zip(values, sums.tolist(), strict=True)))

    def compute(self) -> dict[str, float]:
        """Every rank must call this, and all get the same answer."""
        totals = Counter[str]()
        for own in from_all_ranks(self.totals):
            totals.update(own)
        count = max(totals.pop("count", 0), 1)
        return {name: total / count for name, total in totals.items()}
