"""Recognising an utterance that two data sets share."""

import re
from collections.abc import Iterable

import numpy as np
import xxhash

from qmtl.data.schema import Turn

MIN_WORDS = 5  # anything shorter is a stock phrase, which different scenes share by chance
_NOT_LETTERS = re.compile(r"[\W_]+")


def utterance_hash(text: str) -> int:
    """A hash of the letters and digits, since transcripts differ in case and punctuation. 0 for a stock phrase."""
    if len(text.split(maxsplit=MIN_WORDS)) < MIN_WORDS:
        return 0
    return xxhash.xxh3_64_intdigest(_NOT_LETTERS.sub("", text.casefold()).encode())


def item_hash(turn: Turn) -> int:
    """Recognises an item of one data set in another of its folds, however short its text."""
    return xxhash.xxh3_64_intdigest(f"{turn.id}\n{turn.text}".encode())


def fingerprints(turns: Iterable[Turn]) -> np.ndarray:
    """What a model records of its training turns."""
    hashes = set()
    for turn in turns:
        if found := utterance_hash(turn.text):
            hashes.add(found)
        elif turn.labels and turn.text:
            hashes.add(item_hash(turn))
    return np.array(sorted(hashes), np.uint64)


def seen(turns: Iterable[Turn], known: np.ndarray) -> np.ndarray:
    """Which of the turns are among the `known` fingerprints."""
    return np.isin(np.fromiter((utterance_hash(turn.text) or item_hash(turn) for turn in turns), np.uint64), known)
