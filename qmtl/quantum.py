"""Quantum probability on batched complex tensors.

Three shapes appear, each with any leading batch dimensions:

    ket      (..., d)          a pure state
    factor   (..., d, rank)    a mixed state, held as F with rho = F F^H; this is what training uses
    rho      (..., d, d)       a density matrix, for analysis

A basis is a unitary (..., d, d) with the basis vectors as columns. Entropies are in nats.
"""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

FLOOR = 1e-12  # keeps roots and logarithms differentiable at exact zeros


def intensity(amplitudes: Tensor) -> Tensor:
    """|z|^2 element-wise, with a gradient at 0."""
    return (amplitudes * amplitudes.conj()).real


def normalise(amplitudes: Tensor) -> Tensor:
    """The ket psi / |psi|. The zero vector stays zero.

    >>> intensity(normalise(torch.tensor([3, 4j])))
    tensor([0.3600, 0.6400])
    """
    return amplitudes * intensity(amplitudes).sum(-1, keepdim=True).clamp(min=FLOOR).rsqrt()


def pure(ket: Tensor) -> Tensor:
    """The factor of |psi><psi|."""
    return ket.unsqueeze(-1)


def density(factor: Tensor) -> Tensor:
    """rho = F F^H.

    >>> density(pure(torch.tensor([0, 1j]))).real
    tensor([[0., 0.],
            [0., 1.]])
    """
    return factor @ factor.mH


def mixture(factors: Tensor, weights: Tensor) -> Tensor:
    """The factor of sum_k w_k rho_k, from factors (..., k, d, rank) and weights (..., k).

    >>> purity(mixture(pure(torch.eye(2) + 0j), torch.tensor([0.5, 0.5])))
    tensor(0.5000)
    """
    scaled = factors * weights.clamp(min=FLOOR**2).sqrt()[..., None, None]
    # Kets stay contiguous, so that evolving and measuring are each one matrix product.
    return rearrange(scaled, "... k d rank -> ... (k rank) d").mT


def compose(first: Tensor, second: Tensor) -> Tensor:
    """The tensor product of two factors, or of two density matrices.

    >>> compose(torch.ones(5, 2, 1), torch.ones(5, 3, 4)).shape
    torch.Size([5, 6, 4])
    """
    product = first[..., :, None, :, None] * second[..., None, :, None, :]
    return rearrange(product, "... a b r s -> ... (a b) (r s)")


def partial_trace(factor: Tensor, dims: Sequence[int], keep: Sequence[int]) -> Tensor:
    """The factor of the reduced state of the subsystems `keep`: the others' indices move into the rank.

    >>> bell = pure(normalise(torch.tensor([1, 0, 0, 1 + 0j])))
    >>> entropy(density(partial_trace(bell, dims=(2, 2), keep=[0])))
    tensor(0.6931)
    """
    lead = factor.ndim - 2
    split = factor.unflatten(-2, tuple(dims))
    kept_first = split.movedim([lead + index for index in keep], list(range(lead, lead + len(keep))))
    return kept_first.reshape(*factor.shape[:-2], math.prod(dims[index] for index in keep), -1)


def unitary(generator: Tensor) -> Tensor:
    """A unitary from d^2 free real numbers (..., d, d), by the Cayley map (1 + A)^-1 (1 - A).

    A takes its real part from the generator's antisymmetric half and its imaginary part from the symmetric half.

    >>> unitary(torch.zeros(2, 2)).real
    tensor([[1., 0.],
            [0., 1.]])
    """
    identity = torch.eye(generator.shape[-1], dtype=generator.dtype, device=generator.device)
    shifted = torch.complex(identity + generator - generator.mT, generator + generator.mT)
    return 2 * torch.linalg.inv_ex(shifted).inverse - identity  # 1 + A is never singular


def evolve(factor: Tensor, operator: Tensor) -> Tensor:
    """The factor of U rho U^H."""
    return (factor.mT @ operator.mT).mT


def measure(factor: Tensor, vectors: Tensor) -> Tensor:
    """Born's rule: <v|rho|v> for each column v of `vectors` (..., d, outcomes).

    >>> measure(pure(torch.tensor([1, 0j])), torch.tensor([[1, 1], [1, -1 + 0j]]) / 2**0.5)
    tensor([0.5000, 0.5000])
    """
    amplitudes = torch.view_as_real(factor.mT @ vectors.conj())
    return torch.add(*(amplitudes * amplitudes).sum(-3).unbind(-1))


def collapse(factor: Tensor, effect: Tensor) -> Tensor:
    """The factor of K rho K^H, for the Kraus operator K = diag(sqrt(effect)). Its trace is the outcome's chance.

    >>> density(collapse(pure(normalise(torch.tensor([1, 1j]))), torch.tensor([1.0, 0.25]))).diagonal().real
    tensor([0.5000, 0.1250])
    """
    return (factor.mT * effect.clamp(min=FLOOR).sqrt().unsqueeze(-2)).mT


def moments(outcomes: Tensor, eigenvalues: Tensor) -> tuple[Tensor, Tensor]:
    """tr(rho O) and the variance about it, from the outcome probabilities (..., d) in the observable's eigenbasis.

    >>> moments(torch.tensor([0.75, 0.25]), torch.tensor([1.0, -1.0]))
    (tensor(0.5000), tensor(0.7500))
    """
    expectation = outcomes @ eigenvalues
    return expectation, (outcomes * (eigenvalues - expectation.unsqueeze(-1)).square()).sum(-1)


def purity(factor: Tensor) -> Tensor:
    """tr rho^2: 1 for a pure state, 1 / d for the most mixed."""
    return intensity(factor.mH @ factor).sum((-2, -1))


def shannon_entropy(probabilities: Tensor) -> Tensor:
    """H(p) = -sum_i p_i ln p_i."""
    return -(probabilities * probabilities.clamp(min=FLOOR).log()).sum(-1)


def entropy(rho: Tensor) -> Tensor:
    """The von Neumann entropy S(rho) = -tr rho ln rho."""
    return shannon_entropy(torch.linalg.eigvalsh(rho).clamp(min=0))


def entanglement(factor: Tensor, dims: Sequence[int], keep: Sequence[int]) -> Tensor:
    """A pure state's entanglement entropy between the subsystems `keep` and the rest: 0 for a product state."""
    return entropy(density(partial_trace(factor, dims, keep)))


def relative_entropy(rho: Tensor, sigma: Tensor) -> Tensor:
    """S(rho || sigma) = tr rho (ln rho - ln sigma), infinite when rho has weight outside sigma's support.

    >>> relative_entropy(torch.diag(torch.tensor([1, 0j])), torch.eye(2) / 2 + 0j)
    tensor(0.6931)
    >>> relative_entropy(torch.eye(2) / 2 + 0j, torch.diag(torch.tensor([1, 0j])))
    tensor(inf)
    """
    spectrum, eigenvectors = torch.linalg.eigh(sigma)
    weights = _expectations(rho, eigenvectors)
    rounding = 4 * torch.finfo(spectrum.dtype).eps
    outside = spectrum <= rounding * spectrum[..., -1:] * math.sqrt(sigma.shape[-1])
    cross_entropy = -(weights * spectrum.masked_fill(outside, 1).log()).sum(-1)
    unsupported = (weights * outside).sum(-1) > 8 * rounding * sigma.shape[-1]
    return (cross_entropy - entropy(rho)).masked_fill(unsupported, math.inf)


def transition(basis_a: Tensor, basis_b: Tensor) -> Tensor:
    """|<a_i|b_j>|^2 at [i, j]: the chance of B's outcome j straight after A's outcome i."""
    return intensity(basis_a.mH @ basis_b)


def remeasure(outcomes: Tensor, transitions: Tensor) -> Tensor:
    """B's outcome probabilities (..., d) after a measurement of A that had the probabilities `outcomes`."""
    return torch.einsum("...i,...ij->...j", outcomes, transitions)


def entropy_gain(outcomes: Tensor, transitions: Tensor) -> Tensor:
    """H(q) - H(p): `incompatibility`, for those who already hold A's outcome probabilities p."""
    return shannon_entropy(remeasure(outcomes, transitions)) - shannon_entropy(outcomes)


def pairwise_gains(outcomes: Tensor, bases: Tensor) -> Tensor:
    """I(A -> B) at [..., A, B], from each measurement's outcomes (..., count, d) and basis (count, d, d)."""
    return entropy_gain(outcomes.unsqueeze(-2), transition(bases[:, None], bases[None]))


def incompatibility(rho: Tensor, basis_a: Tensor, basis_b: Tensor) -> Tensor:
    """I(A -> B; rho) = S(L_A(rho) || L_B(L_A(rho))), where L measures and forgets the outcome.

    It lies between 0, for commuting measurements, and ln d.

    >>> z, x = torch.eye(2) + 0j, torch.tensor([[1, 1], [1, -1 + 0j]]) / 2**0.5
    >>> incompatibility(torch.diag(torch.tensor([1, 0j])), z, x)
    tensor(0.6931)
    """
    return entropy_gain(_expectations(rho, basis_a), transition(basis_a, basis_b))


def commutator_norm(transitions: Tensor) -> Tensor:
    """sqrt(sum_ij |[P_i, Q_j]|^2 / (2 (d - 1))) over both bases' projectors: 0 if they commute, 1 if unbiased."""
    total = (transitions * (1 - transitions)).sum((-2, -1))
    return (total / max(transitions.shape[-1] - 1, 1)).clamp(min=FLOOR**2).sqrt()


def random_basis(dim: int, generator: torch.Generator | None = None) -> Tensor:
    """A basis drawn uniformly, up to its vectors' phases, which no measurement sees."""
    return torch.linalg.qr(torch.randn(dim, dim, dtype=torch.complex64, generator=generator)).Q


def _expectations(rho: Tensor, vectors: Tensor) -> Tensor:
    return (vectors.conj() * (rho @ vectors)).sum(-2).real
