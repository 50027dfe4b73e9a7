"""Recipes: the YAML files that `--config` names."""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml

from qmtl import console, files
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


def take_recipes(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The names given to --config, and the other arguments."""
    parser = argparse.ArgumentParser("qmtl", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", "-c", action="append", default=[])
    known, rest = parser.parse_known_args(arguments)
    return known.config, rest


def list_command(arguments: list[str]) -> None:
    argparse.ArgumentParser("qmtl list", description="Show the recipes and released models.").parse_args(arguments)
    rows = [
        (name, path.parent.name, path.read_text("utf-8").partition("\n")[0].lstrip("# "))
        for name, path in shipped_recipes().items()
    ]
    console.print_table(["--config", "kind", "what it is"], rows)
    configs = {name: json.loads((files.RELEASED / name / "config.json").read_bytes()) for name in files.released()}
    rows = [
        (name, ", ".join(task["name"] for task in config["tasks"]), ", ".join(config["about"]["data"]))
        for name, config in configs.items()
    ]
    console.print_table(["released model", "tasks", "trained on"], rows)
