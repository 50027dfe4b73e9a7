"""Writing report.html: one page that needs no script and no network, with its figures as files beside it."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from qmtl import files
from qmtl.report.charts import Chart, save_all


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("qmtl.report")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def write_page(template: str, folder: Path, charts: Mapping[str, Sequence[Chart]], **content: Any) -> None:
    """`charts` are by the section that shows them."""
    save_all((chart for section in charts.values() for chart in section), folder / "figures")
    page = _templates().get_template(template).render(title=folder.name, charts=charts, **content)
    files.write(folder / "report.html", page)
