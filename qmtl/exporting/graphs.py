"""A model's text encoder and its network, each as an ONNX graph."""

import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qmtl.data.batch import Batch
from qmtl.encoders.frozen import TextExtractor
from qmtl.encoders.reader import Reader
from qmtl.encoders.tokens import Reading
from qmtl.encoders.tuned import TunedText
from qmtl.exporting.real import RealQPM
from qmtl.inference.exported import runtime
from qmtl.models import QPM
from qmtl.models.model import Model
from qmtl.models.network import SingleTasks
from qmtl.tasks.joint import both_ways, spanning

_ANY = torch.export.Dim.DYNAMIC


class _Network(nn.Module):
    """Each task's logits, and then the conditional logits of each link. It takes over the model."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.links = model, both_ways(spanning(model.spec.links))
        model.network = in_real_numbers(model.network)

    def forward(self, position: Tensor, speaker: Tensor, features: list[Tensor], present: list[Tensor]) -> list[Tensor]:
        vectors, masks = (dict(zip(self.model.spec.widths, part, strict=True)) for part in (features, present))
        unused: dict[str, Any] = dict.fromkeys(["labels", "labelled", "source", "rows"])
        output = self.model(Batch(position, position, speaker, vectors, masks, **unused))
        logits = [output.logits[task] for task in self.model.tasks]
        return logits + [self.model.after_each(output, *link) for link in self.links]


class _Frozen(nn.Module):
    def __init__(self, extractor: TextExtractor) -> None:
        super().__init__()
        self.encode, self.encoder = extractor.encode, extractor.encoder

    def forward(self, ids: Tensor) -> Tensor:
        return self.encode(ids)[:, 0]


def write_network(model: Model, path: Path) -> None:
    network, widths, turns = _Network(model), model.spec.widths.values(), 11
    example = torch.arange(turns), torch.zeros(turns, dtype=torch.int64)
    streams = [torch.zeros(turns, width) for width in widths], [torch.ones(turns, dtype=torch.bool) for _ in widths]
    inputs = ["position", "speaker", *(f"{kind}_{n}" for kind in ("features", "present") for n in range(len(widths)))]
    outputs = [f"logits_{n}" for n in range(len(model.tasks))] + [f"conditional_{n}" for n in range(len(network.links))]
    each = [{0: _ANY}] * len(widths)
    _write(network, (*example, *streams), ({0: _ANY}, {0: _ANY}, each, each), inputs, outputs, path)


def write_frozen(extractor: TextExtractor, path: Path) -> None:
    _write(_Frozen(extractor), (torch.full((3, 5), 5),), ({0: _ANY, 1: _ANY},), ["ids"], ["vectors"], path)


def write_tuned(text: TunedText, memory: Sequence[Tensor], path: Path) -> None:
    """`memory` is any that the encoder has made, for its shapes."""
    past = [torch.zeros(1, part.shape[1], 7, part.shape[3]) for part in memory]
    reading = Reading(np.full(5, 5), np.arange(7, 12), np.ones((5, 12), bool), np.ones((3, 5), np.float32))
    shapes = {0: _ANY}, {0: _ANY}, {0: _ANY, 1: _ANY}, {0: _ANY, 1: _ANY}, [{2: _ANY}] * len(past)
    inputs = [*Reading._fields, *(f"memory_{n}" for n in range(len(past)))]
    outputs = ["vectors", *(f"longer_memory_{n}" for n in range(len(past)))]
    _write(Reader(text), (*map(torch.from_numpy, reading), past), shapes, inputs, outputs, path)


def in_real_numbers(network: Any) -> Any:
    if isinstance(network, SingleTasks):
        return SingleTasks({task: in_real_numbers(own) for task, own in network})
    return RealQPM(network) if isinstance(network, QPM) else network


@torch.no_grad()
def _write(module: nn.Module, example: Any, shapes: Any, inputs: list[str], outputs: list[str], path: Path) -> None:
    names: dict[str, Any] = {"input_names": inputs, "output_names": outputs}
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(), example, dynamic_shapes=shapes, optimize=False, verbose=False, **names
            )
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine's source files
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        program.save(Path(scratch, path.name), external_data=True)
        _simplify(Path(scratch, path.name), path)


def _simplify(source: Path, target: Path) -> None:
    """Fold constants and drop what is unused, in standard operators. Weights go into a file that can be mapped."""
    options = (onnxruntime := runtime()).SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{target.name}.data")
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
