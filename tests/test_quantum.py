import math

import numpy as np
import pytest
import scipy.linalg
import torch

from qmtl import quantum
from qmtl.metrics import QuantumRelativeEntropy

SEEDS = range(5)


def factor(dim, rank, *batch):
    values = torch.randn(*batch, dim, rank, dtype=torch.complex128)
    return values / torch.linalg.matrix_norm(values, keepdim=True)


def basis(dim):
    return torch.linalg.qr(torch.randn(dim, dim, dtype=torch.complex128)).Q


def dephase(rho, vectors):
    return vectors @ torch.diag((vectors.mH @ rho @ vectors).diagonal()) @ vectors.mH


def scipy_relative_entropy(rho, sigma):
    rho, sigma = rho.resolve_conj().numpy(), sigma.resolve_conj().numpy()
    return np.trace(rho @ (scipy.linalg.logm(rho) - scipy.linalg.logm(sigma))).real


@pytest.fixture(autouse=True, params=SEEDS)
def dim(request):
    torch.manual_seed(request.param)
    return 2 + 3 * request.param


def test_factored_operations_equal_dense_ones(dim):
    first, second, unitary = factor(dim, 3), factor(3, 2), basis(dim)
    rho, sigma = quantum.density(first), quantum.density(second)
    torch.testing.assert_close(quantum.density(quantum.compose(first, second)), torch.kron(rho, sigma))
    torch.testing.assert_close(quantum.density(quantum.evolve(first, unitary)), unitary @ rho @ unitary.mH)
    torch.testing.assert_close(quantum.measure(first, unitary), (unitary.mH @ rho @ unitary).diagonal().real)
    torch.testing.assert_close(quantum.purity(first), (rho @ rho).trace().real)
    parts, weights = factor(dim, 2, 3), torch.rand(3, dtype=torch.float64).softmax(0)
    torch.testing.assert_close(
        quantum.density(quantum.mixture(parts, weights)),
        torch.einsum("k,kij->ij", weights + 0j, quantum.density(parts)),
    )


@pytest.mark.parametrize(
    ("keep", "formula"), [([0], "nabcdbc->nad"), ([1], "nabcaec->nbe"), ([2, 0], "nabcdbf->ncafd")]
)
def test_partial_trace(dim, keep, formula):
    state = factor(dim * 6, 2, 4)
    reduced = quantum.density(quantum.partial_trace(state, (dim, 2, 3), keep))
    torch.testing.assert_close(
        reduced, torch.einsum(formula, quantum.density(state).view(4, dim, 2, 3, dim, 2, 3)).reshape(reduced.shape)
    )


def test_unitary_is_unitary(dim):
    unitary = quantum.unitary(3 * torch.randn(2, dim, dim, dtype=torch.float64))
    torch.testing.assert_close(unitary @ unitary.mH, torch.eye(dim, dtype=torch.complex128).expand(2, -1, -1))


def test_relative_entropy_agrees_with_scipy(dim):
    rho, sigma = quantum.density(factor(dim, 2 * dim, 2))
    assert quantum.relative_entropy(rho, sigma).item() == pytest.approx(scipy_relative_entropy(rho, sigma), abs=1e-10)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_relative_entropy_is_infinite_only_where_the_supports_demand_it(dim, dtype):
    support = basis(dim + 1)[:, :2]
    inside, wider = (quantum.density(support @ factor(2, rank)).to(dtype) for rank in (1, 8))
    assert 0 <= quantum.relative_entropy(inside, wider) < math.inf
    assert quantum.relative_entropy(wider, inside) == math.inf
    assert quantum.relative_entropy(inside, inside).item() == pytest.approx(0, abs=1e-4)


def test_incompatibility_equals_its_definition(dim):
    rho, a, b = quantum.density(factor(dim, 2)), basis(dim), basis(dim)
    expected = scipy_relative_entropy(dephase(rho, a), dephase(dephase(rho, a), b))
    assert quantum.incompatibility(rho, a, b).item() == pytest.approx(expected, abs=1e-10)


def test_incompatibility_at_its_bounds(dim):
    a = basis(dim)
    relabelled = a[:, torch.randperm(dim)] * torch.exp(1j * torch.rand(dim, dtype=torch.float64))
    unbiased = a @ torch.from_numpy(scipy.linalg.dft(dim, scale="sqrtn"))
    assert quantum.incompatibility(quantum.density(factor(dim, 2, 7)), a, relabelled).abs().max() < 1e-10
    assert quantum.incompatibility(quantum.density(a[:, 1:2]), a, unbiased).item() == pytest.approx(
        math.log(dim), abs=1e-10
    )
    assert quantum.commutator_norm(quantum.transition(a, unbiased)).item() == pytest.approx(1)


def test_commutator_norm_equals_its_definition(dim):
    a, b = basis(dim), basis(dim)
    ps, qs = (quantum.density(quantum.pure(vectors.T)) for vectors in (a, b))
    total = sum(torch.linalg.matrix_norm(p @ q - q @ p) ** 2 for p in ps for q in qs)
    torch.testing.assert_close(quantum.commutator_norm(quantum.transition(a, b)), (total / (2 * (dim - 1))).sqrt())


def test_gradients_match_finite_differences():
    def incompatibility(state, a, b):
        return quantum.incompatibility(quantum.density(state), quantum.unitary(a), quantum.unitary(b))

    generators = torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(incompatibility, (factor(3, 2).requires_grad_(), *generators))
    states = [factor(3, 5).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(
        lambda f, g: quantum.relative_entropy(quantum.density(f), quantum.density(g)), states
    )


def test_gradients_are_finite_at_exact_zeros():
    kets = torch.tensor([[1, 0j], [0, 0]], requires_grad=True)
    weights = torch.tensor([1.0, 0.0], requires_grad=True)
    state, identity = quantum.mixture(quantum.pure(quantum.normalise(kets)), weights), torch.eye(2) + 0j
    (
        quantum.incompatibility(quantum.density(state), identity, identity)
        + quantum.shannon_entropy(quantum.measure(state, identity))
    ).backward()
    assert kets.grad.isfinite().all()
    assert weights.grad.isfinite().all()


def test_the_metric_is_the_mean_over_turns_for_each_ordered_pair(dim):
    states, bases = factor(dim, 2, 9), torch.stack([basis(dim) for _ in range(3)])
    metric = QuantumRelativeEntropy("abc")
    for part in states.split([2, 7]):
        metric.update(torch.stack([quantum.measure(part, vectors) for vectors in bases], dim=1), bases)
    values = metric.compute()
    assert len(values) == 6
    torch.testing.assert_close(
        values["c_to_a"], quantum.incompatibility(quantum.density(states), bases[2], bases[0]).mean()
    )
