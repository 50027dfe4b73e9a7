"""The code blocks of the release's README and docs/, as they stood."""

from pathlib import Path

import pytest

from tests.examples import example_files, run_examples, runnable  # noqa: F401

PAGES = sorted(Path(__file__).with_name("examples").iterdir())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", runnable(PAGES), ids=lambda page: page.stem)
def test_the_documented_programs_still_run(page, run_examples):  # noqa: F811
    text = page.read_text()
    if page.stem == "results":  # its many grids would treble its runs, and `studies` runs the same grid whole
        text = text.replace("learning_rate=0.0007,0.002", "learning_rate=0.002")
    run_examples(text)
