"""Learning from a teacher: a saved model whose view of each training turn softens that turn's labels."""

from itertools import pairwise

import torch
import xxhash
from filelock import FileLock

from qmtl import console, files, hardware
from qmtl.data.schema import class_key
from qmtl.data.split import Split
from qmtl.datamodule import ConversationData
from qmtl.encoders.encode import SplitEncoder
from qmtl.errors import UserError
from qmtl.models.saved import SavedModel
from qmtl.scoring.predictions import Piece, Predictions


def check_teacher(teacher: SavedModel, data: ConversationData) -> None:
    known = {task.name: set(map(class_key, task.classes)) for task in teacher.tasks}
    for task in data.tasks:
        if unknown := [name for name in task.classes if class_key(name) not in known.get(task.name, ())]:
            raise UserError(f"model.teacher has no {task.name} class {', '.join(unknown)}: it needs every class")
    if teacher.widths.keys().isdisjoint(data.modalities):
        raise UserError(f"model.teacher reads {', '.join(teacher.widths)}, and {data.name} has none of them")
    teacher.locate_encoders()


def teacher_predictions(teacher: SavedModel, data: ConversationData, device: torch.device) -> Predictions:
    """For the training split. They are cached, so a job's ranks and a study's seeds run the teacher once."""
    key = [teacher.checksum, data.digest(["train"]), data.modalities, [(t.name, t.classes) for t in data.tasks]]
    folder = files.cache_folder() / "teachers" / xxhash.xxh3_64_hexdigest(repr(key).encode())
    with FileLock(folder / ".lock"):
        if not Predictions.path(folder, "train").exists():
            found = Predictions.gather(data, "train", teacher.tasks, _predict(teacher, data, device))
            found.calibrated(teacher.temperatures).save(folder)
    return Predictions.load(folder, data, "train")


@torch.no_grad()
def _predict(teacher: SavedModel, data: ConversationData, device: torch.device) -> list[Piece]:
    train, model = data.split("train"), teacher.restore().to(device)
    if model.text is not None:
        model.text.to(hardware.resolve_dtype("auto", device))
    # The teacher has encoders of its own.
    split = Split([train.turns[start:stop] for start, stop in pairwise(train.offsets)], sources=list(data.members))
    modalities = [name for name in data.modalities if name in teacher.widths]
    SplitEncoder(teacher.encoders, modalities, device).through_cache([split])
    chunks = split.chunks()
    pieces: list[Piece] = []
    with console.progress("Asking the teacher", len(chunks), "batch") as bar:
        for chunk in chunks:
            logits = model(split.batch(chunk).to(device)).logits
            pieces.append((split.rows(chunk), {task: values.cpu().numpy() for task, values in logits.items()}))
            bar.update()
    return pieces
