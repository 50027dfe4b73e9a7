"""What the benchmarks share: timing, printing, and real or made-up data."""

import atexit
import os
import shutil
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from data_modules import MELD
from qmtl.fast_cpu import product
from tests import made_up

DIALOGUES = int(os.environ.get("QMTL_BENCH_DIALOGUES", 48))  # for tuning and prediction, whose baselines are slow


@cache
def _scratch_root():
    root = tempfile.mkdtemp(prefix="qmtl-bench-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def scratch():
    return Path(tempfile.mkdtemp(dir=_scratch_root()))


@cache
def data_root(name):
    """The real data under QMTL_TEST_DATA or, without it, made-up data of about its size."""
    if os.environ.get("QMTL_TEST_DATA"):
        return str(Path(os.environ["QMTL_TEST_DATA"], name).absolute())
    print(f"QMTL_TEST_DATA is not set: {name} is made up")
    makers = {
        "meld": lambda root: made_up.meld(root, (1038, 114, 280), lengths=(1, 19)),
        "mustard": lambda root: made_up.mustard(root, 690, clips=104),
        "memotion": lambda root: made_up.memotion(root, 6992),
    }
    return str(makers[name](scratch()))


def meld_dialogues(split, count=None):
    """All of a split's dialogues, or about `count` of them, evenly spaced."""
    everything = MELD(data_root("meld")).read(split)
    return everything[:: max(1, len(everything) // count) if count else 1]


def dialogue_table(path, dialogues):
    rows = (
        [number, turn.speaker, turn.text, turn.labels["sentiment"], turn.labels["emotion"]]
        for number, turns in enumerate(dialogues)
        for turn in turns
    )
    return made_up.write_table(path, [["conversation", "speaker", "text", "sentiment", "emotion"], *rows])


def timed(name, *arguments):
    elapsed, memory = command(*arguments)
    report(name, elapsed, note=f"{memory:.0f} MB")


def product_rate(device, dtype):
    """Operations a second in one large matrix product."""
    size = 1008 if device.type == "cpu" else 8192
    square = torch.nn.Parameter(torch.randn(size, size, device=device, dtype=dtype), requires_grad=False)
    products = (lambda: (square @ square)[0, 0].item(), lambda: product(square, square)[0, 0].item())
    return 2 * size**3 / min(best_of(10, *products))


def report_floor(ours, function, device, dtype=torch.float32, factor=1):
    """The time that `function`'s matrix products would take at the rate of one large product."""
    with FlopCounterMode(display=False) as counter:
        function()
    rate = product_rate(device, dtype)
    floor = factor * counter.get_total_flops() / rate
    report("  floor: its matrix products", floor, note=f"at {rate / 1e9:.0f} GFLOP/s; {ours / floor:.1f}x above it")


def without_determinism():
    """Lightning sets this for qmtl's repeatable runs on a GPU, and it would slow a baseline down."""
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def best_of(repeats, *functions):
    """Each function's least time. They take turns, so that a slow spell of the machine falls on all of them."""
    return [
        min(times)
        for times in zip(*([seconds(function) for function in functions] for _ in range(repeats)), strict=True)
    ]


def command(*arguments, program=("-m", "qmtl"), copies=1, **environment):
    """Run a command to its end, and return its seconds and the peak of its own (not file-backed) memory, in MB."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        words = [sys.executable, *program, *map(str, arguments)]
        processes = [psutil.Popen(words, stdout=log, stderr=log, env=os.environ | environment) for _ in range(copies)]
        while running := [process for process in processes if process.poll() is None]:
            memory = running[0].memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        if any(process.returncode for process in processes):
            log.seek(0)
            raise RuntimeError(log.read())
    return time.perf_counter() - started, peak / 1e6


def report(what, ours, theirs=None, baseline="", note=""):
    against = f"{theirs:8.3f} s {baseline:<34}{theirs / ours:7.2f}x" if theirs else ""
    print(f"{what:<52}{ours:8.3f} s {against} {note}", file=sys.__stdout__, flush=True)
