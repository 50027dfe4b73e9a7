"""`qmtl export`."""

import argparse
from pathlib import Path

from qmtl import console, files
from qmtl.cli import importing
from qmtl.cli.predict import add_model_options, moved_encoders
from qmtl.errors import extra


def export_command(arguments: list[str]) -> None:
    description = "Write a model as ONNX graphs, which predict without torch, and check them against the model."
    parser = argparse.ArgumentParser("qmtl export", description=description)
    add_model_options(parser, ["text"])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder, or an earlier export")
    parser.add_argument("--int8", action="store_true", help="hold the text encoder in 8-bit integers")
    parser.add_argument("--sample", type=Path, metavar="FILE", help="a table of typical rows, for --int8 and the check")
    options = parser.parse_args(arguments)
    with importing():
        from qmtl.inference.exported import runtime

        runtime()
        with extra("export"):
            import onnxscript  # noqa: F401  (missed now, not after the work)
        from qmtl.exporting.export import export
        from qmtl.saving.format import SavedModel

    saved = SavedModel.read(options.model).with_encoders(moved_encoders(options))
    sample = options.sample or files.PACKAGE.parent / "data_modules/demo/dialogues.csv"
    agreements = export(saved, options.out.expanduser().resolve(), options.int8, sample, bool(options.sample))
    console.say(f"Wrote {options.out}. Its answers on {options.sample or 'a made-up sample'}, beside the model's:")
    rows = (
        [
            row.task,
            row.turns,
            "" if row.same_labels is None else f"{row.same_labels:.1%}",
            f"{row.largest_difference:.1e}",
        ]
        for row in agreements
    )
    console.print_table(["task", "turns", "same labels", "largest difference"], rows)
