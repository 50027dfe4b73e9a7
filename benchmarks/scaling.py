"""An estimate of how far `meld-tuned` and `meld-llm` scale, from what a CPU can measure of them.

A step lasts as long as its busiest rank's arithmetic, or as long as the host takes to issue it, whichever is more. The
gradients then go round a ring, with no overlap.
"""

import time
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import meld_dialogues
from benchmarks.memory import META, step, tokens
from qmtl import hardware
from qmtl.data.sampling import share_out
from qmtl.encoders import Encoders, Tuning, hub
from qmtl.encoders.tokens import TurnTokenizer
from qmtl.encoders.tuned import TunedText
from qmtl.encoders.tuning import TunedEncoder
from tests.made_up_encoders import QWEN_7B

GPU_FLOPS, LINKS = 150e12, {"100 Gb/s": 100e9 / 8, "10 Gb/s": 10e9 / 8}  # assumed: half of an A100's peak in bfloat16
RANKS, BATCHES = (2, 4, 8, 16, 32), (6, 64)
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
RECIPES = {
    "meld-tuned": ("roberta", {"vocab_size": 50265, "max_position_embeddings": 514}, Tuning("lora")),
    "meld-llm": ("qwen2", QWEN_7B, Tuning("lora", window=1024, checkpointing=True)),
}


def random_encoder(kind, sizes, tuning, device):
    def load(auto_class, settings, dtype, attn_implementation, **_):
        with device:
            config = transformers.AutoConfig.for_model(kind, **sizes)
            return transformers.AutoModel.from_config(config, attn_implementation=attn_implementation)

    with patch.object(hub, "load", load):
        encoder = TunedText(Encoders(tuning=tuning), device)
    TunedEncoder.make_trainable(encoder)
    return encoder


def cpu_seconds(encoder, conversations, repeats):
    def once():
        began = time.process_time()
        step(encoder, conversations)
        return time.process_time() - began

    return min(once() for _ in range(repeats))


def busiest(lengths, batch, ranks):
    """The tokens of each step's busiest rank, as the sampler shares out an epoch."""
    order = np.random.default_rng(0).permutation(len(lengths))
    steps = (order[start : start + batch] for start in range(0, len(order), batch))
    return np.array([max(lengths[share].sum() for share in share_out(one, lengths, ranks)) for one in steps])


def epoch_seconds(loads, ranks, token_seconds, host_seconds, exchange_seconds):
    return (np.maximum(loads * token_seconds, host_seconds) + 2 * (ranks - 1) / ranks * exchange_seconds).sum()


def main():
    torch.set_num_threads(1)
    tokenizer = TurnTokenizer(Encoders())
    dialogues = [tokenizer(turns) for turns in meld_dialogues("train")]
    lengths, usual = np.array([tokens([turns]) for turns in dialogues]), dialogues[:6]
    for name, (kind, sizes, tuning) in RECIPES.items():
        encoder = random_encoder(kind, sizes, tuning, META)
        with FlopCounterMode(display=False) as counter:
            step(encoder, usual)
        flops = counter.get_total_flops() / tokens(usual)
        size = sum(value.nbytes for value in encoder.parameters() if value.requires_grad)
        host = cpu_seconds(random_encoder(kind, sizes | NARROW, tuning, hardware.CPU), [usual[0][:1]], 10)
        print(f"{name}: gradients {size / 1e6:.1f} MB, {flops / 1e9:.2f} GFLOP a token, {host * 1e3:.0f} ms to issue")
        machines = {f"GPUs, {link}": (flops / GPU_FLOPS, speed) for link, speed in LINKS.items()}
        if name == "meld-tuned":
            seconds = cpu_seconds(random_encoder(kind, sizes, tuning, hardware.CPU), usual, 3)
            print(f"  {seconds:.2f} s for a step of {tokens(usual)} tokens on one core")
            machines["CPU cores, 10 Gb/s"] = seconds / tokens(usual), LINKS["10 Gb/s"]
        for machine, (token_seconds, speed) in machines.items():
            for batch in BATCHES:
                one, *more = (
                    epoch_seconds(busiest(lengths, batch, ranks), ranks, token_seconds, host, size / speed)
                    for ranks in (1, *RANKS)
                )
                gains = "  ".join(f"{ranks}: {one / taken:.1f}x" for ranks, taken in zip(RANKS, more, strict=True))
                print(f"  {machine:<20}batch {batch:<4}an epoch on one: {one:.1f} s  {gains}")
