"""The Python interface. Each function imports what it needs when it is called, so that `import qmtl` stays quick.

Recipes are given by position, and settings by section, under the names that the flags have:

    qmtl.fit("meld", "qmnn", data={"root": "data/meld"}, trainer={"max_epochs": 3}, out="runs/qmnn")
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qmtl import files
from qmtl.errors import UserError
from qmtl.hosting import interruptibly, tidily

if TYPE_CHECKING:
    from qmtl.config import RunConfig
    from qmtl.data.schema import SplitName
    from qmtl.inference.base import BasePredictor
    from qmtl.run import Run
    from qmtl.studies.comparison import Comparison
    from qmtl.studies.results import Results

Place = str | os.PathLike[str]
_SECTIONS = ("data", "encoders", "model", "trainer", "early_stopping", "wandb")


def fit(*recipes: Place, **settings: Any) -> Run:
    """Train a model. If `out` holds this run unfinished it is resumed, and if finished it is returned as it is.

    Args:
        recipes: Shipped names or YAML files, applied in order.
        settings: `out`, `seed_everything`, `test`, `extend` and the like, and a dict for each of the sections `data`,
            `encoders`, `model`, `trainer`, `early_stopping` and `wandb`. In `data`, a table may be a path, a DataFrame,
            a `datasets.Dataset` or a list of dicts, and `train` may be a `DatasetDict`.

    Raises:
        UserError: For anything that the caller can mend.
    """
    with tidily(), interruptibly():
        return execute(_config(recipes, settings))


def finetune(start: Place, /, *recipes: Place, **settings: Any) -> Run:
    """Train on from a saved model, with its network and encoders and a schedule that suits them.

    Args:
        start: A released model's name, a model or run folder, or a Hugging Face repository.
        recipes: As for `fit`.
        settings: As for `fit`.
    """
    with tidily(), interruptibly():
        return execute(_config(recipes, settings, start))


def test(saved: Place, /, *recipes: Place, **settings: Any) -> Run:
    """Score a saved model on a test split, leaving out whatever it trained on. The arguments are `finetune`'s."""
    with tidily(), interruptibly():
        return execute(_config(recipes, settings, saved, scoring_only=True))


test.__test__ = False  # type: ignore[attr-defined]  # so that pytest does not take it for one of its own


def study(
    *recipes: Place,
    seeds: int = 3,
    compare: Sequence[Place] = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    baselines: Sequence[str] | None = None,
    finetune: Place | None = None,
    incompatibility: bool = False,
    dims: Sequence[int] = (4, 16, 64),
    **settings: Any,
) -> Results | None:
    """Run models over seeds and folds, beside baselines. The same call resumes a study.

    Args:
        recipes: As for `fit`.
        seeds: How many, counting from `seed_everything`.
        compare: Recipes, each of which is added to the others as a further model.
        grid: Values to choose among on validation data, by dotted name, as in `{"model.learning_rate": [0.01, 0.03]}`.
        baselines: Which to score. By default: majority, speaker, tfidf and probe.
        finetune: A model whose fine-tuning is compared with training its architecture from scratch.
        incompatibility: Test whether separate bases help held-out likelihood.
        dims: The state dimensions for that test.
        settings: As for `fit`.

    Returns:
        The results, or None in a task of a job array that is not the last to finish.
    """
    with tidily(), interruptibly():
        from qmtl.studies.planning import plan
        from qmtl.studies.results import conclude

        config, others = _config(recipes, settings, finetune), [os.fspath(recipe) for recipe in compare]
        return conclude(plan(config, seeds, others, grid or {}, baselines, dims if incompatibility else None))


def compare(*runs: Place, split: SplitName | None = None) -> Comparison:
    """The first run's scores minus each other's, with 95% intervals, on the items that they all share.

    Args:
        runs: Two or more finished runs.
        split: By default `test`, if every run has it, and otherwise `val`.
    """
    from qmtl.run import Run
    from qmtl.studies.comparison import Comparison

    return Comparison.of([Run(os.fspath(run)) for run in runs], split)


def load(
    model: Place,
    device: str | None = None,
    encoders: Mapping[str, Place] | None = None,
    transcriber: Place | None = None,
) -> BasePredictor:
    """A saved model, ready to predict.

    Args:
        model: A released model's name, a model or run folder, a Hugging Face repository, or an export.
        device: cpu or cuda. By default, a GPU if there is one.
        encoders: By modality, where the folder of a local encoder is now.
        transcriber: The Whisper model for clips without text, or `none`. By default, openai/whisper-base.
    """
    predictor = _predictor(model, device, encoders)
    if transcriber:
        predictor.transcriber = os.fspath(transcriber)
    return predictor


def _predictor(model: Place, device: str | None, encoders: Mapping[str, Place] | None) -> BasePredictor:
    if (manifest := Path(model, files.EXPORT).expanduser()).is_file():
        from qmtl.inference.exported import ExportedPredictor

        if device not in (None, "cpu") or encoders:
            raise UserError(f"{manifest.parent} is an export, which runs on the CPU and holds its own encoder")
        return ExportedPredictor(manifest)
    from qmtl.inference.predictor import Predictor

    return Predictor(os.fspath(model), device, {name: os.fspath(place) for name, place in (encoders or {}).items()})


def execute(config: RunConfig) -> Run:
    """What `fit`, `finetune` and `test` all come to, from Python and from the command line."""
    from qmtl.jobs.attempt import run_job
    from qmtl.jobs.job import Job
    from qmtl.run import Run

    run_job(job := Job(config))
    return Run(job.out)


def _config(
    recipes: Sequence[Place], settings: Mapping[str, Any], start: Place | None = None, scoring_only: bool = False
) -> RunConfig:
    from qmtl.config import RunConfig

    names = tuple(os.fspath(recipe) for recipe in recipes)
    return RunConfig(names, tuple(_dotted(settings)), os.fspath(start) if start else None, scoring_only)


def _dotted(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, given in settings.items():
        if section in _SECTIONS and isinstance(given, Mapping):
            # The class comes first, since it decides which settings there are.
            for name in sorted(given, key=lambda name: name != "class_path"):
                yield f"{section}.{'val' if name == 'validation' else name}", given[name]
        elif section == "data" and isinstance(given, Sized) and not isinstance(given, str):
            yield "data.train", given
        else:
            yield "model.class_path" if section == "model" else section, given
