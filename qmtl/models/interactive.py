"""The networks on real density matrices of words: QIN, and QMSA and QMN, which fuse decisions by interference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.models.blocks import SPEAKERS, Amplitudes, Heads, Named, speaker_slots
from qmtl.models.network import Output
from qmtl.models.words import Sequences, WordNetwork, mean_state


class InfluenceLSTM(nn.Module):
    """An LSTM over turns whose output gate hears the speakers.

    Strong influence weights the previous turn by who follows whom. Weak influence weights each speaker's latest turn.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 4 * hidden)
        self.from_state = nn.Linear(hidden, 4 * hidden, bias=False)
        self.from_influence = nn.Linear(hidden, hidden, bias=False)
        self.strong = nn.Parameter(torch.ones(SPEAKERS, SPEAKERS))
        self.weak = nn.Parameter(torch.full((SPEAKERS, SPEAKERS), 1 / SPEAKERS))

    def forward(self, inputs: Tensor, batch: Batch) -> Tensor:
        # Longest first, so that the conversations still going at any time are the leading rows.
        lengths, order = batch.offsets.diff().sort(descending=True, stable=True)
        rows = [batch.offsets[order][lengths > time] + time for time in range(int(lengths[0]))]
        speakers = speaker_slots(batch)
        state = cell = inputs.new_zeros(len(order), self.from_state.in_features)
        latest, previous, outputs = state[:, None].expand(-1, SPEAKERS, -1), speakers[rows[0]], []
        for now, gates in zip(
            rows, self.from_input(inputs).index_select(0, torch.cat(rows)).split(list(map(len, rows))), strict=True
        ):
            state, cell, latest, previous = (value[: len(now)] for value in (state, cell, latest, previous))
            speaker = speakers[now]
            influence = self.strong[speaker, previous, None] * state + (self.weak[speaker, :, None] * latest).sum(1)
            write, keep, content, show = (gates + self.from_state(state)).chunk(4, dim=-1)
            cell = keep.sigmoid() * cell + write.sigmoid() * content.tanh()
            state = (show + self.from_influence(influence)).sigmoid() * cell.tanh()
            latest = torch.where(nn.functional.one_hot(speaker, SPEAKERS).bool()[..., None], state[:, None], latest)
            previous = speaker
            outputs.append(state)
        return torch.cat(outputs).index_select(0, torch.cat(rows).argsort())


class Interactive(nn.Module):
    """QIN on one modality: a CNN over its density matrix, then the influence LSTM."""

    def __init__(self, modality: str, widths: Mapping[str, int], tasks: Sequence[Task], settings: QIN) -> None:
        super().__init__()
        self.words = Sequences(modality, widths, settings.dim, settings.dropout)
        self.cnn = nn.Sequential(
            nn.Conv2d(1, 8, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Flatten(),
        )
        self.recurrence = InfluenceLSTM(16 * ((settings.dim + 3) // 4) ** 2, settings.hidden)
        self.heads = Heads(settings.hidden, tasks)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        rho = quantum.density(mean_state(*self.words(batch)))
        return self.heads(self.recurrence(self.cnn(rho[:, None] * rho.shape[-1]), batch))


class Observed(nn.Module):
    """QMSA on one modality: each class's logit is tr(rho W), an observable's expectation."""

    def __init__(
        self, modality: str, widths: Mapping[str, int], tasks: Sequence[Task], dim: int, dropout: float
    ) -> None:
        super().__init__()
        self.words = Sequences(modality, widths, dim, dropout)
        self.heads = Heads(dim * dim, tasks)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        rho = quantum.density(mean_state(*self.words(batch)))
        return self.heads(rho.flatten(1) * rho.shape[-1])


class TwoSlit(nn.Module):
    """p = |sum_m a_m sqrt(p_m)|^2, normalised. For two modalities: a^2 p1 + b^2 p2 + 2ab sqrt(p1 p2) cos(phi)."""

    def __init__(self, slits: Mapping[str, nn.Module], tasks: Sequence[Task]) -> None:
        super().__init__()
        self.tasks = tasks
        self.slits = Named(slits)
        # Equal phases would be a stationary point.
        self.amplitudes = Named(
            {name: Amplitudes(torch.tensor([0.5j * index]).exp()) for index, name in enumerate(slits)}
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        weights = torch.stack([amplitude() * batch.present[name][:, None] for name, amplitude in self.amplitudes])
        slits = [slit(batch) for _, slit in self.slits]
        return {
            task.name: _together(task, weights, torch.stack([own[task.name] for own in slits])) for task in self.tasks
        }


def _together(task: Task, weights: Tensor, outputs: Tensor) -> Tensor:
    """From the slits' amplitudes (slits, turns, 1) and their outputs (slits, turns, width)."""

    def interfere(log_probabilities: Tensor) -> Tensor:
        return (quantum.intensity((weights * (log_probabilities / 2).exp()).sum(0)) + 1e-8).log()

    if task.exclusive:
        return interfere(outputs.log_softmax(-1))
    if task.continuous:  # numbers have no amplitudes to add, so they are mixed
        shares = quantum.intensity(weights)
        return (shares * outputs).sum(0) / shares.sum(0).clamp(min=1e-8)
    return interfere(nn.functional.logsigmoid(outputs)) - interfere(nn.functional.logsigmoid(-outputs))


@dataclass(eq=False, repr=False)
class QIN(WordNetwork):
    """Quantum-inspired interactive networks (Zhang et al. 2019), on text.

    Args:
        dim: Of a word's state.
        hidden: Of the LSTM.
    """

    dim: int = 24
    hidden: int = 64

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.body: nn.Module = Interactive("text", widths, tasks, self)

    def forward(self, batch: Batch) -> Output:
        return Output(self.body(batch))


@dataclass(eq=False, repr=False)
class QMN(QIN):
    """Quantum-like multimodal network (Zhang et al. 2020), interpreted: QIN on each modality, then two-slit fusion."""

    least_modalities = 2

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.body = TwoSlit({name: Interactive(name, widths, tasks, self) for name in widths}, tasks)


@dataclass(eq=False, repr=False)
class QMSA(WordNetwork):
    """Zhang et al. 2018, interpreted: a density matrix for each modality, and two-slit fusion of their decisions.

    Args:
        dim: Of each modality's state.
    """

    dim: int = 24

    least_modalities = 2

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.body = TwoSlit({name: Observed(name, widths, tasks, self.dim, self.dropout) for name in widths}, tasks)

    def forward(self, batch: Batch) -> Output:
        return Output(self.body(batch))
