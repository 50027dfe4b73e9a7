"""QPM (Liu et al. 2021), implemented from its published description. docs/models.md gives the equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import permutations
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.fast_cpu import Dropout
from qmtl.models.blocks import (
    Amplitudes,
    ComplexEmbedding,
    Head,
    Imprint,
    Named,
    Observable,
    Unitary,
    Window,
    gather_context,
    readout,
    variation,
)
from qmtl.models.network import Network, Output, check_dim, may_be_zero


@dataclass(eq=False, repr=False)
class Contextual(Network):
    """The sizes that QPM and its classical twin share.

    Args:
        state_dim: The dimension of a turn's own state.
        context_dim: The dimension of an earlier turn's. Measurements have state_dim x context_dim outcomes.
        window: How many earlier turns are context.
        lookahead: How many later turns are context too. Above 0, a prediction depends on the future.
        head_width: The size of a hidden layer in each head. With 0, heads are linear.
    """

    state_dim: int = 16
    context_dim: int = 4
    window: int = may_be_zero(3)
    lookahead: int = may_be_zero(0)
    head_width: int = may_be_zero(0)

    conditions = True

    @property
    def dim(self) -> int:
        return check_dim(self.state_dim * self.context_dim)

    @property
    def reach(self) -> int:
        return self.window

    def idle_settings(self, modalities: Sequence[str], longest: int) -> set[str]:
        return {"window", "lookahead"} if longest == 1 else set()


class Parts(NamedTuple):
    """What the turns' states are made of."""

    psi: Tensor  # (turns, modalities, state_dim), each times its alpha
    contexts: Tensor  # (turns, modalities, slots, context_dim)
    weights: Tensor  # (turns, slots)
    silent: Tensor  # (turns,): those with no modality at all


class State(NamedTuple):
    """rho = sum_k scale_k |phi_k><phi_k|, written in some bases."""

    amplitudes: Tensor  # (turns, slots, paths, bases, d)
    scales: Tensor  # (turns, slots)
    outcomes: Tensor  # (turns, bases, d): Born's rule


class Channel(nn.Module):
    """One modality's part: its embedding, its amplitude alpha in the fusion, and its empty context."""

    def __init__(self, width: int, state_dim: int, context_dim: int, phase: bool, reference: float) -> None:
        super().__init__()
        self.sizes = [state_dim, context_dim]
        self.embedding = ComplexEmbedding(width, state_dim + context_dim, phase)
        self.alpha = Amplitudes(torch.ones(1), phase)
        self.empty = Amplitudes(torch.full((context_dim,), 1 + 2 * reference), phase)
        # Contexts start near the empty one, so that at first they do not scramble the turn's own state.
        with torch.no_grad():
            self.embedding.linear.weight[state_dim * (1 + phase) :] *= 0.1
            self.embedding.linear.bias[: state_dim * (1 + phase) : 1 + phase] += reference

    def forward(self, features: Tensor, present: Tensor, turns: Tensor, exists: Tensor) -> tuple[Tensor, Tensor]:
        """alpha psi, (turns, state_dim), exactly 0 where absent; and the contexts c, (turns, slots, context_dim)."""
        own, as_context = self.embedding(features).split(self.sizes, dim=-1)
        empty = self.empty()
        contexts = gather_context(
            quantum.normalise(as_context + empty), quantum.normalise(empty), turns, exists & present[turns]
        )
        return quantum.normalise(own) * (self.alpha() * present[:, None]), contexts


@dataclass(eq=False, repr=False)
class QPM(Contextual):
    """A shared complex embedding, composed with context, fused by interference, and measured in one basis per task.

    Args:
        phase: Whether amplitudes are complex. Without it, the whole model is real.
        interference: Whether modalities are superposed. Without it, they are mixed.
        shared_basis: Measure all tasks in one basis, which makes them compatible.
        reference: The starting amplitude of the embedding's bias. Measurements cannot tell psi from -psi, so features
            become readable by interfering with this constant wave. A tuned encoder's mean feature is its own.
    """

    phase: bool = True
    interference: bool = True
    shared_basis: bool = False
    reference: float = 10.0

    def idle_settings(self, modalities: Sequence[str], longest: int) -> set[str]:
        return super().idle_settings(modalities, longest) | ({"interference"} if len(modalities) == 1 else set())

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.drop = Dropout(self.dropout)
        self.channels = Named(
            {
                name: Channel(
                    width, self.state_dim, self.context_dim, self.phase, self.reference * (name not in self.uncentred)
                )
                for name, width in widths.items()
            }
        )
        self.context = Window(self.window, self.lookahead)
        self.empty = Amplitudes(torch.ones(self.dim), self.phase)
        # All bases start equal: random ones would read as incompatible before anything was learned.
        self.bases = Named(
            {
                name: Unitary(self.dim, self.phase)
                for name in (["all"] if self.shared_basis else [task.name for task in tasks])
            }
        )
        self.heads = Named[nn.Module](
            {
                task.name: Observable(self.dim) if task.continuous else Head(self.dim, task, self.head_width)
                for task in tasks
            }
        )
        self.imprints = Named({task.name: Imprint(task, self.dim) for task in tasks if task.name in self.linked})
        self.basis_of = {task.name: 0 if self.shared_basis else index for index, task in enumerate(tasks)}
        self.exclusive = [task.name for task in tasks if task.exclusive]

    def forward(self, batch: Batch) -> Output:
        parts = self.embed(batch)
        bases = torch.stack([basis() for _, basis in self.bases])
        state = self.measure(parts, bases)
        outcomes, conditional = state.outcomes, partial(self.measure_after, state, bases)
        if self.shared_basis:
            outcomes, bases = outcomes.expand(-1, len(self.basis_of), -1), bases.expand(len(self.basis_of), -1, -1)
        inputs = zip(self.heads, outcomes.unbind(1), readout(outcomes).unbind(1), strict=True)
        logits = {task: head(own if isinstance(head, Observable) else read) for (task, head), own, read in inputs}
        output = Output(logits, outcomes, bases, conditional=conditional)
        output.explain = lambda: self._fusion_terms(parts) | self._references(parts, outcomes, bases)
        return output

    def embed(self, batch: Batch) -> Parts:
        turns, exists, weights = self.context(batch)
        embedded = [
            channel(self.drop(batch.features[name]), batch.present[name], turns, exists)
            for name, channel in self.channels
        ]
        psi, contexts = (torch.stack(part, dim=1) for part in zip(*embedded, strict=True))
        return Parts(psi, contexts, weights, silent=~torch.stack(list(batch.present.values())).any(0))

    def fuse(self, parts: Parts, vectors: Tensor) -> Tensor:
        """<v|phi_k> for each column v, where phi_k = sum_m alpha_m psi_m (x) c_mk, not yet normalised.

        psi_m meets the vectors once, whatever the number of contexts, and the tensor product is never formed.
        The result is (turns, slots, paths, vectors), with one path if the modalities interfere.
        """
        bras = vectors.conj()
        halfway = einsum(parts.psi, rearrange(bras, "(s c) v -> s c v", c=self.context_dim), "n m s, s c v -> n m c v")
        if self.interference:
            phi = einsum(parts.contexts, halfway, "n m k c, n m c v -> n k v")[:, :, None]
        else:
            phi = einsum(parts.contexts, halfway, "n m k c, n m c v -> n k m v")
        return phi + (parts.silent[:, None] * (self.empty() @ bras))[:, None, None]

    def measure(self, parts: Parts, bases: Tensor) -> State:
        """Born's rule on rho = sum_k w_k |phi_k><phi_k|, in each basis."""
        phi = self.fuse(parts, rearrange(bases, "basis d outcome -> d (basis outcome)"))
        # Real and imaginary parts stay apart until the slots are mixed: real arithmetic is the faster.
        squares = torch.view_as_real(phi).flatten(-2).square()
        # In any basis, a ket's intensities add up to its squared norm.
        scales = _scales(parts, squares.sum((2, 3)) / len(bases))
        outcomes = einsum(scales, squares, "n k, n k path v -> n v").unflatten(-1, (len(bases), -1, 2))
        return State(phi.unflatten(-1, (len(bases), -1)), scales, torch.add(*outcomes.unbind(-1)))

    def measure_after(self, state: State, bases: Tensor, first: str, second: str, classes: Tensor) -> Tensor:
        """The second task's own head, on the state that each of these classes of the first task collapses to.

        Class a acts by K_a = U diag(sqrt(w_a)) U^H, in its task's basis U, with sum_a w_a = 1.
        """
        a, b = self.basis_of[first], self.basis_of[second]
        factor = quantum.mixture(state.amplitudes[:, :, :, a].mT, state.scales)  # written in the first basis
        effects = nn.functional.embedding(classes, self.imprints[first]().softmax(0))
        outcomes = quantum.measure(quantum.collapse(factor[:, None], effects), bases[a].mH @ bases[b])
        return self.heads[second](readout(outcomes / outcomes.sum(-1, keepdim=True)))

    def _fusion_terms(self, parts: Parts) -> dict[str, Tensor]:
        """Purity, each modality's share of the intensity, and the cross terms on top: constructive above 0."""
        phi = self.fuse(parts, torch.eye(self.dim).to(parts.psi))
        intensities, own = quantum.intensity(phi).sum(2), quantum.intensity(parts.psi).sum(-1)
        total = own.sum(-1).clamp(min=quantum.FLOOR)
        terms = {f"share/{name}": own[:, index] / total for index, (name, _) in enumerate(self.channels)}
        if self.interference and len(terms) > 1:
            terms["interference"] = ((intensities.sum(-1) * parts.weights).sum(-1) / total - 1) * ~parts.silent
        return terms | {"purity": quantum.purity(quantum.mixture(phi.mT, _scales(parts, intensities.sum(-1))))}

    def _references(self, parts: Parts, outcomes: Tensor, bases: Tensor) -> dict[str, Tensor]:
        """What makes a relative entropy readable."""
        random = _random_bases(self.dim).to(bases)
        gains = quantum.entropy_gain(
            self.measure(parts, random).outcomes, quantum.transition(random, random.roll(1, 0))
        )
        values = {"qre_random_bases": gains.mean(-1)}
        transitions = quantum.transition(bases[:, None], bases[None])
        commutators = quantum.commutator_norm(transitions).expand(len(outcomes), -1, -1)
        for (a, (first, _)), (b, (second, head)) in permutations(enumerate(self.heads), 2):
            if not self.linked and second in self.exclusive:  # independent heads have only the sharp measurement
                after_a = head(readout(quantum.remeasure(outcomes[:, a], transitions[a, b]))).softmax(-1)
                values[f"order_effect/{first}_to_{second}"] = variation(
                    after_a, head(readout(outcomes[:, b])).softmax(-1)
                )
            values[f"commutator/{first}_to_{second}"] = commutators[:, a, b]
        return values


def _scales(parts: Parts, squared_norms: Tensor) -> Tensor:
    """w_k / |phi_k|^2."""
    return parts.weights / squared_norms.clamp(min=quantum.FLOOR)


@cache
def _random_bases(dim: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.stack([quantum.random_basis(dim, generator) for _ in range(2)])
