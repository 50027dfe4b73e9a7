"""Writing an export, and checking it against its source before it takes its place."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from qmtl import __version__, files
from qmtl.data.columns import Columns
from qmtl.data.dialogues import Table
from qmtl.data.schema import Conversation
from qmtl.data.split import Split
from qmtl.encoders.frozen import TextExtractor
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.exporting import graphs
from qmtl.exporting.int8 import quantise
from qmtl.inference import exported
from qmtl.inference.predictor import Predictor
from qmtl.inference.request import Prediction
from qmtl.models import QPM, Classical
from qmtl.models.model import ModelSpec
from qmtl.saving.format import SavedModel
from qmtl.tasks import Task

_FILES = {files.EXPORT, exported.TOKENIZER} | {
    f"{graph}{data}" for graph in (exported.ENCODER, exported.NETWORK) for data in ("", ".data")
}
_SAMPLE_TURNS = 1200
_SMOOTHING_TURNS = 128
_FAR_APART = 1e-3  # float32 rounding stays well below it
_TOKENIZER = (
    "model_max_length",
    "truncation_side",
    *(f"{kind}_token_id" for kind in ["cls", "sep", "bos", "eos", "mask"]),
)


@dataclass(frozen=True)
class Agreement:
    """Of one task's answers with the source model's."""

    task: str
    turns: int
    same_labels: float | None  # a share; a regression has none
    largest_difference: float  # in a probability or, for a regression, in the value, as a share of its spread

    @classmethod
    def of(cls, task: Task, ours: Sequence[Prediction], theirs: Sequence[Prediction]) -> Agreement:
        pairs = [(a[task.name], b[task.name]) for a, b in zip(ours, theirs, strict=True)]
        if task.continuous:
            return cls(task.name, len(pairs), None, max(abs(a["value"] - b["value"]) / b["std"] for a, b in pairs))
        same = np.mean([a | {"probabilities": None} == b | {"probabilities": None} for a, b in pairs])
        ours_, theirs_ = (np.array([list(pair[side]["probabilities"].values()) for pair in pairs]) for side in (0, 1))
        return cls(task.name, len(pairs), float(same), float(np.abs(ours_ - theirs_).max()))


def export(saved: SavedModel, out: Path, int8: bool, sample: Path, own_sample: bool) -> list[Agreement]:
    """`sample` is a table. Unless it is the user's own, it has only text, and features are drawn at random."""
    _check(saved.spec, out, int8)
    source = Predictor(_in_float32(saved), "cpu")
    conversations = _sample(source, sample, own_sample)
    expected = source.label(conversations, source.request())
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        (draft := Path(scratch, "export")).mkdir()
        _write(saved, source, draft, conversations if int8 else None)
        found = exported.ExportedPredictor(draft / files.EXPORT).label(conversations, source.request())
        agreements = [Agreement.of(task, found, expected) for task in source.tasks]
        worst = np.max([agreement.largest_difference for agreement in agreements])
        if not worst <= (np.inf if int8 else _FAR_APART):
            raise UserError(f"the export's answers differ from the model's by {worst:.2g}, so it was not kept")
        if out.exists():
            _check_replaceable(out)
            shutil.rmtree(out)
        draft.rename(out)
    return agreements


def _check(spec: ModelSpec, out: Path, int8: bool) -> None:
    if type(spec.network) not in (QPM, Classical):
        raise UserError(f"{type(spec.network).__name__} cannot be exported: only QPM and Classical can")
    if media := [name for name in spec.widths if name in ENCODED and name != "text"]:
        raise UserError(f"a model that reads {' and '.join(media)} cannot be exported: only text and features can")
    if int8 and "text" not in spec.widths:
        raise UserError("--int8 applies to the text encoder, and this model has none")
    if out.exists():
        _check_replaceable(out)


def _check_replaceable(out: Path) -> None:
    """Only an earlier export's own files are ever deleted."""
    own = _FILES if (out / files.EXPORT).is_file() else set()
    if others := sorted({path.name for path in out.iterdir()} - own):
        raise UserError(f"{out} holds {others[0]}, which is no part of an export: choose a new or empty folder")


def _in_float32(saved: SavedModel) -> SavedModel:
    encoders = saved.spec.encoders
    parts = {name: replace(getattr(encoders, name), precision="float32") for name in ("text", "tuning")}
    return replace(saved, spec=replace(saved.spec, encoders=replace(encoders, **parts)))


def _sample(source: Predictor, path: Path, own: bool) -> list[Conversation]:
    table = source.request().file(path) if own else Table(path, Columns())
    if not (conversations := [dialogue.turns for dialogue in next(table.batches(_SAMPLE_TURNS), [])]):
        raise UserError(f"{path} has no rows")
    if own:
        return conversations
    random = np.random.default_rng(0)

    def drawn() -> dict[str, np.ndarray]:
        scalings = ((name, scaling) for name, scaling in source.model.scalings if name not in ("text", "words"))
        return {
            name: (scaling.mean.numpy() + random.normal(size=len(scaling.mean)) / scaling.scale.numpy()).astype("f")
            for name, scaling in scalings
            if random.random() < 0.9
        }

    return [[turn._replace(features=drawn()) for turn in turns] for turns in conversations]


@torch.no_grad()
def _write(saved: SavedModel, source: Predictor, folder: Path, smoothing: list[Conversation] | None) -> None:
    """This uses the source up."""
    config, text = saved.parts()[0], source.model.text
    about: dict[str, Any] = {"format": exported.FORMAT, "qmtl": __version__, "source": saved.checksum}
    about |= {key: config[key] for key in ("tasks", "widths", "links", "calibration", "encoders")}
    about |= {"int8": bool(smoothing), "reach": source.reach, "sees_later": source.sees_later}
    about["windowing"] = text and asdict(text.windowing)
    if "text" in source.widths:
        extractor = cast(TextExtractor, source.encoder.extractors.get("text"))
        tokenizer = source.encoder.tokenizer.tokenizer if text else extractor.tokenizer
        if not tokenizer.is_fast:
            raise UserError(f"{type(tokenizer).__name__} cannot be exported: it is not one of the tokenizers library's")
        tokenizer.backend_tokenizer.save(str(folder / exported.TOKENIZER), pretty=False)
        about["tokenizer"] = {name: getattr(tokenizer, name) for name in _TOKENIZER}
        if live := source.live_text():
            live.add([5, 6, 7])  # any tokens: the graph needs only the shapes of the memory
        if smoothing:
            count = np.searchsorted(np.cumsum(list(map(len, smoothing))), _SMOOTHING_TURNS) + 1
            quantise((text or extractor).encoder, lambda: source.encode(Split.of(smoothing[:count]), ["text"]))
        if text and live:
            graphs.write_tuned(text, live.memory, folder / exported.ENCODER)
        else:
            graphs.write_frozen(extractor, folder / exported.ENCODER)
    graphs.write_network(source.model, folder / exported.NETWORK)
    about["files"] = sorted(path.name for path in folder.iterdir() if path.stat().st_size)
    files.write_json(folder / files.EXPORT, about | {"checksum": exported.checksum(about, folder)})
