"""Low-rank adaptation (Hu et al. 2021): a frozen linear layer W, plus a trained product scale * B A."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qmtl.fast_cpu import product

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"  # as peft names them


class LoRALinear(nn.Module):
    """The adapter is held in float32, and computes in the frozen weight's precision, or in autocast's."""

    def __init__(self, frozen: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.weight, self.bias, self.scale = frozen.weight, frozen.bias, scale
        # Drawn on the CPU, so that a seed gives the same start on any device.
        down, up = nn.Linear(frozen.in_features, rank, bias=False), nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(up.weight)
        self.lora_A, self.lora_B = (nn.ModuleDict({"default": half.to(frozen.weight.device)}) for half in (down, up))

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if mixed else self.weight.dtype
        weight, bias = self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return _Adapted.apply(input.to(dtype), weight, bias, down, up, self.scale)


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


@torch.no_grad()
def fold_in(model: nn.Module, weights: Mapping[str, Tensor], scale: float) -> None:
    """Add saved adapters to the layers that they adapt, which saves their cost."""
    for name in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        weight = model.get_parameter(f"{name}.weight")
        weight.addmm_(weights[name + _UP].to(weight), weights[name + _DOWN].to(weight), alpha=scale)


class _Adapted(torch.autograd.Function):
    """The adapter's share is added in place, both ways. Written plainly, it costs five more passes over the tokens."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        down, up = down.to(input.dtype), up.to(input.dtype)
        flat = input.reshape(-1, input.shape[-1])
        narrow, output = flat @ down.T, product(input, weight, bias)
        output.view(len(flat), -1).addmm_(narrow, up.T, alpha=scale)
        context.save_for_backward(flat, narrow, down, up)
        context.weight, context.scale = weight, scale  # checkpointing would hand back a copy that is not packed
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (flat, narrow, down, up), scale = context.saved_tensors, context.scale
        to_output = gradients[0].reshape(len(flat), -1)
        to_narrow, to_input = to_output @ up, None
        if context.needs_input_grad[0]:
            to_input = product(to_output, context.weight, transposed=True).addmm_(to_narrow, down, alpha=scale)
            to_input = to_input.view(*gradients[0].shape[:-1], -1)
        to_down = down.addmm(to_narrow.T, flat, beta=0, alpha=scale)
        to_up = up.addmm(to_output.T, narrow, beta=0, alpha=scale)
        return to_input, None, None, to_down, to_up, None
