"""A small multimodal sample with all three tasks. Its text and labels are model-written, its media generated."""

import csv
import io
from pathlib import Path

import numpy as np
import xxhash

from data_modules.custom import Custom
from data_modules.demo import synthesis
from qmtl import files
from qmtl.data.tables import read_table

DIALOGUES = Path(__file__).with_name("dialogues.csv")
TAKES = 3  # different sounds and faces for each emotion


class Demo(Custom):
    """The demo sample. Tones and faces are drawn from the labels, so its scores say nothing about real data."""

    terms = "qmtl's demo sample: model-written and model-labelled text, with generated sound and pictures."

    def __init__(
        self,
        batch_size: int = 4,
        modalities: list[str] | None = None,
        tasks: list[str] | None = None,
        twin: str | None = None,
    ) -> None:
        version = xxhash.xxh3_64_hexdigest(DIALOGUES.read_bytes() + Path(synthesis.__file__).read_bytes())
        table = files.cache_folder() / "data" / f"demo-{version}" / "demo.csv"
        if not table.exists():
            write_sample(table)
        tasks = tasks or ["sentiment", "sarcasm", "emotion"]
        super().__init__(str(table), name="demo", batch_size=batch_size, modalities=modalities, tasks=tasks, twin=twin)


def write_sample(table: Path) -> None:
    """Write the dialogues as a `custom` table, with a sound and a picture for most turns."""
    random, rows = np.random.default_rng(0), []
    for row in read_table(DIALOGUES, ["text"]):
        emotion, sarcastic, take = row.text("emotion"), row.text("sarcasm") == "sarcastic", int(random.integers(TAKES))
        sound, picture = f"{emotion}-{'drawled' if sarcastic else 'plain'}-{take}.wav", f"{emotion}-{take}.png"
        if not table.with_name(sound).exists():
            files.write(table.with_name(sound), synthesis.voice(emotion, sarcastic, take))
        if not table.with_name(picture).exists():
            files.write(table.with_name(picture), synthesis.face(emotion, take))
        rows.append(
            {
                **row.cells,
                "audio": sound if random.random() < 0.8 else "",
                "image": picture if random.random() < 0.8 else "",
            }
        )
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    files.write(table, text.getvalue())
