"""Working inside someone else's process, such as a notebook's, and leaving it as it was."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from qmtl import interrupts

_TALKATIVE = ("pytorch_lightning", "lightning_fabric", "torch.utils.flop_counter")


@contextmanager
def tidily() -> Iterator[None]:
    """Quieten the libraries, and afterwards put back all that they and training change."""
    with ExitStack() as undo:
        undo.callback(_restore_environment, dict(os.environ))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message="IProgress not found")  # qmtl's bars need no widgets
        import pytorch_lightning  # noqa: F401  (it sets its loggers' levels when it is imported)
        import torch

        for logger in map(logging.getLogger, _TALKATIVE):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning_fabric)\.")
        # A new network keeps the settings given so far that it shares, such as a data recipe's dropout.
        warnings.filterwarnings("ignore", message=r"(?s).*(kept init_args|only one Jsonargparse)")
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        strict, lenient = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        try:
            yield
        finally:
            if strict != torch.are_deterministic_algorithms_enabled():  # setting it imports the compiler
                torch.use_deterministic_algorithms(strict, warn_only=lenient)


@contextmanager
def interruptibly() -> Iterator[None]:
    """Ctrl-C saves the run, and then raises KeyboardInterrupt as it does anywhere."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupts.note_or_raise))
        try:
            yield
        except interrupts.Interrupted:
            raise KeyboardInterrupt("The run is saved: the same call, with the same `out`, resumes it") from None
        except SystemExit as stop:  # what Lightning makes of a KeyboardInterrupt
            raise stop.__context__ or stop from None
        finally:
            interrupts.received = 0


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})
