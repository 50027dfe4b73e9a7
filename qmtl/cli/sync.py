"""`qmtl sync`."""

import argparse
import json
import math
from pathlib import Path

from qmtl import console, files
from qmtl.errors import UserError
from qmtl.training import upload
from qmtl.training.uploader import Uploader


def sync_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("qmtl sync", description="Send W&B whatever it still lacks of a run's log.")
    parser.add_argument("folder", help="a run, or a folder of runs such as a study")
    folder = Path(parser.parse_args(arguments).folder).expanduser()
    if not (journals := sorted(folder.rglob("wandb/journal-*.jsonl"))):
        raise UserError(f"no run in {folder} has kept a journal for W&B: it needs --wandb.project")
    for journal in journals:
        run = journal.parent.parent
        try:
            with files.locked(run / ".lock", timeout=1):
                _sync(journal)
        except TimeoutError:
            console.say(f"{run} is still running, and is left as it is")
        else:
            console.say(f"W&B has all of {run}")


def _sync(journal: Path) -> None:
    if upload.Journal(journal).end is None:  # it was killed
        with journal.open("a") as file:
            file.write(f"\n{json.dumps({'end': 'failed'})}\n")
    if Uploader(journal.absolute(), "sync").finish(math.inf) != upload.UPLOADED:
        raise UserError(f"{journal.parent.parent} was not uploaded: check the network and `wandb login`")
