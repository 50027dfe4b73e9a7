"""Quantum-like models of human judgement, where incompatibility can be observed directly.

The examples are the Prisoner's Dilemma: people defect 87% of the time against a known defector and 74% against a
known cooperator, yet only 64% when they do not know.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import optimize, stats

from qmtl import quantum

MAX_CONFIGURATIONS = 2**16


def total_probability(priors: Sequence[float], conditionals: Sequence[float]) -> float:
    """The classical answer, sum_i P(a_i) P(b | a_i)."""
    return float(np.dot(priors, conditionals))


def quarter_law(priors: Sequence[float], conditionals: Sequence[float], *, attractive: bool) -> float:
    """Quantum prospect theory: the classical answer, plus or minus 1/4.

    >>> round(quarter_law([0.5, 0.5], [0.87, 0.74], attractive=False), 3)
    0.555
    """
    return float(np.clip(total_probability(priors, conditionals) + (0.25 if attractive else -0.25), 0, 1))


@dataclass(frozen=True)
class Contextual:
    """The Vaxjo model: P = p1 + p2 + 2 lambda sqrt(p1 p2), where p_i = P(a_i) P(b | a_i).

    >>> round(Contextual.fit([0.5, 0.5], [0.87, 0.74], observed=0.64).angle, 3)
    1.778
    """

    paths: tuple[float, float]
    interference: float  # lambda

    @classmethod
    def fit(cls, priors: Sequence[float], conditionals: Sequence[float], observed: float) -> Contextual:
        first, second = np.multiply(priors, conditionals).tolist()
        if first * second <= 0:
            raise ValueError("interference needs two paths with a probability above 0")
        return cls((first, second), (observed - first - second) / (2 * math.sqrt(first * second)))

    @property
    def probability(self) -> float:
        return sum(self.paths) + 2 * self.interference * math.sqrt(math.prod(self.paths))

    @property
    def hyperbolic(self) -> bool:
        """Whether the interference is too strong for any complex amplitude."""
        return abs(self.interference) > 1

    @property
    def angle(self) -> float:
        """theta, in lambda = cos(theta) or, if hyperbolic, +-cosh(theta)."""
        return math.acosh(abs(self.interference)) if self.hyperbolic else math.acos(self.interference)

    @property
    def amplitude(self) -> tuple[float, float]:
        """(x, y) of sqrt(p1) +- exp(u theta) sqrt(p2) = x + u y.

        P = x^2 - u^2 y^2, where u^2 is -1, or +1 if the interference is hyperbolic.
        """
        first, second = map(math.sqrt, self.paths)
        turn = math.copysign(math.sinh(self.angle), self.interference) if self.hyperbolic else math.sin(self.angle)
        return first + self.interference * second, turn * second


def dynamical(mu: float, gamma: float, time: float = math.pi / 2) -> np.ndarray:
    """Pothos and Busemeyer's model: P(defect) against a known defector, a known cooperator and an unknown opponent.

    The basis is DD, DC, CD, CC, opponent first. `mu` is the pull of the payoff, `gamma` that of matching belief to act.

    >>> dynamical(0.51, 2.09).round(3)
    array([0.806, 0.649, 0.565])
    """
    payoff = np.kron(np.eye(2), [[mu, 1], [1, -mu]]) / math.hypot(1, mu)
    dissonance = -gamma / math.sqrt(2) * np.array([[1, 0, 1, 0], [0, -1, 0, 1], [1, 0, -1, 0], [0, 1, 0, 1]])
    evolution = torch.linalg.matrix_exp(torch.from_numpy(-1j * time * (payoff + dissonance)))
    beliefs = quantum.normalise(torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]], dtype=torch.complex128))
    outcomes = quantum.measure(quantum.evolve(quantum.pure(beliefs), evolution), torch.eye(4, dtype=torch.complex128))
    return outcomes[:, [0, 2]].sum(-1).numpy()


class BayesianNetwork:
    """A quantum-like Bayesian network.

    P(X | e) is proportional to |sum_y exp(i theta_y) prod_x sqrt(P(x | parents))|^2.

    `nodes` maps each variable to its parents and its table, indexed by the parents' values and then its own.

    >>> game = BayesianNetwork({"other": ([], [0.5, 0.5]), "me": (["other"], [[0.87, 0.13], [0.74, 0.26]])})
    >>> game.query("me", phases=[0, 2.873]).round(2)
    array([0.64, 0.36])
    """

    def __init__(self, nodes: Mapping[str, tuple[Sequence[str], ArrayLike]]) -> None:
        self.nodes = {name: (list(parents), np.asarray(table, float)) for name, (parents, table) in nodes.items()}
        self.sizes = {name: table.shape[-1] for name, (_, table) in self.nodes.items()}
        if math.prod(self.sizes.values()) > MAX_CONFIGURATIONS:
            raise ValueError(f"the network has over {MAX_CONFIGURATIONS:,} configurations")
        for name, (parents, table) in self.nodes.items():
            if table.shape[:-1] != tuple(self.sizes.get(parent) for parent in parents):
                raise ValueError(f"the table of {name} needs an axis for each of its parents, {parents}, then its own")
            if table.min() < 0 or not np.allclose(table.sum(-1), 1):
                raise ValueError(f"the table of {name} must hold probabilities that sum to 1 over its last axis")
        TopologicalSorter({name: parents for name, (parents, _) in self.nodes.items()}).prepare()  # refuses a cycle

    def query(
        self, variable: str, evidence: Mapping[str, int] | None = None, phases: Sequence[float] | None = None
    ) -> np.ndarray:
        """The variable's distribution. Without `phases` it is classical.

        There is one phase for each configuration of the unobserved variables, in their order, the last varying fastest.
        """
        evidence = evidence or {}
        if unknown := {variable, *evidence} - set(self.nodes):
            raise ValueError(f"the network has no variable {', '.join(sorted(unknown))}")
        for name, value in evidence.items():
            if name == variable or value not in range(self.sizes[name]):
                raise ValueError(f"evidence is a value of another variable than {variable}, and {name}={value} is not")
        hidden = [name for name in self.nodes if name != variable and name not in evidence]
        configurations = [
            dict(zip(hidden, values, strict=True)) for values in product(*(range(self.sizes[name]) for name in hidden))
        ]
        joint = np.array(
            [
                [self._joint({**evidence, **rest, variable: value}) for rest in configurations]
                for value in range(self.sizes[variable])
            ]
        )
        if phases is not None and len(phases) != len(configurations):
            raise ValueError(f"this query takes {len(configurations)} phases, one for each configuration of {hidden}")
        weights = joint.sum(1) if phases is None else np.abs(np.sqrt(joint) @ np.exp(1j * np.asarray(phases))) ** 2
        if not weights.any():
            raise ValueError(f"the evidence {dict(evidence)} has a probability of 0")
        return weights / weights.sum()

    def _joint(self, values: Mapping[str, int]) -> float:
        return math.prod(
            table[tuple(values[node] for node in (*parents, name))] for name, (parents, table) in self.nodes.items()
        )


class QQTest(NamedTuple):
    difference: float  # in how often the two answers disagree: A first, less B first
    order_effect: float  # the total variation between the two orders' joint answers
    p_value: float | None  # of a z-test of no difference


def qq_test(a_first: Sequence[float], b_first: Sequence[float], respondents: tuple[int, int] | None = None) -> QQTest:
    """The QQ equality: projective measurements may show order effects, but disagree equally often in both orders.

    Each order gives counts or shares of yes-yes, yes-no, no-yes and no-no, as asked.

    >>> round(qq_test([0.4899, 0.0447, 0.1767, 0.2886], [0.5625, 0.1991, 0.0255, 0.2130]).difference, 3)
    -0.003
    """
    first, second = (np.reshape(answers, (2, 2)) / np.sum(answers) for answers in (a_first, b_first))
    disagreement = np.array([1 - first.trace(), 1 - second.trace()])
    difference, p_value = float(disagreement[0] - disagreement[1]), None
    if respondents:
        pooled = np.average(disagreement, weights=respondents)
        error = math.sqrt(pooled * (1 - pooled) * sum(1 / count for count in respondents))
        p_value = float(2 * stats.norm.sf(abs(difference) / error)) if error else 1.0
    return QQTest(difference, float(np.abs(first - second.T).sum() / 2), p_value)


def fit(model: Callable[..., Any], observed: ArrayLike, bounds: Sequence[tuple[float, float]]) -> np.ndarray:
    """The arguments of `model`, within `bounds`, that come nearest to the observed probabilities.

    These models are periodic, so least squares starts from many seeded places.
    """
    low, high = np.transpose(bounds)
    starts = np.random.default_rng(0).uniform(low, high, (16, len(bounds)))
    fits = [
        optimize.least_squares(
            lambda values: np.ravel(np.subtract(model(*values), observed)), start, bounds=(low, high)
        )
        for start in starts
    ]
    return min(fits, key=lambda found: found.cost).x
