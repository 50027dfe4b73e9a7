"""Every `qmtl` command and Python example in the README and docs/, on made-up data with tiny encoders."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from qmtl import files
from qmtl.encoders import Encoders, hub
from tests import made_up
from tests.conftest import fit, qmtl
from tests.test_training import demo_table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BRIEFLY = {
    "fit": ["--trainer.max_steps=1"],
    "finetune": ["--trainer.max_steps=1"],
    "study": ["--trainer.max_steps=1", "--report=false"],
}


@pytest.fixture
def workspace(tiny, demo_run, tmp_path, monkeypatch):
    """The files that the docs speak of. The default encoders and the released models have tiny stand-ins."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    stand_ins = {Encoders().audio.name: "audio", Encoders().vision.name: "vision"}
    monkeypatch.setattr(hub, "_downloaded", lambda encoder: tiny.parent / stand_ins.get(encoder.name, "text"))
    made_up.meld(Path("data/meld"))
    made_up.mustard(Path("data/mustard"), clips=9)
    made_up.memotion(Path("data/memotion"))
    shutil.copytree(demo_table().parent, tmp_path, dirs_exist_ok=True)
    shutil.copy("demo.csv", "chats.csv")
    shutil.copytree(demo_run, "runs/demo")
    fit(Path("stand-in"), "--config=meld-tuned", "--data.root=data/meld", *BRIEFLY["fit"])
    for name in files.released():
        shutil.copytree("stand-in/model", f"released/{name}")
    monkeypatch.setattr(files, "RELEASED", tmp_path / "released")


def run(line, monkeypatch):
    words = shlex.split(line.partition(" > ")[0], comments=True)
    while words and "=" in words[0]:
        monkeypatch.setenv(*words.pop(0).split("=", 1))
    if not words or Path(words[0]).name != "qmtl":
        return  # installing, make, sbatch and wandb: .ci/run and the other tests cover what they can
    arguments = words[1:]
    if arguments[0] == "submit":
        arguments.insert(1, "--dry-run")
    if arguments[0] == "study":
        arguments += ["--seeds=2", "--dims=4"] if "--incompatibility" in arguments else ["--seeds=1"]
        arguments += ["--data.fold=0"] if "mustard" in arguments else []
    if "meld-teacher" in arguments:  # the stand-in has two layers
        arguments.append("--encoders.tuning.frozen_layers=1")
    if "--trainer.devices" in arguments:  # ranks rerun the program that started them, here pytest
        arguments[arguments.index("--trainer.devices") + 1] = "1"
    assert qmtl(*arguments, *BRIEFLY.get(arguments[0], [])) == 0, line


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search(r"^(qmtl |```python)", page.read_text(), re.MULTILINE)],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, workspace, monkeypatch):
    namespace = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if named := re.match(r"# (\w+\.(py|yaml))\n", code):
            Path(named[1]).write_text(code)
            sys.path_importer_cache.clear()
        elif language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run(line, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
