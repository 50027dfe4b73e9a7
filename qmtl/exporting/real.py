"""QPM's forward pass without complex numbers, which ONNX lacks. Here they are (..., 2): real and imaginary parts."""

from functools import partial

import torch
from einops import rearrange
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.models.blocks import Observable, gather_context, readout
from qmtl.models.network import Output
from qmtl.models.qpm import QPM, Channel


class RealQPM(nn.Module):
    """It shares a trained QPM's layers, and holds its bases as constants."""

    bras: Tensor  # (state_dim, context_dim, bases x outcomes, 2)
    silence: Tensor  # (bases x outcomes, 2): the amplitudes of a turn with no modality
    changes: Tensor  # (bases, bases, d, d, 2): from amplitudes in one basis to those in another

    @torch.no_grad()
    def __init__(self, qpm: QPM) -> None:
        super().__init__()
        self.qpm, bases = qpm, torch.stack([basis() for _, basis in qpm.bases])
        bras = rearrange(bases, "basis d outcome -> d (basis outcome)").conj()
        constants = {
            "bras": bras.unflatten(0, (qpm.state_dim, qpm.context_dim)),
            "silence": qpm.empty() @ bras,
            "changes": (bases[:, None].mH @ bases[None]).conj(),
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.stack([value.real, value.imag], -1))

    def forward(self, batch: Batch) -> Output:
        qpm, (turns, exists, weights) = self.qpm, self.qpm.context(batch)
        paths = [
            self._path(channel, batch.features[name], batch.present[name], turns, exists)
            for name, channel in qpm.channels
        ]
        phi = torch.stack(paths, 2)  # (turns, slots, paths, bases x outcomes, 2)
        phi = phi.sum(2, keepdim=True) if qpm.interference else phi
        silent = torch.stack(list(batch.present.values())).float().sum(0) == 0
        phi = (phi + silent[:, None, None, None, None] * self.silence).unflatten(3, (-1, qpm.dim))
        scales = weights / phi[:, :, :, 0].square().sum((2, 3, 4)).clamp(min=quantum.FLOOR)
        kets = (phi * scales.sqrt()[..., None, None, None, None]).flatten(1, 2)  # rho is the sum of their projectors
        outcomes = kets.square().sum((1, -1))
        own = {task: outcomes[:, basis] for task, basis in qpm.basis_of.items()}
        logits = {
            task: head(own[task] if isinstance(head, Observable) else readout(own[task])) for task, head in qpm.heads
        }
        return Output(logits, conditional=partial(self._measure_after, kets))

    def _path(self, channel: Channel, features: Tensor, present: Tensor, turns: Tensor, exists: Tensor) -> Tensor:
        """<v| alpha psi (x) c_k> for each slot k and each basis vector v."""
        embedded = _pairs(channel.embedding.linear(features).unflatten(-1, (channel.embedding.dim, -1)))
        (own, as_context), empty = embedded.split(channel.sizes, dim=1), _pairs(channel.empty.parts)
        contexts = gather_context(_normalise(as_context + empty), _normalise(empty), turns, exists & present[turns])
        psi = _product(_normalise(own)[..., None, :], _pairs(channel.alpha.parts)[None])[..., 0, :]
        halfway = _product(psi * present[:, None, None], self.bras.flatten(1, 2))
        return _product(contexts, halfway.unflatten(1, self.bras.shape[1:3]))

    def _measure_after(self, kets: Tensor, first: str, second: str, classes: Tensor) -> Tensor:
        a, b = self.qpm.basis_of[first], self.qpm.basis_of[second]
        effects = nn.functional.embedding(classes, self.qpm.imprints[first]().softmax(0))
        collapsed = kets[:, None, :, a] * effects.clamp(min=quantum.FLOOR).sqrt()[:, :, None, :, None]
        outcomes = _product(collapsed, self.changes[a, b]).square().sum((2, -1))
        return self.qpm.heads[second](readout(outcomes / outcomes.sum(-1, keepdim=True)))


def _pairs(parts: Tensor) -> Tensor:
    """Without phase, there is only a real part."""
    return parts if parts.shape[-1] == 2 else torch.cat([parts, torch.zeros_like(parts)], -1)


def _normalise(ket: Tensor) -> Tensor:
    return ket * ket.square().sum((-2, -1), keepdim=True).clamp(min=quantum.FLOOR).rsqrt()


def _product(first: Tensor, second: Tensor) -> Tensor:
    """The complex matrix product."""
    (a, b), (c, d) = first.unbind(-1), second.unbind(-1)
    return torch.stack([a @ c - b @ d, a @ d + b @ c], -1)
