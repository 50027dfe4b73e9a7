"""meld-base, against transformers with the same encoder, precision and context."""

from unittest.mock import patch

import torch
import transformers

import qmtl
from benchmarks.common import (
    DIALOGUES,
    best_of,
    command,
    dialogue_table,
    meld_dialogues,
    report,
    report_floor,
    scratch,
    seconds,
    timed,
)
from benchmarks.tuning import with_context
from qmtl import fast_cpu
from qmtl.encoders import hub

TEXT = "I can't believe we won!"
BARE = """
import sys, torch, transformers
tokenizer, model = (kind.from_pretrained(sys.argv[1]) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
with torch.inference_mode():
    model(**tokenizer(sys.argv[2], return_tensors="pt"))
"""


def main():
    predictor = qmtl.load("meld-base")
    predictor.model.requires_grad_(False)  # or the counter of operations would ask for gradients
    encoder = predictor.spec.encoders.text
    times = best_of(
        3,
        lambda: command("predict", "meld-base", "--text", TEXT),
        lambda: command(hub.locate(encoder), TEXT, program=("-c", BARE)),
    )
    report("qmtl predict --text, start to exit", *times, "bare transformers")

    dialogues = meld_dialogues("test", DIALOGUES)
    tokenizer = hub.load("AutoTokenizer", encoder, truncation_side="left")
    model = hub.load("AutoModelForSequenceClassification", encoder)
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, batch_size=16, truncation=True)
    for name, conversations in (
        ("dialogues", dialogues),
        ("single turns", [[turn] for turns in dialogues for turn in turns]),
    ):
        rows = [
            {"conversation": number, "speaker": turn.speaker, "text": turn.text}
            for number, turns in enumerate(conversations)
            for turn in turns
        ]
        texts = sorted(with_context(conversations, tokenizer), key=len)
        times = seconds(lambda rows=rows: predictor.predict(rows)), seconds(lambda texts=texts: pipeline(texts))
        report(f"predict on {len(conversations)} {name}, {len(rows)} turns", *times, "pipeline, batched by length")
        with patch.object(fast_cpu._Linear, "forward", torch.nn.Linear.forward):  # the counter cannot see into oneDNN
            report_floor(times[0], lambda rows=rows: predictor.predict(rows), predictor.device)
    table = dialogue_table(scratch() / "test.csv", meld_dialogues("test"))
    timed("qmtl predict on every test dialogue, start to exit", "predict", "meld-base", table)
