"""Starting upload.py, and waiting for it no longer than a job can spare."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Literal

from qmtl import console, interrupts
from qmtl.training import upload

SECONDS_AFTER_A_SIGNAL = 20  # SLURM kills a job 30 seconds after TERM
SECONDS_FOR_A_MODEL = 900  # more, once the server has answered
CLIENT = {"WANDB_INIT_TIMEOUT": "20", "WANDB_ERROR_REPORTING": "false"}  # unless the user has set them


class Uploader:
    def __init__(self, journal: Path, mode: Literal["online", "offline", "sync"]) -> None:
        self.command = [sys.executable, "-uP", upload.__file__, str(journal), mode]
        self.extra_seconds = 0
        self._start()

    def finish(self, seconds: float) -> int | None:
        """The process's exit status, or None if its time ran out."""
        began, latest, restarted = time.monotonic(), math.inf, False
        try:
            while (now := time.monotonic()) < min(began + seconds + self.extra_seconds, latest):
                if interrupts.received:
                    latest = min(latest, now + SECONDS_AFTER_A_SIGNAL)
                self.listener.join(0.1)
                if not self.listener.is_alive():
                    if restarted or self.process.returncode in (upload.UPLOADED, upload.OFFLINE, upload.UNREACHED):
                        return self.process.returncode
                    restarted = True  # it has most likely died of TERM, which SLURM sends to every process of a job
                    self._start()
            return None
        finally:
            self.process.kill()

    def _start(self) -> None:
        environment = CLIENT | os.environ
        environment.pop("WANDB_SERVICE", None)  # that of the user's own program
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=environment,
            start_new_session=True,  # out of Ctrl-C's reach
        )
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def _listen(self) -> None:
        """This ends once the process and the client's service, which shares its output, have both gone."""
        with self.process:
            for line in map(str.rstrip, self.process.stdout or ()):
                if line == upload.STOP:
                    interrupts.received = signal.SIGINT
                elif line == upload.MODEL:
                    self.extra_seconds = SECONDS_FOR_A_MODEL
                if not line.startswith("wandb: ") or "ERROR" in line:  # it warns of each step that the server has
                    console.say(line)
