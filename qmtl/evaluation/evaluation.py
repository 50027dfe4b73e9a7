"""A model's outputs on a split, on their way to being calibrated and put into the data's own classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qmtl.data.corpus import Corpus
from qmtl.data.schema import SplitName, Task
from qmtl.evaluation.predictions import Predictions
from qmtl.tasks.calibration import Calibration, Leanings, Outputs
from qmtl.tasks.task import NEVER

Piece = tuple[np.ndarray, Outputs]  # some turns' places in their split, and the outputs for them


@dataclass(frozen=True, eq=False)
class Evaluation:
    corpus: Corpus
    split: SplitName
    tasks: Sequence[Task]  # the model's
    rows: np.ndarray
    outputs: Outputs

    @classmethod
    def of(cls, corpus: Corpus, split: SplitName, tasks: Sequence[Task], pieces: Sequence[Piece]) -> Evaluation:
        """In the split's order, whichever rank or batch each piece came from."""
        rows = np.concatenate([rows for rows, _ in pieces])
        order = rows.argsort()
        return cls(corpus, split, tasks, rows[order], Outputs.joined([outputs for _, outputs in pieces], order))

    def calibration(self, leanings: Leanings | None) -> Calibration:
        return Calibration.fit([own for own, _ in self._shared], self._allowed, self._targets, leanings)

    def predictions(self, calibration: Calibration) -> Predictions:
        answers, split = calibration.interpret(self.tasks, self._allowed), self.corpus[self.split]

        def spread(found: np.ndarray, blank: np.ndarray | float = 0) -> np.ndarray:
            whole = np.full((len(split.turns), *found.shape[1:]), blank, found.dtype)
            whole[self.rows] = found
            return whole

        values, decisions, targets = {}, {}, {}
        for own, task in self._shared:
            padded = np.pad(answers.values[own.name], ((0, 0), (0, 1)), constant_values=NEVER)
            values[task.name] = spread(padded[:, [-1 if place is None else place for place in task.places(own)]])
            decisions[task.name] = spread(task.translate(answers.decisions[own.name], own))
            targets[task.name] = spread(split.targets[task.name][self.rows], task.encode([None])[0])
        found = Predictions.of(self.corpus, self.split, values, decisions)
        found = replace(found, tasks=[replace(task, weight=own.weight) for own, task in self._shared], targets=targets)
        single = {own.name: self._targets[own.name] for own, _ in self._shared if own.exclusive}
        if len(single) < 2:
            return found
        several = np.sum([column >= 0 for column in single.values()], axis=0) > 1
        return replace(found, joint_surprise=spread(np.where(several, answers.joint.surprise(single), np.nan), np.nan))

    @cached_property
    def _shared(self) -> list[tuple[Task, Task]]:
        """Each task that both have, as the model has it and as the split does."""
        known = {task.name: task for task in self.tasks}
        return [(known[task.name], task) for task in self.corpus[self.split].tasks if task.name in known]

    @cached_property
    def _targets(self) -> dict[str, np.ndarray]:
        targets = self.corpus[self.split].targets
        return {own.name: own.translate(targets[task.name][self.rows], task) for own, task in self._shared}

    @cached_property
    def _allowed(self) -> Outputs:
        sources = self.corpus[self.split].source[self.rows]
        masks = {own.name: self.corpus.allowed(own, self.split) for own, _ in self._shared}
        masks = {name: mask[sources] for name, mask in masks.items() if not mask.all()}
        return self.outputs.within(masks) if masks else self.outputs
