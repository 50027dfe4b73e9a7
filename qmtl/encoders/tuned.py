"""A text encoder that is trained, reading each conversation once.

A conversation is one sequence under a block-causal mask: a token sees its own turn and earlier ones. A batch's
sequences are laid end to end, so the dense layers see no padding, and attention runs on each sequence by itself.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qmtl.data.batch import send
from qmtl.data.schema import Turn
from qmtl.encoders import hub
from qmtl.encoders.settings import Encoders
from qmtl.errors import UserError
from qmtl.fast_cpu import Dropout, use_onednn

_ATTENTION = "qmtl_block_causal"
_FIELD = re.compile(r"\{(speaker|text|mask)\}")


class TurnTokenizer:
    """A turn's token ids: the template filled in, between the start token and a separator."""

    def __init__(self, encoders: Encoders) -> None:
        self.tokenizer = hub.load("AutoTokenizer", encoders.text)
        self.parts = encoders.tuning.template.split("{mask}")
        self.limit = min(encoders.text.max_tokens, encoders.tuning.longest_turn)
        if len(self.parts) > 2 or "{text}" not in self.parts[0]:
            raise UserError("encoders.tuning.template needs {text}, and may have one {mask} after it")
        if self.tokenizer.cls_token_id is None or self.tokenizer.sep_token_id is None:
            raise UserError(f"the encoder {encoders.text.name!r} cannot be tuned: it has no start and separator tokens")

    def __call__(self, turns: Sequence[Turn]) -> list[list[int]]:
        start, separator = [self.tokenizer.cls_token_id], [self.tokenizer.sep_token_id]
        # The mask token is put in by its id: in a user's text, its spelling is only text.
        bodies = self._encode(self.parts[0], turns, self.limit)
        if len(self.parts) == 1:
            return [start + body + separator for body in bodies]
        tails = self._encode(self.parts[1], turns, 8)
        return [
            start + body + [self.tokenizer.mask_token_id] + tail + separator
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


def block_causal_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _: Tensor | None,
    *,
    masks: list[Tensor],
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface, over sequences laid end to end. Each has its own square mask."""
    sizes, outputs = list(map(len, masks)), []
    for visible, q, k, v in zip(masks, *(part[0].split(sizes, dim=1) for part in (query, key, value)), strict=True):
        if sliding_window:
            visible = visible.tril(sliding_window - 1).triu(1 - sliding_window)
        if q.device.type == "cpu":  # at these lengths, two products beat the CPU's fused kernel
            bias = torch.where(visible, 0, -torch.inf).to(q.dtype)
            output = torch.baddbmm(bias, q, k.mT, alpha=scaling).softmax(-1) @ v
        else:
            output = nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], visible, scale=scaling)[0]
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)[None], None


class TunedText(nn.Module):
    """Turns' token ids to one vector each: the mean of its tokens, plus its mask token's if the template has one."""

    def __init__(self, encoders: Encoders) -> None:
        import transformers

        super().__init__()
        self.name, self.tuning = encoders.text.name, encoders.tuning
        transformers.AttentionInterface.register(_ATTENTION, block_causal_attention)
        self.encoder = hub.load("AutoModel", encoders.text, dtype=torch.float32, attn_implementation=_ATTENTION)
        self.encoder.requires_grad_(False)
        self.encoder.pooler = None
        # RoBERTa counts positions from after its padding token.
        self.first_position = getattr(getattr(self.encoder, "embeddings", None), "padding_idx", -1) + 1
        self.window = min(self.tuning.window, self.encoder.config.max_position_embeddings - self.first_position)
        has_mask = "{mask}" in self.tuning.template
        self.mask_token = hub.load("AutoTokenizer", encoders.text).mask_token_id if has_mask else None

    @property
    def width(self) -> int:
        return self.encoder.config.hidden_size

    def forward(self, conversations: list[list[list[int]]]) -> Tensor:
        count = sum(map(len, conversations))
        sequences, turns, targets, start = [], [], [], 0
        for tokens in conversations:
            lengths = [len(ids) - 1 for ids in tokens]  # only a window's first turn keeps its start token
            for first, fresh, end in windows(lengths, self.window - 1):
                sequences.append(tokens[0][:1] + [token for ids in tokens[first:end] for token in ids[1:]])
                turn = np.arange(first, end).repeat(lengths[first:end])
                turns.append(np.append(first, turn))
                # An extra row takes the tokens that are only context.
                targets.append(np.append(count, np.where(turn >= fresh, start + turn, count)))
            start += len(tokens)

        def joined(pieces: Sequence[Any]) -> Tensor:
            return send(torch.from_numpy(np.concatenate(pieces)), self.encoder.device)

        ids, target = joined(sequences), joined(targets)
        hidden = self.encoder(
            input_ids=ids[None],
            position_ids=joined([np.arange(len(turn)) for turn in turns])[None] + self.first_position,
            token_type_ids=torch.zeros_like(ids)[None],
            masks=[turn[:, None] >= turn for turn in joined(turns).split(list(map(len, turns)))],
        ).last_hidden_state[0]
        sizes = target.new_zeros(count + 1).index_add(0, target, torch.ones_like(target))  # bincount waits for a GPU
        weights = 1 / sizes[target]
        if self.mask_token is not None:
            weights = weights + (ids == self.mask_token)
        return weights.new_zeros(count + 1, self.width).index_add(0, target, hidden * weights[:, None])[:-1]

    def make_trainable(self) -> None:
        self._check_causal()
        layers = self.encoder.config.num_hidden_layers
        if not 0 <= self.tuning.frozen_layers < layers:
            raise UserError(f"encoders.tuning.frozen_layers must be below the encoder's {layers} layers")

        def tuned(name: str) -> bool:
            layer = re.search(r"\.(\d+)\.", name)
            return int(layer[1]) >= self.tuning.frozen_layers if layer else self.tuning.frozen_layers == 0

        for name, module in list(self.encoder.named_modules()):
            if isinstance(module, nn.Dropout):
                self.encoder.set_submodule(name, Dropout(self.tuning.dropout))
        if self.tuning.method == "full":
            for name, parameter in self.encoder.named_parameters():
                parameter.requires_grad_(tuned(name))
            return
        import peft

        targets = [
            name for name, module in self.encoder.named_modules() if isinstance(module, nn.Linear) and tuned(name)
        ]
        alpha = self.tuning.scale * self.tuning.rank
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=self.tuning.rank, lora_alpha=alpha, target_modules=targets), self.encoder
        )
        for module in self.encoder.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = False  # under autocast it would widen every input for nothing

    def halve_frozen(self) -> None:
        """Hold the frozen weights in bfloat16, which autocast would otherwise convert again at each step."""
        if self.tuning.method == "lora":
            for name, parameter in self.encoder.named_parameters():
                if ".lora_" not in name:
                    parameter.data = parameter.data.bfloat16()

    @torch.no_grad()
    def merge(self, weights: Mapping[str, Tensor]) -> None:
        """Take on trained weights for inference. LoRA's are folded in, which saves their cost and peft's import."""
        for name, weight in weights.items():
            if name.endswith(".lora_A.default.weight"):
                layer = self.get_submodule(name.removesuffix(".lora_A.default.weight"))
                layer.get_parameter("weight").addmm_(
                    weights[name.replace("lora_A", "lora_B")], weight, alpha=self.tuning.scale
                )
            elif ".lora_B." not in name:
                self.get_parameter(name).copy_(weight)
        use_onednn(self)

    @torch.no_grad()
    def _check_causal(self) -> None:
        refusal = UserError(
            f"the encoder {self.name!r} ({self.encoder.config.model_type}) cannot be tuned: "
            "it does not honour a block-causal mask"
        )
        self.eval()
        try:
            alone = self([[[5, 6, 7]]])[0]
            among_others = self([[[5, 8, 9]], [[5, 6, 7], [5, 10, 11, 12]]])[1]
        except (TypeError, ValueError) as error:
            raise refusal from error
        if not torch.allclose(alone, among_others, atol=1e-3):
            raise refusal
