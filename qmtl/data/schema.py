"""What every data set is read into: tasks, and conversations of turns."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from types import MappingProxyType
from typing import Literal, NamedTuple

import ftfy
import numpy as np

SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
MAX_TURNS = 20_000  # in one conversation, which has to fit in one batch

_SEPARATORS = re.compile(r"_|(?<=\w)-(?=\w)")  # but not the sign in -1 or A-
_SYNONYMS = {"happy": "joy", "happiness": "joy", "sad": "sadness", "angry": "anger", "surprised": "surprise"}


@dataclass(frozen=True)
class Task:
    """One classification task.

    `score` is the headline score, by which epochs are chosen. A twin has its own head but another task's labels.
    """

    name: str
    classes: tuple[str, ...]
    weight: float = 1.0
    score: Literal["f1_weighted", "f1_macro", "accuracy"] = "f1_weighted"
    twin_of: str | None = None


class Turn(NamedTuple):
    """One utterance or meme. `audio` and `vision` are file paths, `features` are precomputed vectors by name."""

    id: str
    text: str = ""
    speaker: str = ""
    audio: str | None = None
    vision: str | None = None
    labels: Mapping[str, str] = MappingProxyType({})
    features: Mapping[str, np.ndarray] = MappingProxyType({})
    source: str = ""  # the data set, in a joint run


Conversation = list[Turn]


def clean(text: str) -> str:
    """Text as every encoder sees it: mis-decoded characters mended, quotes straight, single spaces."""
    return " ".join((text if text.isascii() else ftfy.fix_text(text, unescape_html=False)).split())


@lru_cache(4096)
def fold(name: str) -> str:
    """A column's or label's name, without the case and separators in which people differ."""
    name = unicodedata.normalize("NFKC", name).replace("\N{MINUS SIGN}", "-").lstrip("\ufeff").casefold()
    return "_".join(_SEPARATORS.sub(" ", name).split())


@cache
def class_key(name: str) -> str:
    """What classes are matched by, across data sets and models."""
    return _SYNONYMS.get(fold(name), fold(name))


@cache
def labels(**by_task: str | None) -> Mapping[str, str]:
    """A turn's labels, without the missing ones. Turns with equal labels share one mapping."""
    return MappingProxyType({task: label for task, label in by_task.items() if label})
