"""MUStARD's shortcut: how much of sarcasm is told by the sound at the end of a clip. Needs the real clips."""

import wave
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.common import data_root, scratch
from qmtl.cli import main as qmtl
from qmtl.data.media import read_sound
from qmtl.data.sources import Tree
from qmtl.data.tables import read_json
from tests.made_up import write_table

RATE = 16_000
HALF = RATE // 2
KEPT = {"whole clips": slice(None), "without their last half second": slice(-HALF)}


def clips():
    tree = Tree(Path(data_root("mustard")))
    for key, item in read_json(tree.find("sarcasm_data.json")).items():
        if path := tree.find(f"{key}.mp4"):
            yield key, item, read_sound(str(path), RATE, 60)


def table(found, kept):
    folder = scratch()
    for key, _, sound in found:
        with wave.open(str(folder / f"{key}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((32767 * sound[kept].clip(-1, 1)).astype("<i2").tobytes())
    rows = [[key, item["speaker"], item["utterance"], f"{key}.wav", item["sarcasm"]] for key, item, _ in found]
    return write_table(folder / "clips.csv", [["id", "speaker", "text", "audio", "sarcasm"], *rows])


def main():
    found = [clip for clip in clips() if len(clip[2]) > HALF]
    for show in sorted({item["show"] for _, item, _ in found}):
        labels, sounds = zip(
            *((item["sarcasm"], sound) for _, item, sound in found if item["show"] == show), strict=True
        )
        if len(set(labels)) > 1:
            first, last = (
                [sound[part].std() / sound.std() for sound in sounds] for part in (np.s_[:HALF], np.s_[-HALF:])
            )
            print(f"{show}, {len(labels)} clips: AUC of the loudness of the first half second", end=" ")
            print(f"{roc_auc_score(labels, first):.2f}, and of the last {roc_auc_score(labels, last):.2f}")
    for name, kept in KEPT.items():
        print(f"\n{name}", flush=True)
        data = [f"--data.train={table(found, kept)}", "--data.tasks=[sarcasm]", "--data.folds=5"]
        qmtl(
            [
                "study",
                "--config=custom",
                *data,
                "--baselines",
                "majority",
                "speaker",
                "--report=false",
                f"--out={scratch()}",
            ]
        )
