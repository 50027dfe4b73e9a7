"""A tuned text encoder as a function of tensors alone, for live conversations and for export."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qmtl.encoders.tuned import TunedText


class Reader(nn.Module):
    """From a `Reading` and a memory, to the turns' vectors and the longer memory.

    A memory is each layer's keys and values in turn, each (1, heads, tokens, width). At first it may be empty.
    """

    def __init__(self, text: TunedText) -> None:
        super().__init__()
        self.text = text

    def forward(
        self, ids: Tensor, positions: Tensor, visible: Tensor, shares: Tensor, memory: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        remembering = _Remembering(visible, memory)
        hidden = self.text.hidden(ids[None], positions[None] + self.text.first_position, attend=remembering)
        return shares @ hidden.float(), remembering.memory


class _Remembering:
    """The attention of one pass. The layers call it in order."""

    def __init__(self, visible: Tensor, earlier: Sequence[Tensor]) -> None:
        self.bias, self.earlier, self.memory = torch.where(visible, 0.0, -torch.inf), earlier, list[Tensor]()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if self.earlier:
            keys, values = self.earlier[len(self.memory) :][:2]
            key, value = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        self.memory += [key, value]
        bias = self.bias
        if window:
            places = torch.arange(key.shape[2], device=key.device)
            own = torch.arange(query.shape[2], device=key.device) + (key.shape[2] - query.shape[2])
            bias = bias.masked_fill((own[:, None] - places).abs() >= window, -torch.inf)
        return ((query * scale) @ key.mT + bias.to(key.dtype)).softmax(-1) @ value
