"""A text encoder that is trained, reading each conversation once.

A conversation is one sequence. In a bidirectional encoder a token sees its own turn and earlier ones, and in a decoder
it sees earlier tokens. A batch's sequences are laid end to end.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qmtl import hardware
from qmtl.data.batch import send
from qmtl.encoders import hub
from qmtl.encoders.attention import Layout, padded_size
from qmtl.encoders.settings import Encoders
from qmtl.encoders.tokens import Window, Windowing
from qmtl.encoders.tuning import TunedEncoder
from qmtl.errors import UserError

_TOKENS_AT_ONCE = 16_384
_PADDING = Window(*np.zeros((4, 1), np.int64))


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
        size = min(self.tuning.window, positions - self.first_position)
        has_mask = "{mask}" in self.tuning.template
        mask_token = hub.load("AutoTokenizer", encoders.text).mask_token_id if has_mask else None
        self.windowing = Windowing(size, mask_token, self.decoder, self.tuning.offline)

    def forward(self, conversations: Sequence[Sequence[list[int]]]) -> Tensor:
        vectors = torch.zeros(sum(map(len, conversations)), self.width, device=self.device)
        for held in self.windowing.passes(conversations, _TOKENS_AT_ONCE):
            vectors = self._add(vectors, held)
        return vectors

    def hidden(self, ids: Tensor, positions: Tensor, **attention: Any) -> Tensor:
        """From (1, tokens) to (tokens, width). The keywords tell `attention` what each token sees."""
        types = {"token_type_ids": torch.zeros_like(ids)} if self.has_token_types else {}
        return self.encoder(input_ids=ids, position_ids=positions, **types, **attention).last_hidden_state[0]

    def make_trainable(self) -> None:
        self._check_isolation()
        super().make_trainable()

    def _add(self, vectors: Tensor, held: list[Window]) -> Tensor:
        """Read these windows in one pass, and add each token's share to its turn's vector."""
        device, size = self.device, sum(len(window.ids) for window in held)
        # Float32 training on a CPU gains little from few shapes, and padding would move a stored run's dropout.
        if not (device.type == "cpu" and self.training and not torch.is_autocast_enabled("cpu")):
            held = held + [_PADDING] * (padded_size(size, device) - size)
        ids, stages, targets, weights = zip(*held, strict=True)
        positions = [np.arange(len(part)) + self.first_position for part in ids]
        numbers = send(torch.from_numpy(np.stack(list(map(np.concatenate, (ids, positions, targets))))), device)
        hidden = self.hidden(numbers[:1], numbers[1:2], layout=Layout(stages, device))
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
