"""The local log, metrics.csv, which is always kept."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from qmtl.report.tables import write_csv


class History(Logger):
    """Its rows travel in the checkpoint, so a resumed run's log has no gap and no repeat."""

    name = version = ""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.rows: list[dict[str, float]] = []

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.rows.append({"step": step or 0, **metrics})

    @rank_zero_only
    def write(self) -> None:
        header = list(dict.fromkeys(key for row in self.rows for key in row))
        write_csv(self.path, header, ([row.get(key, "") for key in header] for row in self.rows))
