"""Some of torch's layers, made faster on the CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_PACKED = WeakIdKeyDictionary()  # frozen weights, laid out as oneDNN's kernels read them
_PACKED_UP_TO = 2**23  # numbers in a matrix; copies of a large model's would take too much memory
_PLANNED_FROM = 2**16  # a smaller matrix does not repay the planning of a kernel
_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
TILE = 24  # rows; with AVX2, a product takes them in whole tiles


class Dropout(nn.Dropout):
    """Dropout that takes four decisions from each random number, since on a CPU the drawing is most of its cost."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not self.p or input.device.type != "cpu":
            return super().forward(input)
        draws = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = draws[: input.numel()].view(input.shape) >= int((self.p - 0.5) * 2**16)
        return input * kept.view(torch.uint8).to(input.dtype).mul_(1 / (1 - self.p))


def product(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    """`linear` without gradients. On a CPU it goes through oneDNN: torch's default, MKL, is slow on AMD processors."""
    matrix = weight.T if transposed else weight
    if not _suits_onednn(input, weight):
        return nn.functional.linear(input, matrix, bias)
    if isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.numel() <= _PACKED_UP_TO:
        kept, stamp = _PACKED.setdefault(weight, {}), (weight.data_ptr(), weight.is_inference() or weight._version)
        if transposed not in kept or kept[transposed][0] != stamp:
            kept[transposed] = stamp, _packed(matrix)
        matrix = kept[transposed][1]
    elif _AVX2 or transposed:  # packing it for one use would cost what it gains
        return nn.functional.linear(input, matrix, bias)
    if _AVX2:
        return _convolve(input, matrix, bias)
    return torch.ops.mkldnn._linear_pointwise(input.contiguous(), matrix, bias, "none", [], "")


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not input.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    halved = weight.dtype == torch.bfloat16 and not _AVX2 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.numel() >= _PLANNED_FROM and (halved or weight.dtype == torch.float32)


def _packed(matrix: Tensor) -> Tensor:
    matrix = matrix.detach().contiguous()
    if _AVX2:
        pixels = math.gcd(matrix.shape[1], 4)
        filters = matrix.view(len(matrix), 1, pixels, -1).permute(0, 3, 1, 2)
        lines = [32, filters.shape[1], 1, TILE * pixels]
        return torch.ops.mkldnn._reorder_convolution_weight(filters, [0, 0], [1, pixels], [1, 1], 1, lines)
    return torch.ops.mkldnn._reorder_linear_weight(matrix, 512) if matrix.dtype == torch.bfloat16 else matrix


def _convolve(input: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """With AVX2, oneDNN's convolution nears the processor's peak, and its matrix product reaches three quarters of it.

    A row is read as four neighbouring pixels, since the kernel for single pixels slows down with many channels.
    Lines have one length, since the filters' layout depends on it.
    """
    rows, (width, channels, _, pixels) = input.reshape(-1, input.shape[-1]), filters.shape
    padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % TILE)) if len(rows) % TILE else rows.contiguous()
    lines = padded.view(-1, 1, TILE * pixels, channels).permute(0, 3, 1, 2)
    found = torch.ops.mkldnn._convolution_pointwise(
        lines, filters, bias, [0, 0], [1, pixels], [1, 1], 1, "none", [], ""
    )
    output = found.permute(0, 2, 3, 1).reshape(-1, width)[: len(rows)].view(*input.shape[:-1], width)
    return output.detach()  # autograd would not let a view be changed in place


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float32 and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            return product(input, self.weight, self.bias)
        return super().forward(input)


def use_onednn(model: nn.Module) -> None:
    """Send a model's float32 inference through `product`."""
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
