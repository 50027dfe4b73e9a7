"""A conversation that grows turn by turn. Only the new turn is encoded."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qmtl.data.dialogues import CONTEXT, Dialogue
from qmtl.data.schema import Turn
from qmtl.data.split import Split
from qmtl.data.streams import Stream
from qmtl.encoders.tokens import Reading, Windowing
from qmtl.inference.request import Prediction, Request, with_transcript

if TYPE_CHECKING:
    from qmtl.inference.base import BasePredictor

Read = Callable[[Reading, list[Any]], tuple[np.ndarray, list[Any]]]
_ONLY_ROW = np.zeros(1, np.int64)
_AWAKE = 16  # conversations of a stream that keep their keys and values: up to 38 MB each with RoBERTa-base


class LiveText:
    """A tuned encoder's current window, with the keys and values of the tokens in it."""

    def __init__(self, windowing: Windowing, read: Read) -> None:
        self.windowing, self.read, self.turns = windowing, read, list[list[int]]()
        self.forget()

    def forget(self) -> None:
        """Free the keys and values. The next turn works them out again."""
        self.memory, self.remembered = list[Any](), 0

    def add(self, tokens: list[int]) -> np.ndarray:
        turns = [*self.turns, tokens]
        *full, window = self.windowing([turns])
        if full:  # the turns that a new window keeps have other positions, and less context
            self.forget()
        vectors, self.memory = self.read(Reading.of([window], self.remembered), self.memory)
        self.turns, self.remembered = turns[window.targets[0] :], len(window.ids)
        return vectors[-1:]


class LiveConversation:
    """Each turn gets the prediction that `predict` would give it with the earlier turns as its context."""

    def __init__(self, predictor: BasePredictor, request: Request) -> None:
        self._predictor, self._request, self._count = predictor, request, 0
        self._text = predictor.live_text()
        # As many turns as the network reads, each with its streams' and its sequences' vectors.
        length = None if predictor.reach is None else predictor.reach + 1
        self._history: deque[tuple[Turn, dict[str, np.ndarray], dict[str, np.ndarray]]] = deque(maxlen=length)

    def __len__(self) -> int:
        return self._count

    def add(self, text: str = "", speaker: str = "", **columns: Any) -> Prediction:
        """The prediction for the next turn. `columns` are any others of a row, such as `id`, `audio` or features."""
        said = {"text": text, "speaker": speaker}
        names = {role: str(own[0]) for role, own in self._request.columns.given.items() if own}
        row = {names.get(role, role): value for role, value in said.items() if value or not columns} | columns
        return self.extend(*_read(row, self._request, self._count)[1:])[-1]

    def extend(self, dialogue: Dialogue, request: Request) -> list[Prediction]:
        """The predictions for turns that have been read from a table already."""
        (turns,) = request.transcribed([dialogue.turns])
        found = list(map(with_transcript, map(self._add, turns), dialogue.turns, turns, strict=True))
        self._predictor.cuts.report()
        return [answer for answer, place in zip(found, dialogue.places, strict=True) if place != CONTEXT]

    def rest(self) -> None:
        """Free most of the conversation's memory, at the cost of a slower next turn."""
        if self._text:
            self._text.forget()

    def _add(self, turn: Turn) -> Prediction:
        streams, sequences = self._predictor.encode(Split.of([[turn]]), self._request.modalities, self._text)
        own = [{name: stream.gather(_ONLY_ROW)[0] for name, stream in part.items()} for part in (streams, sequences)]
        self._history.append((turn, *own))  # type: ignore[arg-type]
        self._count += 1
        turns, all_streams, all_sequences = zip(*self._history, strict=True)
        split = Split.of([list(turns)], self._request.given)
        return self._predictor.answer(split, (_joined(all_streams), _joined(all_sequences)), self._request)[-1]


def live_stream(predictor: BasePredictor, rows: Iterable[Any], request: Request) -> Iterator[Prediction]:
    """A row with the `conversation` of an earlier one continues it."""
    chats, recent = dict[Hashable, LiveConversation](), dict[LiveConversation, None]()
    for before, row in enumerate(rows):
        name, dialogue, applied = _read(row, request, before)
        if not name:
            (found,) = predictor.each([[dialogue]], applied)
            predictor.cuts.report()
            yield from found
            continue
        if name not in chats:
            predictor.check_live()
            chats[name] = LiveConversation(predictor, request)
        recent[chats[name]] = recent.pop(chats[name], None)
        if len(recent) > _AWAKE:
            del recent[idle := next(iter(recent))]
            idle.rest()
        yield from chats[name].extend(dialogue, applied)


def _read(row: Any, request: Request, before: int) -> tuple[Hashable, Dialogue, Request]:
    """What names the row's conversation, if anything does; its turns; and the request as it applies to them."""
    table = request.table([row], before)
    (request := request.of(table)).check(table, 1)
    ((dialogue,),) = request.batches(table, 1)
    return len(dialogue.turns) == 1 and table.key(next(iter(table.rows()))), dialogue, request


def _joined(turns: Sequence[dict[str, np.ndarray]]) -> dict[str, Stream]:
    return {name: Stream.of([turn[name] for turn in turns], last.shape[1]) for name, last in turns[-1].items()}
