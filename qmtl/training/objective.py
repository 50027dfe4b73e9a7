"""The loss, scaled so that a step's gradient is the same however its batch is divided."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from qmtl import quantum
from qmtl.data.batch import NO_LABEL, Batch
from qmtl.data.schema import class_key
from qmtl.datamodule import ConversationData
from qmtl.errors import UserError
from qmtl.models import Output
from qmtl.models.blocks import Named
from qmtl.scoring.predictions import Predictions, class_masks

SOFTENING = 2  # the temperature at which a student is compared with its teacher


class TaskLoss(nn.Module):
    """Cross-entropy over the classes of each turn's own data set: this batch's share of the whole step's mean."""

    class_weights: Tensor
    allowed: Tensor
    taught: Tensor | None  # (training turns, classes): the teacher's softened probabilities

    def __init__(self, weight: float, class_weights: np.ndarray, allowed: np.ndarray, smoothing: float) -> None:
        super().__init__()
        self.weight, self.smoothing, self.masked = weight, smoothing, not allowed.all()
        # The extra, last weight is an unlabelled turn's.
        self.register_buffer("class_weights", torch.tensor([*class_weights, 0], dtype=torch.float32), persistent=False)
        self.register_buffer("allowed", torch.from_numpy(allowed), persistent=False)
        self.register_buffer("taught", None, persistent=False)
        self.teacher_share = 0.0

    def learn_from(self, logits: np.ndarray, source: np.ndarray, share: float) -> None:
        softened = torch.from_numpy(logits / SOFTENING).masked_fill(~self.allowed[source], -torch.inf)
        self.taught, self.teacher_share = softened.softmax(-1), share

    def forward(self, logits: Tensor, labels: Tensor, step_labels: Tensor, batch: Batch) -> Tensor:
        if self.masked:
            logits = logits.masked_fill(~self.allowed[batch.source], -1e9)
        log_probabilities = logits.log_softmax(-1)
        losses = nn.functional.nll_loss(log_probabilities, labels, reduction="none")
        if self.smoothing:
            allowed = self.allowed[batch.source]
            losses = losses.lerp(-(log_probabilities * allowed).sum(-1) / allowed.sum(-1), self.smoothing)
        if self.taught is not None:
            surprise = -(self.taught[batch.rows] * (logits / SOFTENING).log_softmax(-1)).sum(-1)
            losses = losses.lerp(surprise * SOFTENING**2, self.teacher_share)  # softening shrinks gradients by as much
        total = self.class_weights[step_labels.clamp(min=-1)].sum().clamp(min=quantum.FLOOR)
        return losses @ (self.class_weights[labels.clamp(min=-1)] * (self.weight / total))


class Objective(nn.Module):
    def __init__(
        self,
        data: ConversationData,
        class_weights: Mapping[str, Mapping[str, float]],
        balance: float,
        smoothing: float,
        incompatibility: float,
    ) -> None:
        super().__init__()
        self.incompatibility = incompatibility
        losses = {}
        for task, labels in zip(data.tasks, data.split("train").labels.T, strict=True):
            counts = np.bincount(labels[labels != NO_LABEL], minlength=len(task.classes))
            weights = counts.clip(min=1) ** -float(balance)
            keys = list(map(class_key, task.classes))
            for name, weight in class_weights.get(task.name, {}).items():
                if class_key(name) not in keys:
                    raise UserError(
                        f"model.class_weights: {task.name} has no class {name!r}; it has {', '.join(task.classes)}"
                    )
                weights[keys.index(class_key(name))] *= weight
            losses[task.name] = TaskLoss(task.weight, weights, class_masks(data, task), smoothing)
        self.losses = Named(losses)

    def learn_from(self, teacher: Predictions, share: float) -> None:
        for task, loss in self.losses:
            loss.learn_from(teacher.logits[task], teacher.data.split("train").source, share)

    def forward(self, output: Output, batch: Batch) -> Tensor:
        """Summed over a step's batches and ranks, this is the step's loss."""
        step_labels = batch.labels if batch.step_labels is None else batch.step_labels
        members = [(logits, batch.labels.masked_fill(~mask[:, None], NO_LABEL)) for logits, mask in output.members]
        terms = [
            loss(logits[task], labels[:, column], step_labels[:, column], batch)
            for logits, labels in members or [(output.logits, batch.labels)]
            for column, (task, loss) in enumerate(self.losses)
            if task in logits
        ]
        if self.incompatibility and len(terms) > 1 and output.outcomes is not None and output.bases is not None:
            gains = quantum.pairwise_gains(output.outcomes, output.bases).sum((1, 2)) / (len(terms) * (len(terms) - 1))
            terms.append(
                self.incompatibility * gains[labelled(batch.labels)].sum() / labelled(step_labels).sum().clamp(min=1)
            )
        return torch.stack(terms).sum()


def labelled(labels: Tensor) -> Tensor:
    return (labels != NO_LABEL).any(-1)
