"""Weights & Biases. Training appends to a journal in the run's folder, which a process of its own uploads."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning.loggers import Logger

from qmtl import console, interrupts
from qmtl.training import upload
from qmtl.training.uploader import Uploader

UPLOAD_SECONDS = 45  # that an attempt waits at its end
_FROM_AN_AGENT = {"sweep_id": "SWEEP_ID", "id": "RUN_ID", "project": "PROJECT", "entity": "ENTITY"}

Panel = tuple[Literal["html", "table", "confusion"], dict[str, Any]]  # the arguments of W&B's object of that kind


@dataclass
class Wandb:
    """Weights & Biases.

    Args:
        project: Naming one turns W&B on.
        entity: The team or user.
        group: Groups runs. A study sets it.
        tags: Labels to filter runs by.
        notes: A description of the run.
        mode: `auto` is online, unless there is no key or no network.
        text: Put the turns' text and ids into the table of predictions.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    notes: str | None = None
    mode: Literal["auto", "offline"] = "auto"
    text: bool = False


class Tracker(Logger):
    """Writes the journal."""

    name = version = ""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.broken = path, False

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run starts with its config."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.append(row={**metrics, upload.STEP: step or 0})

    def publish(self, panels: Mapping[str, Panel], metrics: Mapping[str, float], model: Path | None) -> None:
        self.append(closing={"panels": panels, "summary": dict(metrics), "model": model and model.name})

    def append(self, **entry: Any) -> None:
        if self.broken:
            return
        try:
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                # A start goes on a new line even if a kill cut the last one short.
                file.write("\n" * ("start" in entry) + json.dumps(entry, default=float) + "\n")
        except OSError as error:
            self.broken = True
            console.say(f"Logging to W&B has stopped: cannot write {self.path}: {error.strerror}")


@contextmanager
def tracked(settings: Wandb, folder: Path, run_id: str, config: dict[str, Any]) -> Iterator[list[Tracker]]:
    """The W&B logger, if there is to be one on this rank. Every attempt at a run folder continues one W&B run."""
    if not settings.project or console.rank() != 0:
        yield []
        return
    start = {name: getattr(settings, name) for name in ("project", "entity", "group", "tags", "notes")}
    start |= {"id": run_id, "name": folder.name, "sweep_id": None, "config": config}
    if in_sweep := "WANDB_SWEEP_ID" in os.environ:
        start |= {key: os.environ.get(f"WANDB_{name}", start[key]) for key, name in _FROM_AN_AGENT.items()}
    tracker = Tracker(folder.absolute() / "wandb" / f"journal-{start['id']}.jsonl")
    tracker.append(start=start)
    online = settings.mode == "auto" and os.environ.get("WANDB_MODE", "online") == "online"
    uploader = Uploader(tracker.path, "online" if online else "offline")
    ending = "failed"
    try:
        yield [tracker]
        ending = "finished"
    except (interrupts.Interrupted, KeyboardInterrupt) as stop:
        # An agent stops a poor trial with TERM, and W&B would hand a pre-empted one to a second agent.
        by_user = getattr(stop, "number", signal.SIGINT) == signal.SIGINT or in_sweep
        ending = "stopped" if by_user else "preempted"
        raise
    finally:
        tracker.append(end=ending)
        status = uploader.finish(0 if tracker.broken else UPLOAD_SECONDS)
        if status == upload.OFFLINE:  # even a study, which is quiet, says these
            advice = f"wandb sync {shlex.quote(str(tracker.path.parent))}/offline-run-*"
            print(f"To upload the W&B log: {advice}", file=sys.stderr)
        elif status != upload.UPLOADED:
            advice = f"qmtl sync {shlex.quote(str(folder.absolute()))}"
            print(f"To upload the rest of the W&B log: {advice}", file=sys.stderr)
