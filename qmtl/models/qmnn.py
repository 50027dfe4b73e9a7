"""QMNN (Li et al. 2021): a quantum-like recurrence over a conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.fast_cpu import Dropout
from qmtl.models.blocks import SPEAKERS, Heads, Named, Unitary, readout, speaker_slots
from qmtl.models.network import Network, Output, check_dim

_STRIDE = 4  # lags


class SpeakerPhased(nn.Module):
    """Amplitude h / |h| with h = ReLU(W x), and phase w_speaker * turn + psi_speaker."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, dim)
        self.frequency = nn.Parameter(0.01 * torch.randn(SPEAKERS, dim))
        self.offset = nn.Parameter(0.1 * torch.randn(SPEAKERS, dim))

    def forward(self, features: Tensor, speakers: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """The ket, and |h|."""
        hidden = self.linear(features).relu() + 1e-4  # a turn that lights no unit is still a state
        length = hidden.norm(dim=-1, keepdim=True)
        phase = self.frequency.index_select(0, speakers) * position[:, None] + self.offset.index_select(0, speakers)
        amplitude = hidden / length
        return torch.complex(amplitude * phase.cos(), amplitude * phase.sin()), length[:, 0]


@dataclass(eq=False, repr=False)
class QMNN(Network):
    """rho_t = l U_h rho_{t-1} U_h^H + (1 - l) U_x rho_x U_x^H, from I / d, measured in one basis.

    Args:
        dim: Of the state.
        head_width: Of each head's hidden layer.
        memory: How many turns are remembered. The weight of older ones, l^memory, goes to I / d.
    """

    dim: int = 100
    head_width: int = 64
    memory: int = 48

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.drop = Dropout(self.dropout)
        self.channels = Named({name: SpeakerPhased(width, check_dim(self.dim)) for name, width in widths.items()})
        self.carry, self.entry, self.basis = Unitary(self.dim), Unitary(self.dim), Unitary(self.dim)
        self.retention = nn.Parameter(torch.tensor(-1.0))  # l, before the sigmoid
        self.heads = Heads(self.dim, tasks, self.head_width)

    def forward(self, batch: Batch) -> Output:
        return Output(self.heads(readout(self.recur(self.embed(batch), batch))))

    def embed(self, batch: Batch) -> Tensor:
        """The factor of rho_x = sum_m softmax(|h_m|) |m><m|."""
        speakers = speaker_slots(batch)
        parts = [
            channel(self.drop(batch.features[name]) * batch.present[name][:, None], speakers, batch.position)
            for name, channel in self.channels
        ]
        kets, lengths = (torch.stack(part, dim=1) for part in zip(*parts, strict=True))
        present = torch.stack([batch.present[name] for name, _ in self.channels], dim=1)
        return quantum.mixture(quantum.pure(kets), lengths.masked_fill(~present, -1e4).softmax(-1))

    def recur(self, inputs: Tensor, batch: Batch) -> Tensor:
        """Each turn's outcome probabilities.

        Unrolled, rho_t mixes the inputs of k turns ago, evolved by U_h^k U_x, with weights (1 - l) l^k. So no state is
        formed: each input is evolved a few lags at a time, and measured at all of those lags in one product.
        """
        lengths, retention, carry = batch.offsets.diff(), self.retention.sigmoid(), self.carry()
        reach = (lengths.repeat_interleave(lengths) - batch.position).clamp(max=self.memory)  # lags that a turn feeds
        order = reach.argsort(descending=True, stable=True)
        counts = [int((reach > lag).sum()) for lag in range(0, int(reach.max()), _STRIDE)]
        carried_back = torch.cat(
            list(accumulate(range(1, _STRIDE), lambda basis, _: carry.mH @ basis, initial=self.basis())), dim=1
        )
        state, leap = inputs.mT.index_select(0, order).mT, torch.linalg.matrix_power(carry, _STRIDE)
        parts: list[Tensor] = []
        for count in counts:
            state = quantum.evolve(state.mT[:count].mT, leap if parts else self.entry())
            parts.append(quantum.measure(state, carried_back))
        turns = torch.cat([order[:count] for count in counts])[:, None]
        lags = torch.arange(len(counts) * _STRIDE, device=order.device).view(-1, _STRIDE)
        lags = lags.repeat_interleave(order.new_tensor(counts), dim=0)
        weights = (1 - retention) * retention**lags * (lags < reach[turns])
        forgotten = retention ** (batch.position + 1).clamp(max=self.memory) / self.dim
        later = (turns + lags).clamp(max=len(batch) - 1).flatten()
        return (
            forgotten[:, None]
            .expand(-1, self.dim)
            .index_add(0, later, torch.cat(parts).view(-1, self.dim) * weights.view(-1, 1))
        )
