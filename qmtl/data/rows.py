"""From the rows of a user's table to turns, for training and for prediction alike."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from qmtl.data.schema import Turn, clean, fold
from qmtl.data.tables import Row
from qmtl.errors import UserError

ROLES = ("text", "id", "conversation", "speaker", "audio", "image", "video")


class Columns:
    """Which column plays each role, and which hold precomputed features.

    Args:
        renamed: The table's own name for a role, as in `{"text": "Utterance"}`.
        features: Columns of vectors.
    """

    def __init__(self, renamed: Mapping[str, str] | None = None, features: Collection[str] = ()) -> None:
        renamed = renamed or {}
        if unknown := set(renamed) - set(ROLES):
            raise UserError(f"cannot map a column to {', '.join(sorted(unknown))}: the roles are {', '.join(ROLES)}")
        self.names = {role: fold(renamed.get(role, role)) for role in ROLES}
        self.features = [fold(name) for name in features]
        self.required = {fold(name) for name in renamed.values()}
        self.content = {self.names[role] for role in ("text", "audio", "image", "video")} | set(self.features)
        self._widths: dict[str, int] = {}

    def conversation(self, row: Row) -> str:
        return row.text(self.names["conversation"])

    def turn(self, row: Row, index: int, folder: Path) -> Turn:
        """The row's turn. Its id is `index` unless it has one, and its media paths start from `folder`."""
        text, name, _, speaker, audio, image, video = (row.text(self.names[role]) for role in ROLES)

        def locate(path: str) -> str | None:
            return str(folder / path.replace("\\", "/")) if path else None

        turn = Turn(
            name or str(index), clean(text), sys.intern(clean(speaker)), locate(audio or video), locate(image or video)
        )
        if not self.features:
            return turn
        vectors = {column: self._vector(row, column) for column in self.features}
        return turn._replace(features={column: vector for column, vector in vectors.items() if vector.size})

    def _vector(self, row: Row, column: str) -> np.ndarray:
        value = row.cells.get(column)
        try:
            if isinstance(value, str):
                value = value.strip().strip("[]").replace(",", " ").split()
            vector = np.asarray([] if value is None else value, dtype=np.float32).ravel()
        except (ValueError, TypeError) as error:
            raise row.error(f"{column} is not a list of numbers, such as [0.5, -1.25]") from error
        if not np.isfinite(vector).all():
            raise row.error(f"{column} holds a number that is not finite")
        if vector.size and vector.size != self._widths.setdefault(column, vector.size):
            raise row.error(f"{column} has {vector.size} numbers, and earlier rows have {self._widths[column]}")
        return vector
