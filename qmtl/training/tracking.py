"""Weights & Biases. Its client is not even imported unless a project is named."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning.loggers import Logger, WandbLogger

from qmtl import console

# Offline, the client must contact nothing, a cloud's metadata address included.
_NO_PROBES = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}


@dataclass
class Wandb:
    """Weights & Biases.

    Args:
        project: Naming one turns W&B on.
        entity: The team or user.
        group: Groups runs. A study sets it.
        mode: `auto` is online, unless there is no key or no network.
        text: Put the turns' text and ids into the table of predictions.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    mode: Literal["auto", "offline"] = "auto"
    text: bool = False


@contextmanager
def tracked(settings: Wandb, folder: Path, run_id: str, config: dict[str, Any]) -> Iterator[list[Logger]]:
    """The W&B logger, if there is to be one on this rank. Every attempt at a run folder continues one W&B run."""
    if not settings.project or console.rank() != 0:
        yield []
        return
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def start(mode: Literal["online", "offline"], **options: Any) -> Any:
        options |= {"console": "off", "quiet": True, "silent": mode == "offline"}
        identity: dict[str, Any] = {
            "project": settings.project,
            "entity": settings.entity,
            "group": settings.group,
            "name": folder.name,
        }
        return wandb.init(
            **identity,
            id=os.environ["WANDB_RUN_ID"] if "WANDB_SWEEP_ID" in os.environ else run_id,
            dir=folder,
            config=config,
            mode=mode,
            settings=wandb.Settings(**options),
        )

    run = None
    if settings.mode == "auto" and os.environ.get("WANDB_MODE", "online") == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                run = start("online", resume="allow", init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", 30)))
            else:
                console.say("W&B has no API key, so this run is logged offline")
        except wandb.Error as error:
            console.say(f"W&B cannot be reached ({str(error).splitlines()[0]}), so this run is logged offline")
            wandb.teardown()
    run = run or start("offline", **_NO_PROBES)
    run.define_metric("trainer/global_step")
    run.define_metric("*", step_metric="trainer/global_step", step_sync=True)  # offline, W&B's own step restarts
    status = 1
    try:
        yield [WandbLogger(experiment=run)]
        status = 0
    finally:
        run.finish(status)
        if any(folder.glob("wandb/offline-run-*")):
            console.say(
                f"To upload the W&B log: wandb sync {shlex.quote(str(folder.absolute() / 'wandb'))}/offline-run-*"
            )


def publish(run: Any, panels: dict[str, Any], metrics: Mapping[str, float], model: Path | None) -> None:
    """The closing figures, the scores and the model."""
    import wandb

    run.log(panels)
    run.summary.update(dict(metrics))
    if model is not None:
        artifact = wandb.Artifact(f"model-{run.id}", type="model")
        for path in model.iterdir():
            artifact.add_file(str(path), policy="immutable")
        run.log_artifact(artifact)
