"""`qmtl sweep`."""

import argparse
import re
from pathlib import Path

from qmtl.cli.training import parse_config
from qmtl.errors import UserError
from qmtl.hosting import tidily
from qmtl.studies.sweep import Sweep


def parse_sweep(arguments: list[str]) -> Sweep:
    parser = argparse.ArgumentParser(
        "qmtl sweep",
        usage="qmtl sweep TEAM/PROJECT/ID --trials N [--out FOLDER] [options of `qmtl fit`]",
        description="Train with the settings that a W&B sweep draws. The same command resumes its trials.",
        allow_abbrev=False,
    )
    parser.add_argument("sweep", metavar="TEAM/PROJECT/ID", help="as `wandb sweep` printed it")
    parser.add_argument("--trials", type=int, required=True, metavar="N", help="how many")
    parser.add_argument("--out", metavar="FOLDER", help="by default, runs/sweep-ID")
    options, shared = parser.parse_known_args(arguments)
    if not (parts := re.fullmatch(r"([^/]+)/([^/]+)/([\w-]+)", options.sweep)):
        raise UserError(f"name the sweep first, as TEAM/PROJECT/ID, and not {options.sweep!r}")
    if options.trials < 1:
        raise UserError("--trials must be at least 1")
    config = parse_config("sweep", ["--test=false", f"--wandb.project={parts[2]}", *shared])
    return Sweep(options.sweep, config, options.trials, Path(options.out or f"runs/sweep-{parts[3]}").expanduser())


@tidily()
def sweep_command(arguments: list[str]) -> None:
    parse_sweep(arguments).run()
