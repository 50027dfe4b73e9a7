"""Getting an encoder's files, and loading them without running any code that they hold."""

from functools import cache
from pathlib import Path
from typing import Any

from qmtl import console
from qmtl.encoders.hashing import file_hashes
from qmtl.encoders.settings import Encoder
from qmtl.errors import UserError

_SUPPORT_FILES = ["*.json", "*.txt", "*.model"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def locate(encoder: Encoder) -> Path:
    """The encoder's folder. Once it has been downloaded, this uses no network."""
    return _locate(encoder.name, encoder.revision)


def identity(encoder: Encoder) -> str:
    """The commit that the encoder's files come from or, for a folder, a hash of them."""
    folder = locate(encoder)
    if not Path(encoder.name).expanduser().is_dir():
        return folder.name
    paths = sorted(str(path) for pattern in (*_SUPPORT_FILES, *_WEIGHTS) for path in folder.glob(pattern))
    found = f"folder-{int(file_hashes(paths).sum()):016x}"
    if encoder.revision not in (None, found):
        raise UserError(
            f"the encoder in {folder} has changed: its files are {found}, and {encoder.revision} is expected"
        )
    return found


@cache
def _locate(name: str, revision: str | None) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str) and _complete(Path(config).parent):
            return Path(config).parent
        console.say(f"Downloading {name}")
        for weights in _WEIGHTS:
            patterns = [*_SUPPORT_FILES, weights]
            folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
            if _complete(folder):
                return folder
    except Exception as error:
        raise UserError(
            f"the encoder {name!r} is not a folder, and could not be downloaded ({str(error).splitlines()[0]}). "
            "On a cluster, run `qmtl prepare --download-only` on the login node first"
        ) from error
    raise UserError(f"the encoder {name!r} has no PyTorch weights")


def _complete(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def load(auto_class: str, encoder: Encoder, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained` on the encoder's files."""
    import transformers

    transformers.logging.set_verbosity_error()  # an encoder's unused pretraining head is no news
    transformers.logging.disable_progress_bar()
    folder = locate(encoder)
    identity(encoder)  # a folder must still hold what the model was trained with
    try:
        return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the encoder {encoder.name!r}: {str(error).splitlines()[0]}") from error
