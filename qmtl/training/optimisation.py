"""The parts of optimisation that are pure functions of the step, and the moving average of the weights."""

import torch
import xxhash
from torch import Tensor

WARM_UP = 0.08  # of all steps


def reseed(device: torch.device, *keys: int) -> None:
    seed = xxhash.xxh3_64_intdigest(repr(keys).encode()) >> 1
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would visit every backend, at every step
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def rate_factor(step: int, steps: int) -> float:
    return min((step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps), 1)


class WeightAverage:
    """An exponential moving average of the trained parameters, which can trade places with them."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.values: list[Tensor] = []

    def track(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters

    @torch.no_grad()
    def update(self, step: int, horizon: float) -> None:
        if not self.values:
            self.values = [parameter.detach().clone() for parameter in self.parameters]
        # Early on the horizon is shorter, so that the average forgets the random start.
        torch._foreach_lerp_(self.values, self.parameters, min(1, 1 / min(horizon, step / 4)))

    @torch.no_grad()
    def swap(self) -> None:
        for parameter, value in zip(self.parameters, self.values, strict=False):
            held = parameter.clone()
            parameter.copy_(value)
            value.copy_(held)
