"""Reading what earlier releases stored. Nothing else knows how their formats differed from today's.

Format 1 had only classification, independent heads and one temperature for each task. A run that it began is finished
under its rules, so that it ends as it would have.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from qmtl.data import overlap
from qmtl.data.corpus import Corpus
from qmtl.data.holdout import hold_out
from qmtl.data.schema import Conversation, SplitName, Turn
from qmtl.errors import UserError
from qmtl.names import folded, meaning, number
from qmtl.tasks import Label, Rule, Task
from qmtl.tasks.columns import Cell, Kind, LabelColumn
from qmtl.tasks.joint import ByTask

FORMAT = 2
SETTINGS_OF_FORMAT_1 = {
    "data_rules": 1,
    "model": {"joint": False, "calibration": "temperature", "teach_unlabelled": False},
}
MODELS_OF_FORMAT_1 = {"affect-base": "affect-base-0.1"}  # what the released weights of that time are called today
ROLES_OF_FORMAT_1 = {role: [role] for role in ("text", "id", "conversation", "speaker", "audio", "image", "video")}


def check_format(found: object, path: Path) -> None:
    if found not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format version {found!r}, and this qmtl reads up to {FORMAT}: upgrade qmtl")


def model_config(config: dict[str, Any]) -> dict[str, Any]:
    if config["format"] > 1:
        return config
    rules = {task: {"temperature": value} for task, value in config["temperatures"].items()}
    return config | {"links": [], "calibration": {"rules": rules, "checked": []}}


def is_config_of_format_1(settings: Mapping[str, Any]) -> bool:
    """Whether a recipe is such a run's config.yaml, which named every setting that there was."""
    return {"checkpoint_minutes", "keep_seen", "leave_out", "wandb"} <= settings.keys() and "data_rules" not in settings


def with_todays_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings of format 1, nested or dotted, so that each released model in them is still the same weights."""

    def today(key: str, value: Any) -> Any:
        if key == "model" and isinstance(value, Mapping):
            return with_todays_names(value)
        names_model = key.removeprefix("model.") in ("init", "leave_out", "teacher") and isinstance(value, str)
        return MODELS_OF_FORMAT_1.get(value, value) if names_model else value

    return {key: today(key, value) for key, value in settings.items()}


def same_setting(name: str, stored: object, current: object) -> bool:
    """Format 1 did not record which precision `auto` had chosen."""
    return stored == current or (stored == "auto" and name.startswith("encoders.") and name.endswith(".precision"))


def values_and_decisions(stored: Mapping[str, np.ndarray], corpus: Corpus, split: SplitName) -> tuple[ByTask, ByTask]:
    """From stored predictions of format 1, which were logits over the training classes and nothing else."""
    values = {}
    for task in corpus[split].tasks:
        allowed = corpus.allowed(task, split)[corpus[split].source]
        values[task.name] = task.values(np.where(allowed, stored[f"logits/{task.name}"].astype(float), -np.inf), Rule())
    return values, {name: found.argmax(1) for name, found in values.items()}


def recognise(conversations: Sequence[Conversation], known: np.ndarray) -> np.ndarray:
    """Which turns a model saw, whichever format recorded them. Format 1 knew a short text only under its id."""
    turns = chain(*conversations)
    old = (_utterance_hash(turn.text) or xxhash.xxh3_64_intdigest(f"{turn.id}\n{turn.text}".encode()) for turn in turns)
    return overlap.seen(conversations, known) | np.isin(np.fromiter(old, np.uint64), known)


def _utterance_hash(text: str) -> int:
    long = len(text.split(maxsplit=5)) >= 5
    return long and xxhash.xxh3_64_intdigest(re.sub(r"[\W_]+", "", text.casefold()).encode())


def carved_its_table(benchmarks: Iterable[str], old_benchmark: Callable[[], str]) -> bool:
    """Whether a model of format 1 was trained on this same table. It is then tested on the split that it had."""
    carved = [name for name in benchmarks if "/carved-from-" in name]
    return bool(carved) and old_benchmark() in carved


def carved_in_format_1(
    conversations: list[Conversation], splits: Sequence[SplitName]
) -> dict[SplitName, list[Conversation]]:
    """A user's table was divided by its size and its rows' ids. Only a whole repeated conversation stayed together."""

    def content(turn: Turn) -> Hashable:
        vectors = (vector.tobytes() for vector in turn.features.values())
        return _utterance_hash(turn.text) or turn.text, turn.audio, turn.vision, *vectors

    parts: dict[SplitName, list[Conversation]] = {"train": conversations}
    for split in splits:
        ties = [[tuple(map(content, turns))] for turns in parts["train"]]
        parts["train"], parts[split] = hold_out(parts["train"], 0.15, ties)
    return parts


@dataclass(frozen=True)
class LabelColumnOfFormat1(LabelColumn):
    """Every word was a class, and numbers were sorted as text."""

    def kind_of(self, cells: Counter[Cell]) -> tuple[Kind, str]:
        return "classification", ""

    def task(self, kind: Kind, labels: Counter[Label]) -> Task:
        task = super().task(kind, labels)
        order = sorted(task.classes, key=lambda name: meaning(name) if number(name) is None else folded(name))
        return replace(task, classes=tuple(order))

    def _word(self, word: str) -> str:
        return word
