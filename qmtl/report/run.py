"""A run's report.html."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qmtl import files
from qmtl.data.split import Split
from qmtl.datamodule import CorpusData
from qmtl.evaluation import baselines
from qmtl.evaluation.predictions import Predictions, Scored
from qmtl.report.charts import Points, heat_map, line_chart, templates
from qmtl.report.tables import Table, score_rows
from qmtl.tasks import Classification
from qmtl.tasks.scores import SCORES

_ERRORS = 5  # for each task
_CONTEXT = 2  # turns
_MAX_CONFUSION = 30  # classes


def write_run_report(
    folder: Path,
    data: CorpusData,
    predictions: Predictions,
    by_modality: Mapping[str, Predictions],
    metrics: Mapping[str, float],
    history: Sequence[Mapping[str, float]],
    settings: Mapping[str, Any],
) -> None:
    split, parts, corpus = predictions.split, predictions.headline_parts, data.corpus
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
    page = (
        templates()
        .get_template("run.html")
        .render(
            title=folder.name,
            split=split,
            summary=f"{network} on {corpus.name}, from {', '.join(corpus.modalities)}.{epoch}",
            scores=_beside_baselines(data, predictions, metrics),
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
                heat_map(
                    part.task.confusion(part.targets, part.decisions),
                    part.task.classes,
                    "label",
                    "predicted",
                    part.name,
                )
                for part in parts
                if isinstance(part.task, Classification) and part.task.width <= _MAX_CONFUSION
            ],
            calibration=line_chart(
                "Accuracy by confidence",
                "confidence",
                {part.name: _reliability(part) for part in parts if part.task.exclusive},
                {"perfect": [(0, 0), (1, 1)]},
            ),
            errors=[error for part in parts for error in _worst_errors(corpus[split], part)],
            settings=(["setting", "value"], list(settings.items())),
        )
    )
    files.write(folder / "report.html", page)


def _arrow(pair: str) -> str:
    return pair.replace("_to_", " → ")


def _beside_baselines(data: CorpusData, predictions: Predictions, metrics: Mapping[str, float]) -> Table:
    header, rows = score_rows(metrics)
    if "train" not in data.corpus.splits:
        return header, rows
    for name in baselines.applicable(data, baselines.INSTANT):
        found = baselines.predict(name, data, {"val", predictions.split})
        cells = {(str(split), part.name): _headline(part) for split, own in found.items() for part in own.parts}
        header.append(f"{name} baseline")
        for row in rows:
            row.append(cells[row[0], row[1]])
    return header, rows


def _headline(part: Scored) -> str:
    score = SCORES[part.score]
    return f"{score.show(part.task.measures()[part.score](part.targets, part.decisions))} {score.title}"


def _from_each_modality(by_modality: Mapping[str, Predictions]) -> Table:
    rows = [[name, *map(_headline, found.headline_parts)] for name, found in by_modality.items()]
    return ["read from", *(part.name for part in by_modality["all"].headline_parts)], rows


def _reliability(part: Scored) -> Points:
    """Accuracy against confidence, in up to ten bins of equal size."""
    confidence, right = np.exp(part.values.max(1)), part.values.argmax(1) == part.targets
    bins = np.array_split(confidence.argsort(), int(np.clip(len(confidence) // 20, 1, 10)))
    return [(confidence[rows].mean(), right[rows].mean()) for rows in bins]


def _worst_errors(split: Split, part: Scored) -> Iterator[dict[str, Any]]:
    surprise = np.nan_to_num(part.task.surprise(part.values, part.targets))
    wrong = np.flatnonzero((part.decisions != part.targets).reshape(len(surprise), -1).any(1))
    worst = wrong[np.argsort(-surprise[wrong])][:_ERRORS]
    gold, predicted = (part.task.decode(column[worst]) for column in (part.targets, part.decisions))
    for row, label, guess in zip(part.rows[worst], gold, predicted, strict=True):
        turns = split.turns[row - min(_CONTEXT, split.position[row]) : row + 1]
        yield {"task": part.name, "turns": turns, "label": label, "predicted": guess}
