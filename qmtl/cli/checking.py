"""What `qmtl submit` finds out about a command before it queues it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qmtl import console, files
from qmtl.errors import UserError
from qmtl.hosting import tidily
from qmtl.names import listed

if TYPE_CHECKING:
    from qmtl.config import RunConfig
    from qmtl.jobs.job import Job

_MODELS = ("init", "extend", "leave_out", "model.teacher")


def checked(command: list[str], nodes: int, tasks: int, *, waits: bool) -> tuple[Path | None, int]:
    """The folder that the command writes, and the size of its array. A job that `waits` may lack its inputs."""
    name, *arguments = command
    if name in ("study", "sweep", "predict") and nodes * tasks > 1:
        raise UserError(f"each job of `{name}` is one task: leave out --nodes, and ask for one GPU at most")
    if name == "predict":
        from qmtl.cli.predict import check_predict, parse_predict

        options = parse_predict(arguments)
        if not (waits and _awaited([options.model], [options.file])):
            check_predict(arguments)
        return None, 0
    with tidily():
        from qmtl.cli import study, sweep, training

        if name == "study":
            config, seeds = study.parse_shared(arguments)
            if waits and _awaits(config):  # its tasks share the runs, however many those turn out to be
                return _checked_settings(config, nodes, tasks).out, seeds
            planned = study.parse_study(arguments)
            planned.check()
            return planned.out, len(planned.runs)
        if name == "sweep":
            trials = sweep.parse_sweep(arguments)
            _checked_job(trials.config, nodes, tasks, waits)
            return trials.out, trials.count
        config = training.parse_config(name, [word for word in arguments if word != "--download-only"])
        job = _checked_job(config, nodes, tasks, waits)
        return None if name == "prepare" else job.out, 0


def _checked_job(config: RunConfig, nodes: int, tasks: int, waits: bool) -> Job:
    from qmtl.jobs.job import Job
    from qmtl.training.launch import check_layout

    if waits and _awaits(config):
        return _checked_settings(config, nodes, tasks)
    job = Job(config)
    check_layout(job.trainer_options, nodes, tasks)
    job.check()
    return job


def _checked_settings(config: RunConfig, nodes: int, tasks: int) -> Job:
    """Only what needs no model and no data. Those that a model or a run would bring get stand-ins."""
    from qmtl.jobs.job import Job
    from qmtl.training.launch import check_layout, check_options

    unknown = (*_MODELS, *["model.network."] * bool(config.start), *["model.network.", "data."] * _extends(config))
    overrides = tuple((key, value) for key, value in config.overrides if not key.startswith(unknown))
    recipes = ("demo",) * _extends(config) + config.recipes
    job = Job(replace(config, recipes=recipes, overrides=(*overrides, ("model.teacher", None)), start=None))
    check_options(job.trainer_options)
    check_layout(job.trainer_options, nodes, tasks)
    return job


def _extends(config: RunConfig) -> bool:
    return bool(config.stated.get("extend"))


def _awaits(config: RunConfig) -> bool:
    from qmtl.parsing import DATA_PATHS, parser

    stated = config.stated
    # A flag's list or null is still text. The other settings cannot be parsed until their models exist.
    flags = {key: stated[key] for key in _MODELS if isinstance(stated.get(key), str)}
    parsed = parser().parse_args([f"--{key}={text}" for key, text in flags.items()])
    models = [name for key in _MODELS for name in listed(parsed[key] if key in flags else stated.get(key))]
    return _awaited([config.start, *models], (stated.get(f"data.{name}") for name in DATA_PATHS))


def _awaited(models: Iterable[str | None], paths: Iterable[str | None]) -> bool:
    """Whether an earlier job has yet to produce any of these."""
    absent = [str(path) for path in paths if path and not Path(str(path)).expanduser().exists()]
    for model in filter(None, models):
        whole = any(Path(model, name).expanduser().exists() for name in ("metrics.json", "config.json"))
        if not whole and model not in files.released():
            absent.append(model)
    if absent:
        console.say(f"Not there yet, and so checked when the job starts: {', '.join(absent)}")
    return bool(absent)
