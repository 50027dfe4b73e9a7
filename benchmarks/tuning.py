"""A LoRA epoch on MELD's dialogues, against transformers' Trainer with one length-grouped sequence for each turn.

Both have the same encoder, precision and trainable weights, and about as many turns in a step. QMTL_BENCH_DIALOGUES
sets how many dialogues, evenly spaced, make the epoch.
"""

import json

import peft
import torch
import transformers

from benchmarks.common import DIALOGUES, dialogue_table, meld_dialogues, report, report_floor, scratch, seconds
from benchmarks.training import bare_epoch
from qmtl import console, hardware
from qmtl.cli.training import parse_job
from qmtl.encoders import hub
from qmtl.jobs.attempt import run_job
from qmtl.models.model import Model
from qmtl.saving.format import SavedModel


def with_context(conversations, tokenizer, window=None):
    """For each turn, one text: its past, or the last `window` turns of it, and then the turn."""
    for turns in conversations:
        lines = [f"{turn.speaker}: {turn.text}" for turn in turns]
        for index in range(len(lines)):
            yield tokenizer.sep_token.join(lines[max(0, index - window) if window else 0 : index + 1])


def trainer_epoch(job, conversations, window):
    settings, half = job.data.encoders, hardware.has_bfloat16(hardware.default_device())
    tokenizer = hub.load("AutoTokenizer", settings.text, truncation_side="left")
    options = {"dtype": torch.bfloat16 if half else torch.float32, "attention_probs_dropout_prob": 0.0, "num_labels": 7}
    model = hub.load("AutoModelForSequenceClassification", settings.text, **options)
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", r=settings.tuning.rank, target_modules=r".*encoder.*\.(query|key|value|dense)"
    )
    rows = [
        {**tokenizer(text, truncation=True), "label": index % 7}
        for index, text in enumerate(with_context(conversations, tokenizer, window))
    ]
    arguments = transformers.TrainingArguments(
        str(scratch()),
        per_device_train_batch_size=16,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        train_sampling_strategy="group_by_length",
        bf16=half,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(model, lora), arguments, train_dataset=rows, processing_class=tokenizer
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return seconds(trainer.train)


def main():
    conversations, folder = meld_dialogues("train", DIALOGUES), scratch()
    train = dialogue_table(folder / "train.csv", conversations)
    val = dialogue_table(folder / "val.csv", conversations[:1])
    flags = [
        f"--data.train={train}",
        f"--data.val={val}",
        "--data.tasks=[emotion]",
        "--data.batch_size=6",
        "--trainer.max_epochs=1",
    ]
    job = parse_job("fit", ["--config=custom", "--config=tuned", *flags, f"--out={folder / 'run'}"])
    with console.quiet():
        run_job(job)
    (ours,) = json.loads((job.out / "timing.json").read_text())["epoch_seconds"]
    for window, name in ((None, "Trainer, whole past"), (4, "Trainer, 4 turns of past")):
        report(
            f"a LoRA epoch of {len(conversations)} dialogues, {sum(map(len, conversations))} turns",
            ours,
            trainer_epoch(job, conversations, window),
            name,
        )
    device = hardware.default_device()
    job.module.model = Model(SavedModel.read(job.out).spec, trainable=True)
    dtype = torch.bfloat16 if hardware.has_bfloat16(device) else torch.float32
    with torch.autocast(device.type, enabled=dtype == torch.bfloat16, cache_enabled=False):
        report_floor(ours, bare_epoch(job, device), device, dtype)
