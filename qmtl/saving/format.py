"""The shareable form of a model: safetensors and JSON, from which nothing is ever run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from qmtl import __version__, files, hardware
from qmtl.encoders import hub
from qmtl.encoders.pinning import shareable
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.models.model import Model, ModelSpec
from qmtl.saving import artifacts, migrations
from qmtl.tasks.calibration import Calibration

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
_SEEN = "seen/"


@dataclass(frozen=True)
class SavedModel:
    spec: ModelSpec
    weights: Mapping[str, Tensor]
    calibration: Calibration = field(default_factory=Calibration)
    seen: Mapping[str, np.ndarray] = field(default_factory=dict)  # by benchmark, what it and its ancestors trained on
    about: Mapping[str, Any] = field(default_factory=dict)  # for the model card
    checksum: str = ""  # once it has been read from files

    def restore(self, device: torch.device = hardware.CPU) -> Model:
        model = Model(self.spec, device=device)
        try:
            return model.adopt(self.weights).to(device)
        except (RuntimeError, AttributeError, KeyError) as error:
            raise UserError(f"the model's weights do not fit its network and encoder: {error}") from error

    def with_encoders(self, folders: Mapping[str, str | Path]) -> SavedModel:
        """The model with some modalities' encoders looked for elsewhere. Their revisions still have to match."""
        if unused := folders.keys() - (self.spec.widths.keys() & ENCODED):
            raise UserError(f"the model has no {', '.join(unused)} encoder: it reads {', '.join(self.spec.widths)}")
        moved = {name: replace(getattr(self.spec.encoders, name), name=str(folders[name])) for name in folders}
        return replace(self, spec=replace(self.spec, encoders=replace(self.spec.encoders, **moved)))

    def locate_encoders(self) -> None:
        for modality in self.spec.widths.keys() & ENCODED:
            hub.locate(getattr(self.spec.encoders, modality))

    def parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The settings as JSON holds them, and the tensors. They name no folder of this machine."""
        config = {"format": migrations.FORMAT, "qmtl": __version__}
        config |= replace(self.spec, encoders=shareable(self.spec.encoders)).to_dict()
        config |= {"calibration": asdict(self.calibration), "about": self.about}
        seen = {_SEEN + name: torch.from_numpy(hashes.view(np.int64)) for name, hashes in self.seen.items()}
        return json.loads(json.dumps(config)), {**self.weights, **seen}

    @classmethod
    def from_parts(cls, config: dict[str, Any], tensors: Mapping[str, Tensor], checksum: str = "") -> SavedModel:
        config = migrations.model_config(config)
        weights = {name: value for name, value in tensors.items() if not name.startswith(_SEEN)}
        seen = {
            name.removeprefix(_SEEN): value.cpu().numpy().view(np.uint64)
            for name, value in tensors.items()
            if name.startswith(_SEEN)
        }
        calibration = Calibration.from_dict(config["calibration"])
        return cls(ModelSpec.from_dict(config), weights, calibration, seen, config["about"], checksum)

    def save(self, folder: Path) -> None:
        config, tensors = self.parts()
        weights = safetensors.torch.save({name: value.contiguous() for name, value in tensors.items()})
        files.write(folder / WEIGHTS, weights)
        files.write_json(folder / CONFIG, config | {"sha256": _checksum(config, weights)})

    @classmethod
    def read(cls, model: str | Path) -> SavedModel:
        """From a released model's name, a folder or a Hugging Face repository."""
        folder = locate(model)
        try:
            config, weights = json.loads((folder / CONFIG).read_bytes()), (folder / WEIGHTS).read_bytes()
            if "network" not in config and "format" not in config:
                raise UserError(f"{folder} is not a qmtl model")
            migrations.check_format(config["format"], folder / CONFIG)
            if (checksum := config.pop("sha256")) != _checksum(config, weights):
                raise UserError(f"{folder} does not match its checksum: {WEIGHTS} or {CONFIG} is truncated or altered")
            return cls.from_parts(config, safetensors.torch.load(weights), checksum)
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
            raise UserError(f"{folder} is not a whole qmtl model: {type(error).__name__}: {error}") from error


def locate(model: str | Path) -> Path:
    path = artifacts.download(str(model)) if str(model).startswith(artifacts.PREFIX) else Path(model).expanduser()
    for folder in (
        (files.RELEASED / model, path, path / "model") if str(model) in files.released() else (path, path / "model")
    ):
        if (folder / CONFIG).is_file() and (folder / WEIGHTS).is_file():
            return folder
    if (path / files.EXPORT).is_file():
        raise UserError(f"{path} is an export, which only predicts: name the model that it was made from")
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
