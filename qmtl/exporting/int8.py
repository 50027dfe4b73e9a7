"""An encoder's dense layers in 8-bit integers.

Each token is scaled by itself, so a turn's prediction does not depend on the rest of its batch. Before that, channels
that are always large hand part of their size to the weights (SmoothQuant, Xiao et al. 2023).
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn


class Int8Linear(nn.Module):
    """It can be exported, but not run by torch. `usual` is the size of each of its inputs."""

    smoothing: Tensor
    integers: Tensor
    steps: Tensor

    @torch.no_grad()
    def __init__(self, linear: nn.Linear, usual: Tensor) -> None:
        super().__init__()
        shift = usual.clamp(min=float(usual.mean()) / 100 + 1e-12).sqrt()
        weight = linear.weight.T * shift[:, None]
        # Before VNNI, x86 adds each two neighbouring products in 16 bits, so their weights' sum must fit in 8 too.
        sums = weight[:-1:2] + weight[1::2]
        steps = torch.cat([weight, sums]).abs().amax(0).clamp(min=1e-12) / 127
        self.register_buffer("smoothing", 1 / shift)
        self.register_buffer("integers", (weight / steps).round().to(torch.int8).contiguous())
        self.register_buffer("steps", steps)
        self.bias = linear.bias

    def forward(self, input: Tensor) -> Tensor:
        rows = (input * self.smoothing).flatten(0, -2)
        step = rows.abs().amax(1).clamp(min=1e-12) / 127
        middle = torch.full_like(step, 128, dtype=torch.uint8)
        operator = partial(torch.onnx.ops.symbolic, dtype=torch.uint8, shape=rows.shape)
        integers = operator("QuantizeLinear", (rows, step, middle), {"axis": 0})
        product = operator(
            "com.microsoft::MatMulIntegerToFloat",
            (integers, self.integers, torch.ones(()), self.steps, torch.tensor(128, dtype=torch.uint8)),
            dtype=torch.float32,
            shape=(rows.shape[0], len(self.steps)),
            version=1,
        )
        output = product * step[:, None]
        return (output if self.bias is None else output + self.bias).unflatten(0, input.shape[:-1])


def quantise(encoder: nn.Module, read_sample: Callable[[], object]) -> None:
    """Replace the layers that `read_sample` uses. The table of token vectors is halved."""
    usual: dict[str, Tensor] = {}

    def note(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        largest = inputs[0].flatten(0, -2).abs().amax(0)
        usual[name] = largest.maximum(usual.get(name, largest))

    with ExitStack() as hooks:
        for name, layer in encoder.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        read_sample()
    for name, sizes in usual.items():
        encoder.set_submodule(name, Int8Linear(encoder.get_submodule(name), sizes))  # type: ignore[arg-type]
    table = encoder.get_input_embeddings().half()  # type: ignore[operator]
    table.register_forward_hook(lambda _, __, vectors: vectors.float())
