"""The `qmtl` program."""

import os
import sys
import threading

from qmtl import interrupts


def run() -> None:
    interrupts.listen()  # before the slow imports, during which a signal would otherwise be fatal
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # each rank would warn of settings that are deliberate
    from tqdm import tqdm

    from qmtl.cli import main

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which `leave` would be warned of leaking
    interrupts.leave(main(sys.argv[1:]))


if __name__ == "__main__":
    run()
