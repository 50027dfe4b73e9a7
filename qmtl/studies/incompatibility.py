"""The test of incompatibility: at each state dimension, do separate bases predict held-out labels better than one?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from qmtl.evaluation.statistics import Interval, Samples
from qmtl.report.charts import Chart, ranges
from qmtl.report.tables import Table, write_csv
from qmtl.studies.study import Arm, Study

# What is read beside the likelihoods: from which arm, and under which keys.
_READINGS = {
    "relative entropy, tasks": ("free", "qre/"),
    "relative entropy, twins": ("twins free", "qre/"),
    "relative entropy, random bases": ("free", "qre_random_bases"),
    "order effect, tasks": ("free", "order_effect/"),
    "order effect, twins": ("twins free", "order_effect/"),
    "order effect, shared basis": ("shared", "order_effect/"),
}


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
        common: dict[str, Any] = {**sizes, "early_stopping.monitor": "val/nll"}
        arms += [Arm(f"d={dim} {name}", overrides=common | settings) for name, settings in variants.items()]
    return arms


@dataclass
class Verdict:
    """Each gain is the held-out NLL that free bases save: in nats for each label or, if joint, for each turn."""

    dim: int
    over_shared: Interval
    twin_floor: Interval  # the same gain between two copies of one task, where it can only be noise or capacity
    over_classical: Interval
    joint_gains: Mapping[str, Interval]  # over the shared basis and the classical chain, if the tasks have a joint NLL
    readings: Mapping[str, Interval]  # means over pairs of tasks, with the least and the greatest run

    @classmethod
    def of(cls, study: Study, samples: Mapping[str, Mapping[str, Samples]], dim: int) -> Verdict:
        def gain(control: str, free: str = "free", score: str = "nll") -> Interval:
            return samples[f"d={dim} {control}"][score].minus(samples[f"d={dim} {free}"][score])

        def reading(arm: str, prefix: str) -> Interval | None:
            runs = study.metrics(Arm(f"d={dim} {arm}"))
            values = [
                [value for key, value in run.items() if key.startswith(f"{study.split}/{prefix}")] for run in runs
            ]
            means = [fmean(found) for found in values if found]
            return Interval(fmean(means), min(means), max(means)) if means else None

        controls = ("shared", "classical") if "joint_nll" in samples[f"d={dim} free"] else ()
        joint = {control: gain(control, score="joint_nll") for control in controls}
        readings = {name: found for name, source in _READINGS.items() if (found := reading(*source))}
        return cls(dim, gain("shared"), gain("twins shared", "twins free"), gain("classical"), joint, readings)

    @property
    def gains(self) -> dict[str, Interval]:
        own = {
            "NLL over shared": self.over_shared,
            "twin floor": self.twin_floor,
            "NLL over classical": self.over_classical,
        }
        return own | {f"joint NLL over {control}": gain for control, gain in self.joint_gains.items()}

    @property
    def helps(self) -> bool:
        return self.over_shared.low > max(0, self.twin_floor.estimate)

    def __str__(self) -> str:
        if not self.helps:
            return f"d = {self.dim}: there is no evidence that separate bases help held-out likelihood."
        control = "They also beat" if self.over_classical.low > 0 else "They do not clearly beat"
        return f"d = {self.dim}: separate bases help held-out likelihood. {control} a classical readout as wide."


def verdict_tables(verdicts: Sequence[Verdict]) -> dict[str, Table]:
    """With a column for each dimension."""

    def cell(gain: Interval) -> str:
        return f"{gain.estimate:+.4f} [{gain.low:+.4f}, {gain.high:+.4f}]"

    dims, first = [f"d = {one.dim}" for one in verdicts], verdicts[0]
    gains = [[name, *(cell(one.gains[name]) for one in verdicts)] for name in first.gains]
    gains.append(["verdict", *("helps" if one.helps else "no evidence" for one in verdicts)])
    readings = [[name, *(f"{one.readings[name].estimate:.3f}" for one in verdicts)] for name in first.readings]
    return {
        "What separate bases save": (["held-out nats saved", *dims], gains),
        "Relative entropy and order effect": (["mean over runs", *dims], readings),
    }


def write_verdicts(verdicts: Sequence[Verdict], path: Path) -> None:
    rows = (
        [one.dim, int(one.helps), name, *value]
        for one in verdicts
        for name, value in (one.gains | {**one.readings}).items()
    )
    write_csv(path, ["d", "helps", "quantity", "estimate", "low", "high"], rows)


def verdict_charts(verdicts: Sequence[Verdict]) -> list[Chart]:
    dims = [f"d = {one.dim}" for one in verdicts]
    gains = {name: [one.gains[name] for one in verdicts] for name in verdicts[0].gains}
    charts = [ranges("What separate bases save", "held-out nats, with 95% intervals", dims, gains, zero=True)]
    for title, unit in (("relative entropy", "nats"), ("order effect", "total variation")):
        names = [name for name in verdicts[0].readings if name.startswith(title)]
        if series := {name.removeprefix(f"{title}, "): [one.readings[name] for one in verdicts] for name in names}:
            charts.append(ranges(title.capitalize(), f"{unit}, with the range over runs", dims, series, zero=True))
    return charts
