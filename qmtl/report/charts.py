"""Two kinds of chart, as inline SVG and HTML, so that a report needs no script and no network."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

COLOURS = ("#2563eb", "#d97706", "#059669", "#dc2626", "#7c3aed", "#0891b2", "#be185d", "#65a30d")
Points = Sequence[tuple[float, float]]


@cache
def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("qmtl.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )


def line_chart(
    title: str, x_label: str, series: Mapping[str, Points], references: Mapping[str, Points] | None = None
) -> Markup:
    """`references` are drawn dashed and grey."""
    drawn = [
        (name, points, COLOURS[index % len(COLOURS)], False)
        for index, (name, points) in enumerate(series.items())
        if points
    ]
    drawn += [(name, points, "#6b7280", True) for name, points in (references or {}).items() if points]
    if not drawn:
        return Markup()
    everything = np.concatenate([points for _, points, _, _ in drawn])
    x_ticks, y_ticks = _ticks(everything[:, 0]), _ticks(everything[:, 1])

    def x(value: float) -> float:
        return round(float(np.interp(value, x_ticks[[0, -1]], (46, 388))), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, y_ticks[[0, -1]], (186, 8))), 1)

    lines = [(name, [(x(a), y(b)) for a, b in points], colour, dashed) for name, points, colour, dashed in drawn]
    return _macro(
        "line_chart",
        title,
        x_label,
        [(x(tick), f"{tick:g}") for tick in x_ticks],
        [(y(tick), f"{tick:g}") for tick in y_ticks],
        lines,
    )


def heat_map(values: np.ndarray, names: Sequence[str], rows_are: str, columns_are: str, title: str = "") -> Markup:
    """Counts are shaded by their share of the row, other values by their share of the largest."""
    counts = np.issubdtype(values.dtype, np.integer)
    shades = values / np.maximum(values.sum(1, keepdims=True) if counts else values.max(), 1e-9)
    cells = [
        [(f"{value}" if counts else f"{value:.3f}", round(float(shade), 2)) for value, shade in zip(*row, strict=True)]
        for row in zip(values, shades, strict=True)
    ]
    return _macro("heat_map", title, rows_are, columns_are, names, list(zip(names, cells, strict=True)))


def _macro(name: str, *arguments: Any) -> Markup:
    return getattr(templates().get_template("parts.html").module, name)(*arguments)


def _ticks(values: np.ndarray) -> np.ndarray:
    """About five round numbers that span the values."""
    low, high = values.min(), max(values.max(), values.min() + 1e-3)
    unit = 10 ** np.floor(np.log10((high - low) / 5))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple * 5 >= high - low)
    return np.arange(np.floor(low / step), np.ceil(high / step) + 1) * step
