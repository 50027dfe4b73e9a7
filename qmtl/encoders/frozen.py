"""Frozen encoders: texts, sounds and pictures in, vectors out.

Nothing is ever padded to its neighbour's length, so an item's features do not depend on the rest of its batch.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from qmtl import hardware
from qmtl.data import hashing
from qmtl.data.schema import OnCut, unnoted
from qmtl.encoders import hub
from qmtl.encoders.cuts import CUT
from qmtl.encoders.settings import AudioEncoder, Encoder, Encoders, TextEncoder, VisionEncoder
from qmtl.encoders.tokens import equally_long
from qmtl.errors import UserError
from qmtl.fast_cpu import unmasked_attention, use_onednn

_UNMASKED = ("whisper", "dinov2", "vit")  # whose attention has neither a mask nor a bias
_PLAIN_STACKS = ("bert", "roberta", "xlm-roberta", "camembert", "electra")  # in which nothing follows the last layer
Features = np.ndarray | str  # an item's vectors (count, width), or why it has none


class Extractor[Settings: Encoder](ABC):
    """Loads its model only when there is something to extract."""

    shard_size: ClassVar[int]  # items between two writes to the cache

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.dtype = hardware.resolve_dtype(settings.precision, device)

    @cached_property
    def model(self) -> Any:
        model = hub.load("AutoModel", self.settings, dtype=self.dtype).requires_grad_(False)
        self.trim(model)
        use_onednn(model)
        if self.device.type == "cpu" and self.dtype == torch.bfloat16 and model.config.model_type in _UNMASKED:
            import transformers

            transformers.AttentionInterface.register("qmtl_unmasked", unmasked_attention)
            model.set_attn_implementation("qmtl_unmasked")
        return model.to(self.device).eval()

    def trim(self, model: Any) -> None:  # noqa: B027
        """Remove the parts that the features do not depend on."""

    @property
    def encoder(self) -> Any:
        return self.model.encoder if self.model.config.is_encoder_decoder else self.model

    @abstractmethod
    def hashes(self, items: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def lot(self, item: str, key: int) -> int:
        """Which of a few dozen lots the item is in. Processes that share a cache claim whole lots."""

    @abstractmethod
    def __call__(self, items: Sequence[str], on_cut: OnCut = unnoted) -> list[Features]: ...

    def extract(self, items: Sequence[str]) -> tuple[list[np.ndarray], list[str]]:
        """Each item's vectors, which may be none, and what went wrong with it: why it has none, CUT, or nothing."""
        cut = set[str]()
        features = self(items, cut.add)
        arrays = [np.empty((0, 0), np.float16) if isinstance(found, str) else found for found in features]
        pairs = zip(items, features, strict=True)
        return arrays, [found if isinstance(found, str) else CUT if item in cut else "" for item, found in pairs]


class TextExtractor(Extractor[TextEncoder]):
    """The mean of a text's token vectors."""

    shard_size = 4096
    batch_tokens = 1024

    @cached_property
    def tokenizer(self) -> Any:
        return hub.load("AutoTokenizer", self.settings)

    def hashes(self, items: Sequence[str]) -> np.ndarray:
        return hashing.text_hashes(items)

    def lot(self, item: str, key: int) -> int:
        return min(len(item) // 24, 7) * 2 + key % 2  # like lengths together, for full batches

    @torch.inference_mode()
    def __call__(self, items: Sequence[str], on_cut: OnCut = unnoted) -> list[Features]:
        features: list[Features] = ["no tokens"] * len(items)
        for group, ids in equally_long(self.tokenizer, items, self.settings.max_tokens, self.batch_tokens, on_cut):
            for index, vectors in zip(group, self.encode(torch.from_numpy(ids)).cpu().numpy(), strict=True):
                features[index] = vectors
        return features

    def encode(self, ids: Tensor) -> Tensor:
        states = self.encoder(input_ids=ids.to(self.device), output_hidden_states=True).hidden_states
        config = self.model.config
        top = config.num_hidden_layers if config.model_type in _PLAIN_STACKS else len(states) - 1
        return self.pool(states[self._layer(top)].float())

    def trim(self, model: Any) -> None:
        if model.config.model_type in _PLAIN_STACKS:
            del model.encoder.layer[max(self._layer(model.config.num_hidden_layers), 1) :]

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden.mean(1, keepdim=True)

    def _layer(self, top: int) -> int:
        """Which layer is read, from 0, which is the embeddings, to `top`."""
        layer = round(top * 5 / 6) if self.settings.layer is None else self.settings.layer
        if not -top - 1 <= layer <= top:
            raise UserError(f"encoders.text.layer is {layer}, and {self.settings.name} has {top} layers")
        return layer % (top + 1)


class WordExtractor(TextExtractor):
    """Every token's vector."""

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden


class MediaExtractor[Settings: Encoder](Extractor[Settings]):
    """Threads decode the next files while the encoder works."""

    shard_size = 128
    batch_items = 8

    def hashes(self, items: Sequence[str]) -> np.ndarray:
        return hashing.file_hashes(items)

    def lot(self, item: str, key: int) -> int:
        return key % 32

    @property
    @abstractmethod
    def processor(self) -> Any: ...

    @abstractmethod
    def read(self, path: str, on_cut: OnCut) -> Any: ...

    @abstractmethod
    def encode(self, inputs: list[Any]) -> list[Tensor]:
        """Each item's vectors, (count, width)."""

    @torch.inference_mode()
    def __call__(self, items: Sequence[str], on_cut: OnCut = unnoted) -> list[Features]:
        from qmtl.data.media import UnusableMedia

        def attempt(path: str) -> Any:
            if not os.path.exists(path):  # noqa: PTH110
                return "missing"
            try:
                return self.read(path, on_cut)
            except UnusableMedia as error:
                return str(error)

        _ = self.processor  # loaded once, before the threads need it
        features: list[Features] = []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for shard in _groups(items, self.shard_size):
                decoded = pool.map(attempt, shard)
                if self.device.type == "cpu":
                    decoded = iter(list(decoded))  # decoding and the encoder would only fight over the cores
                for group in _groups(shard, self.batch_items):
                    inputs = [next(decoded) for _ in group]
                    usable = [item for item in inputs if not isinstance(item, str)]
                    vectors = iter(self.encode(usable) if usable else ())
                    features += [item if isinstance(item, str) else next(vectors).cpu().numpy() for item in inputs]
        return features


class AudioExtractor(MediaExtractor[AudioEncoder]):
    """The mean over the frames that hold sound."""

    @cached_property
    def processor(self) -> Any:
        return hub.load("AutoFeatureExtractor", self.settings)

    def read(self, path: str, on_cut: OnCut) -> np.ndarray:
        from qmtl.data.media import read_sound

        rate = self.processor.sampling_rate
        sound = read_sound(path, rate, self.settings.max_seconds, on_cut)
        return np.pad(sound, (0, max(0, rate // 10 - len(sound))))  # convolutions need a moment of it

    def encode(self, inputs: list[np.ndarray]) -> list[Tensor]:
        vectors = []
        for sound in inputs:
            prepared = self.processor(sound, sampling_rate=self.processor.sampling_rate, return_tensors="pt")
            signal = prepared[self.processor.model_input_names[0]].to(self.device, self.dtype)
            hidden = self.encoder(signal).last_hidden_state[0]
            padded_to = getattr(self.processor, "n_samples", len(sound))  # Whisper always reads 30 s
            vectors.append(hidden[: math.ceil(len(hidden) * len(sound) / padded_to)].float().mean(0, keepdim=True))
        return vectors


class VisionExtractor(MediaExtractor[VisionEncoder]):
    """The mean over patches and frames."""

    @cached_property
    def processor(self) -> Any:
        return hub.load("AutoImageProcessor", self.settings)

    def read(self, path: str, on_cut: OnCut) -> Tensor:
        from qmtl.data.media import read_frames

        frames = read_frames(path, self.settings.frames, self.settings.max_seconds, on_cut)
        return self.processor(frames, return_tensors="pt", input_data_format="channels_first").pixel_values

    def encode(self, inputs: list[Tensor]) -> list[Tensor]:
        model = getattr(self.model, "vision_model", self.model)
        if len({frames.shape[1:] for frames in inputs}) > 1:  # some processors keep the aspect ratio
            return [self.encode([frames])[0] for frames in inputs]
        batches = torch.cat(inputs).to(self.device, self.dtype).split(self.batch_items)
        vectors = torch.cat([pooled(model(pixel_values=pixels).last_hidden_state) for pixels in batches])
        return [frames.mean(0, keepdim=True) for frames in vectors.split([len(frames) for frames in inputs])]


def pooled(hidden: Tensor) -> Tensor:
    """The mean of a feature map, or of tokens, in float32."""
    return hidden.float().mean((2, 3) if hidden.ndim == 4 else 1)


def extractor(stream: str, encoders: Encoders, device: torch.device) -> Extractor[Any]:
    """The extractor of `text`, `words`, `audio` or `vision`."""
    kinds: dict[str, Any] = {
        "text": TextExtractor,
        "words": WordExtractor,
        "audio": AudioExtractor,
        "vision": VisionExtractor,
    }
    return kinds[stream](getattr(encoders, "text" if stream == "words" else stream), device)


def _groups(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
