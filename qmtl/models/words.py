"""What the word-level networks share. They read a turn's own words, so none of this crosses from turn to turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from qmtl.data.batch import Batch
from qmtl.fast_cpu import Dropout
from qmtl.models.network import Network


@dataclass(eq=False, repr=False)
class WordNetwork(Network):
    reads_words: ClassVar[bool] = True


def word_features(batch: Batch, width: int) -> tuple[Tensor, Tensor]:
    """All words' features, and each turn's count. Data without text has none."""
    if "text" not in batch.sequences:
        return torch.zeros(0, width, device=batch.position.device), torch.zeros_like(batch.position)
    return batch.sequences["text"]


class Sequences(nn.Module):
    """A modality as short vectors (turns, length, dim), zero where the mask (turns, length) is false.

    Text, and features that are aligned with it, have a vector for each word. Any other modality has one for the turn.
    """

    def __init__(self, modality: str, widths: Mapping[str, int], dim: int, dropout: float) -> None:
        super().__init__()
        self.modality = modality
        self.drop = Dropout(dropout)
        self.linear = nn.Linear(widths[modality], dim)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        present = batch.present[self.modality][:, None]
        if self.modality not in ("text", *batch.sequences):
            return (self.linear(self.drop(batch.features[self.modality])) * present)[:, None], present
        words, counts = batch.sequences.get(self.modality) or word_features(batch, self.linear.in_features)
        mask = torch.arange(max(int(counts.max()), 1), device=counts.device) < counts[:, None]
        vectors = self.linear(self.drop(words))
        padded = vectors.new_zeros(*mask.shape, vectors.shape[-1]).masked_scatter(mask[..., None], vectors)
        return padded * present[..., None], mask & present


def mean_state(vectors: Tensor, mask: Tensor) -> Tensor:
    """The factor (turns, dim, length) of the real density matrix that is the mean of |w><w|."""
    counts = mask.sum(1, dtype=vectors.dtype).clamp(min=1)
    return (nn.functional.normalize(vectors, dim=-1) * counts.rsqrt()[:, None, None]).mT


def masked_max(values: Tensor, mask: Tensor) -> Tensor:
    """The maximum over a turn's words, and 0 if it has none."""
    return values.masked_fill(~mask[..., None], -1e4).amax(1) * mask.any(1, keepdim=True)


class Bidirectional(nn.Module):
    """A recurrent layer each way over padded words. Reversing each turn in place is faster than packing them."""

    def __init__(self, layer: type[nn.GRU | nn.LSTM], width: int, hidden: int) -> None:
        super().__init__()
        self.onward = layer(width, hidden, batch_first=True)
        self.backward = layer(width, hidden, batch_first=True)

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        places = torch.arange(mask.shape[1], device=mask.device)
        mirror = ((mask.sum(1, keepdim=True) - 1 - places) % len(places))[..., None]
        backward = self.backward(vectors.take_along_dim(mirror, 1))[0].take_along_dim(mirror, 1)
        return torch.cat([self.onward(vectors)[0], backward], dim=-1) * mask[..., None]
