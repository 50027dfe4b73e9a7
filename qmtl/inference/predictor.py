"""Prediction through torch, without Lightning."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qmtl import console, hardware
from qmtl.data.batch import EncodedSplit
from qmtl.data.schema import MEDIA
from qmtl.data.split import Split
from qmtl.data.streams import Stream
from qmtl.encoders.encode import StreamEncoder
from qmtl.encoders.reader import Reader
from qmtl.encoders.tokens import Reading
from qmtl.inference.base import BasePredictor, Encoded, Explanations
from qmtl.inference.live import LiveText
from qmtl.saving.format import SavedModel
from qmtl.tasks.calibration import Outputs


class Predictor(BasePredictor):
    """A saved model, ready for rows."""

    def __init__(
        self, model: str | Path | SavedModel, device: str | None = None, encoders: Mapping[str, str] | None = None
    ) -> None:
        saved = (model if isinstance(model, SavedModel) else SavedModel.read(model)).with_encoders(encoders or {})
        self.device = hardware.named_device(device)
        self.model = saved.restore(self.device)
        self.spec = spec = self.model.spec
        self.encoder = StreamEncoder(spec.encoders, list(spec.widths), self.device)
        offline = self.model.text is not None and spec.encoders.tuning.offline
        sees_later = offline or bool(getattr(spec.network, "lookahead", 0))
        reach, cuts = spec.network.reach, self.encoder.cuts
        super().__init__(spec.tasks, spec.widths, spec.links, saved.calibration, reach, sees_later, cuts)

    def live_text(self) -> LiveText | None:
        return LiveText(self.model.text.windowing, self._read) if self.model.text else None

    @torch.inference_mode()
    def encode(self, split: Split, modalities: Collection[str], live: LiveText | None = None) -> Encoded:
        unread: dict[str, Any] = {name: None for name in MEDIA if name in self.widths and name not in modalities}
        if unread:  # so that no file is decoded in vain
            split = replace(split, turns=[turn._replace(**unread) for turn in split.turns])
        encoded = self.encoder.directly(split, self.widths)
        for (modality, path), why in encoded.skipped.items():
            console.say(f"Predicting without the {modality} of {path}: {why}")
        streams = {name: stream for name, stream in encoded.streams.items() if name in modalities}
        for name in filter(modalities.__contains__, encoded.inputs):
            raw, tuned = encoded.inputs[name], self.model.tuned[name]
            if live and name == "text":
                vectors = live.add(*raw.items)
            else:
                parts = (tuned(encoded.batch(chunk).inputs[name]) for chunk in encoded.chunks())
                vectors = np.concatenate([part.cpu().numpy() for part in parts])
            streams[name] = Stream.where(vectors, raw.present)
        return streams, {name: stream for name, stream in encoded.sequences.items() if name in modalities}

    @torch.inference_mode()
    def outputs(self, split: Split, encoded: Encoded, explain: bool) -> tuple[Outputs, Explanations]:
        gathered = EncodedSplit(split, *encoded)
        parts, explanations = [], dict[str, list[float]]()
        for chunk in gathered.chunks():
            output = self.model(gathered.batch(chunk).to(self.device))
            parts.append(self.model.arrays(output))
            for name, values in self.model.explain(output).items() if explain else ():
                explanations.setdefault(name, []).extend(values.tolist())
        return Outputs.joined(parts), explanations

    def _read(self, reading: Reading, memory: list[Any]) -> tuple[np.ndarray, list[Any]]:
        assert self.model.text is not None
        vectors, memory = Reader(self.model.text)(*(torch.from_numpy(part).to(self.device) for part in reading), memory)
        return vectors.cpu().numpy(), memory
