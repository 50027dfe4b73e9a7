"""Networks that read one turn's words and nothing else: DMATT-BiGRU, and the classical CNN and BiLSTM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.models.blocks import Heads
from qmtl.models.network import Output
from qmtl.models.words import Bidirectional, Sequences, WordNetwork, masked_max, mean_state


@dataclass(eq=False, repr=False)
class DMAttBiGRU(WordNetwork):
    """Guo et al. 2019, interpreted: a static density matrix feeds a BiGRU, and a dynamic one its attention.

    Args:
        dim: Of a word's state.
        hidden: Of the GRU, each way.
    """

    dim: int = 48
    hidden: int = 32

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.words = Sequences("text", widths, self.dim, self.dropout)
        self.recurrence = Bidirectional(nn.GRU, 2 * self.dim, self.hidden)
        self.sharpness = nn.Parameter(torch.ones(()))
        self.heads = Heads(2 * self.hidden, tasks)

    def forward(self, batch: Batch) -> Output:
        words, mask = self.words(batch)
        static = mean_state(words, mask)
        hidden = self.recurrence(torch.cat([words, words @ static @ static.mT], dim=-1), mask)  # w and rho w
        likelihood = (hidden @ mean_state(hidden, mask)).square().sum(-1)  # <h|rho|h>
        attention = (self.sharpness * likelihood).masked_fill(~mask, -1e4).softmax(-1)
        return Output(self.heads((attention[..., None] * hidden).sum(1)))


@dataclass(eq=False, repr=False)
class TextCNN(WordNetwork):
    """Convolutions over 1, 3 and 5 words, and the maximum of each filter.

    Args:
        dim: Of a word's vector.
        filters: For each width.
    """

    dim: int = 64
    filters: int = 32

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.words = Sequences("text", widths, self.dim, self.dropout)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(self.dim, self.filters, size, padding=size // 2) for size in (1, 3, 5)
        )
        self.heads = Heads(3 * self.filters, tasks)

    def forward(self, batch: Batch) -> Output:
        words, mask = self.words(batch)
        filtered = torch.cat([convolution(words.mT) for convolution in self.convolutions], dim=1)
        return Output(self.heads(masked_max(filtered.mT, mask).relu()))


@dataclass(eq=False, repr=False)
class BiLSTM(WordNetwork):
    """An LSTM each way over the words, and the maximum of each unit.

    Args:
        dim: Of a word's vector.
        hidden: Of the LSTM, each way.
    """

    dim: int = 64
    hidden: int = 48

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.words = Sequences("text", widths, self.dim, self.dropout)
        self.recurrence = Bidirectional(nn.LSTM, self.dim, self.hidden)
        self.heads = Heads(2 * self.hidden, tasks)

    def forward(self, batch: Batch) -> Output:
        words, mask = self.words(batch)
        return Output(self.heads(masked_max(self.recurrence(words, mask), mask)))
