"""The DataModules: one that serves a corpus in batches, and the one that every data set extends to read its own."""

import copy
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pytorch_lightning as pl
import torch

from qmtl import hardware
from qmtl.data.batch import EncodedSplit
from qmtl.data.corpus import Corpus, Source
from qmtl.data.feature_files import FeatureFiles
from qmtl.data.sampling import EvaluationBatches, TrainingBatches, epoch_order
from qmtl.data.schema import SPLITS, Conversation, SplitName, Task, folded
from qmtl.data.split import Split
from qmtl.data.vectors import has_gaps, stream_name
from qmtl.encoders import Encoders
from qmtl.encoders.encode import StreamEncoder
from qmtl.encoders.pinning import pinned
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.models.model import ModelSpec
from qmtl.saving import migrations

if TYPE_CHECKING:
    import datasets

Seen = Collection[tuple[str, np.ndarray]]  # fingerprints of training turns, by benchmark


class CorpusData(pl.LightningDataModule):
    """A corpus, encoded through the cache and served in batches that do not depend on the number of ranks.

    Args:
        epoch_limit: The most steps in an epoch: a count, or a fraction.
        device: Where features are extracted when there is no Trainer to say.
    """

    def __init__(
        self,
        corpus: Corpus | None,
        encoders: Encoders,
        batch_size: int,
        seed: int = 0,
        epoch_limit: int | float | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if corpus is not None:
            self.corpus = corpus
        self.encoders, self.batch_size, self.seed, self.epoch_limit = encoders, batch_size, seed, epoch_limit
        self._device = device
        self.steps_taken = 0  # before this attempt at the run
        self._draws_unlabelled = False

    @cached_property
    def corpus(self) -> Corpus:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else self._device or hardware.default_device()

    @cached_property
    def pinned_encoders(self) -> Encoders:
        return pinned(self.encoders, self.corpus.modalities, self.device)

    @cached_property
    def encoded(self) -> dict[SplitName, EncodedSplit]:
        """All splits at once, so that each encoder is loaded once."""
        corpus, encoder = self.corpus, StreamEncoder(self.pinned_encoders, self.corpus.modalities, self.device)
        splits = encoder.through_cache(list(corpus.splits.values()))
        for modality, present in splits[0].present.items():
            if not present.any():
                (_, path), why = next(item for item in splits[0].skipped.items() if item[0][0] == modality)
                raise corpus.unusable(modality, path, why)
        return dict(zip(corpus.splits, splits, strict=True))

    def scored(self, seen: Seen) -> Corpus:
        """What a model that trained on `seen` is scored on. Whoever made this corpus has decided that already."""
        return self.corpus

    def table(self, name: SplitName) -> datasets.Dataset:
        """A split as a `datasets` table, one row for each turn, in the columns that `custom` reads."""
        return self.corpus.table(name)

    def setup(self, stage: str | None = None) -> None:
        _ = self.encoded

    @cached_property
    def epoch_steps(self) -> int:
        steps, limit = math.ceil(len(self.order(0)) / self.batch_size), self.epoch_limit
        return steps if limit is None else max(1, min(steps, limit if isinstance(limit, int) else int(limit * steps)))

    def train_dataloader(self) -> TrainingBatches:
        train, trainer = self._split("train"), self.trainer
        if trainer is None:
            return TrainingBatches(train, lambda: self.order(0), self.batch_size, range(self.epoch_steps))
        steps = range(max(0, self.steps_taken - trainer.current_epoch * self.epoch_steps), self.epoch_steps)
        layout = trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches
        return TrainingBatches(train, lambda: self.order(trainer.current_epoch), self.batch_size, steps, *layout)

    def val_dataloader(self) -> EvaluationBatches:
        return EvaluationBatches(self._split("val"), *self._layout)

    def test_dataloader(self) -> EvaluationBatches:
        return EvaluationBatches(self._split("test"), *self._layout)

    def predict_dataloader(self) -> EvaluationBatches:
        """The test split or, without one, the validation split."""
        return EvaluationBatches(self._split(list(self.corpus.splits)[-1]), *self._layout, even=False)

    @property
    def _layout(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _split(self, name: SplitName) -> EncodedSplit:
        _ = self.corpus[name]  # it refuses a split that it lacks
        return self.encoded[name]

    def draw_unlabelled(self, wanted: bool) -> None:
        """Whether epochs take in conversations that have no label, from which only a teacher can teach."""
        if wanted != self._draws_unlabelled:
            self._draws_unlabelled = wanted
            for stale in ("_groups", "epoch_steps"):
                vars(self).pop(stale, None)

    def order(self, epoch: int) -> np.ndarray:
        """The training conversations, as that epoch takes them."""
        return epoch_order(self._groups, [source.weight for source in self.corpus.sources.values()], self.seed, epoch)

    @cached_property
    def _groups(self) -> list[np.ndarray]:
        """Each data set's conversations that there is anything to learn from."""
        train = self.corpus["train"]
        useful = (np.add.reduceat(train.labelled, train.offsets[:-1]) > 0) | self._draws_unlabelled
        source = train.source[train.offsets[:-1]]
        return [np.flatnonzero(useful & (source == number)) for number in range(len(self.corpus.sources))]


class ConversationData(CorpusData):
    """A data set. It says which tasks it has and how a split is read, and the rest follows.

    Args:
        batch_size: Conversations in one optimiser step, over all ranks and accumulated batches.
        modalities: Any of text, audio and vision. By default, all that the training data has.
        tasks: Which of the data set's tasks to learn. By default, its usual ones.
        twin: A task to learn twice. What is measured between the copies is a noise floor.
        encoders: The encoder of each modality.
        feature_files: Further modalities, by name: a file of precomputed features under the turns' ids.
    """

    name = "data"
    terms = "See the data's source."  # for the model card
    default_tasks: Sequence[str] | None = None
    has_test = True
    folds = 1  # if more, `fold` is a setting, and a study runs them all
    rules = migrations.FORMAT  # the format whose way of reading labels and carving splits is followed

    def __init__(
        self,
        batch_size: int = 16,
        modalities: list[str] | None = None,
        tasks: list[str] | None = None,
        twin: str | None = None,
        encoders: Encoders | None = None,
        feature_files: dict[str, str] | None = None,
    ) -> None:
        super().__init__(None, encoders or Encoders(), batch_size, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        if batch_size < 1 or modalities == [] or tasks == []:
            raise UserError("data.batch_size must be at least 1, and data.modalities and data.tasks cannot be empty")
        self.twin, self.feature_files = twin and folded(twin), feature_files or {}
        self.wanted_modalities = modalities and [_modality(name) for name in modalities]
        self.wanted_tasks = tasks and [folded(name) for name in tasks]

    # What a data set defines.

    def read(self, split: SplitName) -> list[Conversation]:
        raise NotImplementedError

    def available_tasks(self) -> list[Task]:
        raise NotImplementedError

    @property
    def members(self) -> Mapping[str, ConversationData]:
        """The data sets in this one, by their turns' `source`."""
        return {"": self}

    @property
    def benchmark(self) -> str:
        """Names this division into training and test data. Within one, nothing is left out of the scores."""
        return self.name

    @property
    def split_names(self) -> Sequence[SplitName]:
        return SPLITS if self.has_test else ("train", "val")

    def source(self) -> Source:
        return Source(self.benchmark)

    def source_weights(self) -> list[float]:
        return [1.0]

    def expecting(self, model: ModelSpec) -> Self:
        """The data set as it is read to test this model."""
        return self

    def continuing(self, model: ModelSpec) -> Self:
        """The data set as it is read to train on from this model."""
        return self

    def as_of(self, rules: int) -> Self:
        """The data set as a run that was begun in that format read it."""
        return self if rules == self.rules else self._but(rules=rules)

    # What follows from it.

    @cached_property
    def notes(self) -> list[str]:
        """A reader adds here what it changed, removed or inferred."""
        return []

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
    def attachments(self) -> FeatureFiles:
        return FeatureFiles(self.feature_files)

    def conversations(self, split: SplitName) -> list[Conversation]:
        """A split as it is read, with the features in `feature_files`."""
        return self.attachments.attach(self.read(split), split)

    def wants(self, modality: str) -> bool:
        return not self.wanted_modalities or any(
            modality in (name, stream_name(name)) for name in self.wanted_modalities
        )

    @cached_property
    def corpus(self) -> Corpus:
        return self.read_corpus(self.split_names)

    def read_corpus(self, names: Sequence[SplitName]) -> Corpus:
        """These splits and no others. The first decides the modalities."""
        splits = {name: Split.of(self.conversations(name), self.tasks, list(self.members)) for name in names}
        turns = splits[names[0]].turns
        self.attachments.check(turns)
        found = [name for name in ENCODED if any(getattr(turn, name) for turn in turns)]
        found += dict.fromkeys(name for turn in turns for name in turn.features)
        if absent := [name for name in self.wanted_modalities or () if {name, stream_name(name)}.isdisjoint(found)]:
            raise UserError(f"{self.name}'s {names[0]} split has no {absent[0]}: it has {', '.join(found)}")
        sources = {
            name: replace(member.source(), weight=weight, tasks={task.name: task for task in member.tasks if name})
            for (name, member), weight in zip(self.members.items(), self.source_weights(), strict=True)
        }
        modalities = list(filter(self.wants, found))
        notes = dict.fromkeys(note for data in (*self.members.values(), self) for note in data.notes)
        return Corpus(
            self.name,
            self.terms,
            self.tasks,
            modalities,
            sources,
            splits,
            [*notes, *_gaps(splits.values(), modalities)],
        )

    def scored(self, seen: Seen) -> Corpus:
        return self.corpus.without_seen(seen, migrations.recognise)

    def _but(self, **changes: Any) -> Self:
        """A copy with these attributes, which has read nothing yet."""
        other = copy.copy(self)
        for name in [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]:
            delattr(other, name)
        vars(other).update(changes)
        return other


def _gaps(splits: Iterable[Split], modalities: Collection[str]) -> list[str]:
    features = (item for split in splits for turn in split.turns for item in turn.features.items())
    counts = Counter(name for name, array in features if name in modalities and has_gaps(array))
    return [
        f"{count:,} turns have values of {name} that are not finite, and count as missing"
        for name, count in counts.items()
    ]


def _modality(name: str) -> str:
    return {"image": "vision", "video": "vision"}.get(folded(name), folded(name))
