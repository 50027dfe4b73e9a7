"""The process that copies a run's journal to Weights & Biases. Training only appends to the journal, so nothing that
the client or the server does can stall it.

    python upload.py JOURNAL online|offline|sync

The journal has a JSON object on each line, and holds every attempt at the run:

    {"start": ...}    the arguments of wandb.init
    {"row": ...}      values of the series. The nth row is W&B's step n, so W&B's last step says what it still lacks
    {"closing": ...}  the panels, the summary and the model of a finished run
    {"end": ...}      one of ENDINGS

This file imports nothing of qmtl's, so that it starts quickly.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from itertools import islice
from pathlib import Path
from typing import Any

STEP = "trainer/global_step"
ENDINGS = {"finished": 0, "failed": 1, "preempted": 1, "stopped": 255}  # W&B names a run's state by its exit code
UPLOADED, OFFLINE, UNREACHED = 0, 3, 4  # this process's exit statuses
STOP, MODEL = "W&B's Stop button was pressed", "Uploading the model to W&B"  # lines that the run listens for


class Journal:
    def __init__(self, path: Path) -> None:
        self.path, self.folder, self.position = path, path.parent.parent, 0
        self.start: dict[str, Any] = {}
        self.rows: dict[tuple, dict[str, Any]] = {}
        self.closing: dict[str, Any] | None = None
        self.end: str | None = None
        self.read_on()

    def read_on(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self.position)
            content = file.read()
        whole = content[: content.rfind(b"\n") + 1]
        self.position += len(whole)
        for line in whole.splitlines():
            try:
                entry = json.loads(line)
            except ValueError:  # a kill cut it short
                continue
            if row := entry.get("row"):
                self.rows.setdefault((row[STEP], *sorted(row)), row)  # a resumed run redoes some steps
            elif "start" in entry:
                self.start, self.closing, self.end = entry["start"], None, None
            else:
                self.closing, self.end = entry.get("closing", self.closing), entry.get("end")

    def wait(self) -> None:
        time.sleep(0.2)
        self.read_on()

    @property
    def offline_logs(self) -> list[Path]:
        """Each name ends in the number of steps that it and the logs before it hold."""
        return list(self.path.parent.glob(f"offline-run-*-{self.start['id']}-*"))

    @property
    def been_online(self) -> Path:
        return self.path.with_suffix(".online")


def upload(journal: Journal, *, follow: bool = False) -> None:
    """Send the server what it lacks. With `follow`, go on as the journal grows, and stop before its ending."""
    run = _open(journal, journal.folder, "online", follow)
    journal.been_online.touch()
    for log in journal.offline_logs:  # synced after this, they would repeat their steps
        shutil.rmtree(log)
    sent = _send_rows(run, journal, 0)  # the client drops the steps that the server has
    if follow:
        print(f"Logging to {run.url}")
        while not journal.end:
            journal.wait()
            sent = _send_rows(run, journal, sent)
        run.finish()
        return
    if journal.closing and journal.closing["model"]:
        print(MODEL)
    with tempfile.TemporaryDirectory() as neutral:  # the client tells the server where each artifact's files lay
        os.environ["WANDB_DATA_DIR"] = neutral
        Path(neutral, "run").symlink_to(journal.folder)
        _close(run, journal, sent, Path(neutral, "run"))


def log_offline(journal: Journal) -> None:
    """`wandb sync` appends each log to the run, so this one holds only the steps that the earlier ones lack."""
    draft = journal.path.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    run = _open(journal, draft, "offline")
    log = Path(run.dir).parent
    sent = max((int(path.name.rpartition("-")[2]) for path in journal.offline_logs), default=0)
    sent = _close(run, journal, _send_rows(run, journal, sent), journal.folder)
    log.rename(journal.path.with_name(f"{log.name}-{sent}"))
    shutil.rmtree(draft, ignore_errors=True)


def _open(journal: Journal, folder: Path, mode: Any, follow: bool = False) -> Any:
    import wandb

    start = dict(journal.start)
    settings = wandb.Settings(
        sweep_id=start.pop("sweep_id"),
        program="qmtl",
        console="off",
        silent=True,
        stop_fn=lambda: print(STOP),
        x_save_requirements=False,
        x_disable_meta=True,  # it would describe this process, and not the run's
        x_update_finish_state=journal.end is not None and not follow,  # else TERM makes the client report a failure
        # Only a run that is being followed has the machine's load plotted. That also probes a cloud's metadata address.
        **({} if follow else {"x_disable_stats": True, "x_disable_machine_info": True}),
    )
    run = wandb.init(**start, dir=folder, mode=mode, resume="allow", settings=settings)
    run.define_metric(STEP)
    run.define_metric("*", step_metric=STEP)
    return run


def _send_rows(run: Any, journal: Journal, sent: int) -> int:
    for step, row in islice(enumerate(journal.rows.values()), sent, None):
        run.log(row, step=step, commit=True)
    return max(sent, len(journal.rows))


def _close(run: Any, journal: Journal, sent: int, folder: Path) -> int:
    import wandb

    if closing := journal.closing:
        if sent == len(journal.rows):
            kinds: Any = {"html": wandb.Html, "table": wandb.Table, "confusion": wandb.plot.confusion_matrix}
            panels = {name: kinds[kind](**content) for name, (kind, content) in closing["panels"].items()}
            run.log(panels, step=sent, commit=True)
            sent += 1
        run.summary.update(closing["summary"])
        if closing["model"]:
            artifact = wandb.Artifact(f"model-{run.id}", type="model")
            artifact.add_dir(str(folder / closing["model"]), policy="immutable", skip_cache=True)
            run.log_artifact(artifact)
    if journal.end == "preempted":
        run.mark_preempting()
    run.finish(ENDINGS[journal.end or "failed"])
    return sent


def accompany(journal: Journal, mode: str) -> int:
    """Stay with an attempt to its end. Returns the exit status."""
    import wandb

    if mode != "offline" and not wandb.login(prompt=False, verify=False):
        print("W&B has no API key" + ", so this run is logged offline" * (mode == "online"))
    elif mode != "offline":
        try:
            if not journal.end:
                upload(journal, follow=True)
            upload(journal)
        except wandb.Error as error:
            print(f"W&B cannot be reached: {str(error).splitlines()[0]}")
            wandb.teardown()
        else:
            return UPLOADED
    while not journal.end:
        journal.wait()
    if mode == "sync" or journal.been_online.exists():
        return UNREACHED  # only the server knows which steps it lacks
    log_offline(journal)
    return OFFLINE


def _leave_with_parent() -> None:
    """The next attempt must be the only writer of the W&B run."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # TERM ends the client's service, so start afresh
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    sys.exit(accompany(Journal(Path(sys.argv[1])), sys.argv[2]))
