"""A run's folder: who may write it, and which command may resume it."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from qmtl import __version__, console, files
from qmtl.errors import UserError

FORMAT = 1
_OURS = ("config.yaml", "metrics.json", "metrics.csv", "report.html", "model", "checkpoints", "predictions")
_HARDWARE = ("accelerator", "devices", "num_nodes", "strategy", "precision", "accumulate_grad_batches", "deterministic")
_LOGGING = ("log_every_n_steps", "enable_progress_bar", "profiler")
_MAY_DIFFER = ("wandb.", "checkpoint_minutes", "report", *(f"trainer.{name}" for name in _HARDWARE + _LOGGING))
# Elsewhere, a setting that the stored run lacks is one that a later release added.
_OPEN_ENDED = ("model.task_weights", "model.class_weights", "data.weights", "data.columns", "data.sets")
_MAY_RISE = ("trainer.max_epochs", "trainer.max_steps")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = ""

    def metrics(self) -> dict[str, float] | None:
        """The scores, if the run has finished: they are the last thing that it writes."""
        path = self.path / "metrics.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def check(self, config: Mapping[str, Any], data: str | None = None) -> None:
        """Refuse a folder that holds anything but this same job, on data with the same digest."""
        if not (marker := self.path / "run.json").exists():
            if self.path.is_file() or any((self.path / name).exists() for name in _OURS):
                raise UserError(f"{self.path} holds files that are not a qmtl run's: choose another --out")
            return
        about, stored = json.loads(marker.read_bytes()), self.path / "config.yaml"
        files.check_format(about.get("format"), FORMAT, marker)
        if self.metrics() is None and not any(self.path.glob("checkpoints/*.ckpt")):
            return  # it stopped before it had anything to lose
        old, new, finished = flatten(yaml.safe_load(stored.read_bytes())), flatten(config), self.metrics() is not None
        changes = [
            f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
            for key in old | {key: None for key in new if key.startswith(_OPEN_ENDED)}
            if old.get(key) != new.get(key)
            and not key.startswith(_MAY_DIFFER)
            and (finished or not _raised(key, old, new))
        ]
        if changes:
            state = (
                "a finished run, which is never overwritten" if finished else "an unfinished run with other settings"
            )
            raise UserError(f"{self.path} holds {state}: {'; '.join(changes[:6])}. Choose another --out")
        if data not in (None, about["data"]):
            raise UserError(f"the data has changed since {self.path} was started: choose another --out")

    @contextmanager
    def claimed(self, config: Mapping[str, Any], data: str) -> Iterator[None]:
        """Hold the folder, on rank 0. The system frees the lock however its holder dies."""
        if console.rank() != 0:
            yield
            return
        lock = FileLock(self.path / ".lock", timeout=3)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(f"another job is writing {self.path}: wait for it, or choose another --out") from error
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}") from error
        try:
            self.check(config, data)
            if self.metrics() is not None:
                raise UserError(f"another job has just finished {self.path}")
            marker = self.path / "run.json"
            self.id = json.loads(marker.read_bytes())["id"] if marker.exists() else uuid.uuid4().hex[:12]
            files.write_json(marker, {"format": FORMAT, "qmtl": __version__, "id": self.id, "data": data})
            files.write(self.path / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))
            yield
        finally:
            lock.release()


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Settings under the names of their flags."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _raised(key: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return key in _MAY_RISE and old[key] not in (None, -1) and (new[key] in (None, -1) or new[key] > old[key])
