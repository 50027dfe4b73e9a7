"""Saved models with random weights, and rows for them, without the seconds that training takes."""

import numpy as np
import torch

from qmtl.encoders import Encoders, TextEncoder, Tuning
from qmtl.models import QPM
from qmtl.models.model import Model, ModelSpec
from qmtl.saving.format import SavedModel
from qmtl.tasks import Rule, Task
from qmtl.tasks.calibration import Calibration
from tests.made_up import sentence

TASKS = [
    Task("mood", ("sad", "calm", "glad")),
    Task("stars", ("1", "2", "3", "4"), kind="ordinal"),
    Task("valence", kind="regression"),
    Task("topics", ("pets", "food"), kind="multilabel"),
]


def random_model(folder, encoder=None, network=None, words=False, **tuning):
    """It reads the feature `x` and, with an encoder, text. Each kind of task is there, and two are linked."""
    torch.manual_seed(0)
    encoders = Encoders(TextEncoder(encoder or "none", precision="float32", words=words), tuning=Tuning(**tuning))
    network, widths = network or QPM(state_dim=4, context_dim=2, reference=1.0), {"text": 16, "x": 3}
    links = [] if network.single_task else [("mood", "stars")]
    model = Model(ModelSpec(network, TASKS, widths if encoder else {"x": 3}, encoders, links), trainable=True)
    weights = {
        name: value + 0.2 * torch.randn_like(value) if value.is_floating_point() else value
        for name, value in model.learned().items()
    }
    SavedModel(model.spec, weights, Calibration({"mood": Rule(temperature=0.7)})).save(folder)
    return folder


def chat(turns, name="chat", seed=0):
    """Some turns lack their speaker, their text, their feature, or all three."""
    random = np.random.default_rng(seed)
    return [
        {
            "conversation": name,
            "speaker": str(random.choice(["Ana", "Bo", "Cy", ""])),
            "text": sentence(random, random.integers(1, 9)) if turn % 7 != 3 else "",
            "x": random.normal(size=3).tolist() if turn % 4 != 3 else None,
        }
        for turn in range(turns)
    ]


def assert_same(found, expected, tolerance=1e-4):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert abs(found - expected) <= tolerance if isinstance(expected, float) else found == expected
