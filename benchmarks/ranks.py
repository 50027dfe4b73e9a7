"""Two one-thread processes against one."""

import json
import statistics

from benchmarks.common import command, data_root, report, scratch

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def epoch(devices, *flags):
    run = scratch()
    command(
        "fit",
        f"--data.root={data_root('meld')}",
        *flags,
        "--test=false",
        f"--trainer.devices={devices}",
        "--out",
        run,
        **ONE_THREAD,
    )
    return statistics.median(json.loads((run / "timing.json").read_text())["epoch_seconds"])


def main():
    prepare = ["prepare", "--config=mustard", f"--data.root={data_root('mustard')}"]
    times = [command(*prepare, copies=copies, QMTL_CACHE=str(scratch()), **ONE_THREAD)[0] for copies in (2, 1)]
    report("prepare mustard, two processes", *times, "one")
    frozen, tuned = ["--config=meld", "--trainer.max_epochs=4"], ["--config=meld-tuned", "--trainer.max_steps=16"]
    report("an epoch of meld, two ranks", epoch(2, *frozen), epoch(1, *frozen), "one")
    report("16 steps of meld-tuned, two ranks", epoch(2, *tuned), epoch(1, *tuned), "one")
