"""Tuned encoders as modules, against transformers' own forward passes and against float64."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from qmtl import fast_cpu, hardware
from qmtl.data.schema import Turn
from qmtl.encoders import Encoders, TextEncoder, Tuning, attention, lora
from qmtl.encoders.tokens import TurnTokenizer
from qmtl.encoders.tuned import TunedText
from qmtl.errors import UserError
from tests import made_up, made_up_encoders
from tests.made_up_encoders import DECODERS

TURNS = [Turn("", made_up.sentence(np.random.default_rng(seed), 1 + seed % 9), "a") for seed in range(30)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {family: made_up_encoders.decoder(tmp_path_factory.mktemp(family), family) for family in DECODERS}
    return found | {"roberta": made_up.text_encoder(tmp_path_factory.mktemp("roberta"), "roberta")}


def trainable(folder, method="lora", mixed=False, **tuning):
    """The encoder, with adapters that have left zero, and the turns' tokens."""
    settings = Encoders(text=TextEncoder(folder), tuning=Tuning(method, **tuning))
    torch.manual_seed(0)
    encoder = TunedText(settings, mixed=mixed)
    encoder.make_trainable()
    for name, parameter in encoder.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.05)
    return encoder, TurnTokenizer(settings)(TURNS)


def gradients(encoder, conversations):
    torch.manual_seed(1)
    vectors = encoder(conversations)
    trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    return torch.autograd.grad(vectors, trained, torch.randn(vectors.shape))


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_reads_a_conversation_as_transformers_does(folders, family):
    encoder, turns = trainable(folders[family], "full")
    ids = turns[0] + [token for turn in turns[1:5] for token in turn[1:]]
    plain = transformers.AutoModel.from_pretrained(folders[family], dtype=torch.float64)
    hidden = plain(torch.tensor([ids])).last_hidden_state[0, 1:].split([len(turn) - 1 for turn in turns[:5]])
    expected, found = (
        torch.stack([part.mean(0) + part[-1] for part in hidden]),
        encoder.eval()([turns[7:9], turns[:5]])[2:],
    )
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    (expected.sin().sum() + found.sin().sum()).backward()
    ours, theirs = (model.get_input_embeddings().weight.grad for model in (encoder.encoder, plain))
    torch.testing.assert_close(ours, theirs.float(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", DECODERS)
def test_no_later_turn_reaches_a_decoders_vector(folders, family):
    encoder, turns = trainable(folders[family], window=64)
    whole = encoder.eval()([turns])
    for stop in (1, 2, 11, 23):  # far enough to cross several windows
        torch.testing.assert_close(encoder([turns[5:8], turns[:stop]])[3:], whole[:stop], atol=1e-4, rtol=0)
    assert not torch.allclose(encoder([turns[1:2]])[0], whole[1], atol=1e-3)


def test_offline_a_turn_sees_its_whole_conversation_and_no_other(folders):
    encoder, turns = trainable(folders["roberta"], "full", offline=True)
    ids = turns[0] + turns[1][1:]
    hidden = transformers.AutoModel.from_pretrained(folders["roberta"])(torch.tensor([ids])).last_hidden_state[0]
    found = encoder.eval()([turns[5:8], turns[:2]])[3]
    torch.testing.assert_close(found, hidden[1 : len(turns[0])].mean(0), atol=1e-4, rtol=0)
    assert not torch.allclose(found, encoder([turns[:1]])[0], atol=1e-3)
    with pytest.raises(UserError, match="is a decoder"):
        trainable(folders["llama"], offline=True)


@pytest.mark.parametrize(("family", "method"), [("roberta", "lora"), ("gpt2", "full"), ("llama", "lora")])
def test_checkpointing_gives_the_same_gradients_from_fewer_saved_values(folders, family, method):
    results, saved = [], []
    for checkpointing in (False, True):
        encoder, turns = trainable(folders[family], method, checkpointing=checkpointing)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            results.append(gradients(encoder.train(), [turns[:9], turns[9:12]]))
        saved.append(sum(sizes))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert saved[1] < saved[0] / 3


@pytest.mark.parametrize("family", ["roberta", "qwen2"])
def test_a_gpus_layout_gives_the_same_gradients_in_few_shapes(folders, family, monkeypatch):
    encoder, turns = trainable(folders[family])
    conversations = [turns[:12], turns[12:13], turns[13:20], turns[20:22]]
    expected, rows = gradients(encoder.eval(), conversations), attention._rows
    monkeypatch.setattr(attention, "_rows", lambda lengths, on_cpu: rows(lengths, False))
    torch.testing.assert_close(gradients(encoder, conversations), expected, atol=1e-3, rtol=1e-3)
    batches = np.random.default_rng(0).integers(5, 40, (300, 32))
    assert len({group.shape for lengths in batches for group in rows(lengths, False)}) <= 4
    assert len({attention.padded_size(int(lengths.sum()), torch.device("meta")) for lengths in batches}) <= 8


def test_attentions_backward_pass_is_strict_while_the_rest_only_warns():
    query, modes = torch.randn(1, 2, 300, 4, requires_grad=True), []
    torch.set_deterministic_debug_mode("warn")
    try:
        output = attention._attend(query, query, query, None, 1.0)
        output.grad_fn.register_prehook(lambda _: modes.append(torch.get_deterministic_debug_mode()))
        output.sum().backward()
        modes.append(torch.get_deterministic_debug_mode())
    finally:
        torch.set_deterministic_debug_mode("default")
    assert modes == [2, 1]


@pytest.mark.parametrize("avx2", [True, False])
@pytest.mark.parametrize("sizes", [(5, 6, 7), (1, 256, 300), (29, 258, 256)])
def test_lora_and_its_gradients_match_float64(sizes, avx2, monkeypatch):
    monkeypatch.setattr(fast_cpu, "_AVX2", avx2)
    layer = lora.LoRALinear(nn.Linear(*sizes[1:]).requires_grad_(False), 4, 1.5)
    down, up = layer.lora_A["default"].weight, nn.init.normal_(layer.lora_B["default"].weight)
    input, direction = torch.randn(1, *sizes[:2], requires_grad=True), torch.randn(1, sizes[0], sizes[2])
    for _ in range(2):  # a packed copy must follow its weight
        layer.weight.mul_(2)
        exact = input.double() @ (layer.weight.double() + 1.5 * up.double() @ down.double()).T + layer.bias
        found, expected = (
            (output.float(), *torch.autograd.grad((output * direction).sum(), (input, down, up)))
            for output in (layer(input), exact)
        )
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["roberta", "llama", "gpt2"])
def test_bfloat16_weights_train_and_predict_near_float32(folders, family, monkeypatch):
    exact, turns = trainable(folders[family])
    halved, _ = trainable(folders[family], mixed=True)
    assert {(value.requires_grad, value.dtype) for value in halved.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    expected = torch.cat([part.flatten() for part in gradients(exact.eval(), [turns[:6]])])
    with torch.autocast("cpu", torch.bfloat16):
        found = torch.cat([part.flatten() for part in gradients(halved.eval(), [turns[:6]])])
    assert torch.cosine_similarity(found, expected, dim=0) > 0.98
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    loaded = TunedText(Encoders(text=TextEncoder(folders[family]), tuning=Tuning("lora", precision="bfloat16")))
    loaded.merge({name: value for name, value in exact.state_dict().items() if lora.is_adapter(name)})
    assert loaded.dtype == torch.bfloat16
    assert torch.cosine_similarity(loaded.eval()([turns[:6]]), exact([turns[:6]])).min() > 0.99
