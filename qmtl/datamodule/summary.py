"""What `qmtl prepare` and `qmtl fit` say about the data."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from qmtl import console, files
from qmtl.data import overlap
from qmtl.data.batch import NO_LABEL
from qmtl.data.schema import SplitName
from qmtl.datamodule import ConversationData

_LISTED = 5


def describe_labels(data: ConversationData, names: Sequence[SplitName]) -> None:
    for name in names:
        split = data.split(name)
        console.say(f"{name}: {len(split.turns):,} turns in {len(split):,} conversations")
        for task, labels in zip(data.tasks, split.labels.T, strict=True):
            counts = np.bincount(labels[labels != NO_LABEL], minlength=len(task.classes))
            console.say(
                f"  {task.name}: "
                + ", ".join(f"{label} {count:,}" for label, count in zip(task.classes, counts, strict=True))
            )


def describe_coverage(data: ConversationData, names: Sequence[SplitName]) -> None:
    skipped: dict[tuple[str, str], str] = {}
    trained = np.array(
        [overlap.utterance_hash(turn.text) for turn in data.split("train").turns] if "train" in names else [], np.uint64
    )
    for name in names:
        split = data.split(name)
        labelled = (split.labels != NO_LABEL).any(1)
        counts = ", ".join(f"{modality} {present[labelled].sum():,}" for modality, present in split.present().items())
        console.say(f"{name}: {labelled.sum():,} labelled turns, with {counts}")
        if name != "train" and (repeats := (overlap.seen(split.turns, trained) & labelled).sum()):
            console.say(f"  {repeats:,} of them repeat a training turn, and are scored all the same")
        for task, labels in zip(data.tasks, split.labels.T, strict=True) if name == "train" else ():
            if unseen := [label for number, label in enumerate(task.classes) if number not in labels]:
                console.say(f"  no turn has the {task.name} class {', '.join(unseen)}")
        if split.left_out.any():
            console.say(
                f"  {split.left_out.max():,} more are left out, because the model or its ancestors trained on them: "
                "these scores are not the official benchmark's"
            )
        skipped |= split.skipped
    while data.notes:
        console.say(data.notes.pop(0))
    if skipped and console.rank() == 0:
        lost = defaultdict(list)
        for (modality, path), why in skipped.items():
            lost[path, why].append(modality)
        lines = [f"  {path}: {why} ({', '.join(modalities)})" for (path, why), modalities in lost.items()]
        console.say(
            "\n".join([f"Skipped {len(lines):,} files, whose turns go without that modality:", *lines[:_LISTED]])
        )
        if len(lines) > _LISTED:
            listing = files.cache_folder() / "skipped" / f"{data.name}-{'-'.join(names)}.txt"
            files.write(listing, "\n".join(lines) + "\n")
            console.say(f"  all are listed in {listing}")
