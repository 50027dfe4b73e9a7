"""Getting all of an encoder's files, and loading them without running any code that they hold."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qmtl import console, files
from qmtl.data.hashing import file_hashes
from qmtl.encoders.settings import Encoder, TextEncoder
from qmtl.errors import UserError

FOLDER = "folder-"  # a revision that starts so is a hash of a folder's files, not a commit
_SUPPORT_FILES = ("*.json", "*.txt", "*.model")
_MERGES = "*.codes"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_VOCABULARIES = (["tokenizer.json"], ["vocab.txt"], ["vocab.json", "merges.txt"], ["*.model"])
_NEVER_READ = re.compile(r"^decoder\.|pooler\.|masked_spec_embed|mask_token|num_batches_tracked")


def locate(encoder: Encoder) -> Path:
    """The folder that holds the whole encoder. Once it has been downloaded, this uses no network."""
    return _resolve(encoder)[0]


def identity(encoder: Encoder) -> str:
    """The commit that the encoder's files come from or, for a folder, a hash of them."""
    return _resolve(encoder)[1]


def read_json(encoder: Encoder, name: str) -> dict[str, Any]:
    """One of the encoder's files of settings, without the seconds that importing transformers takes."""
    return _json(locate(encoder) / name)


def folder_hash(folder: Path, patterns: tuple[str, ...] = (*_SUPPORT_FILES, _MERGES, *_WEIGHTS)) -> str:
    paths = sorted(str(path) for pattern in patterns for path in folder.glob(pattern))
    return f"{FOLDER}{int(file_hashes(paths).sum()):016x}"


def load(auto_class: str, encoder: Encoder, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained`, which would itself make up a vocabulary or weights that it lacks."""
    import transformers

    folder, loader = locate(encoder), getattr(transformers, auto_class).from_pretrained
    refusal = f"cannot load the encoder {encoder.name!r}"
    try:
        with quiet():
            if auto_class != "AutoModel":
                loaded, absent = loader(folder, trust_remote_code=False, **options), []
            else:
                loaded, report = loader(folder, trust_remote_code=False, output_loading_info=True, **options)
                absent = sorted(name for name in report["missing_keys"] if not _NEVER_READ.search(name))
    except Exception as error:  # tokenizers and safetensors raise their own kinds
        raise UserError(f"{refusal}: {_first_line(error)}") from error
    if absent:
        raise UserError(f"{refusal}: its files lack {len(absent)} of its weights, such as {absent[0]}")
    if auto_class == "AutoTokenizer" and len(loaded) <= len(loaded.added_tokens_decoder) + 1:
        raise UserError(f"{refusal}: its tokenizer has an empty vocabulary")
    return loaded


def _resolve(encoder: Encoder) -> tuple[Path, str]:
    if Path(encoder.name).expanduser().is_dir() or (encoder.revision or "").startswith(FOLDER):
        return _local(encoder)
    folder = _downloaded(encoder)
    return folder, folder.name


def _local(encoder: Encoder) -> tuple[Path, str]:
    """The named folder or, failing that, one where this user has had files with the same hash."""
    named, places = Path(encoder.name).expanduser(), files.cache_folder() / "encoders"
    revision = encoder.revision or folder_hash(named)
    record, known = places / re.sub(r"\W", "-", revision), []
    with suppress(OSError, ValueError):
        known = list(map(Path, record.read_text("utf-8").splitlines()))
    candidates = list(filter(Path.is_dir, dict.fromkeys([named, *known])))
    for folder in candidates:
        # Models of format 1 hold a hash that leaves out BERTweet's merges.
        if revision == folder_hash(folder) or revision == folder_hash(folder, (*_SUPPORT_FILES, *_WEIGHTS)):
            if lack := _lack(folder, encoder):
                raise UserError(f"the encoder in {folder} lacks {lack}")
            if folder.absolute() not in known:
                with suppress(UserError):  # a cache shared read-only still serves
                    files.write(record, "\n".join(map(str, [folder.absolute(), *filter(Path.is_dir, known)])))
            return folder, revision
    flag = f"--encoders.{encoder.modality}.name"
    if candidates:
        raise UserError(
            f"the encoder in {candidates[0]} has changed: its files are {folder_hash(candidates[0])}, and {revision} "
            f"is expected. Name the folder that has the same files with {flag}"
        )
    raise UserError(f"the encoder {encoder.name!r} ({revision}) is a folder that is not here: name it with {flag}")


def _downloaded(encoder: Encoder) -> Path:
    import huggingface_hub

    name, revision, lack = encoder.name, encoder.revision, None
    try:
        if isinstance(config := huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision), str):
            folder = Path(config).parent
            if not (lack := _lack(folder, encoder)):
                return folder
            revision = folder.name  # the rest of what is there, even if the branch has moved on
        console.say(f"Downloading {name}")
        for weights in _WEIGHTS:
            patterns = [*_SUPPORT_FILES, _MERGES, weights]
            folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
            if any(folder.glob(weights)):
                break
        if not (lack := _lack(folder, encoder)):
            return folder
        cause = "the hub is out of reach, or has no such files"
    except Exception as error:
        cause = _first_line(error)
    problem = f"lacks {lack}, which" if lack else "is not a folder, and"
    raise UserError(
        f"the encoder {name!r} {problem} could not be downloaded ({cause}). "
        "On a cluster, run `qmtl prepare --download-only` on the login node first"
    )


def _lack(folder: Path, encoder: Encoder) -> str | None:
    """What the folder still needs. A user's own `AutoModel.from_pretrained` fetches the weights alone."""

    def has(*patterns: str) -> bool:
        return all(any(path.is_file() for path in folder.glob(pattern)) for pattern in patterns)

    if not has("config.json"):
        return "config.json"
    if not has("model.safetensors") and not has("pytorch_model.bin"):
        indexes = (_json(folder / f"{name}.index.json") for name in ("model.safetensors", "pytorch_model.bin"))
        formats = [set(index["weight_map"].values()) for index in indexes if "weight_map" in index]
        absent = [sorted(shard for shard in shards if not (folder / shard).is_file()) for shards in formats]
        if all(absent):
            return f"its weights' shard {absent[0][0]}" if absent else "PyTorch weights"
    if not isinstance(encoder, TextEncoder):
        return None if has("*processor_config.json") else "preprocessor_config.json"
    config = _json(folder / "config.json") | _json(folder / "tokenizer_config.json")
    if config.get("tokenizer_class") in ("BertweetTokenizer", "PhobertTokenizer") and not has(_MERGES):
        return "its tokenizer's bpe.codes"
    reads_characters = config.get("model_type") == "canine" or config.get("tokenizer_class") == "ByT5Tokenizer"
    return None if reads_characters or any(has(*names) for names in _VOCABULARIES) else "its tokenizer's files"


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the encoder's {path}: {error}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def quiet() -> Iterator[None]:
    """An encoder's unused pretraining head is no news. The caller's own settings are put back."""
    import transformers

    logger = transformers.logging.get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logger.setLevel(level)
        transformers.logging.set_tqdm_hook(hook)
