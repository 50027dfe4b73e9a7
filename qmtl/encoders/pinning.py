"""Fixing all that features depend on, so that a run keeps the ones it began with, and a shared model finds them."""

import os
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from qmtl import console, hardware
from qmtl.encoders import hub
from qmtl.encoders.settings import ENCODED, Encoder, Encoders, TextEncoder, Tuning
from qmtl.errors import UserError


def pinned(encoders: Encoders, modalities: Collection[str], device: torch.device) -> Encoders:
    """The settings with each used encoder fetched, its revision resolved, and a frozen one's `auto` precision chosen.

    Settings that cannot take effect are refused. Pinning again changes nothing.
    """
    encoders.check()
    used = {name: _identified(getattr(encoders, name)) for name in ENCODED if name in modalities}
    # A stored model or run is pinned already, and must go on working as it did.
    stored = bool(used) and all(encoder.revision == getattr(encoders, name).revision for name, encoder in used.items())
    for name, encoder in used.items():
        if encoder.precision == "auto" and name not in encoders.tuned_among(used):
            used[name] = replace(encoder, precision=_precision(encoder, device))
    result = replace(encoders, **used)
    for problem in _impossible(result, used.keys()):
        if not stored:
            raise UserError(problem)
        console.say(problem)
    if idle := list(_idle(result)):
        console.say(f"No effect while encoders.tuning.method is {encoders.tuning.method}: {', '.join(idle)}")
    return result


def shareable(encoders: Encoders) -> Encoders:
    """The settings without any local path. A folder becomes its bare name and its hash, by which it is found again."""
    return replace(encoders, **{name: _without_path(getattr(encoders, name)) for name in ENCODED})


def _identified(encoder: Any) -> Any:
    folder, revision = hub.locate(encoder), hub.identity(encoder)
    name = os.path.abspath(folder) if revision.startswith(hub.FOLDER) else encoder.name  # noqa: PTH100
    return replace(encoder, name=name, revision=revision)


def _without_path(encoder: Any) -> Any:
    folder = Path(encoder.name).expanduser()
    revision = encoder.revision or (hub.folder_hash(folder) if folder.is_dir() else None)
    if folder.is_absolute() or (revision or "").startswith(hub.FOLDER):
        return replace(encoder, name=Path(os.path.abspath(folder)).name, revision=revision)  # noqa: PTH100
    return encoder


def _precision(encoder: Encoder, device: torch.device) -> str:
    """That of most of the features already prepared, perhaps on another kind of machine, or else the hardware's."""
    from qmtl.encoders.cache import cached_bytes

    choices = ["bfloat16", "float32"] if hardware.has_bfloat16(device) else ["float32", "bfloat16"]
    return max(choices, key=lambda choice: cached_bytes(encoder, hardware.resolve_dtype(choice, device)))


def _impossible(encoders: Encoders, used: Collection[str]) -> Iterator[str]:
    tuning, tuned = encoders.tuning, encoders.tuned_among(used)
    if encoders.tuned and not tuned:
        other = f", or set encoders.tuning.modalities to [{', '.join(used)}]" if used else ""
        wanted = " or ".join(tuning.modalities) or "modality"
        yield f"encoders.tuning.method is {tuning.method}, but there is no {wanted} to tune on: set it to frozen{other}"
    if tuned and tuning.offline and "text" not in tuned:
        yield "encoders.tuning.offline needs a tuned text encoder: the others read one turn at a time"
    if "audio" in used:
        audio = encoders.audio
        processor = hub.read_json(audio, "processor_config.json").get("feature_extractor")
        limit = (processor or hub.read_json(audio, "preprocessor_config.json")).get("chunk_length")
        if limit and audio.max_seconds > limit and _changed(audio, "max_seconds"):
            yield f"encoders.audio.max_seconds is {audio.max_seconds:g}, but {audio.name} reads at most {limit} s"
    if "text" in used:
        text, limit = encoders.text, _token_limit(encoders.text)
        if text.max_tokens > limit and _changed(text, "max_tokens"):
            yield f"encoders.text.max_tokens is {text.max_tokens}, but {text.name} reads at most {limit} tokens"
        if "text" in tuned and tuning.window > limit and _changed(tuning, "window"):
            yield f"encoders.tuning.window is {tuning.window}, but {text.name} reads at most {limit} tokens"
        if "text" in tuned and text.max_tokens > tuning.longest_turn and _changed(text, "max_tokens"):
            yield (
                f"encoders.text.max_tokens is {text.max_tokens}, but a turn has at most {tuning.longest_turn} tokens "
                f"while encoders.tuning.window is {tuning.window}"
            )


def _token_limit(text: TextEncoder) -> int:
    config = hub.read_json(text, "config.json") | hub.read_json(text, "tokenizer_config.json")
    limits = (config.get(key) for key in ("model_max_length", "max_position_embeddings", "n_positions"))
    return int(min((limit for limit in limits if limit and limit > 0), default=2**31))


def _idle(encoders: Encoders) -> Iterator[str]:
    """Changed settings that the method ignores. They are only named, since a study's other arms may read them."""
    every = [item.name for item in fields(Tuning) if item.name != "method"]
    ignored = {"frozen": every, "full": ["rank", "scale", "precision"], "lora": []}[encoders.tuning.method]
    yield from (f"encoders.tuning.{name}" for name in ignored if _changed(encoders.tuning, name))
    for modality in encoders.tuned_among(ENCODED):
        settings = getattr(encoders, modality)
        unread = [name for name in ("layer", "precision") if hasattr(settings, name) and _changed(settings, name)]
        yield from (f"encoders.{modality}.{name}" for name in unread)


def _changed(settings: Any, name: str) -> bool:
    return getattr(settings, name) != getattr(type(settings)(), name)
