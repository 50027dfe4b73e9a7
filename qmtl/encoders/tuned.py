"""A text encoder that is trained, reading each conversation once.

A conversation is one sequence. In a bidirectional encoder a token sees its own turn and earlier ones, and in a decoder
it sees earlier tokens. A batch's sequences are laid end to end.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qmtl import hardware
from qmtl.data.batch import send
from qmtl.data.schema import Turn
from qmtl.encoders import hub
from qmtl.encoders.attention import Layout, padded_size
from qmtl.encoders.settings import Encoders
from qmtl.encoders.tuning import TunedEncoder
from qmtl.errors import UserError

_FIELD = re.compile(r"\{(speaker|text|mask)\}")
_TOKENS_AT_ONCE = 16_384


class TurnTokenizer:
    """A turn's token ids: the template filled in, between the start token and a separator or a line break."""

    def __init__(self, encoders: Encoders) -> None:
        self.tokenizer = tokenizer = hub.load("AutoTokenizer", encoders.text)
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

    def __call__(self, turns: Sequence[Turn]) -> list[list[int]]:
        # The mask token is put in by its id: in a user's text, its spelling is only text.
        bodies = self._encode(self.parts[0], turns, self.limit)
        if len(self.parts) == 1:
            return [[self.start, *body, self.end] for body in bodies]
        tails = self._encode(self.parts[1], turns, 8)
        return [
            [self.start, *body, self.tokenizer.mask_token_id, *tail, self.end]
            for body, tail in zip(bodies, tails, strict=True)
        ]

    def _encode(self, template: str, turns: Sequence[Turn], limit: int) -> list[list[int]]:
        def fill(turn: Turn) -> str:
            values = {"speaker": turn.speaker[:64] or "Someone", "text": turn.text[: 32 * limit]}
            return _FIELD.sub(lambda match: values[match[1]], template).rstrip()

        options = {"add_special_tokens": False, "split_special_tokens": True, "truncation": True, "max_length": limit}
        groups = (turns[start : start + 4096] for start in range(0, len(turns), 4096))
        return [ids for group in groups for ids in self.tokenizer(list(map(fill, group)), **options).input_ids]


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


class _Window(NamedTuple):
    """One sequence. Each field has a value for each token."""

    ids: np.ndarray
    stages: np.ndarray  # a token sees those at no later stage
    targets: np.ndarray  # the turn of the batch that it counts towards
    weights: np.ndarray  # and how much: 0 for what is only context


_PADDING = _Window(*np.zeros((4, 1), np.int64))


class TunedText(TunedEncoder):
    """A turn's vector is the mean of its tokens', plus that of its mask token, or of its last token in a decoder."""

    def __init__(self, encoders: Encoders, device: torch.device = hardware.CPU, mixed: bool = False) -> None:
        super().__init__(encoders.text, encoders.tuning, device, mixed)
        config, embeddings = self.encoder.config, getattr(self.encoder, "embeddings", None)
        if config.is_encoder_decoder:
            raise self._refusal("it is an encoder and a decoder")
        # A decoder's last layer has a few dimensions far larger than the rest.
        self.standardised = self.decoder = any(getattr(part, "is_causal", False) for part in self.encoder.modules())
        if self.decoder and self.tuning.offline:
            raise UserError(f"encoders.tuning.offline needs a bidirectional encoder, and {self.name} is a decoder")
        if self.decoder:
            config.use_cache, config.pad_token_id = False, None  # GPT-2 would wait for the GPU to look for padding
        self.has_token_types = hasattr(embeddings, "token_type_embeddings")
        # RoBERTa counts positions from after its padding token.
        self.first_position = getattr(embeddings, "padding_idx", -1) + 1
        positions = getattr(config, "max_position_embeddings", 2**31)
        self.window = min(self.tuning.window, positions - self.first_position)
        has_mask = "{mask}" in self.tuning.template
        self.mask_token = hub.load("AutoTokenizer", encoders.text).mask_token_id if has_mask else None

    def forward(self, conversations: Sequence[Sequence[list[int]]]) -> Tensor:
        vectors = torch.zeros(sum(map(len, conversations)), self.width, device=self.device)
        held, size = list[_Window](), 0
        for window in self._windows(conversations):
            if held and size + len(window.ids) > _TOKENS_AT_ONCE:
                vectors, held, size = self._add(vectors, held), [], 0
            held.append(window)
            size += len(window.ids)
        return self._add(vectors, held)

    def make_trainable(self) -> None:
        self._check_isolation()
        super().make_trainable()

    def _windows(self, conversations: Sequence[Sequence[list[int]]]) -> Iterator[_Window]:
        start = 0
        for tokens in conversations:
            lengths = [len(ids) - 1 for ids in tokens]  # only a window's first turn keeps its start token
            for first, fresh, end in windows(lengths, self.window - 1):
                ids = np.array(tokens[0][:1] + [token for ids in tokens[first:end] for token in ids[1:]])
                sizes = np.array(lengths[first:end])
                turn = np.append(first, np.arange(first, end).repeat(sizes))
                weights = np.append(0, (1 / sizes).repeat(sizes)) + (ids == self.mask_token)
                weights[sizes.cumsum()] += self.decoder
                stages = np.arange(len(ids)) if self.decoder else turn * (not self.tuning.offline)
                yield _Window(ids, stages, start + turn, weights * (turn >= fresh))
            start += len(tokens)

    def _add(self, vectors: Tensor, held: list[_Window]) -> Tensor:
        """Read these windows in one pass, and add each token's share to its turn's vector."""
        device, size = self.device, sum(len(window.ids) for window in held)
        # Float32 training on a CPU gains little from few shapes, and padding would move a stored run's dropout.
        if not (device.type == "cpu" and self.training and not torch.is_autocast_enabled("cpu")):
            held = held + [_PADDING] * (padded_size(size, device) - size)
        ids, stages, targets, weights = zip(*held, strict=True)
        positions = [np.arange(len(part)) + self.first_position for part in ids]
        numbers = send(torch.from_numpy(np.stack(list(map(np.concatenate, (ids, positions, targets))))), device)
        options: dict[str, Any] = {"token_type_ids": torch.zeros_like(numbers[:1])} if self.has_token_types else {}
        hidden = self.encoder(
            input_ids=numbers[:1], position_ids=numbers[1:2], layout=Layout(stages, device), **options
        ).last_hidden_state[0]
        shares = send(torch.from_numpy(np.concatenate(weights)).float(), device)
        return vectors.index_add(0, numbers[2], (hidden * shares[:, None]).to(vectors.dtype))

    @torch.no_grad()
    def _check_isolation(self) -> None:
        """A turn's vector must not depend on other conversations or, unless offline, on later turns."""
        later = [] if self.tuning.offline else [[5, 10, 11, 12]]
        self.eval()
        try:
            alone = self([[[5, 6, 7]]])[0]
            among_others = self([[[5, 8, 9]], [[5, 6, 7], *later]])[1]
            among_different = self([[[5, 13, 14]], [[5, 6, 7], *(ids[::-1] for ids in later)]])[1]
        except (TypeError, ValueError) as error:
            raise self._refusal(str(error)) from error
        # Other shapes round differently, which bfloat16 makes visible.
        rounding = 1e-4 if self.dtype == torch.float32 else 0.1
        moved = (alone - among_others).norm() > rounding * alone.norm()
        if moved or not torch.allclose(among_others, among_different, atol=1e-3):
            raise self._refusal("it does not honour a block-causal mask")

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"the encoder {self.name!r} ({self.encoder.config.model_type}) cannot be tuned: {cause}")
