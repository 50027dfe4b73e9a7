"""From rows to predictions, whatever runs the model. Nothing here imports torch."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from qmtl.data.columns import Mapped
from qmtl.data.dialogues import CONTEXT, Dialogue, Table
from qmtl.data.records import held_records
from qmtl.data.schema import Conversation, folded
from qmtl.data.split import Split
from qmtl.data.streams import AlignedStream, Stream
from qmtl.encoders.cuts import Cuts
from qmtl.encoders.settings import NO_TRANSCRIBER, TRANSCRIBER
from qmtl.errors import UserError
from qmtl.inference.clips import ROLES, clip_predictions
from qmtl.inference.live import LiveConversation, LiveText, live_stream
from qmtl.inference.request import Prediction, Request, with_transcript
from qmtl.tasks import Classification, Task
from qmtl.tasks.calibration import Calibration, Outputs
from qmtl.tasks.joint import Link

if TYPE_CHECKING:
    from qmtl.encoders.speech import Transcriber

Rows = Iterable[Mapping[str, Any] | str]
Renamed = Mapped | None
Modalities = Collection[str] | None
Encoded = tuple[Mapping[str, Stream], Mapping[str, Stream | AlignedStream]]  # each turn's vectors, and its words'
Explanations = Mapping[str, list[float]]
_TURNS_AT_ONCE = 1024


@dataclass(eq=False, repr=False)
class BasePredictor(ABC):
    """A model, ready for rows. A row is a text, or a mapping with the columns of a `custom` table."""

    tasks: Sequence[Task]
    widths: Mapping[str, int]
    links: Sequence[Link]
    calibration: Calibration
    reach: int | None  # how many earlier turns the network reads, if not all
    sees_later: bool
    cuts: Cuts
    transcriber: str = TRANSCRIBER  # a Whisper model

    def predict(
        self, rows: Rows, columns: Renamed = None, modalities: Modalities = None, given: Collection[str] = ()
    ) -> list[Prediction]:
        """One prediction for each row, in order. Rows with the same `conversation` are each other's context.

        Args:
            rows: Texts, mappings, a DataFrame or a `datasets.Dataset`.
            columns: The rows' own names, as in `{"text": "Utterance"}`.
            modalities: Read only these.
            given: Tasks whose labels the rows already hold. The other tasks are predicted in the light of them.
        """
        return list(self.stream(_held(rows), columns, modalities, given))

    def explain(
        self, rows: Rows, columns: Renamed = None, modalities: Modalities = None, given: Collection[str] = ()
    ) -> list[Prediction]:
        """Predictions, each with an `explanation`: relative entropies, order effects, and what the network offers."""
        return list(self.stream(_held(rows), columns, modalities, given, explain=True))

    def stream(
        self,
        path: str | Path | Rows,
        columns: Renamed = None,
        modalities: Modalities = None,
        given: Collection[str] = (),
        explain: bool = False,
        encoding: str | None = None,
    ) -> Iterator[Prediction]:
        """Predictions in order, for a table's file, a clip, or rows of any length.

        A file or a collection goes a few conversations at a time. Rows from any other iterable, such as a generator,
        are answered one by one, each before the next is asked for.
        """
        request = self.request(columns, modalities, given, explain)
        if isinstance(path, str | os.PathLike):
            if Path(path).suffix.lower() in ROLES:
                return clip_predictions(self, Path(path), request)
            return self.table_predictions(request.file(Path(path), encoding), request)
        if not isinstance(path, Sized):
            return live_stream(self, path, request)
        return self.table_predictions(request.table(_held(path)), request) if len(path) else iter(())

    def conversation(
        self, columns: Renamed = None, modalities: Modalities = None, given: Collection[str] = (), explain: bool = False
    ) -> LiveConversation:
        """A conversation to `add` turns to as they come. The arguments are `predict`'s."""
        self.check_live()
        return LiveConversation(self, self.request(columns, modalities, given, explain))

    # What a way of running the model defines.

    @abstractmethod
    def live_text(self) -> LiveText | None:
        """A new memory for the text encoder, if it reads a turn in its context."""

    @abstractmethod
    def encode(self, split: Split, modalities: Collection[str], live: LiveText | None = None) -> Encoded:
        """With `live`, the split is one turn, which follows those that it remembers."""

    @abstractmethod
    def outputs(self, split: Split, encoded: Encoded, explain: bool) -> tuple[Outputs, Explanations]: ...

    # The steps between.

    def request(
        self, columns: Renamed = None, modalities: Modalities = None, given: Collection[str] = (), explain: bool = False
    ) -> Request:
        if unknown := set(modalities or ()) - set(self.widths):
            raise UserError(f"the model has no modality {', '.join(unknown)}: it reads {', '.join(self.widths)}")
        linked = {task.name: task for task in self.tasks if task.name in chain(*self.links)}
        names = list(map(folded, [given] if isinstance(given, str) else given))
        if unlinked := [name for name in names if name not in linked]:
            raise UserError(
                f"{unlinked[0]} cannot be given: the model predicts {', '.join(linked) or 'no tasks'} jointly"
            )
        tasks = [cast(Classification, linked[name]) for name in names]
        modalities = modalities or self.widths
        transcribes = "text" in modalities and self.transcriber != NO_TRANSCRIBER
        return Request(
            self.widths, columns, modalities, tasks, explain, (lambda: self._speech) if transcribes else None
        )

    def check_live(self) -> None:
        if self.sees_later:
            raise UserError("this model reads later turns too, so it needs whole conversations and cannot be live")

    def each(self, groups: Sequence[Sequence[Dialogue]], request: Request) -> list[list[Prediction]]:
        """Several tables' predictions from one batch, each in the order of its rows."""
        found = iter(self.label([dialogue.turns for group in groups for dialogue in group], request))
        ordered = []
        for group in groups:
            places = [place for dialogue in group for place in dialogue.places]
            answers = list(islice(found, len(places)))
            ordered.append([answers[row] for row in np.argsort(places) if places[row] != CONTEXT])
        return ordered

    def label(self, conversations: Sequence[Conversation], request: Request) -> list[Prediction]:
        split = Split.of(request.transcribed(conversations), request.given)
        found = self.answer(split, self.encode(split, request.modalities), request)
        return list(map(with_transcript, found, chain(*conversations), split.turns, strict=True))

    def answer(self, split: Split, encoded: Encoded, request: Request) -> list[Prediction]:
        outputs, explanations = self.outputs(split, encoded, request.explain)
        answers = self.calibration.interpret(self.tasks, outputs, split.targets).by_turn(self.tasks)
        found = [{"id": turn.id, **answer} for turn, answer in zip(split.turns, answers, strict=True)]
        for index in np.flatnonzero(~np.any([stream.present for stream in encoded[0].values()], axis=0)).tolist():
            found[index]["no_input"] = True
        for index, prediction in enumerate(found if request.explain else ()):
            prediction["explanation"] = {name: column[index] for name, column in explanations.items()}
        return found

    def table_predictions(self, table: Table, request: Request) -> Iterator[Prediction]:
        request = request.of(table)
        request.check(table, _TURNS_AT_ONCE)  # before anything is printed
        for batch in request.batches(table, _TURNS_AT_ONCE):
            yield from self.each([batch], request)[0]
        self.cuts.report()

    @cached_property
    def _speech(self) -> Transcriber:
        from qmtl.encoders.speech import Transcriber

        return Transcriber(self.transcriber, getattr(self, "device", None))


def _held(rows: Any) -> list[Any]:
    return [rows] if isinstance(rows, str | Mapping) else [record for _, record in held_records(rows)]
