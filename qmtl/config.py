"""A run's settings, from recipes, flags or keywords."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qmtl import parsing
from qmtl.data.schema import SPLITS
from qmtl.errors import UserError
from qmtl.models import Network
from qmtl.recipes import read_recipe
from qmtl.saving import migrations
from qmtl.saving.format import SavedModel
from qmtl.training.folder import RunFolder, flatten

Overrides = Iterable[tuple[str, Any]]
_DEFAULT_NETWORK = {"model": {"network": {"class_path": "qmtl.models.QPM"}}}
_TABLE_KEYS = tuple(f"data.{name}" for name in SPLITS)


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

    def but(self, *recipes: str, overrides: Overrides = ()) -> RunConfig:
        return replace(self, recipes=(*self.recipes, *recipes), overrides=(*self.overrides, *overrides))

    def as_of(self, begun_in: int) -> RunConfig:
        """What the same words meant when a run was begun in that format."""
        if begun_in >= self.begun_in:
            return self
        overrides = tuple(
            pair for key, value in self.overrides for pair in migrations.with_todays_names({key: value}).items()
        )
        start = migrations.with_todays_names({"init": self.start})["init"]
        return replace(self, overrides=overrides, start=start, begun_in=begun_in)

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
        return _merged([*self._recipe_layers, dict(self.overrides)])

    @cached_property
    def _recipe_layers(self) -> list[dict[str, Any]]:
        return [layer for name in self.recipes for layer in read_recipe(name)]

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
            from_scratch = stated.get("init", self.start) is None  # a study's control, which needs higher rates
            yield from read_recipe("tuned" if from_scratch else "finetuning")
            if "data.batch_size" in stated:
                yield {"least_steps": 0}
            if saved.spec.encoders.tuning.method == "full":
                yield {"model": {"encoder_learning_rate": None}}  # the recipe's suits only LoRA
        if not {"data", "data.class_path"} & stated.keys() and any(key.startswith(_TABLE_KEYS) for key in stated):
            yield from read_recipe("custom")
        layers = self._recipe_layers
        if extended := stated.get("extend"):
            if RunFolder(Path(extended).expanduser()).metrics() is None:
                raise UserError(f"--extend {extended} is not a finished run")
            layers = read_recipe(str(Path(extended, "config.yaml"))) + layers
        for layer in layers:
            if stored_then := migrations.is_config_of_format_1(layer):
                yield migrations.SETTINGS_OF_FORMAT_1
            yield migrations.with_todays_names(layer) if stored_then or self.begun_in == 1 else layer
        if saved:
            yield self._architecture(saved, _merged(layers))

    def _architecture(self, saved: SavedModel, asked: Mapping[str, Any]) -> dict[str, Any]:
        network, encoders = saved.spec.network, saved.spec.encoders
        own = {"model.network.class_path": network.registered_name(), "encoders.tuning.method": encoders.tuning.method}
        for key, value in own.items():
            if asked.get(key, value) != value:
                raise UserError(
                    f"a recipe sets {key} to {asked[key]}, but {self.start} has {value}: leave that recipe out"
                )
        return {"init": self.start, "encoders": asdict(encoders), "model": {"network": network.description()}}


def _merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in flatten(layer).items()}


def _flags(key: str, value: Any, objects: dict[str, Any]) -> list[str]:
    """An override as the parser reads it. What text cannot hold goes into `objects`."""
    section, _, name = key.rpartition(".")
    if key == "data.class_path":
        return [f"--data={value if isinstance(value, str) else f'{value.__module__}.{value.__qualname__}'}"]
    if isinstance(value, str | os.PathLike):
        return [f"--{key}={os.fspath(value)}"]
    if section == "data" and name in SPLITS and value is not None:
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
        if key in SPLITS and not isinstance(item, str | Path | int | None)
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
