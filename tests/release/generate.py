"""Writes what these tests pin, with the code of the release. The results are committed, and do not change.

    git worktree add ../release 6649a08
    OMP_NUM_THREADS=1 PYTHONPATH=../release python tests/release/generate.py stored released examples

`stored` works in /data/qmtl-fixtures, which must not exist, because qmtl records absolute paths. `released` needs
FacebookAI/roberta-base. The texts and labels are model-written, and the encoders' weights are random.
"""

import csv
import dataclasses
import io
import json
import os
import re
import shutil
import signal
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml

import qmtl

HERE = Path(__file__).absolute().parent
RELEASE = Path(qmtl.__file__).absolute().parent.parent
ROOT = Path("/data/qmtl-fixtures")
COMMIT = "1" * 40
SIZES = {"dim": 4, "state_dim": 4, "context_dim": 2, "hidden": 6, "measurements": 5, "width": 6, "filters": 4}

DATA = ["--config=custom", "--data.train=chats.csv", "--data.batch_size=4", "--trainer.precision=32-true"]
TWO_TASKS = [*DATA, "--data.tasks=[sentiment, sarcasm]"]
HUB, LOCAL = "--config=hub.yaml", "--config=local.yaml"
TUNED = ["--config=tuned", "--data.modalities=[text]", "--encoders.tuning.rank=2", "--encoders.tuning.window=128"]
SMALL = ["--model.network.state_dim=4", "--model.network.context_dim=2", "--model.learning_rate=0.01"]
ROWS = [
    {"text": "I can't believe we won!"},
    {"text": "Oh good, another meeting about meetings."},
    {"speaker": "Zoë", "text": "The café shut early… so we walked home 🙂"},
    {"conversation": "a", "speaker": "Ana", "text": "The results are in."},
    {"conversation": "b", "speaker": "Cy", "text": "Who left the freezer open?"},
    {"conversation": "a", "speaker": "Bo", "text": "Please tell me that it is good news."},
    {"conversation": "b", "speaker": "Dee", "text": "Ugh, the smell is revolting."},
    {"conversation": "a", "speaker": "Ana", "text": "We failed, and I am so sorry."},
]
# More tokens than one window of a tuned encoder holds, and more turns than QMNN remembers.
LONG = [{**ROWS[3 + turn % 5], "conversation": "long"} for turn in range(56)]


def write_table(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def write_tables():
    from data_modules.demo import DIALOGUES, synthesis
    from tests import made_up

    Path("media").mkdir()
    for emotion in ("joy", "anger", "neutral"):
        Path(f"media/{emotion}.wav").write_bytes(synthesis.voice(emotion, False, 0))
        Path(f"media/{emotion}.png").write_bytes(synthesis.face(emotion, 0))

    def with_media(rows):
        names = ("joy", "anger", "neutral")
        return [
            row
            | ({"audio": f"media/{names[index % 3]}.wav"} if index % 5 else {})
            | ({"image": f"media/{names[index // 2 % 3]}.png"} if index % 7 != 1 else {})
            for index, row in enumerate(rows)
        ]

    rows = list(csv.DictReader(DIALOGUES.read_text().splitlines()))
    for row in rows[::9]:
        row["sentiment"] = ""
    write_table("chats.csv", with_media(rows))
    write_table("rows.csv", with_media([*ROWS, *LONG]))
    made_up.clip(Path("media/clip.mp4"), seconds=1)
    write_table("clips.csv", [{"text": "Look at this.", "video": "media/clip.mp4"}])


def write_encoders():
    """Folders of three families, and a Hugging Face cache with the families of the three default encoders."""
    import transformers as hf

    from tests import made_up

    made_up.tiny_encoders(ROOT / "encoders").rename("local.yaml")
    folders = {}
    for modality in ("text", "audio", "vision"):
        repository = ROOT / "hub" / f"models--tiny--{modality}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(COMMIT)
        folders[modality] = repository / "snapshots" / COMMIT
    text = hf.AutoConfig.from_pretrained(made_up.text_encoder(folders["text"], "roberta"), num_hidden_layers=6)
    hf.AutoModel.from_config(text).save_pretrained(folders["text"])
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    audio = hf.WhisperConfig(d_model=8, vocab_size=4, max_target_positions=4, init_std=0.3, **sizes, **tokens)
    hf.WhisperModel(audio).save_pretrained(folders["audio"])
    hf.WhisperFeatureExtractor().save_pretrained(folders["audio"])
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    hf.Dinov2Model(hf.Dinov2Config(**sizes, initializer_range=0.3)).save_pretrained(folders["vision"])
    crop = {"height": 16, "width": 16}
    hf.BitImageProcessorPil(size={"shortest_edge": 18}, crop_size=crop).save_pretrained(folders["vision"])
    recipe = {modality: {"name": f"tiny/{modality}", "precision": "float32"} for modality in folders}
    Path("hub.yaml").write_text(yaml.safe_dump({"encoders": recipe}))


def run(*arguments, status=0):
    from qmtl.cli import main

    assert main(arguments) == status, arguments


@contextmanager
def stopping(steps):
    """Send this process USR1, as SLURM does, after so many optimiser steps."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from qmtl import interrupts

    taken = []

    def count(*_):
        taken.append(1)
        if len(taken) == steps:
            os.kill(os.getpid(), signal.SIGUSR1)
            while not interrupts.received:
                time.sleep(0.01)

    with register_optimizer_step_post_hook(count):
        yield
    interrupts.received = 0


def predictions(model, *tables):
    return {table: list(qmtl.load(model).stream(table)) for table in tables or ["rows.csv"]}


def read_json(path):
    return json.loads(Path(path).read_text())


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def write_models(scratch):
    from qmtl import models

    jobs = {}
    for recipe in sorted([*RELEASE.glob("configs/model/*.yaml"), *RELEASE.glob("configs/ablation/*.yaml")]):
        kind = yaml.safe_load(recipe.read_text())["model"]["network"].get("class_path", "qmtl.models.QPM")
        fields = [field.name for field in dataclasses.fields(getattr(models, kind.rpartition(".")[2]))]
        sizes = [f"--model.network.{name}={SIZES[name]}" for name in fields if name in SIZES]
        tasks = ["--data.tasks=[sarcasm]"] * (recipe.stem == "decision-fusion")
        jobs[recipe.stem] = [*TWO_TASKS, HUB, f"--config={recipe.stem}", *sizes, *tasks]
    jobs["tuned"] += TUNED[2:]
    jobs["tuned-full"] = [*TWO_TASKS, LOCAL, *TUNED, *SMALL, "--encoders.tuning.method=full"]
    jobs["tuned-local"] = [*TWO_TASKS, LOCAL, *TUNED, *SMALL, "--encoders.tuning.frozen_layers=1"]
    jobs["local-encoders"] = [*TWO_TASKS, LOCAL, *SMALL, "--model.network.lookahead=1", "--data.twin=sarcasm"]
    expected = {}
    # Chosen on its own training data, a model overfits, and so its answers depend strongly on its inputs.
    overfitting = ["--data.val=chats.csv", "--model.learning_rate=0.02", "--trainer.max_epochs=12"]
    for name, job in jobs.items():
        carved = name == "tuned-local"  # it is fine-tuned below, on items that it must not have seen
        run("fit", *job, *overfitting[carved:], "--report=false", f"--out={scratch}")
        shutil.copytree(scratch / "model", f"models/{name}")
        shutil.rmtree(scratch)
        expected[name] = predictions(f"models/{name}", "rows.csv", *["clips.csv"] * (name == "qpm"))
    return expected


def write_stopped(folder, command, steps, outcome, scratch):
    """Stop a command, see how the release ends it, and put the stopped folder back."""
    command = [*command, f"--out={folder}"]
    with stopping(steps):
        run(*command, status=75)
    shutil.copytree(folder, scratch)
    run(*command)
    expected = {"command": command, **outcome(Path(folder))}
    shutil.rmtree(folder)
    shutil.move(scratch, folder)
    (stopped,) = (path for path in Path(folder).rglob("checkpoints") if not (path.parent / "metrics.json").exists())
    state = torch.load(max(stopped.iterdir()))
    assert state["epoch"] and state["epoch_step"], "it is to stop in the middle of a later epoch"
    return expected | {"stopped": str(stopped.parent), "step": state["step"]}


def run_outcome(folder):
    scores = {"metrics": read_json(folder / "metrics.json"), "series": read_csv(folder / "metrics.csv")}
    return scores | {"predictions": predictions(folder / "model")}


def study_outcome(folder):
    return {"results": read_csv(folder / "results.csv")}


def write_runs(scratch):
    frozen = [*TWO_TASKS, HUB, *SMALL, "--trainer.max_epochs=3", "--trainer.log_every_n_steps=2"]
    finished = ["fit", *frozen, "--out=runs/finished"]
    run(*finished)
    test = ["test", "runs/finished/model", *TWO_TASKS, "--out=runs/tested"]
    run(*test)
    weighted = ["--model.class_balance=0.5", "--model.averaging=1", "--model.network.dropout=0.3"]
    lora = [*TWO_TASKS, HUB, *TUNED, *SMALL, "--trainer.max_epochs=2", "--trainer.log_every_n_steps=2"]
    finetune = ["models/tuned-local", *DATA, "--data.tasks=[emotion, sarcasm]", "--config=tuned"]
    commands = {
        "frozen": ["fit", *frozen, *weighted],
        "lora": ["fit", *lora],
        "finetuned": ["finetune", *finetune, "--data.modalities=[text]", "--trainer.max_epochs=2"],
    }
    stopped = {name: write_stopped(f"runs/{name}", job, 8, run_outcome, scratch) for name, job in commands.items()}
    steps = torch.load(max(Path("runs/finished/checkpoints").iterdir()))["epoch_step"] + 1
    study = ["study", *TWO_TASKS, HUB, *SMALL[:2], "--data.modalities=[text]", "--trainer.max_epochs=2", "--seeds=2"]
    study += ["--report=false", "--grid", "model.learning_rate=0.001,0.02", "--compare", "classical", "no-context"]
    return {
        "finished": {name: {"command": command} for name, command in {"finished": finished, "tested": test}.items()},
        "stopped": stopped,
        # Each model has two trials and two seeds. This is in the second model's last run.
        "study": write_stopped("study", study, 15 * steps + 2, study_outcome, scratch),
    }


def pack(archive):
    """With no owner and no time, and no path of the machine."""
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(path for path in Path().rglob("*") if path.is_file()):
            content, entry = path.read_bytes(), tarfile.TarInfo(str(path))
            for private in (RELEASE, HERE, Path.home(), tempfile.gettempdir(), sys.prefix):
                assert f"{private}/".encode() not in content, (path, private)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def stored():
    from huggingface_hub import constants

    ROOT.mkdir(parents=True)
    os.chdir(ROOT)
    usual = constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(ROOT / "hub"), True
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["QMTL_CACHE"], scratch = temporary, Path(temporary, "run")
        write_tables()
        write_encoders()
        Path("expected.json").write_text(json.dumps({"models": write_models(scratch), **write_runs(scratch)}))
    pack(HERE / "stored.tar.xz")
    os.chdir(HERE)
    shutil.rmtree(ROOT)
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = usual


def released():
    rows = [*ROWS, *LONG]
    found = {name: qmtl.load(name).predict(rows) for name in ("meld-base", "affect-base")}
    kept = [*range(len(ROWS)), len(ROWS) + len(LONG) // 2, len(rows) - 1]
    sections = {"rows": rows} | {name: [answers[row] for row in kept] for name, answers in found.items()}
    lines = {name: ",\n".join(map(json.dumps, items)) for name, items in sections.items()}
    (HERE / "released.json").write_text("{" + ",\n".join(f'"{name}": [\n{lines[name]}\n]' for name in lines) + "}\n")


def examples():
    (HERE / "examples").mkdir(exist_ok=True)
    for page in (RELEASE / "README.md", *RELEASE.glob("docs/*.md")):
        if blocks := re.findall(r"```\w+\n.*?```\n", page.read_text(), re.DOTALL):
            (HERE / "examples" / f"{page.stem.lower()}.txt").write_text("\n".join(blocks))


if __name__ == "__main__":
    from qmtl import interrupts

    interrupts.listen()
    torch.set_num_threads(1)
    for part in sys.argv[1:]:
        {"stored": stored, "released": released, "examples": examples}[part]()
