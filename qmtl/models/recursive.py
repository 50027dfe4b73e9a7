"""The recursive neural tensor network, a classical baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from einops import einsum
from torch import Tensor, nn

from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.models.blocks import Heads
from qmtl.models.network import Output
from qmtl.models.words import Sequences, WordNetwork


@dataclass(eq=False, repr=False)
class RNTN(WordNetwork):
    """Socher et al. 2013, over a balanced tree of a turn's words in the place of a parse tree.

    Neighbours are paired level by level, and one that is left over moves up as it is. Only the root has a label.

    Args:
        dim: Of a word's or a phrase's vector.
    """

    dim: int = 30

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.words = Sequences("text", widths, self.dim, self.dropout)
        self.tensor = nn.Parameter(torch.randn(2 * self.dim, 2 * self.dim, self.dim) / (20 * self.dim))
        self.linear = nn.Linear(2 * self.dim, self.dim)
        with torch.no_grad():  # a phrase starts near the mean of its halves, so that words reach the root
            self.linear.weight.mul_(0.1).add_(torch.eye(self.dim).repeat(1, 2) / 2)
        self.heads = Heads(self.dim, tasks)

    def compose(self, pairs: Tensor) -> Tensor:
        """tanh(x^T V x + W x + b), where x joins the two halves."""
        half = einsum(pairs, self.tensor, "pair i, i j dim -> pair j dim")
        return ((pairs[..., None] * half).sum(1) + self.linear(pairs)).tanh()

    def forward(self, batch: Batch) -> Output:
        nodes, mask = self.words(batch)
        nodes = nodes.tanh()
        while nodes.shape[1] > 1:
            odd = nodes.shape[1] % 2
            pairs = nn.functional.pad(nodes, (0, 0, 0, odd)).reshape(len(nodes), -1, 2 * self.dim)
            mask, paired = nn.functional.pad(mask, (0, odd)).unflatten(1, (-1, 2)).unbind(-1)
            nodes = pairs[..., : self.dim].index_put((paired,), self.compose(pairs[paired]))
        return Output(self.heads(nodes[:, 0]))
