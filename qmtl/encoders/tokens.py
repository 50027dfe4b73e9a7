"""From texts to the sequences of tokens that an encoder reads. Nothing here imports torch."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from qmtl.data.schema import OnCut, Turn, unnoted
from qmtl.encoders import hub
from qmtl.encoders.settings import Encoders
from qmtl.errors import UserError

_FIELD = re.compile(r"\{(speaker|text|mask)\}")
_LONGEST_TOKEN = 32  # characters; a huge text is cut by it first, so that its end costs no time
TEXTS_AT_ONCE = 4096
Tokens = list[list[int]]  # each text's ids


def tokenize(tokenizer: Any, texts: Sequence[str], max_tokens: int, **options: Any) -> Any:
    """Texts as a frozen encoder reads them."""
    limit = min(max_tokens, tokenizer.model_max_length)
    return tokenizer([text[: _LONGEST_TOKEN * limit] for text in texts], truncation=True, max_length=limit, **options)


def _note_cuts(tokenizer: Any, texts: Sequence[str], tokens: Tokens, limit: int, on_cut: OnCut, **options: Any) -> None:
    """A text that fills the limit is read again with room for one more token."""
    if full := [text for text, ids in zip(texts, tokens, strict=True) if len(ids) >= limit]:
        starts = [text[: _LONGEST_TOKEN * (limit + 1)] for text in full]
        longer = tokenizer(starts, truncation=True, max_length=limit + 1, **options).input_ids
        for text in compress(full, (len(ids) > limit for ids in longer)):
            on_cut(text)


def equally_long(
    tokenizer: Any, texts: Sequence[str], max_tokens: int, batch_tokens: int, on_cut: OnCut
) -> Iterator[tuple[list[int], np.ndarray]]:
    """A frozen encoder's batches, which need no padding: some texts' places, and their ids (texts, tokens)."""
    tokens, by_length = tokenize(tokenizer, texts, max_tokens).input_ids, defaultdict(list)
    _note_cuts(tokenizer, texts, tokens, min(max_tokens, tokenizer.model_max_length), on_cut)
    for index, ids in enumerate(tokens):
        by_length[len(ids)].append(index)
    by_length.pop(0, None)
    for length, indices in by_length.items():
        for start in range(0, len(indices), count := math.ceil(batch_tokens / length)):
            group = indices[start : start + count]
            yield group, np.array([tokens[index] for index in group])


class TurnTokenizer:
    """A turn's token ids: the template filled in, between the start token and a separator or a line break."""

    def __init__(self, encoders: Encoders, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer = hub.load("AutoTokenizer", encoders.text) if tokenizer is None else tokenizer
        self.parts = encoders.tuning.template.split("{mask}")
        self.limit = min(encoders.text.max_tokens, encoders.tuning.longest_turn)
        if len(self.parts) > 2 or "{text}" not in self.parts[0]:
            raise UserError("encoders.tuning.template needs {text}, and may have one {mask} after it")
        if len(self.parts) == 2 and tokenizer.mask_token_id is None:
            raise UserError(f"encoders.tuning.template has a {{mask}}, and {encoders.text.name} has no mask token")
        self.start, self.end = tokenizer.cls_token_id, tokenizer.sep_token_id
        if self.start is None or self.end is None:
            self.start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            self.end = [tokenizer.eos_token_id, *tokenizer("\n", add_special_tokens=False).input_ids][-1]
        if self.start is None or self.end is None:
            raise UserError(f"the encoder {encoders.text.name!r} cannot be tuned: it has no start and separator tokens")

    def __call__(self, turns: Sequence[Turn], on_cut: OnCut = unnoted) -> Tokens:
        # The mask token is put in by its id: in a user's text, its spelling is only text.
        bodies = self._encode(self.parts[0], turns, self.limit, on_cut)
        if len(self.parts) == 1:
            return [[self.start, *body, self.end] for body in bodies]
        tails = self._encode(self.parts[1], turns, 8, unnoted)
        return [
            [self.start, *body, self.tokenizer.mask_token_id, *tail, self.end]
            for body, tail in zip(bodies, tails, strict=True)
        ]

    def _encode(self, template: str, turns: Sequence[Turn], limit: int, on_cut: OnCut) -> Tokens:
        def fill(turn: Turn) -> str:
            values = {"speaker": turn.speaker[:64] or "Someone", "text": turn.text[: _LONGEST_TOKEN * limit]}
            return _FIELD.sub(lambda match: values[match[1]], template).rstrip()

        options, found = {"add_special_tokens": False, "split_special_tokens": True}, Tokens()
        for start in range(0, len(turns), TEXTS_AT_ONCE):
            texts = list(map(fill, turns[start : start + TEXTS_AT_ONCE]))
            tokens = self.tokenizer(texts, truncation=True, max_length=limit, **options).input_ids
            _note_cuts(self.tokenizer, texts, tokens, limit, on_cut, **options)
            found += tokens
        return found


def windows(lengths: Sequence[int], limit: int) -> Iterator[tuple[int, int, int]]:
    """Cover a conversation with (first, first new, stop) turns. A new window keeps up to half the last as context.

    Where a window starts depends on earlier turns only, so no turn's features depend on a later one.
    """
    first = fresh = size = 0
    for index, length in enumerate(lengths):
        if size + length > limit:
            yield first, fresh, index
            while size > limit // 2:
                size -= lengths[first]
                first += 1
            fresh = index
        size += length
    yield first, fresh, len(lengths)


class Window(NamedTuple):
    """One sequence. Each field has a value for each token."""

    ids: np.ndarray
    stages: np.ndarray  # a token sees those at no later stage
    targets: np.ndarray  # the turn of the batch that it counts towards
    weights: np.ndarray  # and how much: 0 for what is only context


@dataclass(frozen=True)
class Windowing:
    """How a tuned encoder reads conversations, given as each turn's token ids."""

    size: int  # the most tokens in a window
    mask_token: int | None
    decoder: bool
    offline: bool

    def __call__(self, conversations: Iterable[Sequence[list[int]]]) -> Iterator[Window]:
        start = 0
        for tokens in conversations:
            lengths = [len(ids) - 1 for ids in tokens]  # only a window's first turn keeps its start token
            for first, fresh, end in windows(lengths, self.size - 1):
                ids = np.array(tokens[0][:1] + [token for ids in tokens[first:end] for token in ids[1:]])
                sizes = np.array(lengths[first:end])
                turn = np.append(first, np.arange(first, end).repeat(sizes))
                weights = np.append(0, (1 / sizes).repeat(sizes)) + (ids == self.mask_token)
                weights[sizes.cumsum()] += self.decoder
                stages = np.arange(len(ids)) if self.decoder else turn * (not self.offline)
                yield Window(ids, stages, start + turn, weights * (turn >= fresh))
            start += len(tokens)

    def passes(self, conversations: Iterable[Sequence[list[int]]], budget: int) -> Iterator[list[Window]]:
        """The windows in order, as many together as have `budget` tokens."""
        held, size = list[Window](), 0
        for window in self(conversations):
            if held and size + len(window.ids) > budget:
                yield held
                held, size = [], 0
            held.append(window)
            size += len(window.ids)
        yield held


class Reading(NamedTuple):
    """Tokens for an encoder to read after those that it remembers."""

    ids: np.ndarray
    positions: np.ndarray  # within the window
    visible: np.ndarray  # (tokens, remembered + tokens)
    shares: np.ndarray  # (turns, tokens): each turn's vector, as a sum of the tokens'

    @classmethod
    def of(cls, held: Sequence[Window], remembered: int = 0) -> Reading:
        ids, stages, targets, weights = map(np.concatenate, zip(*held, strict=True))
        positions, new = np.concatenate([np.arange(len(window.ids)) for window in held]), slice(remembered, None)
        sequence = (positions == 0).cumsum()
        visible = (sequence[new, None] == sequence) & (stages[new, None] >= stages)
        turns = np.unique(targets[new][weights[new] > 0])
        return cls(
            ids[new], positions[new], visible, ((turns[:, None] == targets) * weights)[:, new].astype(np.float32)
        )
