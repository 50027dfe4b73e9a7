"""`qmtl list`."""

import argparse
import json

from qmtl import console, files
from qmtl.recipes import shipped_recipes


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
