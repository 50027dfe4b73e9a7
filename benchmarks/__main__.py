"""`python -m benchmarks [PART ...]`: each feature beside its baseline, in one run."""

import importlib
import sys
import warnings

import torch

PARTS = (
    "layers",
    "training",
    "extraction",
    "tuning",
    "memory",
    "prediction",
    "exports",
    "deploying",
    "commands",
    "ranks",
    "scaling",
    "scale",
    "mosei",
)

warnings.simplefilter("ignore")
print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, GPU: {torch.cuda.is_available()}")
for part in sys.argv[1:] or PARTS:
    print(f"\n{part}")
    importlib.import_module(f"benchmarks.{part}").main()
