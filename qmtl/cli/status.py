"""`qmtl status`."""

import argparse
import os
from datetime import timedelta
from pathlib import Path

from qmtl import console
from qmtl.errors import UserError
from qmtl.status import Status, survey


def status_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("qmtl status", description="Show how runs, studies and sweeps stand.")
    parser.add_argument("folders", nargs="*", default=["."], metavar="FOLDER", help="a run, or a folder to search")
    folders = parser.parse_args(arguments).folders
    found = [status for folder in folders for status in survey(Path(folder).expanduser())]
    if not found:
        raise UserError(f"there is no run in {', '.join(folders)}")
    console.print_table(["run", "state", "progress", "time left", "best score", "job", "log"], map(_row, found))
    for status in found:
        if status.why:
            print(f"{status.folder} {'is' if 'queued' in status.state else 'has'} {status.state}: {status.why}")


def _row(status: Status) -> list[str]:
    notes, progress, left, best, log = status.notes, "", "", "", ""
    if "runs" in notes:
        progress = f"{notes['finished']} of {notes['runs']} runs"
    elif notes.get("epoch"):
        progress = f"epoch {notes['epoch']}" + (f" of {notes['epochs']}" if notes["epochs"] else "")
    if status.state != "finished" and notes.get("seconds_left") is not None:
        left = f"up to {timedelta(seconds=round(notes['seconds_left']))}"  # early stopping may come first
    if notes.get("best") is not None:
        best = f"{notes['monitor']} {notes['best']:.3f}"
    if notes.get("log"):
        log = min(notes["log"], os.path.relpath(notes["log"]), key=len)
    return [str(status.folder), status.state, progress, left, best, notes.get("job") or "", log]
