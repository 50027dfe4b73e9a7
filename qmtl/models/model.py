"""A whole model: tuned encoders if there are any, feature scaling and a network, built from a spec."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qmtl import hardware, quantum
from qmtl.data.batch import Batch, EncodedSplit
from qmtl.data.schema import Task
from qmtl.data.streams import AlignedStream, Stream
from qmtl.encoders import Encoders
from qmtl.encoders.tuned import TunedText
from qmtl.encoders.tuned_media import TunedAudio, TunedVision
from qmtl.encoders.tuning import TunedEncoder
from qmtl.errors import UserError
from qmtl.models.blocks import Named, variation
from qmtl.models.network import Network, Output, built
from qmtl.tasks.calibration import Outputs
from qmtl.tasks.joint import Link, both_ways, pair_counts, smoothed_lifts, spanning

_SCALING_SAMPLE = 20_000  # turns
_TUNED_SAMPLE = 128  # turns, where each has to go through its encoder
_TUNED = {"text": TunedText, "audio": TunedAudio, "vision": TunedVision}


@dataclass(frozen=True)
class ModelSpec:
    """All that it takes to build a model, short of its weights."""

    network: Network  # as settings
    tasks: Sequence[Task]
    widths: Mapping[str, int]  # each stream's number of features; a tuned encoder knows its own
    encoders: Encoders
    links: Sequence[Link] = ()  # the pairs of tasks that are predicted jointly

    def to_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.description(),
            "tasks": [asdict(task) for task in self.tasks],
            "widths": list(self.widths.items()),
            "encoders": asdict(self.encoders),
            "links": list(self.links),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ModelSpec:
        if (kind := Network.registry.get(values["network"]["class_path"])) is None:
            raise UserError(
                f"the model names the network {values['network']['class_path']!r}, which is not one of qmtl's. "
                "A model never imports code: if that class is yours, import its module first"
            )
        tasks, links = [Task(**task) for task in values["tasks"]], [(a, b) for a, b in values["links"]]
        encoders = Encoders.from_dict(values["encoders"])
        return cls(kind(**values["network"]["init_args"]), tasks, dict(values["widths"]), encoders, links)


class Scaling(nn.Module):
    """Standardises each feature: encoders have a few dimensions far larger than the rest. NaN becomes the mean."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, values: Tensor) -> None:
        known = ~values.isnan()
        spread, self.mean = torch.std_mean(values.where(known, values.nanmean(0).nan_to_num()), dim=0, correction=0)
        spread *= (len(values) / known.sum(0).clamp(min=1)).sqrt()
        self.scale = torch.where(spread > 1e-6 * self.mean.abs().clamp(min=1e-6), 1 / spread, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.exactly(features).nan_to_num_()

    def exactly(self, features: Tensor) -> Tensor:
        """For a tuned encoder, whose NaN is no missing value, and must reach the loss."""
        return (features - self.mean).mul_(self.scale)


class Lift(nn.Module):
    """Links two tasks of a network that has no way of its own: a table that is added to the second task's logits."""

    def __init__(self, first: Task, second: Task) -> None:
        super().__init__()
        self.pair = first, second
        self.table = nn.Parameter(torch.zeros(first.width, second.width))


class Model(nn.Module):
    """With `trainable`, a tuned encoder is ready to learn. Without it, the model is ready to `adopt` weights.

    Args:
        inherited: Weights that come from a parent, and so count as learned even if they are not trained here.
        device: Where tuned encoders are loaded, so that a large one is never held twice.
        mixed: Whether they will run under bfloat16 autocast.
    """

    text: TunedText | None

    def __init__(
        self,
        spec: ModelSpec,
        trainable: bool = False,
        inherited: Collection[str] = (),
        device: torch.device = hardware.CPU,
        mixed: bool = False,
    ) -> None:
        super().__init__()
        tuned = spec.encoders.tuned_among(spec.widths)
        for name, kind in _TUNED.items():
            setattr(self, name, kind(spec.encoders, device, mixed) if name in tuned else None)
        widths = {**spec.widths, **{name: encoder.width for name, encoder in self.tuned.items()}}
        scaled = {name: width for name, width in widths.items() if name not in tuned or self.tuned[name].standardised}
        if spec.encoders.text.words and "text" in widths and "text" not in tuned:
            scaled["words"] = widths["text"]
        self.spec, self.tasks = replace(spec, widths=widths), {task.name: task for task in spec.tasks}
        self.scalings = Named({name: Scaling(width) for name, width in scaled.items()})
        linked = {task for link in spec.links for task in link}
        self.network = built(spec.network, widths, spec.tasks, widths.keys() - scaled.keys(), linked)
        tabled = () if spec.network.conditions else both_ways(spec.links)
        self.lifts = Named({f"{a}/{b}": Lift(self.tasks[a], self.tasks[b]) for a, b in tabled})
        for encoder in self.tuned.values() if trainable else ():
            encoder.make_trainable()
        self._trained = {name for name, parameter in self.named_parameters() if parameter.requires_grad} | {*inherited}

    @property
    def tuned(self) -> dict[str, TunedEncoder]:
        return {name: part for name, part in self.named_children() if isinstance(part, TunedEncoder)}

    @torch.no_grad()
    def fit_statistics(self, train: EncodedSplit) -> None:
        """Set what starts from the training data, and not from a random draw."""
        for name, scaling in self.scalings:
            if name in train.inputs:
                scaling.fit(_some_encoded(self.tuned[name], train, name))
            elif name != "text" and (steps := train.sequences.get("text" if name == "words" else name)):
                scaling.fit(_some_vectors(steps, _SCALING_SAMPLE // 16))
            else:
                scaling.fit(_some_vectors(train.streams[name], _SCALING_SAMPLE))
        for _, lift in self.lifts:
            lift.table.copy_(torch.from_numpy(smoothed_lifts(pair_counts(*lift.pair, train.split.targets))))

    def prepare(self, batch: Batch) -> Batch:
        """The batch as the network reads it. A modality that the data lacks is absent on every turn."""
        features, present = {}, {}
        for name, width in self.spec.widths.items():
            if name not in batch.present:
                present[name] = torch.zeros_like(batch.position, dtype=torch.bool)
                features[name] = torch.zeros(len(batch), width, device=batch.position.device)
            elif name in self.tuned:  # a predictor has run the encoder already
                vectors = self.tuned[name](batch.inputs[name]) if name in batch.inputs else batch.features[name]
                present[name] = batch.present[name]
                features[name] = self.scalings[name].exactly(vectors) if self.tuned[name].standardised else vectors
            else:
                present[name], features[name] = batch.present[name], self.scalings[name](batch.features[name])
        sequences = {
            name: (self.scalings["words" if name == "text" else name](vectors), counts)
            for name, (vectors, counts) in batch.sequences.items()
        }
        return replace(batch, features=features, present=present, sequences=sequences)

    def forward(self, batch: Batch) -> Output:
        """The logits are not yet calibrated."""
        prepared = self.prepare(batch)
        with torch.autocast(batch.position.device.type, enabled=False):  # amplitudes need float32
            output = self.network(prepared)
        if self.lifts.blocks:
            output.conditional = partial(self._lifted, output.logits)
        return output

    def explain(self, output: Output) -> dict[str, Tensor]:
        """For each turn: relative entropies, the network's own account, and the order effects of linked tasks."""
        entropies, effects = {}, {}
        if output.outcomes is not None and output.bases is not None:
            gains = quantum.pairwise_gains(output.outcomes, output.bases)
            pairs = permutations(enumerate(self.tasks), 2)
            entropies = {f"qre/{first}_to_{second}": gains[:, a, b] for (a, first), (b, second) in pairs}
        for first, second in both_ways(self.spec.links):
            chances, after = output.logits[first].softmax(-1), self.after_each(output, first, second).softmax(-1)
            indirect = (chances[..., None] * after).sum(1)
            effects[f"order_effect/{first}_to_{second}"] = variation(indirect, output.logits[second].softmax(-1))
        return entropies | output.explain() | effects

    def arrays(self, output: Output, chosen: Tensor | slice = slice(None)) -> Outputs:
        """What decisions are made from, for the chosen turns."""
        links = both_ways(spanning(self.spec.links))
        return Outputs(
            {task: logits[chosen].detach().cpu().numpy() for task, logits in output.logits.items()},
            {link: self.after_each(output, *link)[chosen].detach().cpu().numpy() for link in links},
        )

    def learned(self) -> dict[str, Tensor]:
        """All that training can change. The rest is the encoder as published."""
        state = self.state_dict()
        return {name: value for name, value in state.items() if name in self._trained or not is_encoders(name)}

    def adopt(self, learned: Mapping[str, Tensor]) -> Model:
        """Take on learned weights, for inference."""
        for prefix, part in self.named_children():
            own = {name.partition(".")[2]: value for name, value in learned.items() if name.startswith(f"{prefix}.")}
            if isinstance(part, TunedEncoder):
                part.merge(own)
            else:
                part.load_state_dict(own)
        return self.eval()

    def after_each(self, output: Output, first: str, second: str) -> Tensor:
        """The second task's logits after each class of the first, (turns, classes, classes)."""
        if (first, second) not in output.after_each:
            assert output.conditional is not None
            logits = output.logits[first]
            classes = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
            output.after_each[first, second] = output.conditional(first, second, classes)
        return output.after_each[first, second]

    def _lifted(self, logits: Mapping[str, Tensor], first: str, second: str, classes: Tensor) -> Tensor:
        # The network trains as it was published: the link's loss reaches only the table.
        return logits[second].detach()[:, None] + nn.functional.embedding(
            classes, self.lifts[f"{first}/{second}"].table
        )


def is_encoders(weight: str) -> bool:
    """Whether a weight, by its name in a model, is part of a tuned encoder."""
    return weight.partition(".")[0] in _TUNED


def _spaced(present: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(present)
    return rows[:: len(rows) // count + 1]


def _some_vectors(stream: Stream | AlignedStream, count: int) -> Tensor:
    return torch.from_numpy(stream.gather(_spaced(stream.present, count))[0])


def _some_encoded(encoder: TunedEncoder, train: EncodedSplit, name: str) -> Tensor:
    """Text is read after the two turns before it, since context moves a decoder's features."""
    stream, position = train.inputs[name], train.split.position
    rows = _spaced(stream.present, _TUNED_SAMPLE)
    pieces = [stream.items[row - min(position[row], 2 * (name == "text")) : row + 1] for row in rows]
    return encoder.eval()(pieces).cpu()[np.cumsum(list(map(len, pieces))) - 1]
