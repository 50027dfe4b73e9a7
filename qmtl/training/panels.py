"""The closing figures that W&B shows: the incompatibility heat map, confusion matrices and a table of predictions."""

import json
from collections.abc import Mapping, Sequence

from qmtl.data.schema import Turn
from qmtl.evaluation.predictions import Predictions
from qmtl.report.run_charts import between_tasks
from qmtl.training.tracking import Panel

TABLE_ROWS = 10_000  # for each task


def closing_panels(predictions: Predictions, metrics: Mapping[str, float], turns: Sequence[Turn]) -> dict[str, Panel]:
    """Without `turns`, an item is known only by its place in the split."""
    split, tasks = predictions.split, [task.name for task in predictions.tasks]
    panels: dict[str, Panel] = {}
    if heat_map := between_tasks("qre", metrics, split, tasks):
        panels[f"{split}/qre_heat_map"] = "html", {"data": str(heat_map.__html__())}
    rows = []
    for part in predictions.headline_parts:
        task = part.task
        if task.exclusive:
            decided = {"y_true": part.targets.tolist(), "preds": part.decisions.tolist(), "class_names": task.classes}
            panels[f"{split}/{part.name}/confusion"] = "confusion", decided | {"title": part.name}
        gold, predicted = (task.decode(column[:TABLE_ROWS]) for column in (part.targets, part.decisions))
        items = zip(
            part.rows.tolist(), gold, predicted, task.surprise(part.values, part.targets).tolist(), strict=False
        )
        for row, *answers, surprise in items:
            identity = [turns[row].id, turns[row].text] if turns else [str(row)]
            shown = (answer if isinstance(answer, str) else json.dumps(answer) for answer in answers)
            rows.append([part.name, *identity, *shown, surprise])
    columns = ["task", *(["id", "text"] if turns else ["turn"]), "label", "predicted", "nll"]
    return panels | {f"{split}/predictions": ("table", {"columns": columns, "data": rows})}
