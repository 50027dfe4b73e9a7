"""`qmtl fit`, `finetune`, `test` and `prepare`."""

from collections.abc import Mapping

from qmtl import console
from qmtl.cli.config import JobParser
from qmtl.datamodule import summary
from qmtl.errors import UserError
from qmtl.report.tables import score_rows
from qmtl.training.attempt import run_job
from qmtl.training.job import Job


def parse_job(command: str, arguments: list[str]) -> Job:
    if command not in ("test", "finetune"):
        return JobParser(command).job(arguments)
    if {"--help", "-h"} & set(arguments):
        return JobParser(f"{command} MODEL").job(["--help"])
    if not arguments or arguments[0].startswith("-"):
        raise UserError(f"name the model first: qmtl {command} MODEL --config RECIPE")
    return JobParser(command).job(arguments[1:], start=arguments[0], scoring_only=command == "test")


def fit_command(arguments: list[str]) -> None:
    _run(parse_job("fit", arguments))


def finetune_command(arguments: list[str]) -> None:
    _run(parse_job("finetune", arguments))


def test_command(arguments: list[str]) -> None:
    _run(parse_job("test", arguments))


def prepare_command(arguments: list[str]) -> None:
    job = parse_job("prepare [--download-only]", [argument for argument in arguments if argument != "--download-only"])
    job.check()
    summary.describe_labels(job.data, job.splits)
    if "--download-only" in arguments:
        console.say("The data and its encoders are downloaded: a job now needs no network.")
        return
    job.data.setup("fit")
    summary.describe_coverage(job.data, job.splits)


def _run(job: Job) -> None:
    metrics = run_job(job)
    if console.rank() == 0:
        print_scores(metrics)
        console.say(f"The run is in {job.out}")


def print_scores(metrics: Mapping[str, float]) -> None:
    console.print_table(*score_rows(metrics))
    split = "test" if "test/score" in metrics else "val"
    pairs = [
        (key.rpartition("/")[2].replace("_to_", " -> "), f"{value:.3f}")
        for key, value in metrics.items()
        if key.startswith(f"{split}/qre/")
    ]
    if pairs:
        reference = [("random bases", f"{metrics[key]:.3f}") for key in metrics if key == f"{split}/qre_random_bases"]
        console.print_table([f"relative entropy ({split})", "nats"], pairs + reference)
