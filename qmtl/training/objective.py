"""The loss, scaled so that a step's gradient is the same however its batch is divided."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import Batch
from qmtl.data.corpus import Corpus
from qmtl.data.schema import Task
from qmtl.errors import UserError
from qmtl.models import Output
from qmtl.models.blocks import Named
from qmtl.names import match_classes
from qmtl.tasks.calibration import Leanings
from qmtl.tasks.joint import ByTask, Link, both_ways

ClassWeights = Mapping[str, Mapping[str, float]]


def preferences(task: Task, class_weights: ClassWeights) -> np.ndarray:
    """The user's own weight for each of the task's outputs."""
    given, weights = class_weights.get(task.name, {}), np.ones(task.width)
    for name, place in zip(given, match_classes(list(map(str, given)), task.classes), strict=True):
        if place is None:
            raise UserError(f"model.class_weights: {task.name} has no class {name!r}; it has {', '.join(task.classes)}")
        weights[place] = given[name]
    return weights


class TaskLoss(nn.Module):
    """One task's loss over the classes of each turn's own data set."""

    class_weights: Tensor
    allowed: Tensor | None  # (data sets, classes)
    taught: Tensor | None  # (training turns, width): the teacher's values

    def __init__(self, task: Task, class_weights: np.ndarray, allowed: np.ndarray, taught: np.ndarray | None) -> None:
        super().__init__()
        self.task = task
        self.register_buffer("class_weights", torch.tensor(class_weights, dtype=torch.float32), persistent=False)
        self.register_buffer("allowed", None if allowed.all() else torch.from_numpy(allowed), persistent=False)
        self.register_buffer("taught", None if taught is None else torch.tensor(taught).float(), persistent=False)

    def narrowed(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The outputs without the classes that a turn's data set lacks, and which classes those leave."""
        if self.allowed is None:
            return outputs, None
        allowed = self.allowed[batch.source]
        return outputs.masked_fill(~allowed, -1e9), allowed

    def forward(self, outputs: Tensor, allowed: Tensor | None, batch: Batch, smoothing: float = 0.0) -> Tensor:
        """Each turn's loss against its label."""
        return self.task.losses(outputs, batch.labels[self.task.name], self.class_weights, allowed, smoothing)

    def disagreement(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Each turn's loss against the teacher."""
        assert self.taught is not None
        return self.task.disagreement(outputs, self.taught[batch.rows])

    def weights(self, labels: Mapping[str, Tensor]) -> Tensor:
        return self.task.turn_weights(labels[self.task.name], self.class_weights)


class Objective(nn.Module):
    """The weighted sum of each task's mean loss and, for linked tasks, of its mean loss given another's label."""

    def __init__(
        self,
        corpus: Corpus,
        tasks: Sequence[Task],
        links: Sequence[Link] = (),
        class_weights: ClassWeights | None = None,
        balance: float = 0.0,
        smoothing: float = 0.0,
        incompatibility: float = 0.0,
        taught: ByTask | None = None,
        teacher_share: float = 0.0,
        teach_unlabelled: bool = False,
    ) -> None:
        super().__init__()
        self.smoothing, self.incompatibility = smoothing, incompatibility
        self.teacher_share, self.teach_unlabelled = teacher_share if taught else 0.0, teach_unlabelled
        self.links = both_ways(links)
        self.partners = Counter(second for _, second in self.links)
        own = {task.name: preferences(task, class_weights or {}) for task in tasks}
        whole = {
            task.name: own[task.name] * task.rarity(corpus["train"].known_targets(task)) ** balance for task in tasks
        }
        self.leanings = Leanings(_logarithms(whole), _logarithms(own))
        self.losses = Named(
            {
                task.name: TaskLoss(
                    task, whole[task.name], corpus.allowed(task, "train"), (taught or {}).get(task.name)
                )
                for task in tasks
            }
        )

    def forward(self, output: Output, batch: Batch) -> Tensor:
        """Summed over a step's batches and ranks, this is the step's loss."""
        step_labels = batch.step_labels or batch.labels
        weights = {name: loss.weights(batch.labels) for name, loss in self.losses}
        step_weights = {name: loss.weights(step_labels) for name, loss in self.losses} if batch.step_labels else weights
        terms = []
        members: Sequence[tuple[dict[str, Tensor], Tensor | None]] = output.members
        for logits, mask in members or [(output.logits, None)]:
            for name, outputs in logits.items():
                loss, own, whole = self.losses[name], weights[name], step_weights[name]
                outputs, allowed = loss.narrowed(outputs, batch)
                parts = [(loss(outputs, allowed, batch, self.smoothing), own, whole, 1 - self.teacher_share)]
                if self.teacher_share:
                    if self.teach_unlabelled:
                        own, whole = torch.full_like(own, not batch.idle), torch.ones_like(whole)
                    parts.append((loss.disagreement(outputs, batch), own, whole, self.teacher_share))
                for losses, own, whole, share in parts:
                    terms.append(_share(losses, own if mask is None else own * mask, whole, loss.task.weight * share))
        for first, second in self.links:
            assert output.conditional is not None
            loss, told = self.losses[second], batch.labels[first]
            outputs = output.conditional(first, second, told.clamp(min=0)[:, None])[:, 0]
            losses = loss(*loss.narrowed(outputs, batch), batch)
            own = weights[second] * (told >= 0)
            whole = step_weights[second] * (step_labels[first] >= 0) if batch.step_labels else own
            terms.append(
                _share(losses, own, whole, loss.task.weight * (1 - self.teacher_share) / self.partners[second])
            )
        if self.incompatibility and (count := len(weights)) > 1:
            assert output.outcomes is not None and output.bases is not None
            gains = quantum.pairwise_gains(output.outcomes, output.bases).sum((1, 2)) / (count * (count - 1))
            terms.append(self.incompatibility * (gains * batch.labelled).sum() / max(batch.step_labelled, 1))
        return torch.stack(terms).sum()


def _share(losses: Tensor, weights: Tensor, step_weights: Tensor, factor: float) -> Tensor:
    """This batch's part of the whole step's weighted mean."""
    return losses @ (weights * (factor / step_weights.sum().clamp(min=quantum.FLOOR)))


def _logarithms(weights: ByTask) -> dict[str, np.ndarray]:
    return {name: np.log(values.clip(min=1e-6 * values.max() + 1e-30)) for name, values in weights.items()}
