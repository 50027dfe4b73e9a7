"""A split's predictions, and all that is computed from them: scores, calibration, a file to keep."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from qmtl import files
from qmtl.data.batch import NO_LABEL
from qmtl.data.schema import SplitName, Task, class_key
from qmtl.datamodule import ConversationData
from qmtl.metrics import confusion_matrix, confusion_scores

FORMAT = 1
_NEVER = 10  # how far below its least likely class a model puts one that it does not have

Piece = tuple[np.ndarray, Mapping[str, np.ndarray]]  # some turns' places in their split, and their logits by task


def class_masks(data: ConversationData, task: Task) -> np.ndarray:
    """(data sets, classes): which of a task's classes each data set has. One without the task has all."""
    masks = np.ones((len(data.members), len(task.classes)), bool)
    for mask, member in zip(masks, data.members.values(), strict=True):
        for own in member.tasks:
            if own.name == (task.twin_of or task.name):
                mask[:] = np.isin(list(map(class_key, task.classes)), list(map(class_key, own.classes)))
    return masks


@dataclass
class Scored:
    """The labelled turns of one task, in all the data or in one data set of a joint run."""

    name: str  # "emotion", or "meld/emotion"
    task: Task
    score: str
    rows: np.ndarray
    conversations: np.ndarray
    labels: np.ndarray
    log_probabilities: np.ndarray

    @property
    def predicted(self) -> np.ndarray:
        return self.log_probabilities.argmax(1)

    @property
    def losses(self) -> np.ndarray:
        return -self.log_probabilities[np.arange(len(self.labels)), self.labels]

    @property
    def confusion(self) -> np.ndarray:
        return confusion_matrix(self.labels, self.predicted, len(self.task.classes))

    def scores(self) -> dict[str, float]:
        values = {name: float(value) for name, value in confusion_scores(self.confusion).items()}
        return values | {"nll": float(self.losses.mean()), "count": len(self.labels)}


@dataclass
class Predictions:
    data: ConversationData
    split: SplitName
    logits: Mapping[str, np.ndarray]  # task -> (the split's turns, classes)

    @classmethod
    def gather(
        cls, data: ConversationData, split: SplitName, tasks: Sequence[Task], pieces: Sequence[Piece]
    ) -> "Predictions":
        """From pieces by a model of `tasks`, whose classes are matched to the data's by name."""
        rows, logits = np.concatenate([rows for rows, _ in pieces]), {}
        for task in data.tasks:
            known = [class_key(name) for own in tasks if own.name == task.name for name in own.classes]
            values = np.concatenate([piece[task.name] for _, piece in pieces])
            values = np.hstack([values, values.min(1, keepdims=True) - _NEVER])
            logits[task.name] = np.zeros((len(data.split(split).turns), len(task.classes)), np.float32)
            columns = [known.index(key) if key in known else -1 for key in map(class_key, task.classes)]
            logits[task.name][rows] = values[:, columns]
        return cls(data, split, logits)

    def parts(self) -> Iterator[Scored]:
        split = self.data.split(self.split)
        conversations = np.arange(len(split)).repeat(split.lengths)
        for task, labels in zip(self.data.tasks, split.labels.T, strict=True):
            logits = self.logits[task.name].astype(np.float64)
            logits = np.where(class_masks(self.data, task)[split.source], logits, -np.inf)
            groups = {task.name: (labels != NO_LABEL, task.score)}
            for number, (source, member) in enumerate(self.data.members.items()):
                if source:
                    score = next((own.score for own in member.tasks if own.name == task.name), task.score)
                    groups[f"{source}/{task.name}"] = (labels != NO_LABEL) & (split.source == number), score
            for name, (chosen, score) in groups.items():
                if len(rows := np.flatnonzero(chosen)):
                    yield Scored(
                        name, task, score, rows, conversations[rows], labels[rows], log_softmax(logits[rows], axis=1)
                    )

    def headline_parts(self) -> list[Scored]:
        """Each task once or, in a joint run, once for each data set."""
        return [part for part in self.parts() if ("/" in part.name) != ("" in self.data.members)]

    def scores(self) -> dict[str, float]:
        """Flat, under the keys of metrics.json. `score` and `nll` are weighted means over the tasks."""
        values = {f"{part.name}/{key}": value for part in self.parts() for key, value in part.scores().items()}
        parts = self.headline_parts()
        weights = np.array([part.task.weight for part in parts]) + 1e-12
        values["score"] = float(np.average([values[f"{part.name}/{part.score}"] for part in parts], weights=weights))
        values["nll"] = float(np.average([values[f"{part.name}/nll"] for part in parts], weights=weights))
        left_out = zip(self.data.tasks, self.data.split(self.split).left_out.tolist(), strict=True)
        values |= {f"{task.name}/left_out": count for task, count in left_out if count}
        return {f"{self.split}/{key}": value for key, value in values.items()}

    def fit_temperatures(self) -> dict[str, float]:
        """For each task, the divisor of its logits that minimises their negative log-likelihood."""

        def fit(part: Scored) -> float:
            def loss(log_temperature: float) -> float:
                scaled = log_softmax(part.log_probabilities / np.exp(log_temperature), axis=1)
                # The prior keeps a handful of items, all right, from making the model certain.
                return log_temperature**2 - scaled[np.arange(len(scaled)), part.labels].sum()

            return round(float(np.exp(minimize_scalar(loss, bounds=(-3, 3)).x)), 4)

        return {part.name: fit(part) for part in self.parts() if "/" not in part.name}

    def calibrated(self, temperatures: Mapping[str, float]) -> "Predictions":
        return Predictions(
            self.data, self.split, {task: logits / temperatures.get(task, 1) for task, logits in self.logits.items()}
        )

    @staticmethod
    def path(run: Path, split: SplitName) -> Path:
        return run / "predictions" / f"{split}.npz"

    def save(self, run: Path) -> None:
        buffer = io.BytesIO()
        ids = np.array([turn.id[:64].encode() for turn in self.data.split(self.split).turns])
        np.savez(
            buffer,
            allow_pickle=False,
            format=FORMAT,
            ids=ids,
            **{f"logits/{task}": logits for task, logits in self.logits.items()},
        )
        files.write(self.path(run, self.split), buffer.getbuffer())

    @classmethod
    def load(cls, run: Path, data: ConversationData, split: SplitName) -> "Predictions":
        path = cls.path(run, split)
        with np.load(path) as stored:
            files.check_format(int(stored["format"]), FORMAT, path)
            return cls(data, split, {task.name: stored[f"logits/{task.name}"] for task in data.tasks})
