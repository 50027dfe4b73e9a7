"""Stop signals. They are blocked from the first moment and received by a thread, so no handler ever runs inside a
collective or a write, and no child process inherits a fatal default.

Until training begins a signal ends the process at once, which is safe because every write is atomic. From then on it
is only noted, and the training loop acts on it between steps.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

REQUEUE = 75  # EX_TEMPFAIL: the exit status on which slurm/job.sbatch requeues
LOST = 76  # the wait for the other ranks ran out: it requeues a few times
_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}

received = 0  # the number of the latest signal
_deferring = False


class Interrupted(Exception):
    """Raised on every rank at once, after they have agreed to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def exit_status(number: int) -> int:
    return REQUEUE if number == signal.SIGUSR1 else 128 + number


def listen() -> None:
    """Call this before any other thread starts: threads inherit the mask."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=_receive, daemon=True).start()
    if parent := os.environ.get("QMTL_LAUNCHER"):
        threading.Thread(target=_follow, args=(int(parent),), daemon=True).start()


@contextmanager
def deferred() -> Iterator[None]:
    global _deferring
    _deferring = True
    try:
        yield
    finally:
        _deferring = False


def note_or_raise(number: int, frame: object) -> None:
    """Ctrl-C's handler in a host program: training saves before it stops, unless the user insists."""
    global received
    if received or not _deferring:
        raise KeyboardInterrupt
    received = number


def leave(status: int) -> NoReturn:
    """Exit at once. An orderly exit could wait for ever on a process group whose other ranks have gone."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _receive() -> None:
    global received
    while True:
        number = signal.sigwait(_SIGNALS)
        insisting = number == received == signal.SIGINT
        received = number
        if insisting or not _deferring:
            leave(exit_status(number))


def _follow(launcher: int) -> None:
    """A rank that rank 0 started ends with it, however it ends."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    leave(1)
