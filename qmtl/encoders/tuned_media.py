"""Audio and vision encoders that are trained.

Each file is decoded once, into the array that its encoder reads, and kept in the feature cache. Items of one shape go
through the encoder together. Nothing is padded to a neighbour's length, so no item depends on the rest of its batch.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor, nn

from qmtl import hardware
from qmtl.data.batch import send
from qmtl.data.streams import RawStream, Stream
from qmtl.encoders import hub
from qmtl.encoders.attention import rounded
from qmtl.encoders.frozen import AudioExtractor, MediaExtractor, VisionExtractor, pooled
from qmtl.encoders.settings import AudioEncoder, Encoder, Encoders, VisionEncoder
from qmtl.encoders.tuning import TunedEncoder

_ITEMS_AT_ONCE = 32


class Inputs[Settings: Encoder](MediaExtractor[Settings]):
    """Stands in an extractor's place, and stops short of the encoder."""

    numbers_in_token: ClassVar[int]  # roughly, to weigh an item's work against a text's
    usual_bytes: ClassVar[int]

    def __init__(self, settings: Settings) -> None:
        self.settings, self.device, self.dtype = settings, hardware.CPU, torch.float16

    def raw(self, stream: Stream) -> RawStream:
        nothing = np.empty((0, 0), np.float16)
        items = [stream.blocks[block][start:stop] if stop > start else nothing for block, start, stop in stream.spans]
        return RawStream(items, stream.present, np.array([1 + item.size // self.numbers_in_token for item in items]))


class SoundInputs(Inputs[AudioEncoder], AudioExtractor):
    """(steps, channels): a waveform or a spectrogram. Silence fills a clip up to one of a few lengths."""

    numbers_in_token, usual_bytes = 160, 150_000

    def encode(self, inputs: list[np.ndarray]) -> list[Tensor]:
        return [self._prepared(sound).half() for sound in inputs]

    def _prepared(self, sound: np.ndarray) -> Tensor:
        processor, rate = self.processor, self.processor.sampling_rate
        longest = getattr(processor, "n_samples", None)  # Whisper's, to which it would pad every clip
        length = rounded(math.ceil(len(sound) / rate), 2) * rate
        length = min(length, longest or length)
        sound = np.pad(sound[:length], (0, max(0, length - len(sound))))
        prepared = processor(
            sound, sampling_rate=rate, return_tensors="pt", **{"max_length": length} if longest else {}
        )
        signal = prepared[processor.model_input_names[0]][0]
        return signal.T if longest else signal.view(len(signal), -1)


class PictureInputs(Inputs[VisionEncoder], VisionExtractor):
    """(frames, pixel values), all of one size."""

    numbers_in_token, usual_bytes = 768, 1_200_000

    @cached_property
    def size(self) -> tuple[int, int]:
        return _picture_size(self.processor)

    def encode(self, inputs: list[Tensor]) -> list[Tensor]:
        # Some processors keep the aspect ratio.
        return [nn.functional.interpolate(frames, self.size, mode="bilinear").flatten(1).half() for frames in inputs]


class TunedMedia(TunedEncoder):
    def forward(self, conversations: Sequence[Sequence[np.ndarray]]) -> Tensor:
        """A turn with an empty array has no such input, and gets zeros."""
        # Dropout is the only noise: SpecAugment draws from NumPy, and batch statistics would mix the items.
        for part in self.encoder.modules():
            part.training = self.training and isinstance(part, nn.Dropout)
        items, by_shape = [item for turns in conversations for item in turns], defaultdict(list)
        for index, item in enumerate(items):
            by_shape[item.shape].append(index)
        vectors = torch.zeros(len(items), self.width, device=self.device)
        for (length, _), indices in by_shape.items():
            for start in range(0, len(indices) if length else 0, _ITEMS_AT_ONCE):
                group = indices[start : start + _ITEMS_AT_ONCE]
                inputs = send(torch.from_numpy(np.stack([items[index] for index in group])), self.device)
                rows = send(torch.tensor(group), self.device)
                vectors = vectors.index_add(0, rows, self.read(inputs.to(self.dtype)))
        return vectors

    def read(self, inputs: Tensor) -> Tensor:
        """(items, length, width) to (items, features), in float32."""
        raise NotImplementedError

    def is_tuned(self, name: str) -> bool:
        # Positions are often interpolated, whose gradient a GPU does not repeat exactly.
        return super().is_tuned(name) and "position_embedding" not in name


class TunedAudio(TunedMedia):
    """The mean over a clip's frames."""

    def __init__(self, encoders: Encoders, device: torch.device = hardware.CPU, mixed: bool = False) -> None:
        super().__init__(encoders.audio, encoders.tuning, device, mixed)

    def part_used(self, model: Any) -> Any:
        return model.encoder if model.config.is_encoder_decoder else model

    def read(self, inputs: Tensor) -> Tensor:
        if self.encoder.config.model_type == "whisper":
            return pooled(self._whisper(inputs))
        return pooled(self.encoder(inputs.squeeze(2)).last_hidden_state)

    def _whisper(self, spectrograms: Tensor) -> Tensor:
        """Its own forward pass insists on 30 seconds, which is ten times the work for a usual turn."""
        whisper, gelu = self.encoder, nn.functional.gelu
        hidden = gelu(whisper.conv2(gelu(whisper.conv1(spectrograms.mT)))).mT
        hidden = hidden + whisper.embed_positions.weight[: hidden.shape[1]]
        for layer in whisper.layers:
            hidden = layer(hidden, None)
        return whisper.layer_norm(hidden)


class TunedVision(TunedMedia):
    """The mean over patches and frames."""

    def __init__(self, encoders: Encoders, device: torch.device = hardware.CPU, mixed: bool = False) -> None:
        super().__init__(encoders.vision, encoders.tuning, device, mixed)
        self.size = _picture_size(hub.load("AutoImageProcessor", encoders.vision))

    def part_used(self, model: Any) -> Any:
        return getattr(model, "vision_model", model)

    def read(self, inputs: Tensor) -> Tensor:
        pixels = rearrange(inputs, "item frame (c h w) -> (item frame) c h w", h=self.size[0], w=self.size[1])
        return pooled(self.encoder(pixel_values=pixels).last_hidden_state).unflatten(0, inputs.shape[:2]).mean(1)


def inputs_of(modality: str, encoders: Encoders) -> Inputs[Any]:
    return SoundInputs(encoders.audio) if modality == "audio" else PictureInputs(encoders.vision)


def _picture_size(processor: Any) -> tuple[int, int]:
    *_, height, width = processor(Image.new("RGB", (224, 224)), return_tensors="pt").pixel_values.shape
    return height, width
