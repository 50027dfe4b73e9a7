"""Quantum-inspired multitask learning."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from qmtl.predictor import Predictor

__version__ = "0.1.0"


def load(model: str | Path, device: str | None = None) -> Predictor:
    """Load a released model by name, a model folder or a Hugging Face repository, ready to predict."""
    from qmtl.predictor import Predictor  # here, so that `import qmtl` does not import torch

    return Predictor(model, device)
