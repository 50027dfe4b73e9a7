"""Which encoder reads each modality, and how. These are the `encoders` section of a recipe."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from qmtl.errors import check_range

Precision = Literal["auto", "float32", "bfloat16"]


@dataclass
class TextEncoder:
    """
    Args:
        name: A Hugging Face model's name, or a folder.
        revision: A branch, tag or commit. A saved model records the commit, or a folder's hash.
        precision: Of extraction. `auto` is that of features in the cache, or bfloat16 if the hardware has it.
        layer: Which layer of a frozen encoder is read. By default five sixths of the way up: the top ones serve
            the pretraining task.
        max_tokens: Where a turn is cut.
        words: Keep every token's vector too, for word-level models.
    """

    modality: ClassVar[str] = "text"
    name: str = "FacebookAI/roberta-base"
    revision: str | None = None
    precision: Precision = "auto"
    layer: int | None = None
    max_tokens: int = 128
    words: bool = False


@dataclass
class AudioEncoder:
    """
    Args:
        name: A Hugging Face model's name, or a folder.
        revision: A branch, tag or commit.
        precision: Of extraction. `auto` is that of features in the cache, or bfloat16 if the hardware has it.
        max_seconds: Where a clip is cut.
    """

    modality: ClassVar[str] = "audio"
    name: str = "openai/whisper-tiny"
    revision: str | None = None
    precision: Precision = "auto"
    max_seconds: float = 30.0


@dataclass
class VisionEncoder:
    """
    Args:
        name: A Hugging Face model's name, or a folder.
        revision: A branch, tag or commit.
        precision: Of extraction. `auto` is that of features in the cache, or bfloat16 if the hardware has it.
        max_seconds: Where a clip is cut.
        frames: How many frames of a clip or an animation are averaged.
    """

    modality: ClassVar[str] = "vision"
    name: str = "facebook/dinov2-small"
    revision: str | None = None
    precision: Precision = "auto"
    max_seconds: float = 30.0
    frames: int = 4


@dataclass
class Tuning:
    """
    Args:
        method: How the encoders are trained.
        rank: Of the LoRA matrices.
        scale: What their product is multiplied by (alpha / rank).
        frozen_layers: How many of the lowest layers are left alone.
        dropout: Inside the encoder.
        template: How a turn is written out. It may name {speaker}, {text} and the encoder's {mask} token.
        window: The most tokens in one sequence. A longer conversation is read in overlapping windows.
        modalities: Whose encoders are trained: any of text, audio and vision.
        precision: Of the published weights under LoRA, in scoring and prediction too. bfloat16 halves their memory.
        checkpointing: Compute each layer again in the backward pass, which saves memory and costs time.
        offline: A turn sees later turns too, as in many published figures. The encoder must be bidirectional.
    """

    method: Literal["frozen", "lora", "full"] = "frozen"
    rank: int = 16
    scale: float = 2.0
    frozen_layers: int = 0
    dropout: float = 0.1
    template: str = "{speaker}: {text}"
    window: int = 512
    modalities: list[Literal["text", "audio", "vision"]] = field(default_factory=lambda: ["text"])
    precision: Literal["float32", "bfloat16"] = "float32"
    checkpointing: bool = False
    offline: bool = False

    @property
    def longest_turn(self) -> int:
        """In tokens. It leaves room in a window for the template and for context."""
        return self.window // 2 - 16


@dataclass
class Encoders:
    """The encoder of each modality."""

    text: TextEncoder = field(default_factory=TextEncoder)
    audio: AudioEncoder = field(default_factory=AudioEncoder)
    vision: VisionEncoder = field(default_factory=VisionEncoder)
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def tuned(self) -> bool:
        return self.tuning.method != "frozen"

    def tuned_among(self, modalities: Container[str]) -> list[str]:
        return [name for name in ENCODED if self.tuned and name in self.tuning.modalities and name in modalities]

    def check(self) -> None:
        check_range("encoders.text", 3, max_tokens=self.text.max_tokens)
        check_range("encoders.audio", 0.1, max_seconds=self.audio.max_seconds)
        check_range("encoders.vision", 0.1, max_seconds=self.vision.max_seconds, frames=self.vision.frames)
        check_range("encoders.tuning", 1, rank=self.tuning.rank)
        check_range("encoders.tuning", 64, window=self.tuning.window)
        check_range("encoders.tuning", 0, 0.99, dropout=self.tuning.dropout)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Encoders:
        return cls(
            TextEncoder(**values["text"]),
            AudioEncoder(**values["audio"]),
            VisionEncoder(**values["vision"]),
            Tuning(**values["tuning"]),
        )


def wants_transcripts(modalities: Container[str], has_text: bool) -> bool:
    """For a table's turns that have sound and no text. Where the sound is read too, a gap in the text stays a gap."""
    return "text" in modalities and not (has_text and "audio" in modalities)


TRANSCRIBER, NO_TRANSCRIBER = "openai/whisper-base", "none"
TURN_SECONDS = 30  # what Whisper hears at once, and the most that is transcribed of one turn
Encoder = TextEncoder | AudioEncoder | VisionEncoder
ENCODED = ("text", "audio", "vision")  # any other modality is a column of precomputed features
