"""A clip or a picture that is given in the place of a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from qmtl import console
from qmtl.encoders.settings import TURN_SECONDS
from qmtl.errors import UserError
from qmtl.inference.request import Prediction, Request

if TYPE_CHECKING:
    from qmtl.inference.base import BasePredictor

MAX_SECONDS = 3600
ROLES = {
    **dict.fromkeys(
        [".wav", ".mp3", ".flac", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma", ".amr"], "audio"
    ),
    **dict.fromkeys([".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".3gp"], "video"),
    **dict.fromkeys([".jpg", ".jpeg", ".png", ".gif", ".webp", ".heic", ".bmp"], "image"),
}


def clip_predictions(predictor: BasePredictor, path: Path, request: Request) -> Iterator[Prediction]:
    """One turn or, for a clip that is longer than a turn, a conversation of timed turns."""
    role = ROLES[path.suffix.lower()]
    if request.renamed or request.given:
        raise UserError(f"{path} is no table, so it has no columns to map or to give")
    if role not in request.columns.content:
        raise UserError(f"the model reads {', '.join(request.modalities)}, and can use nothing of {path}")
    seconds = 0 if role == "image" else _seconds(path, needed="vision" not in request.modalities)
    if seconds <= TURN_SECONDS or not request.transcriber:
        if seconds > TURN_SECONDS:
            console.say(f"{path} is read as one turn, from its start: only a transcript can divide it")
        yield from predictor.table_predictions(request.table([{"id": path.name, role: str(path)}]), request)
        return
    transcript = request.transcriber().transcripts([str(path)], MAX_SECONDS)[str(path)]
    if isinstance(transcript, str) or not transcript.segments:
        raise UserError(f"{path}: {transcript if isinstance(transcript, str) else 'no speech was found'}")
    if len(request.modalities) > 1:
        console.say(f"The turns of {path} are labelled from their words alone")
    rows = [
        {"id": f"{path.name}#{number}", "conversation": "-", "text": segment.text}
        for number, segment in enumerate(transcript.segments)
    ]
    found = predictor.table_predictions(request.table(rows), request)
    for (start, end, text), prediction in zip(transcript.segments, found, strict=True):
        yield {"id": prediction["id"], "start": start, "end": end, "transcript": text} | prediction


def _seconds(path: Path, needed: bool) -> float:
    """Of its sound, by decoding it: a file's stated duration may be wrong."""
    from qmtl.data.media import UnusableMedia, read_sound

    try:
        seconds = len(read_sound(str(path), rate := 1000, MAX_SECONDS + 1)) / rate
    except UnusableMedia as error:
        if needed:
            raise UserError(f"{path}: {error}") from error
        return 0
    if seconds > MAX_SECONDS:
        raise UserError(f"{path} is over the limit of {MAX_SECONDS // 60} minutes: cut it into parts")
    return seconds
