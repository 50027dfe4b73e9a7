"""A split's predictions beside its gold labels: all that it takes to score them, store them and compare them."""

import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qmtl import files
from qmtl.data.corpus import Corpus
from qmtl.data.schema import SplitName, Task
from qmtl.errors import UserError
from qmtl.saving import migrations
from qmtl.tasks.joint import ByTask

if TYPE_CHECKING:
    import datasets

ABSENT = "absent:"
FEW = 30  # conversations
_COLUMNS = ("ids", "keys", "conversations", "sources", "joint_surprise")
_BY_TASK = {"targets": "labels", "values": "logits", "decisions": "predicted"}  # and their names in the file


@dataclass(frozen=True)
class Scored:
    """The labelled turns of one task, in all the data or in one data set of a joint run."""

    name: str  # "emotion", or "meld/emotion"
    task: Task
    score: str  # the headline one
    rows: np.ndarray
    conversations: np.ndarray
    targets: np.ndarray
    values: np.ndarray
    decisions: np.ndarray

    def scores(self) -> dict[str, float]:
        return self.task.evaluate(self.targets, self.values, self.decisions)

    def absent_classes(self) -> list[str]:
        """Those that no item has, and that the scores therefore do not test."""
        marked = np.count_nonzero(self.task.signals(self.targets), axis=0)
        return [name for name, found in zip(self.task.classes, marked, strict=False) if not found]

    def merit(self, score: float) -> float:
        """The headline score such that higher is better."""
        return -score if self.task.scores[self.score].is_error else score


@dataclass(frozen=True, eq=False)
class Predictions:
    """Arrays with a row for each of the split's turns, in the data's own classes. Only labelled turns are predicted."""

    split: SplitName
    tasks: Sequence[Task]
    headlines: Mapping[str, Mapping[str, str]]  # for each data set, the score that each of its tasks is judged by
    ids: np.ndarray
    keys: np.ndarray  # by which another run's turns are recognised
    conversations: np.ndarray
    sources: np.ndarray
    joint_surprise: np.ndarray  # -log P of a turn's single labels together; NaN unless it has several
    targets: ByTask
    values: ByTask
    decisions: ByTask
    left_out: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, corpus: Corpus, name: SplitName, values: ByTask, decisions: ByTask) -> Predictions:
        split = corpus[name]
        headlines = {
            source: {task.name: own.tasks.get(task.name, task).score for task in split.tasks}
            for source, own in corpus.sources.items()
        }
        columns = split.ids, split.keys, split.conversation, split.source, np.full(len(split.turns), np.nan)
        return cls(name, split.tasks, headlines, *columns, split.targets, values, decisions, split.left_out)

    def only(self, rows: np.ndarray) -> Predictions:
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in _COLUMNS}
        columns |= {name: {task: found[rows] for task, found in getattr(self, name).items()} for name in _BY_TASK}
        return replace(self, **columns)

    @cached_property
    def parts(self) -> list[Scored]:
        return [part for task in self.tasks for part in self._parts(task) if len(part.rows)]

    @property
    def headline_parts(self) -> list[Scored]:
        """Each task once or, in a joint run, once for each data set."""
        return [part for part in self.parts if (part.name == part.task.name) == ("" in self.headlines)]

    def scores(self) -> dict[str, float]:
        """Flat, under the keys of metrics.json. `score` and `nll` are weighted means over the tasks."""
        values = {f"{part.name}/{key}": value for part in self.parts for key, value in part.scores().items()}
        if parts := self.headline_parts:
            weights = np.array([part.task.weight for part in parts]) + 1e-12
            merits = [part.merit(values[f"{part.name}/{part.score}"]) for part in parts]
            values["score"] = float(np.average(merits, weights=weights))
            values["nll"] = float(np.average([values[f"{part.name}/nll"] for part in parts], weights=weights))
        if not np.isnan(self.joint_surprise).all():
            values["joint_nll"] = float(np.nanmean(self.joint_surprise))
        values |= {
            f"{task.name}/left_out": self.left_out[task.name] for task in self.tasks if task.name in self.left_out
        }
        return {f"{self.split}/{key}": value for key, value in values.items()}

    def caveats(self) -> dict[str, float]:
        """What a reader of the scores must know, under keys of metrics.json: few conversations, and absent classes."""
        found: dict[str, float] = {}
        for part in self.headline_parts:
            found |= {f"{self.split}/{part.name}/{ABSENT}{name}": 1.0 for name in part.absent_classes()}
            if (count := len(np.unique(part.conversations))) < FEW:
                found[f"{self.split}/{part.name}/conversations"] = count
        return found

    def table(self) -> datasets.Dataset:
        """A row for each labelled turn. A task's column is what `predict` says of it, and its `gold` label."""
        import datasets

        kept = self.only(np.any([task.known(self.targets[task.name]) for task in self.tasks], axis=0))
        columns: dict[str, Any] = {"id": np.char.decode(kept.ids, errors="ignore"), "conversation": kept.conversations}
        if "" not in self.headlines:
            columns["source"] = np.array(list(self.headlines))[kept.sources]
        for task in self.tasks:
            answers = task.answers(kept.values[task.name], kept.decisions[task.name])
            gold = task.decode(kept.targets[task.name])
            columns[task.name] = [{"gold": label, **answer} for label, answer in zip(gold, answers, strict=True)]
        return datasets.Dataset.from_dict(columns)

    @staticmethod
    def path(run: Path, split: SplitName) -> Path:
        return run / "predictions" / f"{split}.npz"

    def save(self, run: Path) -> None:
        about = {"tasks": list(map(asdict, self.tasks)), "headlines": self.headlines, "left_out": self.left_out}
        arrays = {"format": migrations.FORMAT, "about": json.dumps(about)}
        arrays |= {name: getattr(self, name) for name in _COLUMNS}
        for task in self.tasks:
            arrays |= {f"{stored}/{task.name}": getattr(self, name)[task.name] for name, stored in _BY_TASK.items()}
            arrays[f"classes/{task.name}"] = np.array(task.classes, str)
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)  # type: ignore[arg-type]
        files.write(self.path(run, self.split), buffer.getbuffer())

    @classmethod
    def load(cls, run: Path, split: SplitName, corpus: Callable[[], Corpus]) -> Predictions:
        """The corpus is read only for a file of format 1, which has no labels."""
        path = cls.path(run, split)
        try:
            with np.load(path) as archive:
                stored = dict(archive)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"cannot read {path}: {error}") from error
        migrations.check_format(int(stored["format"]), path)
        if "about" not in stored:
            found = corpus()
            return cls.of(found, split, *migrations.values_and_decisions(stored, found, split))
        about = json.loads(str(stored["about"]))
        tasks = [Task(**task) for task in about.pop("tasks")]
        about |= {name: stored[name] for name in _COLUMNS}
        about |= {name: {task.name: stored[f"{key}/{task.name}"] for task in tasks} for name, key in _BY_TASK.items()}
        return cls(split, tasks, **about)

    def _parts(self, task: Task) -> Iterator[Scored]:
        known = task.known(self.targets[task.name])
        groups = {task.name: (known, task.score)}
        for number, (source, scores) in enumerate(self.headlines.items()):
            if source:
                groups[f"{source}/{task.name}"] = known & (self.sources == number), scores[task.name]
        for name, (chosen, score) in groups.items():
            rows = np.flatnonzero(chosen)
            arrays = (getattr(self, column)[task.name][rows] for column in _BY_TASK)
            yield Scored(name, task, score, rows, self.conversations[rows], *arrays)
