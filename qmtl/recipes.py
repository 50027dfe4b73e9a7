"""Recipes: the YAML files that `--config` names."""

from pathlib import Path
from typing import Any

import yaml

from qmtl import files
from qmtl.errors import UserError


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(files.shipped("configs").glob("*/*.yaml"))}


def read_recipe(name: str, within: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """A recipe's layers of settings: those of the recipes that it `extends`, then its own."""
    path = Path(name).expanduser()
    if within and (within[-1].parent / path).is_file():
        path = within[-1].parent / path
    path = path if path.is_file() else shipped_recipes().get(name, path)
    if not path.is_file():
        raise UserError(f"--config {name} is neither a file nor a recipe: {', '.join(shipped_recipes())}")
    if path.resolve() in within:
        raise UserError(f"{path} extends itself")
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings by name, as in `trainer: {{max_epochs: 3}}`")
    parents = settings.pop("extends", [])
    parents = parents if isinstance(parents, list) else [parents]
    return [*(layer for parent in parents for layer in read_recipe(str(parent), (*within, path.resolve()))), settings]
