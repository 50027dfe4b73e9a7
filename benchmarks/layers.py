"""An epoch over MELD's training dialogues, forward and backward: factored states against density matrices."""

import numpy as np
import torch

from benchmarks.common import best_of, data_root, report, seconds
from data_modules import MELD
from qmtl import models
from qmtl.data.batch import EncodedSplit
from qmtl.data.streams import Stream
from qmtl.models.network import built
from qmtl.models.qpm import Parts
from tests import dense


def epoch_of(widths):
    data = MELD(data_root("meld"))
    split, random = data.corpus["train"], np.random.default_rng(0)
    vectors = {name: random.standard_normal((len(split.turns), width), np.float32) for name, width in widths.items()}
    data.encoded = {
        "train": EncodedSplit(split, {name: Stream.of(list(vectors[name]), widths[name]) for name in widths})
    }
    return data.tasks, list(data.train_dataloader())


def qpm(widths):
    tasks, batches = epoch_of(widths)
    network = built(models.QPM(state_dim=32, context_dim=4), widths, tasks)
    inputs = [[part.detach().requires_grad_() for part in network.embed(batch)[:3]] for batch in batches]

    def factored(psi, contexts, weights):
        parts = Parts(psi, contexts, weights, silent=torch.zeros(len(psi), dtype=torch.bool))
        return network.measure(parts, torch.stack([basis() for _, basis in network.bases])).outcomes

    def epoch(layers):
        for parts in inputs:
            layers(*parts).square().sum().backward()

    torch.testing.assert_close(factored(*inputs[0]), dense.qpm_layers(network, *inputs[0]))
    times = best_of(2, lambda: epoch(factored), lambda: epoch(lambda *parts: dense.qpm_layers(network, *parts)))
    report(f"QPM's quantum layers, d = 128, {', '.join(widths)}", *times, "batched density matrices")


def qmnn(dim):
    widths = {"text": 600, "audio": 300, "vision": 300}
    tasks, batches = epoch_of(widths)
    network = built(models.QMNN(dim=dim, dropout=0.0), widths, tasks)

    def epoch(forward):
        for batch in batches:
            forward(batch)["emotion"].square().sum().backward()

    torch.testing.assert_close(network(batches[0]).logits, dense.qmnn(network, batches[0]), atol=1e-4, rtol=0)
    (ours,) = best_of(2, lambda: epoch(lambda batch: network(batch).logits))
    report(
        f"QMNN, d = {dim}",
        ours,
        seconds(lambda: epoch(lambda batch: dense.qmnn(network, batch))),
        "padded density matrices",
    )


def others():
    """Against their references in the tests, which go turn by turn: this only shows that none is slower."""
    widths = {"text": 768, "audio": 384}
    tasks, (batch, *_) = epoch_of(widths)
    batch.word_counts = torch.full((len(batch),), 14)
    batch.words = torch.randn(14 * len(batch), 768)
    kinds = {
        "qmf": models.QMF,
        "efnn": models.EFNN,
        "cfn": models.CFN,
        "qin": models.QIN,
        "qmn": models.QMN,
        "qmsa": models.QMSA,
        "dmatt_bigru": models.DMAttBiGRU,
    }
    for name, kind in kinds.items():
        network = built(kind(dropout=0.0), widths, tasks)
        forwards = (lambda network, batch: network(batch).logits, getattr(dense, name))
        steps = [
            lambda forward=forward, network=network: forward(network, batch)["emotion"].sum().backward()
            for forward in forwards
        ]
        report(f"one step of {name}", *best_of(2, *steps), "its dense reference")


def main():
    others()
    qpm({"text": 768})
    qpm({"text": 768, "audio": 384, "vision": 384})
    qmnn(100)
    qmnn(200)
