"""The fixed division of a published data set that lacks a split. It never changes, so that scores stay comparable."""

from collections.abc import Hashable, Iterable, Sequence

import xxhash

from qmtl.data.schema import Conversation
from qmtl.data.splitting import joined


def hold_out(
    conversations: Sequence[Conversation], fraction: float, ties: Sequence[Iterable[Hashable]]
) -> tuple[list[Conversation], list[Conversation]]:
    """Divide conversations into (kept, held out). Those that share one of their `ties` stay on one side."""
    groups = joined([[index] for index in range(len(conversations))], ties)

    def lot(group: list[int]) -> int:
        # Seeded by the size, so that a second carving is independent of the first.
        firsts = (conversations[index][0] for index in group)
        return min(xxhash.xxh3_64_intdigest(f"{turn.id} {turn.text}".encode(), len(conversations)) for turn in firsts)

    held: set[int] = set()
    for group in sorted(groups, key=lot)[:-1]:
        if len(held) >= max(1, round(fraction * len(conversations))):
            break
        if len(group) <= len(conversations) / 2:
            held.update(group)
    kept = [conversation for index, conversation in enumerate(conversations) if index not in held]
    return kept, [conversations[index] for index in sorted(held)]
