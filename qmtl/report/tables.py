"""Tables of scores, and the formats that they are written in."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from qmtl import files

SCORES = {"f1_weighted": "weighted F1", "f1_macro": "macro F1", "accuracy": "accuracy"}
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "±": r"$\pm$"}
)
Table = tuple[list[str], list[list[str]]]


def score_rows(metrics: Mapping[str, float]) -> Table:
    """A run's scores, as percentages, with a row for each split and task."""
    rows = []
    for part in [key.removesuffix("/count") for key in metrics if key.endswith("/count")]:
        split, _, task = part.partition("/")
        left_out = f" ({metrics[f'{part}/left_out']:.0f} left out)" if f"{part}/left_out" in metrics else ""
        scores = [f"{100 * metrics[f'{part}/{score}']:.1f}" for score in SCORES]
        rows.append(
            [split, task, *scores, f"{metrics[f'{part}/nll']:.3f}", f"{metrics[f'{part}/count']:.0f}{left_out}"]
        )
    return ["split", "task", *SCORES.values(), "NLL", "items"], rows


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def inert(cell: object) -> object:  # a spreadsheet would run a name such as =A1
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in (header, *rows))
    files.write(path, text.getvalue())


def latex(table: Table) -> str:
    """A booktabs table."""
    header, *rows = (
        " & ".join(" ".join(cell.split()).translate(_LATEX) for cell in row) + r" \\" for row in (table[0], *table[1])
    )
    columns = "l" + "r" * (len(table[0]) - 1)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def markdown(table: Table) -> str:
    header, rows = table
    return "\n".join(f"| {' | '.join(map(markdown_text, row))} |" for row in (header, ["---"] * len(header), *rows))


def markdown_text(text: str) -> str:
    return "".join(f"\\{character}" if character in "\\`*[]<>|&" else character for character in " ".join(text.split()))
