"""Attention over sequences laid end to end, so that the dense layers see no padding.

For attention alone the tokens are gathered into rows, several short sequences to a row, under a mask. A GPU takes all
rows in one call. A CPU pays for every masked score, so it takes one call for each length of row. Sizes are rounded up
to a few values, because kernels are planned anew for each shape.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from qmtl.data.batch import send
from qmtl.fast_cpu import TILE

NAME = "qmtl"
_CPU_SCORES = 2**17  # for each head in one call, so that they stay in the processor's cache


def register() -> str:
    """Make `attention` known to transformers, and return its name there."""
    import transformers

    transformers.AttentionInterface.register(NAME, attention)
    return NAME


def rounded(size: int, steps: int, least: int = 1) -> int:
    """Up to one of `steps` sizes in each doubling, which are multiples of `least`."""
    step = max(least, 2 ** int(math.log2(max(size, 1))) // steps)
    return -(-size // step) * step


def padded_size(tokens: int, device: torch.device) -> int:
    return TILE * rounded(math.ceil(tokens / TILE), 32) if device.type == "cpu" else rounded(tokens, 8, 64)


class Layout:
    """Where each token lies for attention, and what it sees.

    Args:
        stages: For each sequence, a number for each token. A token sees those of its sequence at no later stage.
    """

    def __init__(self, stages: Sequence[np.ndarray], device: torch.device) -> None:
        lengths = np.array(list(map(len, stages)))
        self.device, self.size = device, int(lengths.sum())
        self.groups = _rows(lengths, device.type == "cpu")  # each (rows, length): a token's place, or -1
        sequence = np.append(np.arange(len(lengths)).repeat(lengths), -1)
        marks = np.stack([sequence, np.append(np.concatenate(stages), 0)])
        self._marks = [send(torch.from_numpy(marks[:, places]), device) for places in self.groups]
        self._biases: dict[tuple[torch.dtype, int | None], list[Tensor]] = {}
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}

    def biases(self, dtype: torch.dtype, window: int | None) -> list[Tensor]:
        """For each group, (rows, 1, length, length). Empty places see only each other."""
        if (dtype, window) not in self._biases:
            biases = []
            for sequence, stage in self._marks:
                visible = (sequence[:, :, None] == sequence[:, None]) & (stage[:, :, None] >= stage[:, None])
                visible = visible.tril(window - 1).triu(1 - window) if window else visible
                biases.append(torch.where(visible, 0, -torch.inf).to(dtype)[:, None])
            self._biases[dtype, window] = biases
        return self._biases[dtype, window]

    def to_rows(self, flat: Tensor) -> list[Tensor]:
        """(heads, tokens, width) to (rows, heads, length, width) for each group."""
        heads, _, width = flat.shape
        gathered = _Reorder.apply(rearrange(flat, "head token d -> (token head) d"), *self._order(heads))
        parts = gathered.split([heads * places.size for places in self.groups]) if self.groups[1:] else [gathered]
        return [part.view(len(places), heads, -1, width) for part, places in zip(parts, self.groups, strict=True)]

    def from_rows(self, groups: Sequence[Tensor]) -> Tensor:
        """Back to (tokens, heads, width)."""
        _, heads, _, width = groups[0].shape
        parts = [group.reshape(-1, width) for group in groups]
        joined = torch.cat(parts) if parts[1:] else parts[0]
        return _Reorder.apply(joined, *reversed(self._order(heads))).view(-1, heads, width)

    def _order(self, heads: int) -> tuple[Tensor, Tensor]:
        if heads not in self._orders:
            there = np.concatenate(
                [(rows[:, None] * heads + np.arange(heads)[:, None]).ravel() for rows in self.groups]
            )
            back = np.empty(self.size * heads, np.int64)
            back[there[there >= 0]] = np.flatnonzero(there >= 0)
            there_and_back = send(torch.from_numpy(np.append(there.clip(0), back)), self.device)
            self._orders[heads] = there_and_back[: len(there)], there_and_back[len(there) :]
        return self._orders[heads]


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *,
    layout: Layout | None = None,
    attend: Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor] | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface. With no layout or `attend`, a token sees its whole row, under the bias."""
    if other := [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]:
        raise ValueError(f"its attention takes a {other[0]}")
    scale = scaling or query.shape[-1] ** -0.5
    if (shared := query.shape[1] // key.shape[1]) > 1:  # grouped key and value heads
        key, value = (part[:, :, None].expand(-1, -1, shared, -1, -1).flatten(1, 2) for part in (key, value))
    parts = query.to(value.dtype), key.to(value.dtype), value  # rotary positions widen the first two
    if attend is not None:
        return attend(*parts, scale, sliding_window).transpose(1, 2).contiguous(), None
    if layout is None:
        return _attend(*parts, bias, scale).transpose(1, 2).contiguous(), None
    groups = zip(*(layout.to_rows(part[0]) for part in parts), layout.biases(value.dtype, sliding_window), strict=True)
    return layout.from_rows([_attend(q, k, v, mask, scale) for q, k, v, mask in groups])[None], None


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    # On a CPU, two products beat the fused kernel: by far in bfloat16, and on short rows in float32.
    if query.is_cpu and (query.dtype == torch.bfloat16 or query.shape[2] <= 256):
        scores = (query * scale) @ key.mT
        return (scores if bias is None else scores.add_(bias)).softmax(-1) @ value
    # cuDNN's kernel would plan for each shape.
    backends = [SDPBackend.FLASH_ATTENTION if query.is_cpu else SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends):
        output = nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    if output.grad_fn is not None and torch.get_deterministic_debug_mode() == 1:
        # CUDA's backward kernel keeps its order of additions only while torch is strict, and not while it just warns.
        output.grad_fn.register_prehook(lambda _: torch.set_deterministic_debug_mode("error"))
        output.grad_fn.register_hook(lambda *_: torch.set_deterministic_debug_mode("warn"))
    return output


class _Reorder(torch.autograd.Function):
    """A gather whose gradient is the opposite gather, with no atomic addition.

    An empty place holds a copy of the first token, and of its gradient. The mask keeps both from reaching any token.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, there: Tensor, back: Tensor) -> Tensor:
        context.back = back
        return values.index_select(0, there)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0].contiguous().index_select(0, context.back), None, None


def _rows(lengths: np.ndarray, on_cpu: bool) -> list[np.ndarray]:
    """Each row takes the longest sequence left, and then the shortest ones while they fit."""
    starts, waiting = lengths.cumsum() - lengths, np.argsort(lengths, kind="stable").tolist()
    by_length, shortest, length = defaultdict(list), 0, 0
    while shortest < len(waiting):
        members = [waiting.pop()]
        if not length or (on_cpu and length > 32):
            length = rounded(lengths[members[0]], 8, 16) if on_cpu else rounded(lengths[members[0]], 2, 64)
        room = length - lengths[members[0]]
        while shortest < len(waiting) and lengths[waiting[shortest]] <= room:
            members.append(waiting[shortest])
            room, shortest = room - lengths[members[-1]], shortest + 1
        places = [np.arange(starts[member], starts[member] + lengths[member]) for member in members]
        by_length[length].append(np.concatenate([*places, np.full(room, -1)]))
    if not on_cpu:
        rows = by_length[length]
        return [np.stack(rows + [np.full(length, -1)] * (rounded(len(rows), 4) - len(rows)))]
    return [
        group
        for length, rows in by_length.items()
        for group in np.array_split(np.stack(rows), min(len(rows), math.ceil(len(rows) * length**2 / _CPU_SCORES)))
    ]
