"""The complex-valued fuzzy network (Zhang et al. 2021), interpreted from its description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.fast_cpu import Dropout
from qmtl.models.blocks import Amplitudes, ComplexEmbedding, Heads, Named, Unitary, gather_context, readout
from qmtl.models.network import Network, Output, check_dim


@dataclass(eq=False, repr=False)
class CFN(Network):
    """A turn is mixed with its context, as far as each earlier turn belongs to it, and measured unsharply.

    Args:
        dim: Of the state.
        window: How many earlier turns are context.
    """

    dim: int = 48
    window: int = 3

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.drop = Dropout(self.dropout)
        self.channels = Named({name: ComplexEmbedding(width, check_dim(self.dim)) for name, width in widths.items()})
        self.empty = Amplitudes(torch.full((self.dim,), 0.1))
        self.membership_slope = nn.Parameter(torch.ones(()))
        self.membership_by_lag = nn.Parameter(torch.full((self.window,), -2.0))
        self.basis = Unitary(self.dim)
        self.sharpness = nn.Parameter(torch.full((self.dim,), 2.0))
        self.heads = Heads(self.dim, tasks)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The kets of the turn and its context (turns, 1 + window, dim), and their weights."""
        amplitudes = [
            channel(self.drop(batch.features[name])) * batch.present[name][:, None] for name, channel in self.channels
        ]
        own = quantum.normalise(torch.stack(amplitudes).sum(0) + self.empty())
        turns, exists = batch.neighbours(torch.arange(1, self.window + 1, device=own.device))
        earlier = gather_context(own, torch.zeros_like(own[0]), turns, exists)
        fidelity = quantum.intensity((earlier * own[:, None].conj()).sum(-1))
        membership = (self.membership_slope * fidelity + self.membership_by_lag).sigmoid() * exists
        weights = nn.functional.pad(membership, (1, 0), value=1)
        return torch.cat([own[:, None], earlier], dim=1), weights / weights.sum(-1, keepdim=True)

    def forward(self, batch: Batch) -> Output:
        kets, weights = self.embed(batch)
        outcomes = quantum.measure(quantum.mixture(quantum.pure(kets), weights), self.basis())
        # Each outcome is reported truly with its own sharpness, and otherwise at random.
        sharpness = self.sharpness.sigmoid()
        return Output(self.heads(readout(sharpness * outcomes + ((1 - sharpness) * outcomes).mean(-1, keepdim=True))))
