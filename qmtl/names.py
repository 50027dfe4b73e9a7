"""When two spellings name the same column, task or class."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache

_SEPARATORS = re.compile(r"_|(?<=\w)-(?=\w)")  # but not the sign in -1 or A-
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_SYNONYMS = {"happy": "joy", "happiness": "joy", "sad": "sadness", "angry": "anger", "surprised": "surprise"}
_TRUTHS = dict.fromkeys(("1", "yes", "y", "true", "t"), True) | dict.fromkeys(("0", "no", "n", "false", "f"), False)


@lru_cache(4096)
def folded(name: str) -> str:
    """A name without the case and separators in which people differ."""
    name = unicodedata.normalize("NFKC", name).replace("\N{MINUS SIGN}", "-").lstrip("\ufeff").casefold()
    return "_".join(_SEPARATORS.sub(" ", name).split())


def number(label: str) -> Decimal | None:
    label = label.strip().replace("\N{MINUS SIGN}", "-")
    return Decimal(label) if _NUMBER.fullmatch(label) else None


@lru_cache(4096)
def label_key(label: str) -> str:
    """Equal for the spellings of one label.

    >>> [label_key(label) for label in ("Very Good", "+1", "0.50")]
    ['very_good', '1', '0.5']
    """
    value = number(label)
    return folded(label) if value is None else f"{value.normalize() + 0:f}"


def meaning(label: str) -> str:
    """Equal for labels that different data sets use for one class."""
    return _SYNONYMS.get(label_key(label), label_key(label))


def match_classes(wanted: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each wanted class's place among the known: by spelling, then as a synonym, then as a yes or a no.

    Classes that are distinct on one side never share a match.

    >>> match_classes(["Happy", "sad", "smug"], ["joy", "sadness"]), match_classes(["1", "0"], ["not_funny", "funny"])
    ([0, 1, None], [1, 0])
    """
    spellings = list(dict.fromkeys(map(label_key, wanted)))
    found: dict[str, int] = {}
    for ours, theirs in (
        (spellings, map(label_key, known)),
        (map(meaning, spellings), map(meaning, known)),
        (_truths(spellings), _truths(list(map(label_key, known))) if len(known) == 2 else ()),
    ):
        taken = set(found.values())
        free = {key: place for place, key in enumerate(theirs) if place not in taken}
        for spelling, key in zip(spellings, ours, strict=False):
            if spelling not in found and key in free:
                found[spelling] = free.pop(key)
    return [found.get(label_key(name)) for name in wanted]


def _truths(keys: Sequence[str]) -> list[bool]:
    """Whether each class is the yes, if they are a yes and a no. Otherwise nothing."""
    if all(key in _TRUTHS for key in keys):
        return [_TRUTHS[key] for key in keys]
    denials = [bool(re.match(r"no[tn]_", key)) or any(key == f"not{other}" for other in keys) for key in keys]
    return [not denial for denial in denials] if sorted(denials) == [False, True] else []


def listed(names: list[str] | str | None) -> list[str]:
    """From a setting that takes one name or several."""
    return list(map(str, names)) if isinstance(names, list | tuple) else [str(names)] if names else []
