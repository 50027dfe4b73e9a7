"""A corpus: splits of conversations, with their tasks and streams. Readers return one, and filters return another."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from qmtl.data import overlap
from qmtl.data.hashing import file_hashes, text_hashes
from qmtl.data.schema import MEDIA, Conversation, SplitName, Task
from qmtl.data.split import Split
from qmtl.errors import UserError

if TYPE_CHECKING:
    import datasets

Recognise = Callable[[Sequence[Conversation], np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Source:
    """One of the data sets in a corpus."""

    benchmark: str  # names its division into training and test data
    weight: float = 1.0  # how many times an epoch passes over it
    tasks: Mapping[str, Task] = field(default_factory=dict)  # its own classes, in a joint run
    fixed: Collection[SplitName] = ("val", "test")  # the splits that the benchmark's name settles
    loose: Collection[str] = ()  # inputs that so many items share that they identify none


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    terms: str
    tasks: Sequence[Task]
    modalities: Sequence[str]  # the names of its streams
    sources: Mapping[str, Source]  # by their turns' `source`
    splits: Mapping[SplitName, Split]
    notes: Sequence[str] = ()  # what reading and filters changed or removed

    def __post_init__(self) -> None:
        for name, split in self.splits.items():
            if not split.labelled.any():
                cause = "the model was trained on all of them" if split.left_out else "it is empty or unlabelled"
                raise UserError(f"{self.name}'s {name} split has no labelled turn to use: {cause}")
        for task in self.tasks if "train" in self.splits else ():
            if not len(self["train"].known_targets(task)):
                raise UserError(f"{self.name}'s train split has no {task.name} label")
        for name in self.splits:
            for task, found in zip(self.tasks, self[name].tasks, strict=True):
                if name == "train" and found.width > task.width:
                    raise UserError(f"{self.name} has {task.name} labels that are not among {', '.join(task.classes)}")
                self._check_classes(task, found, name)

    def __getitem__(self, name: SplitName) -> Split:
        if name not in self.splits:
            raise UserError(f"{self.name} has no {name} split")
        return self.splits[name]

    def allowed(self, task: Task, name: SplitName) -> np.ndarray:
        """(sources, outputs): which of a model's classes each data set has."""
        whole = next((own for own in self[name].tasks if own.name == task.name), task)
        theirs = (source.tasks.get(task.column, whole) for source in self.sources.values())
        return np.array([[place is not None for place in task.places(own)] for own in theirs])

    # Filters.

    def without_seen(self, seen: Collection[tuple[str, np.ndarray]], recognise: Recognise = overlap.seen) -> Corpus:
        """Held-out labels are removed where a model trained on the item. `seen` is fingerprints by benchmark."""
        splits = dict(self.splits)
        for name in splits.keys() - {"train"}:
            split, conversations = splits[name], splits[name].conversations()
            own = np.array([source.benchmark if name in source.fixed else None for source in self.sources.values()])
            found = [
                recognise(conversations, hashes) & (own != benchmark)[split.source]
                for benchmark, hashes in seen
                if (own != benchmark).any()
            ]
            if found:
                splits[name] = split.without(np.any(found, axis=0))
        return replace(self, splits=splits)

    def for_model(self, tasks: Sequence[Task], modalities: Collection[str]) -> Corpus:
        """What a trained model reads and predicts, in order to test it."""
        known, notes = {task.name: task for task in tasks}, list(self.notes)
        if not (shared := [task for task in self.tasks if task.name in known]):
            raise UserError(f"the model predicts {', '.join(known)}, and {self.name} is labelled with none of them")
        if not (read := [name for name in self.modalities if name in modalities]):
            raise UserError(f"the model reads {', '.join(modalities)}, and {self.name}'s test data has none of them")
        if unread := [name for name in self.modalities if name not in modalities]:
            notes.append(f"The model does not read {', '.join(unread)}")
        splits = {name: split.with_tasks(list(known)) for name, split in self.splits.items()}
        for task in splits["test"].tasks:
            own = known[task.name]
            if not task.resembles(own):
                raise UserError(
                    f"the model's {own.name} is {own.kind}, and {self.name}'s is {task.kind}: set --data.kinds"
                )
            self._check_classes(own, task, "test")
            if lacking := _unmatched(task, own):
                notes.append(f"The model has no {task.name} class {', '.join(lacking)}: such items count as errors")
            if extra := _unmatched(own, task):
                notes.append(f"The data has no {task.name} class {', '.join(extra)}: the model chooses among the rest")
        return replace(self, tasks=shared, modalities=read, splits=splits, notes=notes)

    def sample(self, count: int) -> Corpus:
        """About this many conversations from all over each split, with a label of every task that has one."""

        def some(split: Split) -> Split:
            firsts = (split.conversation[task.known(split.targets[task.name])][:1] for task in split.tasks)
            chosen = np.union1d(np.arange(0, len(split), max(1, len(split) // count)), np.concatenate(list(firsts)))
            return split.only(chosen)

        return replace(self, splits={name: some(split) for name, split in self.splits.items()})

    # What is recorded of it.

    @cached_property
    def fingerprints(self) -> dict[str, np.ndarray]:
        """What a model records of its training turns, by benchmark."""
        conversations = self["train"].conversations()
        return {
            source.benchmark: overlap.fingerprints(
                [turns for turns in conversations if turns[0].source == name],
                set(self.modalities).difference(source.loose),
            )
            for name, source in self.sources.items()
        }

    def sides(self) -> dict[str, Any]:
        """The ids of each split's conversations, turn by turn. In a joint run each follows its data set's name."""
        return {
            name: [
                [f"{turn.source}/{turn.id}" if turn.source else turn.id for turn in turns]
                for turns in split.conversations()
            ]
            for name, split in self.splits.items()
        }

    def digest(self, names: Iterable[SplitName] | None = None) -> str:
        """Changes with anything in the splits: texts, speakers, targets, media files or vectors."""
        digest = xxhash.xxh3_64()
        for split in map(self.__getitem__, names or self.splits):
            lines = text_hashes([f"{turn.speaker}:{turn.text}" for turn in split.turns])
            for column in (np.column_stack(list(split.targets.values())), split.offsets, lines):
                digest.update(column.tobytes())
            for modality in self.modalities:
                if modality in MEDIA:
                    digest.update(file_hashes([getattr(turn, modality) or "" for turn in split.turns]).tobytes())
                elif modality != "text":
                    for turn in split.turns:
                        digest.update(turn.features[modality].tobytes() if modality in turn.features else b"-")
        return digest.hexdigest()

    def naming_digest(self) -> str:
        """Changes with what `digest` cannot see: the names of the classes and streams, and the kinds of task."""
        tasks = [(task.name, task.kind, task.classes) for split in self.splits.values() for task in split.tasks]
        return xxhash.xxh3_64_hexdigest(json.dumps([tasks, list(self.modalities)]).encode())

    def table(self, name: SplitName) -> datasets.Dataset:
        """A split with one row for each turn, in the columns that `custom` reads."""
        import datasets

        split = self[name]
        columns: dict[str, Any] = {"conversation": split.conversation}
        columns |= {role: [getattr(turn, role) for turn in split.turns] for role in ("id", "speaker", "text", "audio")}
        columns["image"] = [turn.vision for turn in split.turns]
        return datasets.Dataset.from_dict(
            columns | {task.name: task.decode(split.targets[task.name]) for task in split.tasks}
        )

    # Checks.

    def check_media(self) -> None:
        """Refuse a modality none of whose files exists, without reading any."""
        for modality in set(MEDIA) & set(self.modalities):
            paths = [path for turn in next(iter(self.splits.values())).turns if (path := getattr(turn, modality))]
            if not any(map(os.path.exists, paths)):
                raise self.unusable(modality, paths[0], "missing")

    def unusable(self, modality: str, path: str, why: str) -> UserError:
        return UserError(
            f"no usable {modality} file in {self.name}'s {next(iter(self.splits))} split ({path}: {why}). "
            "Mend the paths, or narrow --data.modalities"
        )

    def _check_classes(self, known: Task, found: Task, name: SplitName) -> None:
        """A class that a model lacks counts as an error. If it lacks them all, they are only spelled otherwise."""
        if not (unknown := _unmatched(found, known)):
            return
        marked = np.flatnonzero(found.signals(self[name].known_targets(found)).any(0))
        if (used := [found.classes[place] for place in marked]) and set(used) <= set(unknown):
            raise UserError(
                f"{self.name}'s {name} split has the {known.name} labels {', '.join(used[:8])}, and the model's "
                f"classes are {', '.join(known.classes[:8])}. Match them, as in "
                f"--data.label_map '{{{known.name}: {{{used[0]}: {known.classes[0]}}}}}'"
            )


def _unmatched(task: Task, other: Task) -> list[str]:
    return [name for name, place in zip(task.classes, task.places(other), strict=False) if place is None]
