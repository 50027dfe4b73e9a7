"""A whole model: the tuned encoder if there is one, feature scaling, a network, and calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.data.split import Split, Vectors
from qmtl.encoders import Encoders
from qmtl.encoders.tuned import TunedText
from qmtl.models.blocks import Named
from qmtl.models.network import Network, Output, built

_SCALING_SAMPLE = 20_000  # turns


class Scaling(nn.Module):
    """Standardises each feature: encoders have a few dimensions far larger than the rest."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, vectors: Vectors, sample: int) -> None:
        rows = np.flatnonzero(vectors.counts)
        values = torch.from_numpy(vectors.gather(rows[:: len(rows) // sample + 1])[0])
        spread, self.mean = torch.std_mean(values, dim=0, correction=0)
        self.scale = torch.where(spread > 1e-6 * self.mean.abs().clamp(min=1e-6), 1 / spread, 1)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean).mul_(self.scale)


class Model(nn.Module):
    """
    Args:
        widths: Each modality's number of features. A tuned text encoder's is filled in.
    """

    def __init__(self, network: Network, tasks: Sequence[Task], widths: Mapping[str, int], encoders: Encoders) -> None:
        super().__init__()
        self.tasks, self.widths, self.encoders = list(tasks), dict(widths), encoders
        self.text = TunedText(encoders) if encoders.tuned and "text" in widths else None
        frozen = {name: width for name, width in widths.items() if name != "text" or self.text is None}
        if self.text is not None:
            self.widths["text"] = self.text.width
        elif encoders.text.words and "text" in widths:
            frozen["words"] = widths["text"]
        self.scalings = Named({name: Scaling(width) for name, width in frozen.items()})
        self.network = built(network, self.widths, self.tasks, uncentred=widths.keys() - frozen.keys())
        self.temperatures = dict.fromkeys((task.name for task in tasks), 1.0)
        self.inherited: set[str] = set()  # weights from a parent, which are kept even if they are now frozen

    def fit_scalings(self, train: Split) -> None:
        for name, scaling in self.scalings:
            if name in train.features:
                scaling.fit(train.features[name], _SCALING_SAMPLE)
            elif train.words is not None:
                scaling.fit(train.words, _SCALING_SAMPLE // 16)

    def prepare(self, batch: Batch) -> Batch:
        """The batch as the network reads it. A modality that the data lacks is absent on every turn."""
        features, present = {}, {}
        for name, width in self.widths.items():
            if name not in batch.present:
                present[name] = torch.zeros_like(batch.position, dtype=torch.bool)
                features[name] = torch.zeros(len(batch), width, device=batch.position.device)
            elif name == "text" and self.text is not None:
                present[name], features[name] = batch.present[name], self.text(batch.tokens)
            else:
                present[name], features[name] = batch.present[name], self.scalings[name](batch.features[name])
        words = None if batch.words is None else self.scalings["words"](batch.words)
        return replace(batch, features=features, present=present, words=words)

    def forward(self, batch: Batch) -> Output:
        """The logits are not yet calibrated: divide them by `temperatures`."""
        prepared = self.prepare(batch)
        with torch.autocast(batch.position.device.type, enabled=False):  # amplitudes need float32
            return self.network(prepared)

    def learned(self) -> dict[str, Tensor]:
        """All that training changes. The rest is the encoder as published."""
        tuned = {name for name, parameter in self.named_parameters() if parameter.requires_grad or ".lora_" in name}
        tuned |= self.inherited
        return {
            name: value for name, value in self.state_dict().items() if name in tuned or not name.startswith("text.")
        }

    def adopt(self, learned: Mapping[str, Tensor]) -> "Model":
        """Take on learned weights, for inference in float32."""
        if self.text is not None:
            self.text.merge(
                {name.removeprefix("text."): value for name, value in learned.items() if name.startswith("text.")}
            )
        for prefix, part in (("scalings.", self.scalings), ("network.", self.network)):
            part.load_state_dict(
                {name.removeprefix(prefix): value for name, value in learned.items() if name.startswith(prefix)}
            )
        return self.eval()
