"""Three of torch's layers, made faster on the CPU."""

from typing import Any

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Dropout that takes four decisions from each random number, since on a CPU the drawing is most of its cost."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not self.p or input.device.type != "cpu":
            return super().forward(input)
        draws = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = draws[: input.numel()].view(input.shape) >= int((self.p - 0.5) * 2**16)
        return input * kept.view(torch.uint8).to(input.dtype).mul_(1 / (1 - self.p))


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.dtype == torch.float32 and not torch.is_grad_enabled():
            return super().forward(input.to_mkldnn()).to_dense()
        return super().forward(input)


def use_onednn(model: nn.Module) -> None:
    """Send a model's float32 inference through oneDNN. torch's default, MKL, has half the speed on AMD processors."""
    if torch.backends.mkldnn.is_available():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear


def unmasked_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface, a cache-sized group of heads at a time. Faster in bfloat16."""
    heads = max(1, 2**20 // query.shape[2] ** 2)
    scaled = query * (scaling or query.shape[-1] ** -0.5)
    groups = (part.flatten(0, 1).contiguous().split(heads) for part in (scaled, key, value))
    output = torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in zip(*groups, strict=True)])
    return output.view(query.shape).transpose(1, 2).contiguous(), None
