"""The networks whose modalities are subsystems of one tensor product: QMF and EFNN."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import torch
from einops import rearrange
from torch import Tensor

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.fast_cpu import Dropout
from qmtl.models.blocks import Amplitudes, ComplexEmbedding, Heads, Named, Unitary, readout
from qmtl.models.network import Network, Output, check_dim
from qmtl.models.words import WordNetwork, word_features


@dataclass(eq=False, repr=False)
class QMF(WordNetwork):
    """Quantum-inspired multimodal fusion (Li et al. 2021): a word is |text> (x) |audio> (x) |vision>.

    Features that are a sequence give each word its own. Otherwise the turn's stand for all its words.
    A modality that a turn lacks is traced out of the measurement, so any subset of them gives a prediction.

    Args:
        dim: Of each modality's state.
        measurements: How many measurement vectors.
        head_width: Of each head's hidden layer.
    """

    dim: int = 10
    measurements: int = 30
    head_width: int = 64

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.drop = Dropout(self.dropout)
        self.channels = Named({name: ComplexEmbedding(width, self.dim) for name, width in widths.items()})
        self.dims = [self.dim] * len(widths)
        self.vectors = Amplitudes(
            0.1 * torch.randn(self.measurements, check_dim(math.prod(self.dims)), dtype=torch.complex64)
        )
        self.heads = Heads(self.measurements, tasks, self.head_width)

    def forward(self, batch: Batch) -> Output:
        kets, present, salience, turn = self.embed(batch)
        outcomes = self.measure(kets, present)
        # Windows of one word, and of two mixed by the softmax of their saliences. A turn's last word pairs with itself.
        index = torch.arange(len(turn), device=turn.device)
        following = torch.where((turn.roll(-1) == turn) & (index + 1 < len(turn)), index + 1, index)
        share = (salience.index_select(0, following) - salience).sigmoid()[:, None]
        windows = torch.maximum(outcomes, outcomes.lerp(outcomes.index_select(0, following), share))
        pooled = windows.new_zeros(len(batch), self.measurements).scatter_reduce(
            0, turn[:, None].expand_as(windows), windows, "amax"
        )
        return Output(self.heads(readout(pooled, math.prod(self.dims))), explain=lambda: self._entanglement(len(batch)))

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each word: its kets (modalities, dim), which it has, its salience and its turn. A silent turn has one."""
        words, counts = word_features(batch, self.channels["text"].linear.in_features)
        turn = torch.arange(len(batch), device=counts.device).repeat_interleave(counts.clamp(min=1))
        text = self.channels["text"](self.drop(words))
        text = text.new_zeros(len(turn), self.dim).index_copy(0, (counts[turn] > 0).nonzero()[:, 0], text)

        def own(name: str, channel: ComplexEmbedding) -> Tensor:
            if name in batch.sequences:
                return channel(self.drop(batch.sequences[name][0]))
            return channel(self.drop(batch.features[name])).index_select(0, turn)

        amplitudes = [text if name == "text" else own(name, channel) for name, channel in self.channels]
        present = torch.stack([batch.present[name][turn] for name, _ in self.channels], dim=1)
        salience = (quantum.intensity(text).sum(-1) + quantum.FLOOR).sqrt()
        return quantum.normalise(torch.stack(amplitudes, dim=1)), present, salience, turn

    def measure(self, kets: Tensor, present: Tensor) -> Tensor:
        vectors = quantum.pure(quantum.normalise(self.vectors()))
        outcomes = torch.full(
            (len(kets), self.measurements), 1 / vectors.shape[1], dtype=kets.real.dtype, device=kets.device
        )
        patterns = (present << torch.arange(len(self.dims), device=kets.device)).sum(1)
        for pattern in set(patterns.tolist()) - {0}:
            rows = (patterns == pattern).nonzero()[:, 0]
            keep = [index for index in range(len(self.dims)) if pattern >> index & 1]
            state = reduce(quantum.compose, quantum.pure(kets.index_select(0, rows)[:, keep]).unbind(1))
            reduced = rearrange(quantum.partial_trace(vectors, self.dims, keep), "k d traced -> d (k traced)")
            outcomes = outcomes.index_copy(
                0, rows, quantum.measure(state, reduced).unflatten(1, (self.measurements, -1)).mean(-1)
            )
        return outcomes

    def _entanglement(self, turns: int) -> dict[str, Tensor]:
        """Words are product states, so it is the measurement vectors that tie a modality to the rest."""
        vectors = quantum.pure(quantum.normalise(self.vectors()))
        names = [name for name, _ in self.channels] if len(self.dims) > 1 else []
        return {
            f"entanglement/{name}": quantum.entanglement(vectors, self.dims, [index]).mean().expand(turns)
            for index, name in enumerate(names)
        }


@dataclass(eq=False, repr=False)
class EFNN(Network):
    """Entanglement-driven fusion (Gkoumas et al. 2021), interpreted: each pair of modalities is evolved and measured.

    Args:
        dim: Of each modality's state.
        measurements: How many measurement vectors.
        head_width: Of each head's hidden layer.
    """

    dim: int = 8
    measurements: int = 48
    head_width: int = 64

    least_modalities = 2

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.drop = Dropout(self.dropout)
        self.channels = Named({name: ComplexEmbedding(width, self.dim) for name, width in widths.items()})
        self.empty = Named({name: Amplitudes(torch.ones(self.dim)) for name in widths})
        self.pairs = {f"{first}_and_{second}": (first, second) for first, second in combinations(widths, 2)}
        self.evolutions = Named({pair: Unitary(check_dim(self.dim**2)) for pair in self.pairs})
        self.vectors = Amplitudes(0.1 * torch.randn(self.measurements, self.dim**2, dtype=torch.complex64))
        self.heads = Heads(self.measurements, tasks, self.head_width)

    def embed(self, batch: Batch) -> dict[str, Tensor]:
        amplitudes = {
            name: torch.where(
                batch.present[name][:, None], channel(self.drop(batch.features[name])), self.empty[name]()
            )
            for name, channel in self.channels
        }
        return {name: quantum.pure(quantum.normalise(value)) for name, value in amplitudes.items()}

    def forward(self, batch: Batch) -> Output:
        states = self.embed(batch)
        evolved = {
            pair: quantum.evolve(quantum.compose(states[a], states[b]), self.evolutions[pair]())
            for pair, (a, b) in self.pairs.items()
        }
        outcomes = quantum.measure(torch.stack(list(evolved.values())), quantum.normalise(self.vectors()).mT)
        return Output(
            self.heads(readout(outcomes.amax(0), self.dim**2)),
            explain=lambda: {
                f"entanglement/{pair}": quantum.entanglement(state, [self.dim] * 2, [0])
                for pair, state in evolved.items()
            },
        )
