"""Tables of scores."""

from collections.abc import Mapping

SCORES = {"f1_weighted": "weighted F1", "f1_macro": "macro F1", "accuracy": "accuracy"}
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


def markdown(table: Table) -> str:
    header, rows = table
    return "\n".join(f"| {' | '.join(map(markdown_text, row))} |" for row in (header, ["---"] * len(header), *rows))


def markdown_text(text: str) -> str:
    return "".join(f"\\{character}" if character in "\\`*[]<>|&" else character for character in " ".join(text.split()))
