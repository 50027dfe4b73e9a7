"""An epoch of tuning, against transformers' Trainer with one length-grouped sequence for each turn.

Both sides have the same encoder, precision, trainable weights, texts, labels and schedule, and about as many turns in a
step. QMTL_BENCH_COMMENTS and QMTL_BENCH_DIALOGUES set how much of GoEmotions and of MELD makes an epoch.
Both sides then predict validation comments, to check that they learn alike.
"""

import io
import json
import os
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import peft
import torch
import transformers
from transformers import trainer_pt_utils

import qmtl
from benchmarks.common import DIALOGUES, meld_dialogues, product_rate, report, scratch, seconds, without_determinism
from qmtl import console, hardware
from qmtl.cli import main as run_command
from qmtl.data.schema import Turn
from qmtl.encoders import TextEncoder, Tuning, hub
from qmtl.training.checkpoints import Checkpoints
from tests import made_up

COMMENTS = int(os.environ.get("QMTL_BENCH_COMMENTS", 1920))
RATES = {"lora": 6e-4, "full": 2e-5}


@dataclass
class Contest:
    """Conversations labelled with `emotion`, and how both sides learn them."""

    train: list
    val: list
    template: str
    conversations_in_step: int
    turns_in_batch: int  # Trainer's
    accumulate: int = 1
    encoder: str = TextEncoder.name

    def ours(self, method):
        """The epoch's seconds, and the validation turns' labels."""
        folder = scratch()
        tables = {"train": self.train, "val": self.train[:1]}
        flags = [f"--data.{name}={table(folder / f'{name}.csv', part)}" for name, part in tables.items()]
        flags += [f"--data.batch_size={self.conversations_in_step}", "--data.tasks=[emotion]", "--trainer.max_epochs=1"]
        flags += [f"--encoders.text.name={self.encoder}", f"--encoders.tuning.template={json.dumps(self.template)}"]
        flags += [f"--encoders.tuning.method={method}", f"--model.encoder_learning_rate={RATES[method]}"]
        flags += ["--model.class_balance=0", "--model.label_smoothing=0", "--model.calibration=temperature"]
        flags += ["--report=false", f"--out={folder / 'run'}"]
        saving, save = [], Checkpoints._save

        def timed_save(callback, trainer, module):
            next(module.parameters()).sum().item()  # the steps that a GPU has yet to finish are not left out
            saving.append(seconds(partial(save, callback, trainer, module)))

        with console.quiet(), redirect_stdout(io.StringIO()), patch.object(Checkpoints, "_save", timed_save):
            assert run_command(["fit", "--config=custom", "--config=tuned", *flags]) == 0
        (elapsed,) = json.loads((folder / "run" / "timing.json").read_text())["epoch_seconds"]
        report("  a checkpoint, which is left out on both sides", sum(saving))
        rows = qmtl.load(folder / "run").stream(table(folder / "scored.csv", self.val)) if self.val else ()
        return elapsed - sum(saving), [row["emotion"]["label"] for row in rows]

    def trainer(self, method, window):
        half, settings = hardware.has_bfloat16(hardware.default_device()), TextEncoder(self.encoder)
        classes = sorted(set(labels(self.train)))
        without_determinism()
        tokenizer = hub.load("AutoTokenizer", settings, truncation_side="left")
        dtype = torch.bfloat16 if half and method == "lora" else torch.float32
        options = {"dtype": dtype, "attention_probs_dropout_prob": 0.0, "num_labels": len(classes)}
        model = hub.load("AutoModelForSequenceClassification", settings, **options)
        if method == "lora":
            adapters = {"r": Tuning.rank, "lora_alpha": Tuning.scale * Tuning.rank, "task_type": "SEQ_CLS"}
            layers = r".*encoder.*\.(query|key|value|dense)"
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=layers, **adapters))

        def encoded(conversations):
            texts = with_context(conversations, tokenizer, window, self.template)
            return [dict(tokenizer(text, truncation=True)) for text in texts]

        rows = [
            row | {"label": classes.index(label)}
            for row, label in zip(encoded(self.train), labels(self.train), strict=True)
        ]
        arguments = transformers.TrainingArguments(
            str(scratch()),
            per_device_train_batch_size=self.turns_in_batch,
            per_device_eval_batch_size=self.turns_in_batch,
            gradient_accumulation_steps=self.accumulate,
            num_train_epochs=1,
            learning_rate=RATES[method],
            warmup_steps=0.08,
            train_sampling_strategy="group_by_length",
            bf16=half,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        clock = EpochClock()
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        # As in a whole data set, lengths are sorted over 50 batches. A small sample would get fewer, and more padding.
        grouped = partial(trainer_pt_utils.get_length_grouped_indices, mega_batch_mult=50)
        with patch.object(trainer_pt_utils, "get_length_grouped_indices", grouped):
            trainer.train()
        arguments.train_sampling_strategy = "sequential"  # or the predictions would come back in another order
        logits = trainer.predict(encoded(self.val)).predictions if self.val else ()
        return clock.seconds, [classes[row.argmax()] for row in logits]

    def run(self, what, method="lora", window=None):
        """Report the two times, and return them."""
        (ours, our_labels), (theirs, their_labels) = self.ours(method), self.trainer(method, window)
        gold = np.array(labels(self.val))
        note = f"accuracy {np.mean(gold == our_labels):.3f} and {np.mean(gold == their_labels):.3f}" if self.val else ""
        report(what, ours, theirs, f"Trainer, {window} turns of past" if window else "Trainer", note)
        return ours, theirs

    def report_floor(self, ours, theirs):
        """LoRA passes each token through each frozen matrix twice: forwards, and backwards to its input."""
        tokenizer, config = (hub.load(kind, TextEncoder(self.encoder)) for kind in ("AutoTokenizer", "AutoConfig"))
        texts = [self.template.format(speaker=turn.speaker, text=turn.text) for turns in self.train for turn in turns]
        tokens = sum(len(ids) - 1 for ids in tokenizer(texts).input_ids) + len(self.train)
        weights = (
            config.num_hidden_layers * config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)
        )
        device = hardware.default_device()
        rate = product_rate(device, hardware.resolve_dtype("auto", device))
        floor = 4 * weights * tokens / rate
        report(
            "  floor: the frozen matrices' products",
            floor,
            note=f"at {rate / 1e9:.0f} GFLOP/s; {ours / floor:.2f}x and {theirs / floor:.2f}x above it",
        )


class EpochClock(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_epoch_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


def with_context(conversations, tokenizer, window=None, template=Tuning.template):
    """For each turn, one text: its past, or the last `window` turns of it, and then the turn."""
    for turns in conversations:
        lines = [template.format(speaker=turn.speaker, text=turn.text) for turn in turns]
        for index in range(len(lines)):
            yield tokenizer.sep_token.join(lines[max(0, index - window) if window else 0 : index + 1])


def labels(conversations):
    return [turn.labels["emotion"] for turns in conversations for turn in turns]


def table(path, conversations):
    rows = [
        [number, turn.speaker, turn.text, turn.labels["emotion"]]
        for number, turns in enumerate(conversations)
        for turn in turns
    ]
    return made_up.write_table(path, [["conversation", "speaker", "text", "emotion"], *rows])


def made_up_comments(count):
    """As long as GoEmotions' comments, which have 3 to 30 words."""
    random = np.random.default_rng(count)
    texts = (made_up.sentence(random, random.integers(3, 30)) for _ in range(count))
    return [[Turn("", text, labels={"emotion": "joy" if "love" in text else "neutral"})] for text in texts]


def comments(split, count):
    """The first of GoEmotions' comments that have one label. A rare long one would pad a whole batch of Trainer's."""
    folder = Path(os.environ.get("QMTL_TEST_DATA", ""), "goemotions")
    if not folder.is_dir():
        print("QMTL_TEST_DATA has no goemotions: it is made up")
        return made_up_comments(count)
    names = (folder / "labels.txt").read_text("utf-8").split()
    rows = (line.split("\t") for line in (folder / f"{split}.tsv").read_text("utf-8").splitlines())
    usual = [(text, names[int(label)]) for text, label, _ in rows if label.isdigit() and len(text.encode()) < 200]
    return [[Turn("", text, labels={"emotion": label})] for text, label in usual[:count]]


def main():
    transformers.logging.set_verbosity_error()
    singles = Contest(comments("train", COMMENTS), comments("dev", COMMENTS // 4), "{text}", 32, 32)
    singles.report_floor(*singles.run(f"a LoRA epoch of {COMMENTS} single turns"))
    fewer = replace(singles, train=singles.train[: COMMENTS // 4], val=[])
    fewer.run(f"every weight trained, {len(fewer.train)} single turns", "full")
    dialogues = Contest(meld_dialogues("train", DIALOGUES), [], Tuning.template, 6, 16, accumulate=4)
    what = f"a LoRA epoch of {len(dialogues.train)} dialogues, {len(labels(dialogues.train))} turns"
    dialogues.report_floor(*dialogues.run(what, window=4))
