"""A run's settings, from recipes, flags or keywords."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qmtl import parsing
from qmtl.errors import UserError
from qmtl.models import Network
from qmtl.recipes import read_recipe
from qmtl.saving import migrations
from qmtl.saving.format import SavedModel
from qmtl.training.folder import RunFolder, flatten

Overrides = Iterable[tuple[str, Any]]
_DEFAULT_NETWORK = {"model": {"network": {"class_path": "qmtl.models.QPM"}}}
_TABLES = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class RunConfig:
    """Recipes apply in order. Then comes the architecture of the model to `start` from, and last the overrides.

    Args:
        recipes: Shipped names, or YAML files.
        overrides: Dotted names with their values, as Python objects or as the text of a flag.
        start: The model to fine-tune or, with `scoring_only`, to test.
        begun_in: The format in which the run was begun, whose defaults still hold for it.
    """

    recipes: tuple[str, ...] = ()
    overrides: tuple[tuple[str, Any], ...] = ()
    start: str | None = None
    scoring_only: bool = False
    begun_in: int = migrations.FORMAT

    def but(self, *recipes: str, overrides: Overrides = ()) -> "RunConfig":
        return replace(self, recipes=(*self.recipes, *recipes), overrides=(*self.overrides, *overrides))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, as config.yaml holds them."""
        return self._parsed.settings

    def build(self) -> parsing.Parts:
        """New objects with these settings."""
        return self._parsed.build()

    @cached_property
    def stated(self) -> dict[str, Any]:
        """What recipes and overrides say, by dotted name."""
        layers = [layer for name in self.recipes for layer in read_recipe(name)]
        return {key: value for layer in [*layers, dict(self.overrides)] for key, value in flatten(layer).items()}

    @cached_property
    def _parsed(self) -> parsing.Parsed:
        objects: dict[str, Any] = {}
        flags = [f"--config={json.dumps(layer, default=str)}" for layer in self._layers()]
        for key, value in self.overrides:
            flags += _flags(key, value, objects)
        return parsing.Parsed(flags, objects)

    def _layers(self) -> Iterator[Mapping[str, Any]]:
        stated, saved = self.stated, SavedModel.read(self.start) if self.start else None
        yield _DEFAULT_NETWORK
        if self.begun_in == 1:
            yield migrations.SETTINGS_OF_FORMAT_1
        elif saved and saved.spec.encoders.tuned and not self.scoring_only:
            yield from read_recipe("tuned")
            if saved.spec.encoders.tuning.method == "full":
                yield {"model": {"encoder_learning_rate": None}}  # the recipe's suits only LoRA
        if not {"data", "data.class_path"} & stated.keys() and any(key.startswith(_TABLE_KEYS) for key in stated):
            yield from read_recipe("custom")
        recipes = list(self.recipes)
        if extended := stated.get("extend"):
            if RunFolder(Path(extended).expanduser()).metrics() is None:
                raise UserError(f"--extend {extended} is not a finished run")
            recipes.insert(0, str(Path(extended, "config.yaml")))
        layers = [layer for name in recipes for layer in read_recipe(name)]
        for layer in layers:
            yield from [migrations.SETTINGS_OF_FORMAT_1] * migrations.is_config_of_format_1(layer)
            yield layer
        if saved:
            yield self._architecture(saved, {key: value for layer in layers for key, value in flatten(layer).items()})

    def _architecture(self, saved: SavedModel, asked: Mapping[str, Any]) -> dict[str, Any]:
        network, encoders = saved.spec.network, saved.spec.encoders
        own = {"model.network.class_path": network.registered_name(), "encoders.tuning.method": encoders.tuning.method}
        for key, value in own.items():
            if asked.get(key, value) != value:
                raise UserError(
                    f"a recipe sets {key} to {asked[key]}, but {self.start} has {value}: leave that recipe out"
                )
        return {"init": self.start, "encoders": asdict(encoders), "model": {"network": network.description()}}


_TABLE_KEYS = tuple(f"data.{name}" for name in _TABLES)


def _flags(key: str, value: Any, objects: dict[str, Any]) -> list[str]:
    """An override as the parser reads it. What text cannot hold goes into `objects`."""
    section, _, name = key.rpartition(".")
    if key == "data.class_path":
        return [f"--data={value if isinstance(value, str) else f'{value.__module__}.{value.__qualname__}'}"]
    if isinstance(value, str | os.PathLike):
        return [f"--{key}={os.fspath(value)}"]
    if section == "data" and name in _TABLES and value is not None:
        return _flags(key, _without_tables({name: value}, objects)[name], objects)
    if isinstance(value, Network):
        value = value.description()
    try:
        return [
            f"--{key}={json.dumps(_without_tables(value, objects) if section == 'data' else value, default=_plain)}"
        ]
    except TypeError:
        objects[key] = value
        return []


def _without_tables(value: Any, objects: dict[str, Any]) -> Any:
    if not isinstance(value, dict):
        return value

    def named(table: Any) -> str:
        objects[name := f"<table {len(objects) + 1}, in memory>"] = table
        return name

    return {
        key: named(item)
        if key in _TABLES and not isinstance(item, str | Path | int | None)
        else _without_tables(item, objects)
        for key, item in value.items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers, as a sweep over `np.logspace` gives
        return value.tolist()
    raise TypeError
