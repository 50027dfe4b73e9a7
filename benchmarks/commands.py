"""Whole commands, start to exit, with their peak memory."""

from benchmarks.common import command, data_root, report, scratch


def timed(name, *arguments, **options):
    elapsed, memory = command(*arguments, **options)
    report(name, elapsed, note=f"{memory:.0f} MB")
    return elapsed


def main():
    timed("qmtl --help", "--help")
    meld = ["--config=meld", f"--data.root={data_root('meld')}"]
    for name, data in (("demo", ["--config=demo"]), ("meld", meld)):
        run = scratch()
        command("prepare", *data)
        timed(f"prepare {name}, cached", "prepare", *data)
        timed(f"fit {name}, with its report", "fit", *data, "--out", run)
        timed(f"test {name}", "test", run, *data, "--out", scratch())
        timed(f"finetune {name}", "finetune", run, *data, "--out", scratch())
        timed(f"study {name}, 3 seeds and baselines", "study", *data, "--out", scratch())
    timed(
        "fit meld, one step and its validation",
        "fit",
        *meld,
        "--trainer.max_steps=1",
        "--test=false",
        "--report=false",
        "--out",
        scratch(),
    )
