"""Starting the other ranks on this machine.

Lightning would start them by rerunning the user's whole program. Here each runs only `qmtl` on the run's config.yaml.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import distributed

from qmtl import console, interrupts


def left_to_start(trainer: pl.Trainer) -> int:
    """How many ranks no launcher has started."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    alone = isinstance(environment, LightningEnvironment) and not environment.creates_processes_externally
    return trainer.num_devices - 1 if alone else 0


@contextmanager
def other_ranks(trainer: pl.Trainer, arguments: Sequence[str]) -> Iterator[None]:
    if not (count := left_to_start(trainer)):
        yield
        return
    port = trainer.strategy.cluster_environment.main_port  # type: ignore[attr-defined]
    os.environ.update(MASTER_PORT=str(port), WORLD_SIZE=str(count + 1), LOCAL_RANK="0")
    shared = os.environ | {"QMTL_LAUNCHER": str(os.getpid()), "PYTHONPATH": os.pathsep.join(sys.path)}
    command, over = [sys.executable, "-m", "qmtl", *arguments], threading.Event()
    children = [subprocess.Popen(command, env=shared | {"LOCAL_RANK": str(rank + 1)}) for rank in range(count)]
    for child in children:
        threading.Thread(target=_watch, args=(child, over), daemon=True).start()
    try:
        yield
    finally:
        over.set()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)  # it may be printing the cause
            child.kill()
            child.wait()
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _watch(child: subprocess.Popen[bytes], over: threading.Event) -> None:
    """Once the ranks have met, a death ends the next collective. Before that, this one would wait in vain."""
    if child.wait() and not over.is_set() and not distributed.is_initialized():
        console.say("qmtl: error: another rank ended before the ranks had met")
        interrupts.leave(interrupts.exit_status(interrupts.received) if interrupts.received else 1)
