"""The DataModule that every data set extends. A data set only says how it is read."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pytorch_lightning as pl
import xxhash

from qmtl import hardware
from qmtl.data import overlap
from qmtl.data.batch import NO_LABEL
from qmtl.data.sampling import EvaluationBatches, TrainingBatches, epoch_order
from qmtl.data.schema import SPLITS, Conversation, SplitName, Task, class_key, fold
from qmtl.data.split import Split
from qmtl.encoders import Encoders
from qmtl.encoders.encode import SplitEncoder
from qmtl.encoders.hashing import file_hashes, text_hashes
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError

if TYPE_CHECKING:
    import datasets

_STAGES: dict[str | None, tuple[SplitName, ...]] = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}


class ConversationData(pl.LightningDataModule):
    """Conversations, encoded through the cache and served in batches that do not depend on the number of ranks.

    Args:
        batch_size: Conversations in one optimiser step, over all ranks and accumulated batches.
        modalities: Any of text, audio and vision. By default, all that the training data has.
        tasks: Which of the data set's tasks to learn. By default, its usual ones.
        twin: A task to learn twice. What is measured between the twins is a noise floor.
        encoders: The encoder of each modality.
    """

    name = "data"
    terms = "See the data's source."  # for the model card
    default_tasks: Sequence[str] | None = None
    has_test = True
    folds = 1  # if more, `fold` is a setting, and a study runs them all

    def __init__(
        self,
        batch_size: int = 16,
        modalities: list[str] | None = None,
        tasks: list[str] | None = None,
        twin: str | None = None,
        encoders: Encoders | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1 or modalities == [] or tasks == []:
            raise UserError("data.batch_size must be at least 1, and data.modalities and data.tasks cannot be empty")
        self.batch_size, self.twin = batch_size, twin
        self.wanted_modalities = modalities and [_modality(name) for name in modalities]
        self.wanted_tasks = tasks and [fold(name) for name in tasks]
        self.encoders = encoders or Encoders()
        self.splits: dict[SplitName, Split] = {}
        self.notes: list[str] = []  # what reading changed or removed
        self.seed = 0
        self.max_epoch_steps: int | float | None = None  # a count, or a fraction
        self.resumed_at = (0, 0)  # the epoch, and its steps already taken
        self.already_seen: list[tuple[str, np.ndarray]] = []  # (benchmark, fingerprints) to leave out of the scores
        self._leading: SplitName = "train"  # the split that decides the modalities
        self._encoded: set[SplitName] = set()

    # What a data set defines.

    def read(self, split: SplitName) -> list[Conversation]:
        raise NotImplementedError

    def available_tasks(self) -> list[Task]:
        raise NotImplementedError

    @property
    def members(self) -> Mapping[str, "ConversationData"]:
        """The data sets in this one, by their turns' `source`."""
        return {"": self}

    @property
    def benchmark(self) -> str:
        """Names this division into training and test data. Within one, nothing is left out of the scores."""
        return self.name

    def source_weights(self) -> list[float]:
        return [1.0]

    # What follows from it.

    @cached_property
    def tasks(self) -> list[Task]:
        available = {task.name: task for task in self.available_tasks()}
        wanted = self.wanted_tasks or [name for name in self.default_tasks or available if name in available]
        if unknown := [name for name in wanted if name not in available]:
            raise UserError(f"{self.name} has no task {unknown[0]!r}: it has {', '.join(available)}")
        tasks = [available[name] for name in dict.fromkeys(wanted)]
        if self.twin is not None:
            if self.twin not in wanted:
                raise UserError(f"data.twin is {self.twin!r}, which is not among the tasks: {', '.join(wanted)}")
            tasks.append(replace(available[self.twin], name=f"{self.twin}_twin", twin_of=self.twin))
        return tasks

    @cached_property
    def modalities(self) -> list[str]:
        turns = self.split(self._leading).turns
        found = [name for name in ENCODED if any(getattr(turn, name) for turn in turns)]
        found += dict.fromkeys(name for turn in turns for name in turn.features)
        if absent := [name for name in self.wanted_modalities or () if name not in found]:
            raise UserError(f"{self.name}'s {self._leading} split has no {absent[0]}: it has {', '.join(found)}")
        return [name for name in found if name in (self.wanted_modalities or found)]

    def split(self, name: SplitName) -> Split:
        """A split, read on first use. It has features only after `setup`."""
        if name not in self.splits:
            split = Split(self.read(name), self.tasks, list(self.members))
            if name != "train":
                self._leave_out_seen(split)
            if not (split.labels != NO_LABEL).any():
                cause = "the model was trained on all of them" if split.left_out.any() else "it is empty or unlabelled"
                raise UserError(f"{self.name}'s {name} split has no labelled turn to use: {cause}")
            self.splits[name] = split
        return self.splits[name]

    def table(self, name: SplitName) -> "datasets.Dataset":
        """A split as a `datasets` table, one row for each turn, in the columns that `custom` reads."""
        import datasets

        split = self.split(name)
        columns: dict[str, Any] = {"conversation": np.arange(len(split)).repeat(split.lengths)}
        columns |= {name: [getattr(turn, name) for turn in split.turns] for name in ("id", "speaker", "text", "audio")}
        columns["image"] = [turn.vision for turn in split.turns]
        columns |= {task.name: [turn.labels.get(task.name) for turn in split.turns] for task in self.tasks}
        return datasets.Dataset.from_dict(columns)

    def conform(self, tasks: Sequence[Task], modalities: Sequence[str]) -> None:
        """Narrow the data to what a trained model reads and predicts, in order to test it."""
        known = {task.name: set(map(class_key, task.classes)) for task in tasks}
        if not (shared := [task for task in self.tasks if task.name in known]):
            raise UserError(f"the model predicts {', '.join(known)}, and {self.name} is labelled with none of them")
        for task in shared:
            if unknown := [name for name in task.classes if class_key(name) not in known[task.name]]:
                self.notes.append(
                    f"The model has no {task.name} class {', '.join(unknown)}: such items count as errors"
                )
            if extra := sorted(known[task.name] - set(map(class_key, task.classes))):
                self.notes.append(
                    f"The data has no {task.name} class {', '.join(extra)}: the model chooses among the rest"
                )
        self.tasks, self._leading = shared, "test"
        self.modalities = [name for name in self.modalities if name in modalities]
        if not self.modalities:
            raise UserError(f"the model reads {', '.join(modalities)}, and {self.name}'s test data has none of them")

    def setup(self, stage: str | None = None) -> None:
        """Encode the stage's splits, and any other that has been read, so that each encoder is loaded once."""
        wanted = {*_STAGES.get(stage, SPLITS if self.has_test else ("train", "val")), *self.splits}
        names = [name for name in SPLITS if name in wanted - self._encoded]
        if not names:
            return
        splits = [self.split(name) for name in names]
        on_cpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cpu"
        device = hardware.CPU if on_cpu else hardware.default_device()
        SplitEncoder(self.encoders, self.modalities, device).through_cache(splits)
        self._encoded.update(names)
        for split in splits if self.trainer else ():
            split.keep_on(device)
        if self._leading in names:
            leading = self.split(self._leading)
            for modality, present in leading.present().items():
                if not present.any():
                    (_, path), why = next(item for item in leading.skipped.items() if item[0][0] == modality)
                    raise self._unusable(modality, path, why)

    def fingerprints(self) -> dict[str, np.ndarray]:
        turns = self.split("train").turns
        return {
            member.benchmark: overlap.fingerprints(turn for turn in turns if turn.source == source)
            for source, member in self.members.items()
        }

    def digest(self, names: Sequence[SplitName] = SPLITS) -> str:
        """Changes with anything in the splits that have been read: texts, speakers, labels, media files or vectors."""
        digest = xxhash.xxh3_64()
        for split in (self.splits[name] for name in names if name in self.splits):
            lines = text_hashes([f"{turn.speaker}:{turn.text}" for turn in split.turns])
            for column in (split.labels, split.offsets, lines):
                digest.update(column.tobytes())
            for modality in self.modalities:
                if modality in ("audio", "vision"):
                    digest.update(file_hashes([getattr(turn, modality) or "" for turn in split.turns]).tobytes())
                elif modality != "text":
                    for turn in split.turns:
                        digest.update(turn.features[modality].tobytes() if modality in turn.features else b"-")
        return digest.hexdigest()

    def check_media(self) -> None:
        """Refuse a modality none of whose files exists, without reading any."""
        for modality in {"audio", "vision"} & set(self.modalities):
            paths = [path for turn in self.split(self._leading).turns if (path := getattr(turn, modality))]
            if not any(map(os.path.exists, paths)):
                raise self._unusable(modality, paths[0], "missing")

    def _unusable(self, modality: str, path: str, why: str) -> UserError:
        return UserError(
            f"no usable {modality} file in {self.name}'s {self._leading} split ({path}: {why}). "
            "Mend the paths, or narrow --data.modalities"
        )

    def train_dataloader(self) -> TrainingBatches:
        split, trainer = self.split("train"), self.trainer
        labelled = np.add.reduceat((split.labels != NO_LABEL).any(1), split.offsets[:-1]) > 0
        groups = [
            np.flatnonzero(labelled & (split.source[split.offsets[:-1]] == number))
            for number in range(len(self.members))
        ]

        def order() -> np.ndarray:
            return epoch_order(groups, self.source_weights(), self.seed, trainer.current_epoch if trainer else 0)

        steps = math.ceil(len(order()) / self.batch_size)
        if (limit := self.max_epoch_steps) is not None:
            steps = max(1, min(steps, limit if isinstance(limit, int) else int(limit * steps)))
        self.epoch_steps = steps
        if trainer is None:
            return TrainingBatches(split, order, self.batch_size, range(steps))
        taken = self.resumed_at[1] if trainer.current_epoch == self.resumed_at[0] else 0
        layout = trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches
        return TrainingBatches(split, order, self.batch_size, range(taken, steps), *layout)

    def val_dataloader(self) -> EvaluationBatches:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> EvaluationBatches:
        return self._evaluation_batches("test")

    def _evaluation_batches(self, name: SplitName) -> EvaluationBatches:
        layout = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return EvaluationBatches(self.split(name), *layout)

    def _leave_out_seen(self, split: Split) -> None:
        for number, member in enumerate(self.members.values()):
            if known := [hashes for benchmark, hashes in self.already_seen if benchmark != member.benchmark]:
                rows = overlap.seen(split.turns, np.concatenate(known)) & (split.source == number)
                split.left_out += (split.labels[rows] != NO_LABEL).sum(0)
                split.labels[rows] = NO_LABEL


def _modality(name: str) -> str:
    return {"image": "vision", "video": "vision"}.get(fold(name), fold(name))
