"""Unlabelled lines of Friends, cut into dialogues like MELD's."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from itertools import batched
from pathlib import Path

from qmtl.data.overlap import utterance_hash
from qmtl.data.schema import Conversation, Turn, clean
from qmtl.data.tables import read_table
from qmtl.errors import UserError

ADDRESS = "https://github.com/EmilHvitfeldt/friends/tree/f2946cf"
TERMS = "The further lines are Emory NLP's transcripts (Apache-2.0), as Emil Hvitfeldt published them (MIT)."
_PLACE = ("season", "episode", "scene", "utterance")
_LONGEST = 12  # turns; MELD's dialogues have about ten
_LEADS = {"Chandler", "Joey", "Monica", "Phoebe", "Rachel", "Ross"}


def dialogues(path: str, held_episodes: Container[tuple[int, int]], held_texts: Iterable[str]) -> list[Conversation]:
    """Without the held-out episodes, or any scene that has a held-out text, since episodes may be misnumbered."""
    if not Path(path).expanduser().is_file():
        raise UserError(f"{path} is not a file. Save the table `friends` from {ADDRESS} as CSV")
    scenes: dict[tuple[int, ...], dict[int, Turn]] = defaultdict(dict)
    for row in read_table(Path(path).expanduser(), ("text", "speaker", *_PLACE)):
        season, episode, scene, number = map(row.integer, _PLACE)
        text, speaker = clean(row.text("text")), clean(row.text("speaker"))
        if text and speaker != "Scene Directions" and (season, episode) not in held_episodes:
            name = f"s{season}e{episode}c{scene}u{number}"
            if number in scenes[season, episode, scene]:
                raise row.error(f"utterance {number} of its scene appears twice")
            scenes[season, episode, scene][number] = Turn(name, text, _as_in_meld(speaker))
    held, found = set(map(utterance_hash, held_texts)) - {0}, list[Conversation]()
    for _, turns in sorted(scenes.items()):
        if held.isdisjoint(utterance_hash(turn.text) for turn in turns.values()):
            size = math.ceil(len(turns) / math.ceil(len(turns) / _LONGEST))
            found += map(list, batched((turn for _, turn in sorted(turns.items())), size, strict=False))
    return found


def _as_in_meld(speaker: str) -> str:
    first = speaker.partition(" ")[0]
    return first if first in _LEADS else speaker
