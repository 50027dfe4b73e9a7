"""A model's card."""

from pathlib import Path

from qmtl.encoders.settings import ENCODED
from qmtl.models.saved import SavedModel
from qmtl.report.tables import markdown, markdown_text, score_rows


def model_card(model: SavedModel) -> str:
    inputs = []
    for modality in model.widths:
        if modality not in ENCODED:
            inputs.append([modality, "precomputed features", "", ""])
            continue
        encoder = getattr(model.encoders, modality)
        name = f"the folder {Path(encoder.name).name}" if Path(encoder.name).is_absolute() else encoder.name
        inputs.append(
            [modality, name, encoder.revision or "", model.encoders.tuning.method if modality == "text" else "frozen"]
        )
    tasks = [[task.name, ", ".join(task.classes)] for task in model.tasks]
    sees = "later turns too" if getattr(model.network, "lookahead", 0) else "earlier turns only"
    teacher = ", with a teacher model's predictions beside the labels" if model.about.get("distilled") else ""
    return f"""---
library_name: qmtl
pipeline_tag: text-classification
---

# {type(model.network).__name__} for {markdown_text(", ".join(task.name for task in model.tasks))}

Load it with `qmtl.load(MODEL).predict(rows)`, or run `qmtl predict MODEL FILE`. A turn's context is {sees}.
Probabilities are calibrated on validation data.

{markdown((["task", "classes"], tasks))}

{markdown((["modality", "encoder", "revision", "training"], inputs))}

## Data

Trained on {markdown_text(" and ".join(model.about["data"]))}{teacher}.
{markdown_text(" ".join(model.about["terms"]))}

## Scores

One run, with seed {model.about["seed"]}. The epoch was chosen on validation data.

{markdown(score_rows(model.about["metrics"]))}

## Limits

The labels describe how annotators or other sources saw this data, not what anyone felt. Expect lower scores on other
genres, speakers and languages, and do not use the model to make decisions about people. The weights file also holds
hashes of the training utterances, so that later scores can leave them out: anyone who has a sentence can check
whether it was among them.
"""
