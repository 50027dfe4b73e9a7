"""How far meld-base's exports agree with it on MELD's validation data. A folder in QMTL_BENCH_EXPORTS keeps them."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

from sklearn.metrics import f1_score

import qmtl
from benchmarks.common import meld_dialogues, scratch
from qmtl import files
from qmtl.cli import main as run
from qmtl.exporting.export import Agreement
from qmtl.inference import exported

KINDS = ("int8", "float32", "stock int8")


@cache
def export(kind):
    out = Path(os.environ.get("QMTL_BENCH_EXPORTS") or scratch(), kind.replace(" ", "-"))
    if not (out / files.EXPORT).exists():
        if kind == "stock int8":
            _quantise_as_onnx_runtime_does(export("float32"), out)
        else:
            assert run(["export", "meld-base", "--out", str(out), *["--int8"] * (kind == "int8")]) == 0
    return out


def _quantise_as_onnx_runtime_does(source, out):
    """The same graph, so it too reads no padding. Only the way of quantising differs."""
    exported.runtime()
    from onnxruntime.quantization import quantize_dynamic

    shutil.copytree(source, out, ignore=shutil.ignore_patterns("encoder.*", files.EXPORT), dirs_exist_ok=True)
    quantize_dynamic(source / exported.ENCODER, out / exported.ENCODER, use_external_data_format=True)
    about = json.loads((source / files.EXPORT).read_bytes())
    del about["checksum"]
    files.write_json(out / files.EXPORT, about | {"checksum": exported.checksum(about, out)})


def rows_of(conversations):
    return [
        {"conversation": number, "speaker": turn.speaker, "text": turn.text}
        for number, turns in enumerate(conversations)
        for turn in turns
    ]


def main():
    dialogues, source = meld_dialogues("val"), qmtl.load("meld-base")
    expected = source.predict(rows_of(dialogues))

    def f1(task, predictions):
        truth = [turn.labels[task.name] for turns in dialogues for turn in turns]
        return 100 * f1_score(truth, [found[task.name]["label"] for found in predictions], average="weighted")

    for kind in KINDS:
        found = qmtl.load(export(kind)).predict(rows_of(dialogues))
        size = sum(path.stat().st_size for path in export(kind).iterdir()) / 1e6
        for task in source.tasks:
            agreement = Agreement.of(task, found, expected)
            print(
                f"{kind:<11}{size:4.0f} MB  {task.name:<10} {agreement.same_labels:7.2%} of {agreement.turns} labels, "
                f"probabilities within {agreement.largest_difference:.1e}, "
                f"weighted F1 {f1(task, found):.2f} against {f1(task, expected):.2f}",
                flush=True,
            )
