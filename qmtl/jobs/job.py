"""A job: what a RunConfig asks for in one folder, and all that can be found wrong with it before it runs."""

import json
import math
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qmtl import console
from qmtl.config import RunConfig
from qmtl.data.corpus import Corpus
from qmtl.data.schema import SplitName
from qmtl.datamodule import CorpusData
from qmtl.encoders import Encoders
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.jobs.idle import idle_settings
from qmtl.saving import migrations
from qmtl.saving.format import SavedModel
from qmtl.training import launch
from qmtl.training.folder import LIMITS, RunFolder, flatten
from qmtl.training.selection import Validations

_LEAST_TURNS = 8  # labelled ones, in a batch that `least_steps` shrinks
_SAMPLE_STEPS = 2  # a fast_dev_run keeps this many steps' conversations for each step that it takes


class Job:
    """Nothing here writes to the folder. Jobs that share `corpora` read the same data only once."""

    def __init__(self, config: RunConfig, corpora: dict[str, Corpus] | None = None) -> None:
        self.folder = RunFolder(_folder_of(config))
        self.config = config.as_of(self.folder.about().get("begun_in_format", config.begun_in))
        self.reader, self._encoders, self.module, self.trainer_options, self.best, self.wandb = self.config.build()
        self.scoring_only, self._corpora = config.scoring_only, {} if corpora is None else corpora
        self.asked = self.config.settings
        if self.asked["seed_everything"] < 0:
            raise UserError("seed_everything must be 0 or more")
        if self.reader.encoders != Encoders():
            raise UserError(
                "a run's encoders are a section of their own: pass encoders=... beside the data, not inside it"
            )
        if steps := int(self.trainer_options["fast_dev_run"]):
            self.trainer_options |= {"max_steps": steps, "max_epochs": -1, "logger": False, "val_check_interval": None}
            self.wandb = replace(self.wandb, project=None)

    @property
    def out(self) -> Path:
        return self.folder.path

    @cached_property
    def origin(self) -> RunFolder | None:
        """The run that this one extends."""
        return RunFolder(Path(self.asked["extend"])) if self.asked["extend"] else None

    @cached_property
    def tested(self) -> SavedModel | None:
        """The model to score, if that is all the job does."""
        if not self.scoring_only or (model := self.module.parent) is None:
            return None
        weights = self.module.task_weights
        if unknown := weights.keys() - {task.name for task in model.spec.tasks}:
            raise UserError(f"model.task_weights names {', '.join(unknown)}, which the model does not predict")
        tasks = [replace(task, weight=weights.get(task.name, task.weight)) for task in model.spec.tasks]
        return replace(model, spec=replace(model.spec, tasks=tasks, encoders=self._encoders))

    @cached_property
    def models(self) -> dict[str, SavedModel]:
        """By the setting that names each. Whatever they trained on is left out of the scores."""
        named = {"init": self.module.parent}
        for place, teacher in enumerate(() if self.scoring_only else self.module.teachers):
            named[f"teacher number {place + 1}" if place else "teacher"] = teacher
        named["leave_out"] = SavedModel.read(self.asked["leave_out"]) if self.asked["leave_out"] else None
        return {name: model for name, model in named.items() if model}

    @cached_property
    def corpus(self) -> Corpus:
        reader = self.reader.as_of(self.asked["data_rules"])
        if self.tested:
            reader = reader.expecting(self.tested.spec)
            if migrations.carved_its_table(self.tested.seen, lambda: reader.as_of(1).benchmark):
                reader = reader.as_of(1)
            corpus = reader.read_corpus(["test"])
            corpus = corpus.for_model(self.tested.spec.tasks, self.tested.spec.widths)
        else:
            parent = self.module.parent
            reader = reader.continuing(parent.spec) if parent else reader
            names: list[SplitName] = (
                ["train", "val", "test"] if self.asked["test"] and reader.has_test else ["train", "val"]
            )
            if (
                key := json.dumps([self.asked["data"], reader.rules, names, parent and parent.checksum])
            ) not in self._corpora:
                self._corpora[key] = reader.read_corpus(names)
            corpus = self._corpora[key]
        if not self.asked["keep_seen"]:
            seen = [pair for model in self.models.values() for pair in model.seen.items()]
            corpus = corpus.without_seen(seen, migrations.recognise)
        steps = int(self.trainer_options["fast_dev_run"])
        return corpus.sample(_SAMPLE_STEPS * steps * reader.batch_size) if steps else corpus

    @cached_property
    def data(self) -> CorpusData:
        options, seed = self.trainer_options, self.asked["seed_everything"]
        encoders = _as_begun(self._encoders, self.folder if self.folder.has_progress() else None)
        limit, device = options["limit_train_batches"], launch.planned_device(options)
        data = CorpusData(self.corpus, encoders, self._batch_size, seed, limit, device)
        data.draw_unlabelled(self.module.teach_unlabelled)
        return data

    @property
    def _batch_size(self) -> int:
        if self.scoring_only or (steps := self.asked["least_steps"]) < 1:
            return self.reader.batch_size
        train = self.corpus["train"]
        smallest = math.ceil(_LEAST_TURNS * len(train) / train.labelled.sum())
        return min(self.reader.batch_size, max(smallest, len(train) // steps))

    @cached_property
    def validations(self) -> Validations:
        options = self.trainer_options
        return Validations(options["val_check_interval"], self.data.epoch_steps, options["max_steps"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What config.yaml holds: all that was asked for, with the encoders pinned."""
        settings = {name: value for name, value in self.asked.items() if name != "out"}
        return settings | {"encoders": asdict(self.data.pinned_encoders)}

    @cached_property
    def identities(self) -> dict[str, str]:
        """The content of all that the result depends on, apart from the settings."""
        checksums = {name: model.checksum for name, model in self.models.items()}
        return {"data": self.corpus.digest(), "naming": self.corpus.naming_digest(), **checksums}

    def check(self) -> None:
        self.check_inputs()
        self.folder.check(self.settings, self.identities)

    def check_inputs(self) -> None:
        """Read the data and fetch the encoders, and find all that can be found wrong without heavy work."""
        options = self.trainer_options
        launch.check_options(options)
        self._encoders.check()
        _ = self.models  # before the data, which may take a download
        if self.tested:
            self._check_scoring()
        else:
            if self.module.schedule == "linear" and max(options["max_epochs"] or -1, options["max_steps"]) < 1:
                raise UserError("model.schedule linear needs trainer.max_epochs or trainer.max_steps")
            self.module.check(self.corpus, self._encoders)
            self.best.check(self.corpus)
            _ = self.validations
        self.corpus.check_media()
        if idle := idle_settings(dict(self.config.overrides), self.asked, self.corpus, self.module, self.scoring_only):
            console.say(f"No effect on this {'test' if self.scoring_only else 'run'}: {', '.join(idle)}")
        _ = self.settings
        if self.origin:
            self._check_extension(self.origin)

    def _check_scoring(self) -> None:
        assert self.module.parent is not None
        stored, asked = (
            flatten({"encoders": asdict(one)}) for one in (self.module.parent.spec.encoders, self._encoders)
        )
        if changed := [key for key in asked if asked[key] != stored[key] and not key.endswith((".name", ".precision"))]:
            raise UserError(f"{changed[0]} is {stored[changed[0]]!r} in the model, and cannot change when it is tested")

    def _check_extension(self, origin: RunFolder) -> None:
        def changes(limits_may_rise: bool) -> list[str]:
            found = origin.changes(self.settings, limits_may_rise)
            return [change for change in found if not change.startswith("extend ")]

        if origin.path.resolve() == self.out.resolve() or not any(origin.path.glob("checkpoints/step-*.ckpt")):
            raise UserError(f"--extend needs the checkpoints of {origin.path}, and another folder as --out")
        if others := changes(limits_may_rise=True):
            raise UserError(f"--extend keeps a run's settings, but {others[0]}. `qmtl finetune` takes new ones")
        if not changes(limits_may_rise=False):
            raise UserError(f"--extend needs a higher limit: raise {', '.join(LIMITS[:-1])} or {LIMITS[-1]}")
        origin.check_identities(self.identities)


def _folder_of(config: RunConfig) -> Path:
    if config.settings["trainer"]["fast_dev_run"] and console.rank() == 0:
        return Path(tempfile.mkdtemp(prefix="qmtl-fast-dev-run-"))
    names = [Path(name).stem for name in config.recipes] or ["run"]
    return Path(config.settings["out"] or f"runs/{'-'.join(names)}-{launch.job_stamp()}").expanduser()


def _as_begun(encoders: Encoders, folder: RunFolder | None) -> Encoders:
    """With whatever was left open settled as the run's first attempt settled it, perhaps on another kind of node."""
    if folder is None:
        return encoders
    stored: Mapping[str, Any] = folder.settings()["encoders"]
    settled = {}
    for name in ENCODED:
        encoder, old = getattr(encoders, name), stored[name]
        if Path(encoder.name).name == Path(old["name"]).name:
            precision = old["precision"] if encoder.precision == "auto" else encoder.precision
            settled[name] = replace(encoder, revision=encoder.revision or old["revision"], precision=precision)
    return replace(encoders, **settled)
