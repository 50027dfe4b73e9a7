"""The demo's sounds and pictures: a hummed tone and a cartoon face for each emotion."""

import io
import wave

import numpy as np
from PIL import Image, ImageDraw

RATE = 16_000
# Pitch in Hz, its rise over the turn, the mouth's curve, and the face's colour.
MOODS = {
    "anger": (150, 0.0, -0.4, "tomato"),
    "joy": (280, 0.3, 1.0, "gold"),
    "neutral": (190, 0.0, 0.0, "wheat"),
    "sadness": (120, -0.3, -1.0, "lightsteelblue"),
    "surprise": (330, 0.8, 0.3, "plum"),
}


def voice(emotion: str, drawled: bool, take: int) -> bytes:
    pitch, rise, _, _ = MOODS[emotion]
    time = np.linspace(0, 1, int(RATE * (1.8 if drawled else 1.0)))
    frequency = pitch * (1 + 0.06 * take + rise * time + 0.2 * drawled * np.sin(4 * np.pi * time))
    phase = 2 * np.pi * frequency.cumsum() / RATE
    sound = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6)) * np.sin(np.pi * time)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((8000 * sound).astype("<i2").tobytes())
    return buffer.getvalue()


def face(emotion: str, take: int) -> bytes:
    _, _, curve, colour = MOODS[emotion]
    image = Image.new("RGB", (128, 128), ("white", "gainsboro", "honeydew")[take % 3])
    draw = ImageDraw.Draw(image)
    draw.circle((64, 64), 44 + 4 * take, fill=colour, outline="black", width=2)
    for x in (48, 80):
        draw.circle((x, 52), 9 if emotion == "surprise" else 4, fill="black")
    draw.line([(64 + 22 * x, 86 - 10 * curve * x * x) for x in np.linspace(-1, 1, 15)], fill="black", width=3)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
