"""The command line. Each command imports only what it needs, when it is called."""

import atexit
import gc
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qmtl import __version__, console, interrupts
from qmtl.errors import UserError

COMMANDS = {
    "fit": ("training", "train a model, or resume its run"),
    "prepare": ("training", "read and check the data, and cache its features"),
    "test": ("training", "score a model on a test split"),
    "finetune": ("training", "train on from a saved model"),
    "predict": ("predict", "label texts, conversations, images and clips"),
    "export": ("export", "write a model as ONNX, which predicts without torch"),
    "serve": ("serve", "answer requests over HTTP"),
    "push": ("push", "upload a model to Hugging Face"),
    "study": ("study", "compare recipes over seeds and folds, beside baselines"),
    "sweep": ("sweep", "run trials of a W&B sweep"),
    "compare": ("compare", "give the paired differences between finished runs"),
    "submit": ("submit", "queue any of these on SLURM"),
    "status": ("status", "show how runs, studies and sweeps stand"),
    "sync": ("sync", "send W&B what it still lacks of a run"),
    "list": ("listing", "show the recipes and released models"),
}
USAGE = "\n".join(
    [
        "usage: qmtl COMMAND [options]\n\nQuantum-inspired multitask learning.\n",
        *(f"  {name:<10}{purpose}" for name, (_, purpose) in COMMANDS.items()),
        "\n`qmtl COMMAND --help` lists a command's options. To start: qmtl fit --config demo",
    ]
)
_NO_ANSWER = r"^Dist(Store|Network)Error|(?i:gloo.*(timed out|timeout|no route to host|unreachable))"


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off the libraries' objects. Searching them takes a sixth of the start-up."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or extensions report their objects as leaked
        gc.enable()


def main(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status."""
    name = arguments[0] if arguments else "--help"
    if name in ("--help", "-h", "--version"):
        print(__version__ if name == "--version" else USAGE)
        return 0
    try:
        if name not in COMMANDS:
            raise UserError(f"there is no command {name!r}: choose from {', '.join(COMMANDS)}")
        for module in os.environ.get("QMTL_IMPORT", "").split():  # so that a user's own networks are known
            if importlib.util.find_spec(module.partition(".")[0]) is None:
                raise UserError(f"QMTL_IMPORT names {module}, which is not on PYTHONPATH")
            importlib.import_module(module)
        with importing():
            commands = importlib.import_module(f"qmtl.cli.{COMMANDS[name][0]}")
        getattr(commands, f"{name}_command")(list(arguments[1:]))
        sys.stdout.flush()  # here, where a full disk is still an error
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    except BrokenPipeError:
        return 0
    except interrupts.Interrupted as stop:
        if console.rank() != 0:
            return 0  # so that no launcher kills rank 0 while it closes its logs
        print(f"Stopped by {stop}. The same command, with the same --out, resumes the run.", file=sys.stderr)
        return interrupts.exit_status(stop.number)
    except Exception as error:
        if interrupts.received:  # another rank left first
            return interrupts.exit_status(interrupts.received)
        where = f" on rank {console.rank()}" if console.rank() else ""
        if isinstance(error, UserError | OSError):
            print(f"qmtl: error{where}: {error}", file=sys.stderr)
        elif "Connection closed by peer" in str(error) or "Connection reset by peer" in str(error):
            print(f"qmtl: error{where}: another rank has died; if it printed nothing, it was killed", file=sys.stderr)
        elif isinstance(error, RuntimeError) and re.search(_NO_ANSWER, repr(error)):
            print(f"qmtl: error{where}: the other ranks do not answer: {str(error).splitlines()[0]}", file=sys.stderr)
            return interrupts.LOST
        else:
            print(f"qmtl: unexpected error{where}: {error!r:.200}\n{traceback.format_exc()}", file=sys.stderr)
        return 1
    return 0
