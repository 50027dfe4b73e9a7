"""Learning from teachers: saved models whose view of each training turn softens its labels, or stands in for them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import xxhash

from qmtl import console, files, hardware
from qmtl.data.corpus import Corpus
from qmtl.encoders.encode import StreamEncoder
from qmtl.errors import UserError
from qmtl.evaluation.evaluation import Evaluation, Piece
from qmtl.evaluation.predictions import Predictions
from qmtl.saving.format import SavedModel
from qmtl.tasks.joint import ByTask


def check_teacher(teacher: SavedModel, corpus: Corpus) -> None:
    known = {task.name: task for task in teacher.spec.tasks}
    for task in corpus.tasks:
        own = known.get(task.name)
        places = task.places(own) if own and task.resembles(own) else [None] * task.width
        if None in places:
            lacking = [name for name, place in zip(task.classes, places, strict=False) if place is None]
            what = f"class {', '.join(lacking)}" if lacking else task.kind
            raise UserError(f"model.teacher has no {task.name} {what}: it needs every task and class")
    if teacher.spec.widths.keys().isdisjoint(corpus.modalities):
        raise UserError(f"model.teacher reads {', '.join(teacher.spec.widths)}, and {corpus.name} has none of them")
    teacher.locate_encoders()


def teacher_values(teachers: Sequence[SavedModel], corpus: Corpus, device: torch.device) -> ByTask:
    """Their mean on the training split. For classes it is a mean of logarithms."""
    if not teachers:
        return {}
    corpus = replace(corpus, splits={"train": corpus["train"]})
    digests = corpus.digest(), corpus.naming_digest()
    found = [_cached_values(teacher, corpus, digests, device) for teacher in teachers]
    return {task.name: np.mean([values[task.name] for values in found], 0) for task in corpus.tasks}


def _cached_values(teacher: SavedModel, corpus: Corpus, digests: tuple[str, str], device: torch.device) -> ByTask:
    """A job's ranks and a study's seeds run each teacher once."""
    key = teacher.checksum, *digests
    folder = files.cache_folder() / "teachers" / xxhash.xxh3_64_hexdigest(repr(key).encode())
    with files.locked(folder / ".lock"):
        try:
            return Predictions.load(folder, "train", lambda: corpus).values
        except UserError:  # it is absent, or damaged
            found = _predict(teacher, corpus, device).predictions(teacher.calibration)
            found.save(folder)
            return found.values


@torch.no_grad()
def _predict(teacher: SavedModel, corpus: Corpus, device: torch.device) -> Evaluation:
    model = teacher.restore(device)
    if model.text is not None and hardware.has_bfloat16(device):
        model.text.halve()
    modalities = [name for name in corpus.modalities if name in teacher.spec.widths]
    (train,) = StreamEncoder(teacher.spec.encoders, modalities, device).through_cache([corpus["train"]])
    chunks = train.chunks()
    pieces: list[Piece] = []
    with console.progress("Asking the teacher", len(chunks), "batch") as bar:
        for chunk in chunks:
            pieces.append((train.split.rows(chunk), model.arrays(model(train.batch(chunk).to(device)))))
            bar.update()
    return Evaluation.of(corpus, "train", teacher.spec.tasks, pieces)
