"""Quantum-inspired multitask learning."""

__version__ = "0.2.0"

from qmtl.api import compare, finetune, fit, load, study, test
from qmtl.errors import UserError
from qmtl.run import Run

__all__ = ["Run", "UserError", "compare", "finetune", "fit", "load", "study", "test"]
