"""From turns to features: Hugging Face encoders, frozen behind a cache or tuned."""

from qmtl.encoders.settings import AudioEncoder, Encoders, TextEncoder, Tuning, VisionEncoder

__all__ = ["AudioEncoder", "Encoders", "TextEncoder", "Tuning", "VisionEncoder"]
