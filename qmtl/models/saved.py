"""The shareable form of a model: safetensors and JSON, from which nothing is ever run."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from qmtl import __version__, files
from qmtl.data.schema import Task
from qmtl.encoders import Encoders, hub
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.models.model import Model
from qmtl.models.network import Network

FORMAT = 1
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
_SEEN = "seen/"


@dataclass
class SavedModel:
    network: Network
    tasks: list[Task]
    widths: dict[str, int]
    encoders: Encoders
    weights: dict[str, Tensor]
    temperatures: dict[str, float] = field(default_factory=dict)
    seen: dict[str, np.ndarray] = field(default_factory=dict)  # by benchmark, what it and its ancestors trained on
    about: dict[str, Any] = field(default_factory=dict)  # for the model card
    checksum: str = ""  # once it has been read from files

    def restore(self) -> Model:
        model = Model(self.network, self.tasks, self.widths, self.encoders)
        model.temperatures |= self.temperatures
        try:
            return model.adopt(self.weights)
        except (RuntimeError, AttributeError, KeyError) as error:
            raise UserError(f"the model's weights do not fit its network and encoder: {error}") from error

    def locate_encoders(self) -> None:
        for modality in self.widths.keys() & ENCODED:
            hub.locate(getattr(self.encoders, modality))

    def save(self, folder: Path) -> None:
        seen = {_SEEN + name: torch.from_numpy(hashes.view(np.int64)) for name, hashes in self.seen.items()}
        weights = safetensors.torch.save({name: value.contiguous() for name, value in (self.weights | seen).items()})
        config = {
            "format": FORMAT,
            "qmtl": __version__,
            "network": {"class_path": self.network.registered_name(), "init_args": self.network.settings()},
            "tasks": [asdict(task) for task in self.tasks],
            "widths": list(self.widths.items()),
            "encoders": asdict(self.encoders),
            "temperatures": self.temperatures,
            "about": self.about,
        }
        files.write(folder / WEIGHTS, weights)
        files.write_json(folder / CONFIG, config | {"sha256": _checksum(config, weights)})

    @classmethod
    def read(cls, model: str | Path) -> "SavedModel":
        """From a released model's name, a folder or a Hugging Face repository."""
        folder = locate(model)
        try:
            config, weights = json.loads((folder / CONFIG).read_bytes()), (folder / WEIGHTS).read_bytes()
            if "network" not in config and "format" not in config:
                raise UserError(f"{folder} is not a qmtl model")
            files.check_format(config["format"], FORMAT, folder / CONFIG)
            kind = Network.registry.get(config["network"]["class_path"])
            if kind is None:
                raise UserError(
                    f"{folder / CONFIG} names the network {config['network']['class_path']!r}, "
                    "which is not one of qmtl's. "
                    "A model never imports code: if that class is yours, import its module first"
                )
            if (checksum := config.pop("sha256")) != _checksum(config, weights):
                raise UserError(f"{folder} does not match its checksum: {WEIGHTS} or {CONFIG} is truncated or altered")
            tensors = safetensors.torch.load(weights)
            seen = {
                name.removeprefix(_SEEN): tensors.pop(name).numpy().view(np.uint64)
                for name in list(tensors)
                if name.startswith(_SEEN)
            }
            tasks = [Task(**task | {"classes": tuple(task["classes"])}) for task in config["tasks"]]
            network, encoders = kind(**config["network"]["init_args"]), Encoders.from_dict(config["encoders"])
            widths, temperatures = dict(config["widths"]), config["temperatures"]
            return cls(network, tasks, widths, encoders, tensors, temperatures, seen, config["about"], checksum)
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
            raise UserError(f"{folder} is not a whole qmtl model: {type(error).__name__}: {error}") from error


def locate(model: str | Path) -> Path:
    path = Path(model).expanduser()
    for folder in (
        (files.RELEASED / model, path, path / "model") if str(model) in files.released() else (path, path / "model")
    ):
        if (folder / CONFIG).is_file() and (folder / WEIGHTS).is_file():
            return folder
    if path.exists():
        raise UserError(
            f"{path} is not a model folder, with {CONFIG} and {WEIGHTS}. "
            "Pickles (.ckpt, .pt, .bin) are never loaded as models"
        )
    unknown = (
        f"no model {str(model)!r}: it is not a folder, a released model ({', '.join(files.released())}) "
        "or a Hugging Face repository"
    )
    if str(model).count("/") != 1 or path.parent.exists():
        raise UserError(unknown)
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(str(model), allow_patterns=[CONFIG, WEIGHTS]))
    except Exception as error:
        raise UserError(f"{unknown} that could be reached ({str(error).splitlines()[0]})") from error


def _checksum(config: dict[str, Any], weights: bytes) -> str:
    digest = hashlib.sha256(weights)
    digest.update(json.dumps(config, sort_keys=True).encode())
    return digest.hexdigest()
