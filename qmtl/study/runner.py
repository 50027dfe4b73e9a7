"""Running a study: arms x folds x seeds, with settings chosen on validation data. Processes may share it."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout

from qmtl import console
from qmtl.data.schema import SplitName
from qmtl.datamodule import ConversationData, summary
from qmtl.errors import UserError
from qmtl.scoring import baselines
from qmtl.scoring.predictions import Predictions
from qmtl.training.attempt import run_job
from qmtl.training.job import Job
from qmtl.training.run_folder import RunFolder, flatten

Fold = int | None


@dataclass
class Arm:
    """One of the models that a study compares: what it adds to the study's own arguments."""

    name: str
    arguments: list[str] = field(default_factory=list)


@dataclass
class Study:
    make_job: Callable[[list[str]], Job]  # from further arguments
    arms: list[Arm]  # the others are compared with the first
    seeds: Sequence[int]
    folds: Sequence[Fold]
    grid: dict[str, list[str]]
    baselines: Sequence[str]
    out: Path
    dims: Sequence[int] = ()  # if it is a test of incompatibility

    def __post_init__(self) -> None:
        self._data: dict[tuple[str, Fold], ConversationData] = {}
        self._choices: dict[tuple[str, Fold], list[str]] = {}

    @cached_property
    def points(self) -> list[list[str]]:
        """Each of the grid's combinations, as flags."""
        return [
            [f"--{key}={value}" for key, value in zip(self.grid, values, strict=True)]
            for values in product(*self.grid.values())
        ]

    @cached_property
    def not_applicable(self) -> dict[str, str]:
        """The arms that change nothing for this data, and which of their settings are idle."""
        first = self._job(self.arms[0], self.folds[0])
        data = self.data(self.arms[0], self.folds[0])
        idle = first.module.network.idle_settings(data.modalities, int(data.split("train").lengths.max()))
        idle |= {"single_task", "shared_basis"} if len(data.tasks) == 1 else set()
        found, settings = {}, flatten(first.config)
        for arm in self.arms[1:]:
            own = flatten(self._job(arm, self.folds[0]).config)
            changed = {
                key.removeprefix("model.network.")
                for key in own.keys() | settings.keys()
                if own.get(key) != settings.get(key)
            }
            if changed and changed <= idle:
                found[arm.name] = ", ".join(sorted(changed))
        return found

    @property
    def active_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.name not in self.not_applicable]

    @property
    def runs(self) -> list[tuple[Arm, Fold, int]]:
        return list(product(self.active_arms, self.folds, self.seeds))

    def check(self) -> None:
        """Find any arm's or grid point's mistake before the first run starts."""
        if len({_slug(arm.name) for arm in self.arms}) < len(self.arms):
            raise UserError(f"two of the study's models have one name: {', '.join(arm.name for arm in self.arms)}")
        first, fold = self.arms[0], self.folds[0]
        for point in self.points:
            jobs = {arm.name: self._job(arm, fold, *point) for arm in self.active_arms}
            for name, job in jobs.items():
                job.check_inputs()
                if name != first.name and job.config == jobs[first.name].config:
                    raise UserError(f"{name} has the same settings as {first.name}: does a flag or --grid override it?")
                if _scored_items(job) != _scored_items(jobs[first.name]):
                    raise UserError(f"{name} is scored on other items than {first.name}: give it a study of its own")

    def run(self) -> bool:
        """Do this process's share: all that is left or, in a job array, its own runs. Returns whether all are done."""
        self.check()
        runs = self.runs
        if os.environ.get("QMTL_BATCH_JOB") and "SLURM_ARRAY_TASK_ID" in os.environ:
            index = int(os.environ["SLURM_ARRAY_TASK_ID"]) - int(os.environ["SLURM_ARRAY_TASK_MIN"])
            runs = runs[index :: int(os.environ["SLURM_ARRAY_TASK_COUNT"])]
        data = self.data(self.arms[0], self.folds[0])
        data.setup("fit")
        summary.describe_coverage(data, list(data.splits))
        for arm, fold, seed in runs:
            self._finish(
                {self.folder(arm, fold, seed): (arm, fold, [*self.chosen(arm, fold), f"--seed_everything={seed}"])}
            )
        return all(RunFolder(self.folder(*run)).metrics() for run in self.runs)

    def chosen(self, arm: Arm, fold: Fold) -> list[str]:
        """The grid's best point. Each fold chooses its own: one's validation items are another's test items."""
        if len(self.points) == 1:
            return self.points[0]
        flags = ["--test=false", "--report=false", f"--seed_everything={self.seeds[0]}"]
        trials = {
            self._folder(arm, fold, f"grid{index}"): (arm, fold, point + flags)
            for index, point in enumerate(self.points)
        }
        if not (decided := self._choices.get((arm.name, fold))):
            self._finish(trials)
            best = self._job(arm, fold).best
            merits = [best.merit_of(RunFolder(folder).metrics() or {}) for folder in trials]
            decided = self._choices[arm.name, fold] = self.points[merits.index(max(merits))]
        return decided

    def data(self, arm: Arm, fold: Fold) -> ConversationData:
        if (arm.name, fold) not in self._data:
            job = self._job(arm, fold, *self.points[0])
            job.check_inputs()
            self._data[arm.name, fold] = job.data
        return self._data[arm.name, fold]

    def folder(self, arm: Arm, fold: Fold, seed: int) -> Path:
        return self._folder(arm, fold, f"seed{seed}")

    @property
    def split(self) -> SplitName:
        return "test" if "test" in self.data(self.arms[0], self.folds[0]).splits else "val"

    def predictions(self, arm: Arm) -> list[list[Predictions]]:
        """By fold, then by seed."""
        return [
            [Predictions.load(self.folder(arm, fold, seed), self.data(arm, fold), self.split) for seed in self.seeds]
            for fold in self.folds
        ]

    def baseline_predictions(self, name: str) -> list[list[Predictions]]:
        found = []
        for fold in self.folds:
            data = self.data(self.arms[0], fold)
            folder = self._folder(Arm(name), fold, f"baseline-{data.digest()}")
            if not Predictions.path(folder, self.split).exists():
                data.setup("fit")
                baselines.predict(name, data, {"val", self.split})[self.split].save(folder)
            found.append([Predictions.load(folder, data, self.split)])
        return found

    def epoch_seconds(self, arm: Arm) -> list[float]:
        timings = (self.folder(arm, fold, seed) / "timing.json" for fold, seed in product(self.folds, self.seeds))
        return [seconds for path in timings for seconds in json.loads(path.read_bytes())["epoch_seconds"]]

    def _folder(self, arm: Arm, fold: Fold, leaf: str) -> Path:
        return self.out / "runs" / "-".join([_slug(arm.name), *([] if fold is None else [f"fold{fold}"]), leaf])

    def _job(self, arm: Arm, fold: Fold, *flags: str) -> Job:
        return self.make_job([*flags, *arm.arguments, *([] if fold is None else [f"--data.fold={fold}"])])

    def _finish(self, runs: dict[Path, tuple[Arm, Fold, list[str]]]) -> None:
        """See these runs finished, by this process or by whichever holds them."""
        waiting = dict(runs)
        while waiting:
            for folder, (arm, fold, flags) in list(waiting.items()):
                try:
                    with FileLock(self.out / "locks" / folder.name, timeout=0):
                        done_before = RunFolder(folder).metrics() is not None
                        with console.quiet():
                            metrics = run_job(self._job(arm, fold, *flags, f"--out={folder}"))
                except Timeout:
                    continue
                console.say(
                    f"{folder.name}: val/score {metrics['val/score']:.3f}" + " (already finished)" * done_before
                )
                del waiting[folder]
            if waiting:
                time.sleep(1)


def _scored_items(job: Job) -> list[tuple[str, str]]:
    return [(turn.id, turn.text) for turn in job.data.split(job.splits[-1]).turns]


def _slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).strip("-")
