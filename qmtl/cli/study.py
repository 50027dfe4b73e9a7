"""`qmtl study`."""

import argparse
import re
from dataclasses import replace

from qmtl import console
from qmtl.cli.training import parse_config
from qmtl.config import RunConfig
from qmtl.errors import UserError
from qmtl.evaluation import baselines
from qmtl.hosting import tidily
from qmtl.studies.planning import plan
from qmtl.studies.results import conclude
from qmtl.studies.study import Study


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qmtl study",
        description="Compare recipes over seeds and folds, beside baselines. Other options are `qmtl fit`'s.",
        allow_abbrev=False,
    )
    parser.add_argument("--out", help="the study's folder; the same command resumes it")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from --seed_everything (default: 3)")
    parser.add_argument(
        "--compare",
        nargs="+",
        action="extend",
        default=[],
        metavar="RECIPE",
        help="each is added to --config, as another model",
    )
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=A,B", help="a setting to choose on validation data; repeats"
    )
    parser.add_argument(
        "--baselines", nargs="*", choices=baselines.ALL, help=f"default: {' '.join(baselines.STANDARD)}"
    )
    parser.add_argument(
        "--finetune", metavar="MODEL", help="compare fine-tuning MODEL with training its architecture from scratch"
    )
    parser.add_argument(
        "--incompatibility", action="store_true", help="test whether separate bases help held-out likelihood"
    )
    parser.add_argument(
        "--dims", nargs="+", type=int, default=[4, 16, 64], help="the state dimensions for that test (default: 4 16 64)"
    )
    return parser


def parse_shared(arguments: list[str]) -> tuple[RunConfig, int]:
    """What all of a study's runs have in common, and the number of its seeds."""
    options, shared = _parser().parse_known_args(arguments)
    config = replace(parse_config("study", shared), start=options.finetune)
    return config.but(overrides=[("out", options.out)] if options.out else []), options.seeds


def parse_study(arguments: list[str]) -> Study:
    options, (config, seeds) = _parser().parse_known_args(arguments)[0], parse_shared(arguments)
    grid, dims = dict(map(_grid_axis, options.grid)), options.dims if options.incompatibility else None
    return plan(config, seeds, options.compare, grid, options.baselines, dims)


def _grid_axis(text: str) -> tuple[str, list[str]]:
    key, _, values = text.partition("=")
    if not key or not values:
        raise UserError(f"--grid {text}: write it as model.learning_rate=0.001,0.003")
    return key.lstrip("-"), re.split(r",(?![^\[{]*[\]}])", values)  # a comma inside a list belongs to the list


@tidily()
def study_command(arguments: list[str]) -> None:
    study = parse_study(arguments)
    if (results := conclude(study)) is None:
        console.say("This task's runs are done. The last task to finish writes the results.")
        return
    print(results)
    console.say(f"The study is in {study.out}")
