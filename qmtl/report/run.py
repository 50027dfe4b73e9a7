"""A run's report.html."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from qmtl.report.charts import Points, heat_map, line_chart, templates
from qmtl.report.tables import SCORES, Table, score_rows
from qmtl.scoring import baselines
from qmtl.scoring.predictions import Predictions, Scored

_ERRORS = 5  # for each task
_CONTEXT = 2  # turns
_MAX_CONFUSION = 30  # classes


def run_report(
    title: str,
    predictions: Predictions,
    by_modality: Mapping[str, Predictions],
    metrics: Mapping[str, float],
    history: Sequence[Mapping[str, float]],
    settings: Mapping[str, Any],
) -> str:
    split, parts = predictions.split, predictions.headline_parts()
    pairs = [key.rpartition("/")[2] for key in metrics if key.startswith(f"{split}/qre/")]

    def series(key: str) -> Points:
        return [(row["step"], row[key]) for row in history if key in row]

    def by_pair(quantity: str) -> dict[str, Points]:
        return {_arrow(pair): series(f"val/{quantity}/{pair}") for pair in pairs[:20]}

    learning = [
        line_chart("Validation score", "step", {part.name: series(f"val/{part.name}/{part.score}") for part in parts}),
        line_chart("Validation NLL", "step", {part.name: series(f"val/{part.name}/nll") for part in parts}),
        line_chart("Training loss", "step", {"all tasks": series("train/loss")}),
    ]
    incompatibility = [
        line_chart(
            "Relative entropy (nats, validation)",
            "step",
            by_pair("qre"),
            {"random bases": series("val/qre_random_bases")},
        ),
        line_chart("Order effect on class probabilities", "step", by_pair("order_effect")),
        line_chart("Commutator norm", "step", by_pair("commutator"), {"states' purity": series("val/purity")}),
    ]
    columns = {"qre": "relative entropy", "order_effect": "order effect", "commutator": "commutator norm"}
    pair_rows = [
        [_arrow(pair), *(f"{metrics.get(f'{split}/{key}/{pair}', np.nan):.3f}" for key in columns)] for pair in pairs
    ]
    described = ("purity", "qre_random_bases", "share/", "interference", "entanglement/")
    states = {
        key.partition("/")[2]: f"{value:.3f}"
        for key, value in metrics.items()
        if key.startswith(tuple(f"{split}/{name}" for name in described))
    }
    epoch = (
        f" The model is that of epoch {metrics['best_epoch']:.0f}, chosen on validation data."
        if "best_epoch" in metrics
        else ""
    )
    network = settings["model.network.class_path"].rpartition(".")[2]
    return (
        templates()
        .get_template("run.html")
        .render(
            title=title,
            split=split,
            summary=f"{network} on {predictions.data.name}, from {', '.join(predictions.data.modalities)}.{epoch}",
            scores=_beside_baselines(predictions, metrics),
            by_modality=_from_each_modality({"all": predictions, **by_modality}),
            learning=list(filter(None, learning)),
            incompatibility=incompatibility,
            pairs=([f"measured in this order ({split})", *columns.values()], pair_rows),
            states=(
                [
                    name.replace("/", ": ").replace("qre_random_bases", "relative entropy of random bases")
                    for name in states
                ],
                [list(states.values())] if states else [],
            ),
            confusion=[
                heat_map(part.confusion, part.task.classes, "label", "predicted", part.name)
                for part in parts
                if len(part.task.classes) <= _MAX_CONFUSION
            ],
            calibration=line_chart(
                "Accuracy by confidence",
                "confidence",
                {part.name: _reliability(part) for part in parts},
                {"perfect": [(0, 0), (1, 1)]},
            ),
            errors=[error for part in parts for error in _confident_errors(predictions, part)],
            settings=(["setting", "value"], list(settings.items())),
        )
    )


def _arrow(pair: str) -> str:
    return pair.replace("_to_", " → ")


def _beside_baselines(predictions: Predictions, metrics: Mapping[str, float]) -> Table:
    header, rows = score_rows(metrics)
    data = predictions.data
    if "train" not in data.splits:
        return header, rows
    kind = data.tasks[0].score
    for name in baselines.applicable(data, baselines.INSTANT):
        scores = {
            key: value
            for split in baselines.predict(name, data, {"val", predictions.split}).values()
            for key, value in split.scores().items()
        }
        header.append(f"{name}: {SCORES[kind]}")
        for row in rows:
            row.append(f"{100 * scores[f'{row[0]}/{row[1]}/{kind}']:.1f}")
    return header, rows


def _from_each_modality(by_modality: Mapping[str, Predictions]) -> Table:
    parts = {name: predictions.headline_parts() for name, predictions in by_modality.items()}
    rows = [[name, *(f"{100 * part.scores()[part.score]:.1f}" for part in found)] for name, found in parts.items()]
    return ["read from", *(f"{part.name} ({SCORES[part.score]})" for part in parts["all"])], rows


def _reliability(part: Scored) -> Points:
    """Accuracy against confidence, in up to ten bins of equal size."""
    confidence = np.exp(part.log_probabilities.max(1))
    bins = np.array_split(confidence.argsort(), int(np.clip(len(confidence) // 20, 1, 10)))
    return [(confidence[rows].mean(), (part.predicted == part.labels)[rows].mean()) for rows in bins]


def _confident_errors(predictions: Predictions, part: Scored) -> Iterator[dict[str, Any]]:
    split, confidence = predictions.data.split(predictions.split), np.exp(part.log_probabilities.max(1))
    wrong = np.flatnonzero(part.predicted != part.labels)
    for index in wrong[np.argsort(-confidence[wrong])][:_ERRORS]:
        row = part.rows[index]
        yield {
            "task": part.name,
            "turns": split.turns[row - min(_CONTEXT, split.position[row]) : row + 1],
            "label": part.task.classes[part.labels[index]],
            "predicted": part.task.classes[part.predicted[index]],
            "confidence": confidence[index],
        }
