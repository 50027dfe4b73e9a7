"""Encoders with random weights, of families and sizes beyond those of `made_up.tiny_encoders`."""

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.made_up import WORDS

TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
DECODERS = {
    "llama": {"intermediate_size": 32, "num_key_value_heads": 2},
    "qwen2": {"intermediate_size": 32, "num_key_value_heads": 1},
    "qwen3": {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8},
    "mistral": {"intermediate_size": 32, "num_key_value_heads": 2, "sliding_window": 6},
    "gpt2": {},
}
QWEN_7B = {  # the sizes of Qwen2.5-7B
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


def save(folder, family, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModel.from_config(config, dtype=dtype).save_pretrained(folder)
    return str(folder)


def byte_tokenizer(folder):
    """Like Qwen's, it has one special token, and a token for each of the made-up words."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([f"{WORDS} {WORDS}"], min_frequency=1, special_tokens=["<|end|>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|end|>").save_pretrained(
        folder
    )
    return trained.get_vocab_size()


def decoder(folder, family):
    return save(folder, family, vocab_size=byte_tokenizer(folder) + 8, **TINY, **DECODERS[family])


def whisper(folder, seconds=30, **sizes):
    transformers.WhisperFeatureExtractor(chunk_length=seconds).save_pretrained(folder)
    sizes = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32} | sizes
    unused = {
        "decoder_layers": 1,
        "decoder_attention_heads": 1,
        "decoder_ffn_dim": 4,
        "vocab_size": 4,
        "pad_token_id": 0,
    }
    return save(folder, "whisper", init_std=0.1, max_source_positions=50 * seconds, **sizes, **unused)


def resnet(folder):
    transformers.ViTImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)  # keeps the aspect ratio
    return save(folder, "resnet", embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1])


def transcriber(folder):
    """A whole Whisper, which says made-up words."""
    marks = [
        f"<|{name}|>" for name in ["endoftext", "startoftranscript", "en", "transcribe", "nospeech", "notimestamps"]
    ]
    vocabulary = {token: number for number, token in enumerate([*(f"Ġ{word}" for word in WORDS.split()), *marks])}
    end, start, english, task, _, untimed = (vocabulary[mark] for mark in marks)
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=marks[1:])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    settings = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=len(vocabulary), d_model=8, init_std=0.3, **settings, **ids)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"transcribe": task},
        no_timestamps_token_id=untimed,
        suppress_tokens=list(range(start, untimed + 1)),
        begin_suppress_tokens=[end],
    )
    model.save_pretrained(folder)
    return str(folder)
