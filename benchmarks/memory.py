"""The memory that gradient checkpointing saves, and what `meld-llm` needs, on six of MELD's dialogues."""

import weakref
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import meld_dialogues
from qmtl import hardware
from qmtl.encoders import Encoders, Tuning, hub
from qmtl.encoders.tokens import TurnTokenizer
from qmtl.encoders.tuned import TunedText
from qmtl.encoders.tuning import TunedEncoder
from tests.made_up_encoders import QWEN_7B

META = torch.device("meta")


class Tally(TorchDispatchMode):
    """The most bytes that new tensors hold at once. On the meta device they take no memory, so any size fits."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = [value.untyped_storage() for value in tree_leaves(args) if torch.is_tensor(value)]
        for storage in (value.untyped_storage() for value in tree_leaves(result) if torch.is_tensor(value)):
            if storage not in given:
                self.alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def step(encoder, conversations):
    encoder.train()(conversations).sum().backward()
    encoder.zero_grad()


def measured(encoder, conversations):
    """The peak of what a step takes from the CPU's allocator."""
    step(encoder, [conversations[0][:1]])  # packs the weights
    with torch.profiler.profile(profile_memory=True) as profile:
        step(encoder, conversations)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()


def tallied(encoder, conversations):
    encoder.to(META)
    with Tally() as tally:
        step(encoder, conversations)
    return tally.peak


def weightless_7b(checkpointing):
    def load(auto_class, settings, dtype, attn_implementation, **_):
        with META:
            config = transformers.AutoConfig.for_model("qwen2", **QWEN_7B)
            return transformers.AutoModel.from_config(config, dtype=dtype, attn_implementation=attn_implementation)

    with patch.object(hub, "load", load):
        encoder = TunedText(Encoders(tuning=Tuning("lora", window=1024, checkpointing=checkpointing)), META, mixed=True)
    TunedEncoder.make_trainable(encoder)  # without the check for leaks, which needs values
    return encoder


def main():
    tokenizer = TurnTokenizer(Encoders())
    dialogues = [tokenizer(turns) for turns in meld_dialogues("train")]
    usual, longest = dialogues[:6], sorted(dialogues, key=lambda turns: sum(map(len, turns)))[-6:]
    for checkpointing in (False, True):
        encoder = TunedText(Encoders(tuning=Tuning("lora", checkpointing=checkpointing)), hardware.CPU)
        encoder.make_trainable()
        print(
            f"RoBERTa-base, LoRA, float32, {tokens(usual)} tokens, checkpointing {checkpointing}: "
            f"{measured(encoder, usual) / 1e6:.0f} MB measured, {tallied(encoder, usual) / 1e6:.0f} MB tallied"
        )
    for checkpointing in (False, True):
        encoder = weightless_7b(checkpointing)
        weights = sum(value.nbytes for value in encoder.parameters())
        state = 3 * sum(value.nbytes for value in encoder.parameters() if value.requires_grad)  # AdamW and the average
        print(
            f"meld-llm, {tokens(longest)} tokens, checkpointing {checkpointing}: weights {weights / 1e9:.1f} GB, "
            f"optimiser {state / 1e9:.1f} GB, a step {tallied(encoder, longest) / 1e9:.1f} GB tallied"
        )


def tokens(dialogues):
    return sum(len(ids) - 1 for turns in dialogues for ids in turns) + len(dialogues)
