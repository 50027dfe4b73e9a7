"""Every `qmtl` command and Python example in the README and docs/, on made-up data with tiny encoders."""

import re
from pathlib import Path

import pytest

from tests.examples import example_files, run_examples, runnable  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", runnable(PAGES), ids=lambda page: page.name)
def test_the_examples_run(page, run_examples):  # noqa: F811
    text = page.read_text()
    if page.stem == "results":  # its studies are slow, and tests/release runs those that have not changed since
        released = (ROOT / "tests/release/examples/results.txt").read_text()
        text = re.sub(r"```sh\n.*?```\n", lambda block: "" if block[0] in released else block[0], text, flags=re.DOTALL)
    run_examples(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
