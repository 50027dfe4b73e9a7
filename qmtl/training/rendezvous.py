"""How several processes find each other, and how long they wait."""

import os
import socket
import sys
import threading
from datetime import timedelta

from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy

from qmtl import cluster

SILENT_SECONDS = 30


class Ranks(DDPStrategy):
    def __init__(self) -> None:
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first step, which would
        # change the order of the sums, and so the last bits, of a resumed run.
        super().__init__(
            find_unused_parameters=True, broadcast_buffers=False, timeout=timedelta(seconds=cluster.timeout())
        )

    def setup_distributed(self) -> None:
        reminder = threading.Timer(SILENT_SECONDS, self._say_who_waits)
        reminder.start()
        try:
            super().setup_distributed()
        finally:
            reminder.cancel()

    def _say_who_waits(self) -> None:
        assert self.cluster_environment is not None
        place = f"{self.cluster_environment.main_address}:{self.cluster_environment.main_port}"
        print(
            f"Rank {self.global_rank} of {self.world_size}, on {socket.gethostname()}, is waiting for the others at "
            f"{place}. It gives up after {cluster.timeout():g} seconds (QMTL_TIMEOUT)",
            file=sys.stderr,
        )


class SlurmStep(SLURMEnvironment):
    """The tasks of one srun, which may use only some of its job's nodes."""

    def __init__(self, tasks_per_node: int) -> None:
        os.environ["SLURM_NTASKS_PER_NODE"] = str(tasks_per_node)  # Lightning insists on it
        super().__init__(auto_requeue=False)  # its requeueing saves inside a signal handler

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
