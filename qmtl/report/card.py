"""A model's card."""

from pathlib import Path

from qmtl import files
from qmtl.encoders.hub import FOLDER
from qmtl.encoders.pinning import shareable
from qmtl.encoders.settings import ENCODED
from qmtl.report.tables import markdown, markdown_text, score_rows
from qmtl.saving.format import CARD, SavedModel


def save_with_card(model: SavedModel, folder: Path) -> None:
    model.save(folder)
    files.write(folder / CARD, model_card(model))


def model_card(model: SavedModel) -> str:
    spec, encoders, inputs = model.spec, shareable(model.spec.encoders), []
    tuned = encoders.tuned_among(spec.widths)
    for modality in spec.widths:
        if modality not in ENCODED:
            inputs.append([modality, "precomputed features", "", ""])
            continue
        encoder = getattr(encoders, modality)
        name = f"the folder {encoder.name}" if (encoder.revision or "").startswith(FOLDER) else encoder.name
        inputs.append(
            [modality, name, encoder.revision or "", encoders.tuning.method if modality in tuned else "frozen"]
        )
    tasks = [[task.name, task.kind, ", ".join(task.classes)] for task in spec.tasks]
    sees = "later turns too" if getattr(spec.network, "lookahead", 0) else "earlier turns only"
    if encoders.tuning.offline and "text" in tuned:
        sees = "its whole conversation, later turns too. This offline model cannot be compared with one that runs live"
    teacher = ", with a teacher model's predictions beside the labels" if model.about.get("distilled") else ""
    return f"""---
library_name: qmtl
pipeline_tag: text-classification
---

# {type(spec.network).__name__} for {markdown_text(", ".join(task.name for task in spec.tasks))}

Load it with `qmtl.load(MODEL).predict(rows)`, or run `qmtl predict MODEL FILE`. A turn's context is {sees}.
{_answers(model)}

{markdown((["task", "kind", "classes"], tasks))}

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


def _answers(model: SavedModel) -> str:
    names, checked = [task.name for task in model.spec.tasks], model.calibration.checked
    groups = {
        "Probabilities and spreads are calibrated on validation data for {}.": [
            name for name in names if name in checked
        ],
        "They are not known to be calibrated for {}."
        if checked
        else "Probabilities are not known to be calibrated for {}.": [name for name in names if name not in checked],
        "The labels for {} are chosen together, so that they agree.": [
            name for name in names if any(name in link for link in model.spec.links)
        ],
    }
    return "\n".join(text.format(markdown_text(", ".join(group))) for text, group in groups.items() if group)
