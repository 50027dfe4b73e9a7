"""How a run, a study or a sweep stands: what it last noted in its status.json, what SLURM says, and what its log says.

Nothing heavy is imported here, so that a login node answers at once.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qmtl import cluster, files
from qmtl.errors import UserError

NOTES = "status.json"
DEPTH = 5  # of the folders that are searched for runs
_LOG_TAIL_BYTES = 200_000
_WAITING, _WORKING = {"PENDING", "REQUEUED", "REQUEUE_HOLD"}, {"RUNNING", "CONFIGURING", "COMPLETING", "SUSPENDED"}


@dataclass
class Status:
    folder: Path
    state: str  # queued, running, requeued, stopped, failed or finished
    why: str
    notes: dict[str, Any]


def note(folder: Path, **notes: Any) -> None:
    with suppress(UserError):  # a full disk is for the checkpoint to report
        files.write_json(folder / NOTES, read(folder / NOTES) | notes)


def note_group(folder: Path, runs: int) -> None:
    """A study or a sweep. `qmtl submit` has noted the job and its logs, if there is one."""
    note(folder, runs=runs, **({} if "QMTL_BATCH_JOB" in os.environ else {"job": None, "log": None}))


def read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def survey(root: Path) -> list[Status]:
    """Every run in a folder, and every study or sweep, each before its own runs."""
    found = dict(_noted(root, DEPTH))
    queue = cluster.queue(sorted({str(notes["job"]).partition("_")[0] for notes in found.values() if notes.get("job")}))
    runs = {folder: _of_run(folder, notes, queue) for folder, notes in found.items() if "runs" not in notes}
    return [runs.get(folder) or _of_group(folder, notes, queue, runs) for folder, notes in found.items()]


def _noted(folder: Path, depth: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    notes = read(folder / NOTES)
    if "runs" in notes or "job" in notes or "qmtl" in read(folder / "run.json"):
        yield folder, notes
        if "runs" not in notes:
            return
    with suppress(OSError):
        for name in sorted(item.name for item in os.scandir(folder) if item.is_dir()) if depth else []:
            if not name.startswith("."):
                yield from _noted(folder / name, depth - 1)


def _of_run(folder: Path, notes: dict[str, Any], queue: Mapping[str, tuple[str, str]]) -> Status:
    if metrics := read(folder / "metrics.json"):
        key = next((key for key in (notes.get("monitor"), "val/score") if key in metrics), "test/score")
        return Status(folder, "finished", "", notes | {"monitor": key, "best": metrics.get(key)})
    if _is_locked(folder / ".lock"):
        return Status(folder, "running", "", notes)
    return Status(folder, *_state(notes, queue), notes)


def _of_group(
    folder: Path, notes: dict[str, Any], queue: Mapping[str, tuple[str, str]], runs: Mapping[Path, Status]
) -> Status:
    own = [run for path, run in runs.items() if path.is_relative_to(folder)]
    states = [run.state for run in own]
    notes = notes | {"runs": max(notes["runs"], len(own)), "finished": states.count("finished")}
    if "running" in states:
        return Status(folder, "running", "", notes)
    if notes["finished"] == notes["runs"]:
        return Status(folder, "finished", "", notes)
    if not notes.get("job"):
        return Status(folder, "failed" if "failed" in states else "stopped", "", notes)
    return Status(folder, *_state(notes, queue), notes)


def _state(notes: Mapping[str, Any], queue: Mapping[str, tuple[str, str]]) -> tuple[str, str]:
    """Of something that is unfinished, and that no process is writing. An array's tasks count together."""
    reasons = {state: why for job, (state, why) in queue.items() if notes.get("job") in (job, job.partition("_")[0])}
    attempts = list(_last_attempts(notes.get("log")))
    if reasons.keys() & _WORKING:
        return "running", ""
    if waiting := reasons.keys() & _WAITING:
        reason = reasons[min(waiting)]
        return "requeued" if attempts else "queued", "" if reason == "None" else reason
    for attempt in attempts:
        if error := re.search(r"qmtl: (?:unexpected )?error[^:\n]*: (.*)|: (failed with status \d+)", attempt):
            return "failed", error[1] or error[2]
    if "CANCELLED" in reasons and "Dependency" not in reasons["CANCELLED"]:
        return "stopped", "cancelled"
    if notes.get("state") in ("stopped", "failed"):
        return notes["state"], notes["why"]
    if notes.get("state") == "queued" and not attempts:
        return "failed", "it never started: it was cancelled, or a job that it waited for failed"
    if not notes:  # an earlier release kept none
        return "stopped", ""
    return "failed", ", ".join(sorted(reasons.keys() - {"COMPLETED"})) or "killed"


def _last_attempts(pattern: str | None) -> Iterator[str]:
    """From each of a job's logs, what its latest attempt wrote."""
    for path in sorted(Path(pattern).parent.glob(Path(pattern).name)) if pattern else []:
        with suppress(OSError), path.open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES))
            yield log.read().decode(errors="replace").rpartition(": started on ")[2]


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or files.lease_path(path).exists()
    return False
