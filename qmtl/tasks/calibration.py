"""From a network's outputs to answers: probabilities that mean what they say, and decisions that score well."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qmtl.tasks.joint import ByTask, Joint, Link
from qmtl.tasks.task import NEVER, Rule, Task

_COUPLINGS = (1.0, 0.7, 0.45, 0.25, 0.1)


@dataclass(frozen=True)
class Outputs:
    """What a network says of some turns, as arrays."""

    heads: ByTask  # (turns, width)
    conditionals: Mapping[Link, np.ndarray] = field(default_factory=dict)  # B's outputs at [turn, A's class]

    @classmethod
    def joined(cls, parts: Sequence[Outputs], order: np.ndarray | slice = slice(None)) -> Outputs:
        def join(pieces: Iterable[np.ndarray]) -> np.ndarray:
            return np.concatenate(list(pieces), dtype=np.float64)[order]

        return cls(
            {name: join(part.heads[name] for part in parts) for name in parts[0].heads},
            {link: join(part.conditionals[link] for part in parts) for link in parts[0].conditionals},
        )

    def within(self, allowed: ByTask) -> Outputs:
        """With only the classes that each task's mask (turns, width) allows."""
        masks = {name: allowed.get(name, np.ones((1, 1), bool)) for name in self.heads}
        return Outputs(
            {name: np.where(masks[name], values, NEVER) for name, values in self.heads.items()},
            {(a, b): np.where(masks[b][:, None], values, NEVER) for (a, b), values in self.conditionals.items()},
        )


@dataclass(frozen=True)
class Answers:
    values: ByTask
    decisions: ByTask
    joint: Joint  # of the single-label tasks

    def by_turn(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        """What `predict` says of each turn."""
        columns = {task.name: task.answers(self.values[task.name], self.decisions[task.name]) for task in tasks}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@dataclass(frozen=True)
class Leanings:
    """What class weights add to each task's logits: all of them, and those that the user set class by class."""

    tilts: ByTask = field(default_factory=dict)
    preferences: ByTask = field(default_factory=dict)


@dataclass(frozen=True)
class Calibration:
    """Each task's rule. `checked` names those whose probabilities were fitted to validation labels, tilt and all."""

    rules: Mapping[str, Rule] = field(default_factory=dict)
    checked: Sequence[str] = ()
    coupling: float = 1.0  # the power to which every link's lift is raised: 0 would make the tasks independent

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Calibration:
        return cls(
            {task: Rule(**rule) for task, rule in values["rules"].items()},
            values["checked"],
            values.get("coupling", 1.0),
        )

    @classmethod
    def fit(cls, tasks: Sequence[Task], outputs: Outputs, targets: ByTask, leanings: Leanings | None) -> Calibration:
        """Without `leanings` it fits temperatures alone, and each decision is the network's own."""
        rules, checked = {}, []
        for task in tasks:
            known, level = task.known(targets[task.name]), np.zeros(task.width)
            found, truth = outputs.heads[task.name][known], targets[task.name][known]
            if leanings is None:
                rules[task.name] = Rule(task.calibrate(found, truth, level).temperature) if known.any() else Rule()
                continue
            tilt, preference = leanings.tilts.get(task.name, level), leanings.preferences.get(task.name, level)
            if not known.any():
                rules[task.name] = Rule(shift=tilt.tolist(), offsets=tilt.tolist())
                continue
            rule = task.calibrate(found, truth, tilt)
            rules[task.name] = replace(rule, offsets=task.choose_offsets(task.values(found, rule), truth, preference))
            checked.append(task.name)
        fitted = cls(rules, checked)
        return fitted._coupled(tasks, outputs, targets) if outputs.conditionals and leanings else fitted

    def _coupled(self, tasks: Sequence[Task], outputs: Outputs, targets: ByTask) -> Calibration:
        """Links that have learned little yet are weakened, so that together the tasks are no less likely than apart."""
        joint = self._joint(tasks, outputs, self._values(tasks, outputs))
        single = {name: targets[name] for name in joint.own}
        # A step down has to gain a nat over the whole split, or a few turns would decide it.
        losses = [joint.coupled(power).surprise(single).sum() + step for step, power in enumerate(_COUPLINGS)]
        return replace(self, coupling=_COUPLINGS[int(np.argmin(losses))])

    def interpret(self, tasks: Sequence[Task], outputs: Outputs, given: ByTask | None = None) -> Answers:
        """`given` holds single-label targets that are known already, on which the other tasks are conditioned."""
        rules, named = {task.name: self._rule(task.name) for task in tasks}, {task.name: task for task in tasks}
        values = self._values(tasks, outputs)
        joint = self._joint(tasks, outputs, values).coupled(self.coupling)
        deciding = joint
        if given:
            informed = np.any([targets >= 0 for targets in given.values()], axis=0)[:, None]
            marginals = joint.given(given).marginals()
            values |= {name: np.where(informed, found, values[name]) for name, found in marginals.items()}
            deciding = replace(joint, own={name: values[name] for name in joint.own})
        decisions = {name: task.decide(values[name], rules[name]) for name, task in named.items()}
        if joint.lifts:
            decisions |= deciding.decide({name: rule.offsets for name, rule in rules.items()})
        return Answers(values, decisions, joint)

    def _rule(self, task: str) -> Rule:
        return self.rules.get(task, Rule())

    def _values(self, tasks: Sequence[Task], outputs: Outputs) -> dict[str, np.ndarray]:
        return {task.name: task.values(outputs.heads[task.name], self._rule(task.name)) for task in tasks}

    def _joint(self, tasks: Sequence[Task], outputs: Outputs, values: ByTask) -> Joint:
        single = {task.name: task for task in tasks if task.exclusive}
        after = {(a, b): single[b].values(found, self._rule(b)) for (a, b), found in outputs.conditionals.items()}
        return Joint.of({name: values[name] for name in single}, after)
