"""Tables of scores, and the formats that they are written in."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from qmtl import console, files
from qmtl.evaluation.predictions import ABSENT
from qmtl.tasks.scores import SCORES

_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_REMARKS = {"left_out": "left out", "unknown": "of an unknown class"}
Table = tuple[list[str], list[list[str]]]


def score_rows(metrics: Mapping[str, float]) -> Table:
    """A run's scores, with a row for each split and task, and a column for each score that some task has."""
    parts = [key.removesuffix("/count") for key in metrics if key.endswith("/count")]
    names = [name for name in SCORES if any(f"{part}/{name}" in metrics for part in parts)]
    rows = []
    for part in parts:
        scores = [SCORES[name].show(metrics[key]) if (key := f"{part}/{name}") in metrics else "" for name in names]
        rows.append([*part.split("/", 1), *scores, _items(metrics, part)])
    return ["split", "task", *(SCORES[name].title for name in names), "items"], rows


def _items(metrics: Mapping[str, float], part: str) -> str:
    """How many items were scored, with all that qualifies the scores."""
    own = {key.removeprefix(f"{part}/"): value for key, value in metrics.items() if key.startswith(f"{part}/")}
    remarks = [f"{own[name]:.0f} {text}" for name, text in _REMARKS.items() if name in own]
    if few := own.get("conversations"):
        remarks.append("few" if few == own["count"] else f"in only {few:.0f} conversation{'s' * (few > 1)}")
    if absent := [key.removeprefix(ABSENT) for key in own if key.startswith(ABSENT)]:
        remarks.append(f"no {', '.join(absent[:5])}" + f" or {len(absent) - 5} more classes" * (len(absent) > 5))
    return f"{own['count']:.0f}" + "".join(f" ({remark})" for remark in remarks)


def plain_text(table: Table) -> str:
    return console.table_text(*table)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def inert(cell: object) -> object:  # a spreadsheet would run a name such as =A1
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in (header, *rows))
    files.write(path, text.getvalue())


def latex(table: Table) -> str:
    """A booktabs table."""
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in (table[0], *table[1]))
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


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def markdown(table: Table) -> str:
    header, rows = table
    return "\n".join(f"| {' | '.join(map(markdown_text, row))} |" for row in (header, ["---"] * len(header), *rows))


def markdown_text(text: str) -> str:
    return "".join(f"\\{character}" if character in "\\`*[]<>|&" else character for character in " ".join(text.split()))
