"""The figures of one run."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

from qmtl.evaluation.predictions import Predictions, Scored
from qmtl.report.charts import COLOURS, Chart, Points, density, heat_map, lines, ranges
from qmtl.tasks import Classification

History = Sequence[Mapping[str, float]]
Metrics = Mapping[str, float]
BETWEEN_TASKS = {"qre": "Relative entropy", "order_effect": "Order effect", "commutator": "Commutator norm"}
_DETAILED = 12  # tasks, which each get a figure of their own
_MAX_CLASSES = 60


def learning(history: History, parts: Sequence[Scored]) -> Iterator[Chart | None]:
    for title, label, key in (("Validation score", "score", None), ("Validation NLL", "nats", "nll")):
        series = {part.name: _series(history, f"val/{part.name}/{key or part.score}") for part in parts}
        yield lines(title, "step", label, series)
    yield lines("Training loss", "step", "loss", {"": _series(history, "train/loss")})


def incompatibility(history: History, metrics: Metrics, predictions: Predictions) -> Iterator[Chart | None]:
    """A line for each ordered pair of a few tasks. Of many, their mean, and a map of where the run ended."""
    tasks, split = [task.name for task in predictions.tasks], predictions.split
    references = {
        "qre": {"random bases": _series(history, "val/qre_random_bases")},
        "commutator": {"states' purity": _series(history, "val/purity")},
    }
    for quantity, title in BETWEEN_TASKS.items():
        series = {f"{a} → {b}": _series(history, f"val/{quantity}/{a}_to_{b}") for a, b in permutations(tasks, 2)}
        series = {name: points for name, points in series.items() if points}
        if len(series) > len(COLOURS):
            series = {f"mean of {len(series)} pairs": [(x, y) for x, y in np.mean(list(series.values()), axis=0)]}
        unit = {"qre": "nats", "order_effect": "total variation"}.get(quantity, "")
        yield lines(f"{title} on validation data", "step", unit, series, references.get(quantity))
        if len(tasks) > 3 or not history:
            yield between_tasks(quantity, metrics, split, tasks)


def between_tasks(quantity: str, metrics: Metrics, split: str, tasks: Sequence[str]) -> Chart | None:
    values = np.array([[metrics.get(f"{split}/{quantity}/{a}_to_{b}", np.nan) for b in tasks] for a in tasks])
    if np.isnan(values).all():
        return None
    return heat_map(f"{BETWEEN_TASKS[quantity]}, {split}", values, tasks, tasks, "measured first", "measured second")


def errors(parts: Sequence[Scored]) -> Iterator[Chart | None]:
    for part in parts[:_DETAILED]:
        task = part.task
        if task.continuous:
            yield density(f"Predictions: {part.name}", part.targets, part.decisions)
        elif task.width > _MAX_CLASSES:
            continue
        elif isinstance(task, Classification):
            counts = task.confusion(part.targets, part.decisions)
            yield heat_map(f"Confusion: {part.name}", counts, task.classes, task.classes, "label", "predicted")
        else:
            hits = (part.targets * part.decisions).sum(0)
            shares = {
                "precision": hits / part.decisions.sum(0).clip(min=1),
                "recall": hits / part.targets.sum(0).clip(min=1),
            }
            dots = {name: [(share, share, share) for share in found] for name, found in shares.items()}
            yield ranges(f"By class: {part.name}", "share", task.classes, dots)
    single = [part for part in parts if part.task.exclusive]
    groups = {part.name: [part] for part in single} if len(single) <= len(COLOURS) else {"all tasks": single}
    curves = {name: _reliability(group) for name, group in groups.items()}
    yield lines("Calibration", "probability of the likeliest class", "accuracy", curves, {"perfect": [(0, 0), (1, 1)]})


def _series(history: History, key: str) -> Points:
    return [(row["step"], row[key]) for row in history if key in row]


def _reliability(parts: Sequence[Scored]) -> Points:
    """Accuracy against confidence, in up to ten bins of equal size."""
    confidence = np.exp(np.concatenate([part.values.max(1) for part in parts]))
    right = np.concatenate([part.values.argmax(1) == part.targets for part in parts])
    bins = np.array_split(confidence.argsort(), int(np.clip(len(confidence) // 20, 1, 10)))
    return [(confidence[rows].mean(), right[rows].mean()) for rows in bins]
