"""Carving held-out data from a set, the same way whatever the training seed."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import xxhash

from qmtl.data.schema import Conversation


def hold_out(
    conversations: Sequence[Conversation], fraction: float, ties: Sequence[Iterable[Hashable]] | None = None
) -> tuple[list[Conversation], list[Conversation]]:
    """Divide conversations into (kept, held out). Those that share one of their `ties` stay on one side."""
    leader = list(range(len(conversations)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = index = leader[leader[index]]
        return index

    holders: dict[Hashable, int] = {}
    for index, its_ties in enumerate(ties or ()):
        for tie in its_ties:
            leader[find(index)] = find(holders.setdefault(tie, index))
    groups = defaultdict(list)
    for index in range(len(conversations)):
        groups[find(index)].append(index)

    def lot(group: list[int]) -> int:
        # Seeded by the size, so that a second carving is independent of the first.
        firsts = (conversations[index][0] for index in group)
        return min(xxhash.xxh3_64_intdigest(f"{turn.id} {turn.text}".encode(), len(conversations)) for turn in firsts)

    held: set[int] = set()
    for group in sorted(groups.values(), key=lot)[:-1]:
        if len(held) >= max(1, round(fraction * len(conversations))):
            break
        if len(group) <= len(conversations) / 2:
            held.update(group)
    kept = [conversation for index, conversation in enumerate(conversations) if index not in held]
    return kept, [conversations[index] for index in sorted(held)]
