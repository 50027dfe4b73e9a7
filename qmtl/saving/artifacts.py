"""Models from Weights & Biases, named as in wandb:TEAM/PROJECT/model-RUN:v0."""

import os
import re
import shutil
from pathlib import Path
from urllib.parse import quote

from qmtl import files
from qmtl.errors import UserError

PREFIX = "wandb:"


def download(model: str) -> Path:
    """A numbered version never changes, so once it is in the cache it needs no network."""
    name = model.removeprefix(PREFIX)
    name += "" if ":" in name else ":latest"
    if re.fullmatch(r".+/.+/.+:v\d+", name) and _folder(name).exists():
        return _folder(name)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        if not wandb.login(prompt=False, verify=False):
            raise UserError("there is no API key: run `wandb login`")
        artifact = wandb.Api(timeout=20).artifact(name, type="model")
        folder = _folder(f"{artifact.entity}/{artifact.project}/{artifact.name.partition(':')[0]}:{artifact.version}")
        with files.locked(folder.with_name(f"{folder.name}.lock")):
            if not folder.exists():
                shutil.rmtree(draft := folder.with_name(f"{folder.name}.draft"), ignore_errors=True)
                artifact.download(str(draft), skip_cache=True)
                draft.rename(folder)
    except (wandb.Error, ValueError) as error:
        raise UserError(f"cannot fetch {model}: {str(error).splitlines()[0]}") from error
    finally:
        if wandb.run is None:  # else the caller's own run needs the client's service
            wandb.teardown()
    return folder


def _folder(name: str) -> Path:
    return files.cache_folder() / "artifacts" / quote(name, safe="")
