"""Paired differences between finished runs, on the items that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from qmtl.data.schema import SplitName, Task
from qmtl.data.split import unlabelled
from qmtl.errors import UserError
from qmtl.evaluation.predictions import Predictions
from qmtl.evaluation.statistics import Interval, few_conversations, resample
from qmtl.report.tables import Table, plain_text
from qmtl.run import Run
from qmtl.tasks.scores import SCORES


class Difference(NamedTuple):
    """The first run's score minus another's, with its 95% interval."""

    other: str
    task: str
    score: str
    first_value: float
    other_value: float
    difference: float
    low: float
    high: float
    items: int


@dataclass(frozen=True)
class Comparison:
    """Printing it gives a table, and `pandas.DataFrame(comparison.differences)` the numbers."""

    first: str
    split: SplitName
    conversations: int
    differences: list[Difference]

    @classmethod
    def of(cls, runs: Sequence[Run], split: SplitName | None) -> Comparison:
        if len(runs) < 2:
            raise UserError("name at least two runs to compare")
        split = split or ("test" if all("test" in run.splits for run in runs) else "val")
        shared = _shared([run.stored(split) for run in runs])
        if not shared[0].parts:
            raise UserError(f"the runs share no {split} item that has the same task and label in each")
        first, *others = (resample([[predictions]]) for predictions in shared)
        differences = [
            Difference(
                str(run.path),
                part.name,
                score,
                first[key].mean,
                found[key].mean,
                *first[key].minus(found[key]),
                len(part.rows),
            )
            for run, found in zip(runs[1:], others, strict=True)
            for part in shared[0].parts
            for score in (*part.task.scores, "nll")
            if (key := f"{part.name}/{score}") in found
        ]
        return cls(str(runs[0].path), split, int(shared[0].conversations.max()) + 1, differences)

    @property
    def method(self) -> str:
        return (
            f"{self.first} minus each other run, on the {self.split} items that they share. The 95% intervals resample "
            f"{self.conversations:,} conversations, and leave out the spread over seeds: `qmtl study` counts that too."
            + few_conversations(self.conversations)
        )

    def table(self) -> Table:
        rows = []
        for one in self.differences:
            score = SCORES[one.score]
            gap = Interval(one.difference, one.low, one.high).show(score)
            values = score.show(one.first_value), score.show(one.other_value)
            rows.append([one.other, one.task, score.title, *values, gap, f"{one.items:,}"])
        return ["other run", "task", "score", "first", "other", "difference", "items"], rows

    def __repr__(self) -> str:
        return f"{plain_text(self.table())}\n{self.method}"


def _shared(runs: Sequence[Predictions]) -> list[Predictions]:
    """The same turns in the same order, labelled only where every run has the same gold label."""
    keys = reduce(np.intersect1d, (run.keys for run in runs))
    runs = [run.only(np.intersect1d(run.keys, keys, return_indices=True)[1]) for run in runs]
    named = [{task.name: task for task in run.tasks} for run in runs]
    common = [
        task for task in runs[0].tasks if all(task.name in own and task.resembles(own[task.name]) for own in named)
    ]

    def differs(task: Task) -> np.ndarray:
        gold = [task.translate(run.targets[task.name], own[task.name]) for run, own in zip(runs, named, strict=True)]
        unequal = np.any([other != gold[0] for other in gold], axis=0)
        return unequal.any(1) if unequal.ndim > 1 else unequal  # a multi-label target is a row

    unlike = {task.name: differs(task) for task in common}
    conversations = np.unique(runs[0].conversations, return_inverse=True)[1]
    return [
        replace(
            run,
            tasks=[own[task.name] for task in common],
            headlines={"": {}},
            conversations=conversations,
            targets={name: unlabelled(own[name], run.targets[name], rows) for name, rows in unlike.items()},
        )
        for run, own in zip(runs, named, strict=True)
    ]
