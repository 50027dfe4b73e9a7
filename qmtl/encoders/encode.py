"""Filling splits with features: through the cache for training, directly for prediction."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch

from qmtl import console
from qmtl.data.split import Split, Vectors
from qmtl.encoders import frozen, hub
from qmtl.encoders.settings import ENCODED, Encoders
from qmtl.encoders.tuned import TurnTokenizer
from qmtl.errors import UserError


class SplitEncoder:
    def __init__(self, encoders: Encoders, modalities: Sequence[str], device: torch.device) -> None:
        self.encoders, self.modalities = encoders, modalities
        self.tuned = encoders.tuned and "text" in modalities
        streams = [name for name in modalities if name in ENCODED and not (name == "text" and self.tuned)]
        streams += ["words"] if encoders.text.words and "text" in streams else []
        self.extractors = {stream: frozen.extractor(stream, encoders, device) for stream in streams}

    @cached_property
    def tokenizer(self) -> TurnTokenizer:
        return TurnTokenizer(self.encoders)

    def through_cache(self, splits: Sequence[Split]) -> None:
        from qmtl.encoders.cache import FeatureCache

        for stream, extractor in self.extractors.items():
            cache = FeatureCache(stream, extractor)
            items = [_items(split, stream) for split in splits]
            keys = [extractor.hashes(part) for part in items]
            missing = {
                key: item for pair in zip(items, keys, strict=True) for key, item in cache.missing(*pair).items()
            }
            if missing:
                console.say(
                    f"Extracting {stream} from {len(missing):,} new items: "
                    f"{_size(extractor, missing)} in {cache.folder}"
                )
                cache.fill(missing)
                vars(extractor).pop("model", None)  # training needs the memory
            for split, its_items, its_keys in zip(splits, items, keys, strict=True):
                _attach(split, stream, vectors := cache.vectors(its_keys))
                for row in np.flatnonzero(vectors.counts == 0):
                    if its_items[row]:
                        split.skipped[stream, its_items[row]] = cache.failures.get(
                            int(its_keys[row]), "missing or unreadable"
                        )
        widths = {
            name: vector.size for split in splits for turn in split.turns for name, vector in turn.features.items()
        }
        for split in splits:
            self._add_uncached(split, widths)

    def directly(self, split: Split, widths: Mapping[str, int]) -> None:
        for stream, extractor in self.extractors.items():
            items = _items(split, stream)
            distinct = list(dict.fromkeys(filter(None, items)))
            results = dict(zip(distinct, extractor(distinct) if distinct else (), strict=True))
            split.skipped |= {(stream, item): why for item, why in results.items() if isinstance(why, str)}
            arrays = {item: array for item, array in results.items() if not isinstance(array, str)}
            _attach(
                split,
                stream,
                Vectors.of([arrays.get(item) for item in items], widths["text" if stream == "words" else stream]),
            )
        self._add_uncached(split, widths)

    def _add_uncached(self, split: Split, widths: Mapping[str, int]) -> None:
        for name in self.modalities:
            if name not in ENCODED:
                columns = [turn.features.get(name) for turn in split.turns]
                if any(vector is not None and vector.size != widths[name] for vector in columns):
                    raise UserError(f"the column {name} must have {widths[name]} numbers in every row")
                split.features[name] = Vectors.of(columns, widths.get(name, 1))
        if self.tuned:
            split.tokens = self.tokenizer(split.turns)


def _items(split: Split, stream: str) -> list[str]:
    attribute = "text" if stream == "words" else stream
    return [getattr(turn, attribute) or "" for turn in split.turns]


def _attach(split: Split, stream: str, vectors: Vectors) -> None:
    if stream == "words":
        split.words = vectors
    else:
        split.features[stream] = vectors


def _size(extractor: frozen.Extractor, missing: Mapping[int, str]) -> str:
    config = json.loads((hub.locate(extractor.settings) / "config.json").read_bytes())
    config = config.get("vision_config", config)
    width = next((config[key] for key in ("hidden_size", "d_model", "dim", "n_embd") if key in config), 1024)
    per_word = isinstance(extractor, frozen.WordExtractor)
    vectors = sum(len(text) // 4 + 3 for text in missing.values()) if per_word else len(missing)
    return f"about {4 * width * vectors / 1e6:,.1f} MB"
