"""Several data sets in one run, with no leak from one's training turns into another's held-out items."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from qmtl.data.overlap import utterance_hash
from qmtl.data.schema import Conversation, SplitName, Task
from qmtl.datamodule import ConversationData
from qmtl.errors import UserError
from qmtl.tasks import Label


class Joint(ConversationData):
    """A mixture of data sets. Tasks and classes are matched by name, and each data set is scored on its own classes.

    Args:
        sets: The data sets, by name.
        root: A folder with a sub-folder of that name for each data set that has no root of its own.
        weights: How many times an epoch passes over a data set, by name. The default is once.
    """

    name = "joint"

    def __init__(
        self,
        sets: dict[str, ConversationData | None],
        root: str | None = None,
        weights: dict[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sets = {name: data for name, data in sets.items() if data is not None}
        self.weights = weights or {}
        if unknown := set(self.weights) - set(sets):
            raise UserError(f"data.weights names {', '.join(sorted(unknown))}, but the data sets are {', '.join(sets)}")
        if not self.sets or min(self.weights.values(), default=1) <= 0:
            raise UserError("a joint run needs at least one data set, and weights above 0")
        for name, data in self.sets.items():
            if root and getattr(data, "root", "") is None:
                vars(data)["root"] = str(Path(root) / name)
        self.terms = " ".join(data.terms for data in self.sets.values())
        self.has_test = any(data.has_test for data in self.sets.values())

    @property
    def members(self) -> Mapping[str, ConversationData]:
        return self.sets

    def source_weights(self) -> list[float]:
        return [self.weights.get(name, 1.0) for name in self.sets]

    def as_of(self, rules: int) -> Self:
        return self._but(rules=rules, sets={name: data.as_of(rules) for name, data in self.sets.items()})

    def available_tasks(self) -> list[Task]:
        merged: dict[str, Task] = {}
        for name, data in self.sets.items():
            for task in data.tasks:
                first = merged.setdefault(task.name, task)
                if not task.resembles(first):
                    raise UserError(f"{name}'s {task.name} is {task.kind}, and an earlier data set's is {first.kind}")
                merged[task.name] = first.covering(task.classes)
        return list(merged.values())

    def read(self, split: SplitName) -> list[Conversation]:
        conversations = []
        for name, data in self.sets.items():
            own = data.read(split) if split != "test" or data.has_test else []
            own = self._without_overlap(name, own) if split == "train" else own
            tasks = {task.name for task in data.tasks}
            absent: dict[str, Any] = {
                modality: None
                for modality in ("audio", "vision")
                if modality not in (data.wanted_modalities or [modality])
            }
            for turns in own:
                conversations.append(
                    [turn._replace(source=name, labels=_only(turn.labels, tasks), **absent) for turn in turns]
                )
        return conversations

    @cached_property
    def _held_out(self) -> dict[str, set[int]]:
        """The utterances on which each data set is scored. Only their text is looked at."""
        held = {}
        for name, data in self.sets.items():
            conversations = data.read("val") + (data.read("test") if data.has_test else [])
            held[name] = {utterance_hash(turn.text) for turns in conversations for turn in turns if turn.labels} - {0}
        return held

    def _without_overlap(self, name: str, conversations: list[Conversation]) -> list[Conversation]:
        for other, held in self._held_out.items():
            if other != name:
                kept = [[turn for turn in turns if utterance_hash(turn.text) not in held] for turns in conversations]
                if removed := sum(map(len, conversations)) - sum(map(len, kept)):
                    self.notes.append(
                        f"Overlap: removed {removed:,} of {name}'s training turns, which {other} validates or tests on"
                    )
                conversations = [turns for turns in kept if turns]
        return conversations


def _only(labels: Mapping[str, Label], tasks: set[str]) -> Mapping[str, Label]:
    return labels if labels.keys() <= tasks else {task: label for task, label in labels.items() if task in tasks}
