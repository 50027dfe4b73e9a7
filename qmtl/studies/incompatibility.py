"""The test of incompatibility: at each state dimension, do separate bases predict held-out labels better than one?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qmtl.evaluation.statistics import Interval, Samples
from qmtl.report.tables import Table
from qmtl.studies.study import Arm


def incompatibility_arms(dims: Sequence[int], twinned: str) -> list[Arm]:
    shared = {"model.network.shared_basis": True}
    twins = {"data.tasks": [twinned], "data.twin": twinned, "model.task_weights": None, "model.class_weights": None}
    variants: dict[str, dict[str, Any]] = {
        "free": {},
        "shared": shared,
        "classical": {"model.network": "qmtl.models.Classical"},
        "twins free": twins,
        "twins shared": twins | shared,
    }
    arms = []
    for dim in dims:
        context = next((size for size in (4, 2) if dim % size == 0 and dim // size >= 4), 1)
        sizes = {"model.network.state_dim": dim // context, "model.network.context_dim": context}
        sizes |= {"early_stopping.monitor": "val/nll"}  # type: ignore[dict-item]
        arms += [Arm(f"d={dim} {name}", overrides=sizes | settings) for name, settings in variants.items()]
    return arms


@dataclass
class Verdict:
    """Each gain is the held-out NLL, in nats for each label, that free bases save."""

    dim: int
    over_shared: Interval
    twin_floor: Interval  # the same gain between two copies of one task, where it can only be noise or capacity
    over_classical: Interval

    @classmethod
    def of(cls, samples: Mapping[str, Mapping[str, Samples]], dim: int) -> "Verdict":
        def gain(control: str, free: str) -> Interval:
            return samples[f"d={dim} {control}"]["nll"].minus(samples[f"d={dim} {free}"]["nll"])

        return cls(dim, gain("shared", "free"), gain("twins shared", "twins free"), gain("classical", "free"))

    @property
    def helps(self) -> bool:
        return self.over_shared.low > max(0, self.twin_floor.estimate)

    def __str__(self) -> str:
        if not self.helps:
            return f"d = {self.dim}: there is no evidence that separate bases help held-out likelihood."
        control = "They also beat" if self.over_classical.low > 0 else "They do not clearly beat"
        return f"d = {self.dim}: separate bases help held-out likelihood. {control} a classical readout as wide."


def verdict_table(verdicts: Sequence[Verdict]) -> Table:
    def cell(gain: Interval) -> str:
        return f"{gain.estimate:+.4f} [{gain.low:+.4f}, {gain.high:+.4f}]"

    rows = [
        [
            str(one.dim),
            *map(cell, (one.over_shared, one.twin_floor, one.over_classical)),
            "helps" if one.helps else "no evidence",
        ]
        for one in verdicts
    ]
    return ["d", "NLL saved over a shared basis", "twin floor", "NLL saved over classical", "verdict"], rows
