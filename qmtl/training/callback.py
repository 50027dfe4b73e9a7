"""The base of qmtl's callbacks."""

from typing import Any

import pytorch_lightning as pl

IDLE: Any = None  # Lightning skips a hook that cannot be called, and spends a few microseconds on an empty one


class Callback(pl.Callback):
    """Costs nothing in a training step but the hooks that it defines. On frozen features a step takes milliseconds."""

    on_train_batch_start = on_train_batch_end = IDLE
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = IDLE
