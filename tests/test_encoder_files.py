"""An encoder's files and cached features are whole, are the ones that were meant, and stay private."""

import json
import logging
import shutil
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import transformers
import xxhash
import yaml

from qmtl import hardware
from qmtl.data import hashing
from qmtl.encoders import AudioEncoder, Encoders, TextEncoder, Tuning, VisionEncoder, frozen, hub
from qmtl.encoders.cache import FeatureCache
from qmtl.encoders.pinning import pinned, shareable
from qmtl.errors import UserError

TEXTS = [f"the cat lost {number} cakes" for number in range(200)]
COMMIT = "1" * 40


@pytest.fixture
def folders(tiny, tmp_path, monkeypatch):
    """Copies of the tiny encoders, and an empty cache."""
    monkeypatch.setenv("QMTL_CACHE", str(tmp_path / "cache"))
    names = {modality: settings["name"] for modality, settings in yaml.safe_load(tiny.read_text())["encoders"].items()}
    return {modality: shutil.copytree(name, tmp_path / "private" / modality) for modality, name in names.items()}


@pytest.fixture
def half_cached(tmp_path, monkeypatch):
    """Put a folder, less some files, in the hub's cache as `some/one`. Online, a download brings what it asks for."""
    snapshot = tmp_path / "hub" / "models--some--one" / "snapshots" / COMMIT
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def cache(source, without):
        shutil.copytree(source, snapshot, ignore=shutil.ignore_patterns(without))
        (snapshot.parents[1] / "refs").mkdir()
        (snapshot.parents[1] / "refs" / "main").write_text(COMMIT)

        def download(name, revision, allow_patterns):
            for path in source.iterdir():
                if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, snapshot)
            return snapshot

        return lambda: monkeypatch.setattr(huggingface_hub, "snapshot_download", download)

    return cache


def cached(settings, items=TEXTS):
    extractor = frozen.extractor("text", Encoders(text=settings), hardware.CPU)
    cache, keys = FeatureCache("text", extractor), extractor.hashes(items)
    missing = cache.missing(items, keys)
    cache.fill(missing)
    return cache.vectors(keys).means(np.arange(len(items))), len(missing), cache.folder


def shard(folder):
    model = transformers.AutoModel.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="30KB")


def as_bertweet(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertweetTokenizer"}')
    (folder / "vocab.txt").write_text("a 1\nb 1\n")
    (folder / "bpe.codes").write_text("a b 1\n")


@pytest.mark.parametrize(
    ("kind", "change", "without", "named"),
    [
        (TextEncoder, None, "tokenizer*", "tokenizer's files"),
        (TextEncoder, shard, "model-00002*", "model-00002"),
        (TextEncoder, as_bertweet, "bpe.codes", "bpe.codes"),
        (AudioEncoder, None, "preprocessor*", "preprocessor_config.json"),
        (VisionEncoder, None, "preprocessor*", "preprocessor_config.json"),
    ],
)
def test_what_the_hubs_cache_lacks_is_fetched_or_named(folders, half_cached, kind, change, without, named):
    source = folders[kind.modality]
    if change:
        change(source)
    go_online = half_cached(source, without)
    with pytest.raises(UserError, match=f"lacks .*{named}.*--download-only"):
        hub.locate(kind("some/one"))
    go_online()
    assert hub.identity(kind("some/one")) == COMMIT
    assert any(hub.locate(kind("some/one")).glob(without))


def test_an_empty_vocabulary_or_made_up_weights_are_never_used(folders):
    folder, settings = folders["text"], TextEncoder(str(folders["text"]))
    transformers.BertTokenizer().save_pretrained(folder)
    with pytest.raises(UserError, match="empty vocabulary"):
        hub.load("AutoTokenizer", settings)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["encoder.layer.1.output.dense.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lack 1 of its weights, such as encoder\.layer\.1"):
        hub.load("AutoModel", settings)


def test_features_cached_before_tokenizers_were_checked_are_not_served(folders):
    settings = TextEncoder(str(folders["text"]), precision="float32")
    *_, folder = cached(settings)
    key = asdict(settings) | {"name": None, "words": None, "revision": hub.identity(settings)}
    old = xxhash.xxh3_64_hexdigest(json.dumps([1, key | {"precision": "torch.float32"}], sort_keys=True).encode())
    folder.rename(folder.with_name(f"text-{old}"))
    assert cached(settings)[1] == len(TEXTS)


@pytest.mark.parametrize("place", [0, 0.1, 0.2, 0.5, 0.9])
def test_zeroed_bytes_in_a_shard_are_extracted_again(folders, place):
    settings = TextEncoder(str(folders["text"]), precision="float32")
    whole, _, folder = cached(settings)
    largest = max(folder.glob("*.arrow"), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(int(place * largest.stat().st_size))
        file.write(bytes(512))
    mended, extracted, _ = cached(settings)
    np.testing.assert_allclose(mended, whole, atol=1e-5)
    assert 0 < extracted < len(TEXTS)
    assert cached(settings)[1] == 0


def test_shards_open_as_datasets(folders):
    import datasets

    *_, folder = cached(TextEncoder(str(folders["text"])))
    assert sum(len(datasets.Dataset.from_file(str(path))) for path in folder.glob("*.arrow")) == len(TEXTS)


@pytest.mark.parametrize("damage", [lambda kept: kept[:-8], lambda kept: bytes(len(kept)), lambda kept: b""])
def test_a_damaged_memo_of_hashes_is_made_again(folders, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(hashing, "_REMEMBERED_FROM", 0)
    paths = list(map(str, folders["text"].iterdir()))
    expected = hashing.file_hashes(paths)
    (memo,) = (tmp_path / "cache" / "hashes").iterdir()
    memo.write_bytes(damage(memo.read_bytes()))
    np.testing.assert_array_equal(hashing.file_hashes(paths), expected)


@pytest.mark.parametrize("prepared_in_half", [False, True])
def test_auto_precision_uses_what_another_machine_prepared(folders, monkeypatch, prepared_in_half):
    asked = Encoders(text=TextEncoder(str(folders["text"])))
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: prepared_in_half)
    prepared = pinned(asked, ["text"], hardware.CPU)
    assert prepared.text.precision == ("bfloat16" if prepared_in_half else "float32")
    cached(prepared.text)
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: not prepared_in_half)
    assert pinned(asked, ["text"], hardware.CPU) == pinned(prepared, ["text"], hardware.CPU) == prepared
    assert asked.text.revision is None


def test_settings_without_effect_are_refused_or_named(folders, capsys):
    transformers.WhisperFeatureExtractor().save_pretrained(folders["audio"])
    text, audio, lora = TextEncoder(str(folders["text"])), AudioEncoder(str(folders["audio"])), Tuning("lora")
    for modality, encoders, message in [
        ("audio", Encoders(audio=replace(audio, max_seconds=60)), "max_seconds is 60.*at most 30 s"),
        ("audio", Encoders(audio=audio, tuning=lora), "tuning.method is lora"),
        ("text", Encoders(replace(text, max_tokens=600)), "max_tokens is 600.*at most 512"),
        ("text", Encoders(replace(text, max_tokens=300), tuning=lora), "at most 240 tokens"),
        ("text", Encoders(text, tuning=replace(lora, window=1024)), "window is 1024.*at most 512"),
    ]:
        with pytest.raises(UserError, match=message):
            pinned(encoders, [modality], hardware.CPU)
    pinned(Encoders(text, tuning=Tuning(rank=4)), ["text"], hardware.CPU)
    pinned(Encoders(replace(text, layer=1), tuning=lora), ["text"], hardware.CPU)
    stored = replace(audio, max_seconds=60, revision=hub.identity(audio))
    pinned(Encoders(audio=stored), ["audio"], hardware.CPU)
    said = capsys.readouterr().err
    assert all(name in said for name in ("encoders.tuning.rank", "encoders.text.layer", "at most 30 s"))


@pytest.mark.parametrize("kind", [AudioEncoder, VisionEncoder])
def test_a_missing_file_is_called_missing(folders, tmp_path, kind):
    encoders = Encoders(**{kind.modality: kind(str(folders[kind.modality]))})
    extractor, paths = frozen.extractor(kind.modality, encoders, hardware.CPU), [str(tmp_path / "gone.png")]
    assert extractor(paths) == ["missing"]
    assert FeatureCache(kind.modality, extractor).failures[extractor.hashes(paths)[0]] == "missing"


def test_a_local_encoder_is_shared_without_its_path_and_found_by_its_hash(folders, tmp_path, monkeypatch):
    own = Encoders(TextEncoder(str(folders["text"])), AudioEncoder(str(folders["audio"])))
    own = pinned(own, ["text"], hardware.CPU)
    shared = shareable(own)
    assert "private" not in json.dumps(asdict(shared))
    assert (shared.text.name, shared.vision) == ("text", VisionEncoder())
    assert hub.locate(shared.text) == folders["text"]

    moved = folders["text"].rename(tmp_path / "text")
    for settings in (shared.text, own.text):
        with pytest.raises(UserError, match=r"--encoders\.text\.name"):
            hub.locate(settings)
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        assert hub.locate(shared.text) == Path("text")
    renamed = moved.rename(tmp_path / "other")
    assert hub.locate(replace(shared.text, name=str(renamed))) == renamed
    assert hub.locate(shared.text) == hub.locate(own.text) == renamed
    with pytest.raises(UserError, match="has changed"):
        hub.locate(replace(shared.audio, name=str(renamed)))


def test_loading_is_quiet_and_leaves_transformers_settings_alone(folders, capsys, caplog):
    caplog.set_level(logging.INFO, "transformers")
    transformers.logging.enable_progress_bar()
    hub.load("AutoModel", TextEncoder(str(folders["text"])))
    assert not capsys.readouterr().err
    assert transformers.logging.get_verbosity() == logging.INFO
    assert transformers.logging.is_progress_bar_enabled()
