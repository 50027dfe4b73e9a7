"""A made-up pickle of MOSEI's size, 5 GB: the time and memory that it takes to prepare, and then to train on."""

from benchmarks.common import command, report, scratch
from tests import made_up


def main():
    folder = scratch()
    made_up.mosi_pickle(folder / "unaligned_50.pkl", (16_400, 1_900, 4_700), 500, (74, 35), least=500)
    data = ["--config=mosei", f"--config={made_up.tiny_encoders(folder)}", f"--data.root={folder}"]
    fit = ["fit", "--trainer.max_epochs=1", f"--out={scratch()}"]
    for name, (verb, *flags) in {"preparing": ["prepare"], "fit one epoch": fit}.items():
        elapsed, memory = command(verb, *data, *flags, QMTL_CACHE=str(folder / "cache"))
        report(name, elapsed, note=f"{memory:.0f} MB")
