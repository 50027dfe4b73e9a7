"""What every tuned encoder shares: loading, choosing what is trained, and taking on trained weights."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qmtl import console, hardware
from qmtl.encoders import attention, hub, lora
from qmtl.encoders.settings import Encoder, Tuning
from qmtl.errors import UserError
from qmtl.fast_cpu import Dropout, use_onednn


class TunedEncoder(nn.Module):
    """Each turn's input, in a list by conversation and turn, to one vector for each turn, in float32.

    Args:
        device: Where the published weights are loaded.
        mixed: Whether it will run under bfloat16 autocast. Weights that are never trained are then held in bfloat16.
    """

    standardised = True  # whether the model must scale its features, as it does a frozen encoder's

    def __init__(self, settings: Encoder, tuning: Tuning, device: torch.device, mixed: bool) -> None:
        super().__init__()
        self.name, self.tuning = settings.name, tuning
        halved = tuning.method == "lora" and (
            mixed or (tuning.precision == "bfloat16" and hardware.has_bfloat16(device))
        )
        options = {"dtype": torch.bfloat16 if halved else torch.float32, "attn_implementation": attention.register()}
        placed = {} if device == hardware.CPU else {"device_map": {"": device}}
        self.encoder = self.part_used(hub.load("AutoModel", settings, **options, **placed))
        self.encoder.requires_grad_(False)
        if any(name.startswith("pooler.") for name, _ in self.encoder.named_parameters()):
            self.encoder.pooler = None
        _use_torch_layers(self.encoder)
        use_onednn(self.encoder)

    def part_used(self, model: Any) -> Any:
        return model

    @property
    def width(self) -> int:
        config = self.encoder.config
        return getattr(config, "hidden_size", None) or config.hidden_sizes[-1]

    @property
    def device(self) -> torch.device:
        return next(self.encoder.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.encoder.parameters()).dtype

    def forward(self, conversations: Sequence[Sequence[Any]]) -> Tensor:
        raise NotImplementedError

    def make_trainable(self) -> None:
        import transformers

        layers = max((number + 1 for name, _ in self.encoder.named_modules() if (number := _layer(name))), default=1)
        if not 0 <= self.tuning.frozen_layers < layers:
            raise UserError(f"encoders.tuning.frozen_layers must be below the {layers} layers of {self.name}")
        dropouts = [name for name, module in self.encoder.named_modules() if isinstance(module, nn.Dropout)]
        for name in dropouts:
            self.encoder.set_submodule(name, Dropout(self.tuning.dropout))
        if not dropouts and self.tuning.dropout not in (0, Tuning.dropout):
            console.say(f"encoders.tuning.dropout has no effect on {self.name}, which has no dropout layers")
        if self.tuning.method == "full":
            for name, parameter in self.encoder.named_parameters():
                parameter.requires_grad_(self.is_tuned(name))
        else:
            self._add_adapters()
        if self.tuning.checkpointing:
            blocks = [part for part in self.modules() if isinstance(part, transformers.GradientCheckpointingLayer)]
            if not blocks:
                raise UserError(f"encoders.tuning.checkpointing cannot be used with {self.name}")
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def is_tuned(self, name: str) -> bool:
        return (_layer(name) or 0) >= self.tuning.frozen_layers

    def halve(self) -> None:
        """Hold all but the adapters in bfloat16, which autocast would otherwise convert again at each step."""
        for name, parameter in self.encoder.named_parameters():
            if not lora.is_adapter(name):
                parameter.data = parameter.data.bfloat16()

    @torch.no_grad()
    def merge(self, weights: Mapping[str, Tensor]) -> None:
        """Take on trained weights for inference. Adapters are folded in, unless bfloat16 would round them away."""
        if self.dtype == torch.float32:
            lora.fold_in(self, weights, self.tuning.scale)
            weights = {name: weight for name, weight in weights.items() if not lora.is_adapter(name)}
        elif weights:
            self._add_adapters()
        for name, weight in weights.items():
            self.get_parameter(name).copy_(weight)

    def _add_adapters(self) -> None:
        modules = self.encoder.named_modules()
        targets = [(name, module) for name, module in modules if isinstance(module, nn.Linear) and self.is_tuned(name)]
        if not targets:
            raise UserError(f"{self.name} has no linear layer for LoRA to adapt: set encoders.tuning.method to full")
        for name, module in targets:
            self.encoder.set_submodule(name, lora.LoRALinear(module, self.tuning.rank, self.tuning.scale))


def _layer(name: str) -> int | None:
    number = re.search(r"\.(\d+)\.", name)
    return int(number[1]) if number else None


def _use_torch_layers(model: nn.Module) -> None:
    """GPT-2 has transposed linear layers of its own, and spells its activation out in eight passes."""
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(module.nx, module.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.T.contiguous(), requires_grad=False), module.bias
            model.set_submodule(name, linear)
        elif isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))
