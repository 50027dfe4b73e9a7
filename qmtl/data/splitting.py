"""Carving held-out data from a set: by content, so that neither the seed nor the order of the rows matters.

Conversations that share an item form a group. Each group draws a lot from its content, and each class gives up the
groups with its lowest lots. New rows therefore move only the few old ones at the edge of a class's share.

Every column that looks like labels has its classes shared out, whether or not it is learned. So runs on one table are
scored on the same items, whichever tasks they choose.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from qmtl.data import overlap
from qmtl.data.schema import Conversation, SplitName

HELD_OUT = 0.15
MOST_CLASSES = 100  # of a column that looks like labels
Stratum = tuple[Hashable, str]  # a column, and one of its classes
Strata = Sequence[Sequence[Sequence[Stratum]]]  # by conversation and turn


class Division(NamedTuple):
    parts: dict[SplitName, list[Conversation]]
    loose: Sequence[str] = ()  # the inputs that are shared too widely to keep on one side


class _Group(NamedTuple):
    members: list[int]
    name: bytes
    counts: Counter[Hashable]  # of its turns in each stratum


class Carver:
    """Divides conversations, which it knows by their indices.

    Args:
        strata: Each turn's classes. A turn that is only context has none.
        ties: For each conversation, values such as its speakers. Those that share one always stay together.
        learned: The columns whose classes count even if they are too rare to look like labels.
    """

    def __init__(
        self,
        conversations: Sequence[Conversation],
        strata: Strata,
        ties: Sequence[Collection[Hashable]] | None = None,
        learned: Collection[Hashable] = (),
    ) -> None:
        self.conversations = conversations
        self.loose: list[str] = []  # the inputs that are shared too widely to keep on one side
        self._draws = 0
        marks = overlap.marks(conversations)
        wholes = [tuple(tuple(turn.items()) for turn in turns) for turns in marks]
        ties = ties or [()] * len(conversations)
        groups = joined([[index] for index in range(len(wholes))], [[w, *t] for w, t in zip(wholes, ties, strict=True)])
        for kind in dict.fromkeys(kind for turns in marks for turn in turns for kind in turn if kind != overlap.PLAIN):
            shared = [
                [mark[kind] for classes, mark in zip(*pair, strict=True) if classes and kind in mark]
                for pair in zip(strata, marks, strict=True)
            ]
            merged = joined(groups, shared)
            if _spare(merged) >= min(0.4 * len(wholes), _spare(groups)):
                groups = merged
            else:
                self.loose.append(kind)

        def name(index: int) -> bytes:
            # Text alone, where there is any: downloading the pictures later must not change the lots.
            said = [turn.text for turn in conversations[index]]
            return repr(sorted(map(repr, ties[index])) or (said if any(said) else wholes[index])).encode()

        counts = [
            Counter(stratum for index in members for turn in strata[index] for stratum in turn) for members in groups
        ]
        self._groups = [
            _Group(members, min(map(name, members), key=xxhash.xxh3_64_intdigest), own)
            for members, own in zip(groups, _coarsened(counts, learned), strict=True)
        ]

    def divide(self, splits: Sequence[SplitName], fold: int = 0, folds: int = 1) -> Division:
        """Take the `splits` in turn, and leave the rest to train on. With `folds`, the test split is one of them."""
        taken = {
            split: self.take_fold(fold, folds) if split == "test" and folds > 1 else self.take() for split in splits
        }
        taken["train"] = self.rest()
        return Division({split: [self.conversations[i] for i in part] for split, part in taken.items()}, self.loose)

    def take(self, fraction: float = HELD_OUT) -> list[int]:
        """Hold out a share of what is left. Every class that two groups have is on both sides, if it can be."""
        groups = self._drawn()
        held = _chosen(groups, fraction)
        self._groups = [group for index, group in enumerate(groups) if index not in held]
        return sorted(member for index in held for member in groups[index].members)

    def take_fold(self, fold: int, folds: int) -> list[int]:
        """Hold out one of `folds` parts, which between them cover everything once."""
        groups = self._drawn()
        rest = groups
        for part in range(fold + 1):
            later = folds - part - 1  # each of which needs a group
            held = set(
                sorted(_chosen(rest, 1 / (later + 1), spare=False) or range(len(rest))[:1])[: max(len(rest) - later, 0)]
            )
            taken = {member for index in held for member in rest[index].members}
            rest = [group for index, group in enumerate(rest) if index not in held]
        self._groups = [group for group in groups if group.members[0] not in taken]
        return sorted(taken)

    def rest(self) -> list[int]:
        return sorted(member for group in self._groups for member in group.members)

    def _drawn(self) -> list[_Group]:
        self._draws += 1  # so that each carving is independent of the last
        return sorted(self._groups, key=lambda group: xxhash.xxh3_64_intdigest(group.name, self._draws))


def _coarsened(counts: list[Counter[Stratum]], learned: Collection[Hashable]) -> Iterator[Counter[Hashable]]:
    """A column whose classes are, on average, too rare to have a share of their own counts as one class."""
    holders = Counter(column for own in counts for column, _ in own)
    classes = Counter(column for column, _ in set().union(*counts))
    kept = {column for column in classes if column in learned or HELD_OUT * holders[column] >= classes[column]}
    return (Counter((column, name * (column in kept)) for column, name in own.elements()) for own in counts)


def _chosen(groups: Sequence[_Group], fraction: float, spare: bool = True) -> set[int]:
    """The first groups that fill each stratum's share, from the rarest stratum up. `spare` leaves each one a group."""
    holders, totals = defaultdict(list), Counter[Hashable]()
    for index, group in enumerate(groups):
        totals.update(group.counts)
        for stratum in group.counts:
            holders[stratum].append(index)
    held, passed, counts = set[int](), set[int](), Counter[Hashable]()

    def free(index: int) -> bool:
        its = groups[index].counts
        return index not in held and not (spare and any(counts[s] + its[s] == totals[s] for s in its))

    def hold(index: int) -> None:
        held.add(index)
        counts.update(groups[index].counts)

    for stratum in sorted(holders, key=lambda stratum: (len(holders[stratum]), repr(stratum))):
        for index in holders[stratum]:
            fits = counts[stratum] + groups[index].counts[stratum] / 2 <= fraction * totals[stratum]
            if fits and index not in passed and free(index):
                hold(index)
        if spare and not counts[stratum] and (options := list(filter(free, holders[stratum]))):
            hold(min(options, key=lambda index: groups[index].counts.total()))
        passed.update(holders[stratum])
    return held


def joined(groups: list[list[int]], ties: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """The groups, merged wherever two of their members share a tie."""
    leader = list(range(len(groups)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    holders: dict[Hashable, int] = {}
    for index, members in enumerate(groups):
        for tie in (tie for member in members for tie in ties[member]):
            leader[find(index)] = find(holders.setdefault(tie, index))
    merged = defaultdict[int, list[int]](list)
    for index, members in enumerate(groups):
        merged[find(index)] += members
    return list(merged.values())


def _spare(groups: list[list[int]]) -> int:
    """How many conversations are in groups that are small enough to hold out."""
    total = sum(map(len, groups))
    return sum(len(members) for members in groups if 3 * len(members) <= total + 1)
