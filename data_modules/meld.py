"""MELD (Poria et al. 2019): dialogues from Friends, with each turn's emotion and sentiment."""

import re
import sys
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from data_modules import friends
from qmtl.data import sources
from qmtl.data.schema import Conversation, SplitName, Task, Turn, clean, labels
from qmtl.data.tables import read_table
from qmtl.datamodule import ConversationData

SOURCE = "https://raw.githubusercontent.com/declare-lab/MELD/2d2011b409d3ca2d7e94460cd007d434b1d0a102/data/MELD"
SHA256 = {
    "train_sent_emo.csv": "d2fa2d6529cf03cac2989efec05c9b27d8fd2f4c8fc5974c7ae88aa537fa02db",
    "dev_sent_emo.csv": "2e89c6f8aa182d6f62f8c6331aece905ac7273ca4999660bfb5213e1d0370c1c",
    "test_sent_emo.csv": "8d37103938f7067600839fe29d5a114a6cd1bcdafb75bec101e06464c5006888",
}
OFFICIAL_NAMES = {"train": "train", "val": "dev", "test": "test"}
SENTIMENTS = ("negative", "neutral", "positive")
EMOTIONS = ("anger", "disgust", "fear", "joy", "neutral", "sadness", "surprise")


class MELD(ConversationData):
    """MELD, in its official splits.

    Args:
        root: The folder of the download, however it is nested. By default the annotations are downloaded.
        download_clips: Download the clips too (10 GB).
        transcripts: A table of the series' lines, which are added to the training split for a teacher to label.
    """

    name = "meld"
    terms = "MELD (Poria et al. 2019) is published under GPL-3.0; its lines come from the series Friends."

    def __init__(
        self, root: str | None = None, download_clips: bool = False, transcripts: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.download_clips, self.transcripts = root, download_clips, transcripts
        if transcripts:
            self.terms = f"{self.terms} {friends.TERMS}"

    def available_tasks(self) -> list[Task]:
        return [Task("sentiment", SENTIMENTS), Task("emotion", EMOTIONS)]

    @cached_property
    def tree(self) -> sources.Tree:
        clips = ("declare-lab/MELD", "MELD.Raw.tar.gz") if self.download_clips else None
        return sources.gather(self.name, self.root, SOURCE, SHA256, clips)

    def read(self, split: SplitName) -> list[Conversation]:
        added = self._unlabelled(self.transcripts) if split == "train" and self.transcripts else []
        return self._labelled(split) + added

    def _unlabelled(self, transcripts: str) -> list[Conversation]:
        held_out: list[SplitName] = ["val", "test"]
        rows = [row for split in held_out for row in read_table(self._file(split), ("utterance", "season", "episode"))]
        episodes = {(row.integer("season"), row.integer("episode")) for row in rows}
        found = friends.dialogues(transcripts, episodes, [clean(row.text("utterance")) for row in rows])
        self.notes.append(f"Added {sum(map(len, found)):,} unlabelled turns, from scenes that MELD does not hold out")
        return found

    def _file(self, split: SplitName) -> Path:
        return self.tree.require(f"{OFFICIAL_NAMES[split]}_sent_emo.csv")

    def _labelled(self, split: SplitName) -> list[Conversation]:
        official, path = OFFICIAL_NAMES[split], self._file(split)
        clips = self._clips(official)
        dialogues: dict[int, dict[int, Turn]] = defaultdict(dict)
        for row in read_table(path, ("utterance", "speaker", "emotion", "sentiment", "dialogue_id", "utterance_id")):
            dialogue, number = row.integer("dialogue_id"), row.integer("utterance_id")
            name = f"dia{dialogue}_utt{number}"
            if number in dialogues[dialogue]:
                raise row.error(f"{name} appears twice")
            clip = clips.get(name, f"{self.tree.roots[-1]}/{official}/{name}.mp4") if clips else None
            said = labels(sentiment=row.choice("sentiment", SENTIMENTS), emotion=row.choice("emotion", EMOTIONS))
            dialogues[dialogue][number] = Turn(
                name, clean(row.text("utterance")), sys.intern(clean(row.text("speaker"))), clip, clip, said
            )
        return [[turn for _, turn in sorted(turns.items())] for _, turns in sorted(dialogues.items())]

    def _clips(self, official: str) -> dict[str, str]:
        """Clip names restart in each split, so a clip belongs to the split that its nearest folder names."""
        clips = {}
        for name in sorted(self.tree.names(), key=len):  # the well-cut `final_videos_test...` copies come last, and win
            if match := re.fullmatch(r"(?:final_videos_test)?(dia\d+_utt\d+)\.mp4", name):
                for path in self.tree.all(name):
                    if re.findall("train|dev|test", path.lower())[-1:] == [official]:
                        clips[match[1]] = path
        return clips
