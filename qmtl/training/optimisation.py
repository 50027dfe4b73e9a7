"""The optimiser, what is a pure function of the step, and the moving average of the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import xxhash
from torch import Tensor, nn

from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError

WARM_UP = 0.08  # of all steps


def reseed(device: torch.device, *keys: int) -> None:
    seed = xxhash.xxh3_64_intdigest(repr(keys).encode()) >> 1
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would visit every backend, at every step
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def rate_factor(step: int, steps: int) -> float:
    return min((step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps), 1)


def adamw(model: nn.Module, rate: float, encoder_rate: float, weight_decay: float) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_matrix = name.endswith(("weight", "generator")) and parameter.ndim > 1
            key = encoder_rate if name.partition(".")[0] in ENCODED else rate, weight_decay * is_matrix
            groups.setdefault(key, []).append(parameter)
    if not groups:
        raise UserError("model.freeze leaves nothing to train")
    return torch.optim.AdamW(
        [{"params": group, "lr": own, "weight_decay": decay} for (own, decay), group in groups.items()], fused=True
    )


class WeightAverage:
    """An exponential moving average of the trained parameters, which can take their place for a while."""

    def __init__(self, aside: Sequence[Tensor] = (), shown: bool = False) -> None:
        self.parameters: list[Tensor] = []
        self.aside = list(aside)  # the average or, while that is shown, the parameters' own values
        self.shown = shown

    def track(self, parameters: list[Tensor]) -> None:
        """Training begins, or goes on."""
        self.parameters, self.aside = parameters, [value.to(parameters[0].device) for value in self.aside]
        self.show(False)

    @torch.no_grad()
    def update(self, step: int, horizon: float) -> None:
        if not self.aside:
            self.aside = [parameter.detach().clone() for parameter in self.parameters]
        # Early on the horizon is shorter, so that the average forgets the random start.
        torch._foreach_lerp_(self.aside, self.parameters, min(1, 1 / min(horizon, step / 4)))

    @torch.no_grad()
    def show(self, shown: bool) -> None:
        if shown != self.shown and self.aside and self.parameters:
            values, self.aside = self.aside, [parameter.detach().clone() for parameter in self.parameters]
            for parameter, value in zip(self.parameters, values, strict=True):
                parameter.copy_(value)
        self.shown = shown

    @contextmanager
    def showing(self) -> Iterator[None]:
        before = self.shown
        self.show(True)
        try:
            yield
        finally:
            self.show(before)
