"""`qmtl fit`, `finetune`, `test` and `prepare`."""

from collections.abc import Iterator, Mapping

from qmtl import api, console, parsing
from qmtl.config import RunConfig
from qmtl.errors import UserError
from qmtl.hosting import tidily
from qmtl.jobs.job import Job
from qmtl.report.tables import score_rows
from qmtl.training import summary

_PAIRS = 12  # of tasks, whose relative entropy is printed
_USAGE = {"test": "test MODEL", "finetune": "finetune MODEL", "prepare": "prepare [--download-only]"}


def parse_config(command: str, arguments: list[str]) -> RunConfig:
    if {"--help", "-h"} & set(arguments):
        print(parsing.parser().format_help().replace("COMMAND", _USAGE.get(command, command), 1))
        raise SystemExit(0)
    start = None
    if command in ("test", "finetune"):
        if not arguments or arguments[0].startswith("-"):
            raise UserError(f"name the model first: qmtl {command} MODEL --config RECIPE")
        start, *arguments = arguments
    flags = list(_flags(arguments))
    recipes = tuple(value for name, value in flags if name in ("config", "c"))
    overrides = tuple((name, value) for name, value in flags if name not in ("config", "c"))
    return RunConfig(recipes, overrides, start, scoring_only=command == "test")


def parse_job(command: str, arguments: list[str]) -> Job:
    return Job(parse_config(command, arguments))


def _flags(arguments: list[str]) -> Iterator[tuple[str, str]]:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            raise UserError(f"{word!r} follows no flag. A list is written '[a, b]'")
        name, equals, value = word.lstrip("-").partition("=")
        if not equals and name != "print_config":
            value = next(words, "--")
            if value.startswith("--"):
                raise UserError(f"--{name} needs a value, such as true")
        yield name, value


def fit_command(arguments: list[str]) -> None:
    _run("fit", arguments)


def finetune_command(arguments: list[str]) -> None:
    _run("finetune", arguments)


def test_command(arguments: list[str]) -> None:
    _run("test", arguments)


@tidily()
def prepare_command(arguments: list[str]) -> None:
    job = parse_job("prepare", [argument for argument in arguments if argument != "--download-only"])
    job.check()
    summary.describe_labels(job.corpus, job.corpus.splits)
    if "--download-only" in arguments:
        console.say("The data and its encoders are downloaded: a job now needs no network.")
    else:
        summary.describe_coverage(job.data)


@tidily()
def _run(command: str, arguments: list[str]) -> None:
    run = api.execute(parse_config(command, arguments))
    if console.rank() == 0:
        print_scores(run.metrics)
        console.say(f"The run is in {run.path}")


def print_scores(metrics: Mapping[str, float]) -> None:
    console.print_table(*score_rows(metrics))
    split = "test" if "test/score" in metrics else "val"
    pairs = [key for key in metrics if key.startswith(f"{split}/qre/")]
    shown = pairs if len(pairs) <= _PAIRS else sorted(pairs, key=lambda key: -metrics[key])[:_PAIRS]
    rows = [(key.rpartition("/")[2].replace("_to_", " -> "), f"{metrics[key]:.3f}") for key in shown]
    if rows:
        rows += [("random bases", f"{metrics[key]:.3f}") for key in metrics if key == f"{split}/qre_random_bases"]
        which = f", the largest {_PAIRS} of {len(pairs):,}" if len(pairs) > _PAIRS else ""
        console.print_table([f"relative entropy ({split}{which})", "nats"], rows)
