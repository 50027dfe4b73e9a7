"""A turn's precomputed features: a vector (width), or a sequence (steps, width). NaN marks what is missing."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qmtl.data.tables import Column, Row

_NO_VALUE = re.compile(r"\b(?:None|null|NA)\b")


def tidy(values: Any) -> np.ndarray | None:
    """Numbers as float32, or None if all are missing.

    A number that is not finite is missing, and so is a step of zeros, which is padding. Missing steps at the end are
    dropped. The others keep their places, by which steps are aligned with words.
    """
    with np.errstate(over="ignore"):
        array = np.array(values, np.float32, ndmin=1)
    while array.ndim > 2 and len(array) == 1:  # a batch of one
        array = array[0]
    if array.ndim > 2:
        raise ValueError(f"the shape {array.shape} is neither a vector's nor a sequence's")
    array[np.isinf(array)] = np.nan
    if array.ndim == 1:
        return None if np.isnan(array).all() else array
    real = (np.abs(array) > 0).any(1)
    if not real.any():
        return None
    array[~real] = np.nan
    return array[: np.flatnonzero(real)[-1] + 1]


def has_gaps(features: np.ndarray) -> bool:
    """Whether a value is missing, other than in a step of padding."""
    missing = np.isnan(features)
    return bool(missing.any() and (missing.any(-1) & ~missing.all(-1)).any())


def stream_name(name: str) -> str:
    """Features that are named like an encoder's modality stand beside it, not in its place."""
    return f"{name}_features" if name in ("text", "audio", "vision") else name


def pooled(features: np.ndarray) -> np.ndarray:
    """One vector for the turn: the mean over its steps."""
    if features.ndim == 1:
        return features
    mean = features.mean(0)
    return _means(features, np.zeros(1, int))[0] if np.isnan(mean).any() else mean


def by_word(features: np.ndarray, places: np.ndarray, words: int) -> np.ndarray:
    """A vector for each token, from the place of its word among the turn's `words`, or -1 if it is of none.

    Step i belongs to word i. Of more steps than words, padding at the start is dropped and the rest shared out evenly.

    >>> by_word(np.array([[np.nan], [1], [3], [5], [7]]), np.array([-1, 0, 0, 1]), 2).ravel().tolist()
    [nan, 2.0, 2.0, 6.0]
    """
    if features.ndim == 1 or not words:
        return np.tile(pooled(features), (len(places), 1))
    if len(features) > words:
        padding = int(np.isnan(features[: len(features) - words]).all(1).cumprod().sum())
        features = _means(features[padding:], np.arange(words) * (len(features) - padding) // words)
    missing = np.full((words + 1 - len(features), features.shape[1]), np.nan, features.dtype)
    return np.concatenate([features, missing])[places]


def _means(steps: np.ndarray, starts: np.ndarray) -> np.ndarray:
    known = ~np.isnan(steps)
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.where(known, steps, 0), starts) / np.add.reduceat(known, starts, dtype=steps.dtype)


def parse(text: str) -> Any:
    """The numbers in a list or a list of lists, as JSON, Python or NumPy prints it."""
    lists = re.findall(r"\[([^\[\]]*)\]", text) if text.count("[") > 1 else None
    rows = [_NO_VALUE.sub("nan", row).replace(",", " ").split() for row in lists or [text.strip().strip("[]")]]
    return rows if lists else rows[0]


class Cells:
    """Reads the features in a table's cells, which hold numbers or the path of a .npy file, and checks their widths."""

    def __init__(self, folder: Path, widths: Mapping[str, int] | None = None) -> None:
        self.folder, self.widths = folder, dict(widths or {})

    def read(self, row: Row, column: Column, name: str) -> np.ndarray | None:
        value: Any = row.cells.get(column)
        try:
            if isinstance(value, str) and value.strip().lower().endswith(".npy"):
                value = np.load(self.folder / value.strip().replace("\\", "/"), allow_pickle=False)
            elif isinstance(value, str):
                value = parse(value)
            elif isinstance(value, np.ndarray) and value.dtype == object:  # how pandas holds a list of lists
                value = list(value)
            if np.ndim(value) > 1 and np.size(value) == self.widths.get(name) != np.shape(value)[-1]:
                value = np.ravel(value)  # the model was trained on it as one vector
            array = tidy(value)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, OSError, EOFError) as error:
            raise row.error(f"{column} is not a list of numbers, such as [0.5, -1.25]: {str(error)[:80]}") from error
        if array is not None and array.shape[-1] != self.widths.setdefault(name, array.shape[-1]):
            raise row.error(f"{column} has {array.shape[-1]} numbers, and must have {self.widths[name]}")
        return array
