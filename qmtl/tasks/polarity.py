"""A regression from -3 (negative) to 3 (positive), with the figures that papers on MOSI and MOSEI report."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from qmtl.tasks.regression import Regression
from qmtl.tasks.task import Measure, Score


@dataclass(frozen=True, kw_only=True)
class Polarity(Regression):
    """`acc2` and `f1` leave out the items whose label is 0. With zeros, 0 counts as positive."""

    kind: str = "polarity"

    scores: ClassVar = {
        **{name: Regression.scores[name] for name in ("mae", "pearson")},
        "acc2": Score("Acc-2"),
        "f1": Score("F1"),
        "acc2_with_zeros": Score("Acc-2 with zeros"),
        "f1_with_zeros": Score("F1 with zeros"),
        "acc7": Score("Acc-7"),
    }

    def measures(self) -> dict[str, Measure]:
        usual = {name: measure for name, measure in super().measures().items() if name in self.scores}
        signs = {
            name + "_with_zeros" * zeros: partial(_of_signs, measure, zeros)
            for zeros in (False, True)
            for name, measure in (("acc2", _accuracy), ("f1", _weighted_f1))
        }
        return usual | signs | {"acc7": lambda *both: _accuracy(*(side.clip(-3, 3).round() for side in both))}


def _of_signs(measure: Measure, zeros: bool, targets: np.ndarray, decisions: np.ndarray) -> float:
    return (
        measure(targets >= 0, decisions >= 0)
        if zeros
        else measure(*(np.stack([targets, decisions]) > 0)[:, targets != 0])
    )


def _accuracy(targets: np.ndarray, decisions: np.ndarray) -> float:
    return float((targets == decisions).sum() / max(len(targets), 1))


def _weighted_f1(targets: np.ndarray, decisions: np.ndarray) -> float:
    sides = [(targets, decisions), (~targets, ~decisions)]
    each = [true.sum() * 2 * (true & said).sum() / (true.sum() + said.sum()) for true, said in sides if true.any()]
    return float(sum(each) / max(len(targets), 1))
