"""Recognising an item by its content, in another split or another data set: its text, its media or its vectors."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import regex
import xxhash

from qmtl.data.hashing import file_hashes
from qmtl.data.schema import MEDIA, Conversation

MIN_WORDS = 5  # anything shorter is a stock phrase, which different scenes share by chance
MIN_VALUES = 8  # a vector with fewer distinct numbers, such as a one-hot code, is shared by chance too
PLAIN = ""  # the mark of a stock phrase or a plain vector: it counts only with the turn before it
Marks = dict[str, int]  # a hash for each input that identifies a turn

_NOT_LETTERS = regex.compile(r"[^\p{L}\p{N}\p{M}]+|\p{Variation_Selector}")
# In scripts that leave no spaces, a word is about two characters (Chinese, Japanese) or four (Thai and its neighbours).
_WORDS = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]{1,2}|\p{Line_Break=SA}{1,4}|[^\s\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]+"
)


def _letters(text: str) -> str:
    """Transcripts differ in case and punctuation. A text of nothing but signs, such as emoji, is taken as it is."""
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold()) or text


def utterance_hash(text: str) -> int:
    """0 for a stock phrase."""
    words = text.split(maxsplit=MIN_WORDS) if text.isascii() else _WORDS.findall(text[:1000])
    return xxhash.xxh3_64_intdigest(_letters(text).encode()) if len(words) >= MIN_WORDS else 0


def marks(conversations: Sequence[Conversation], inputs: Collection[str] | None = None) -> list[list[Marks]]:
    """Each turn's marks, from all its inputs or from those named."""
    media = [name for name in MEDIA if inputs is None or name in inputs]
    paths = sorted({path for turn in chain(*conversations) for name in media if (path := getattr(turn, name))})
    contents = dict(zip(paths, file_hashes(paths).tolist(), strict=True)) if paths else {}
    found: list[list[Marks]] = []
    for turns in conversations:
        found.append([])
        before = b""
        for turn in turns:
            text = turn.text if inputs is None or "text" in inputs else ""
            mark = {"text": utterance_hash(text), **{name: contents.get(getattr(turn, name), 0) for name in media}}
            plain = b"" if mark["text"] else _letters(text).encode()
            for name in sorted(name for name in turn.features if inputs is None or name in inputs):
                end = np.atleast_2d(turn.features[name])[-8:]  # of a long sequence, which may lie on disk
                if len(set(end[np.isfinite(end)][: 64 * MIN_VALUES].tolist())) >= MIN_VALUES:
                    mark[name] = xxhash.xxh3_64_intdigest(end.tobytes())
                else:
                    plain += turn.features[name].tobytes()
            mark[PLAIN] = xxhash.xxh3_64_intdigest(before + b"\n" + plain) if plain else 0
            found[-1].append({kind: value for kind, value in mark.items() if value})
            before = str(mark["text"]).encode() if mark["text"] else plain
    return found


def fingerprints(conversations: Sequence[Conversation], inputs: Collection[str]) -> np.ndarray:
    """What a model records of its training turns. The names of the inputs that it knows them by are hashed too."""
    pairs = zip(chain(*conversations), chain(*marks(conversations, inputs)), strict=True)
    values = {value for turn, mark in pairs for kind, value in mark.items() if turn.labels or kind == "text"}
    return np.array(sorted({*values, *map(_input_hash, inputs)}), np.uint64)


def seen(conversations: Sequence[Conversation], known: np.ndarray) -> np.ndarray:
    """Which of the turns are among the `known` fingerprints."""
    names = {"text", *MEDIA, *(name for turn in chain(*conversations) for name in turn.features)}
    found = list(chain(*marks(conversations, [name for name in names if np.uint64(_input_hash(name)) in known])))
    counts = Counter(value for mark in found for value in set(mark.values()))
    common = max(len(found) // 2, 10)  # a picture that most turns share is a placeholder

    def telling(mark: Marks) -> list[int]:
        own = [value for kind, value in mark.items() if kind == "text" or (kind != PLAIN and counts[value] <= common)]
        return own or [mark.get(PLAIN, 0)]

    values = np.fromiter(counts, np.uint64)
    among = set(values[np.isin(values, known)].tolist())
    return np.array([not among.isdisjoint(telling(mark)) for mark in found], bool)


def _input_hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(), 1)
