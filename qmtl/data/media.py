"""Decoding sound, pictures and video. Files are recognised by their content, whatever their extension."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import av
import numpy as np
import pi_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from qmtl.data.schema import OnCut, unnoted

MAX_PIXELS = 120_000_000
_ENOUGH = 720  # pixels on the shorter side, for any usual encoder

pi_heif.register_heif_opener()  # FFmpeg gives a phone's picture as its separate tiles


class UnusableMedia(Exception):
    """The file is damaged, or does not hold this modality."""


def read_sound(path: str, rate: int, max_seconds: float, on_cut: OnCut = unnoted) -> np.ndarray:
    """The first `max_seconds`, mixed down to one channel. The centre of 5.1, where the speech is, is kept."""
    wanted, pieces, length = int(rate * max_seconds), [], 0
    with _container(path) as container:
        if not container.streams.audio:
            raise UnusableMedia("no sound track")
        resampler = av.AudioResampler(format="fltp", layout="mono", rate=rate)
        for frame in (frames := _sound_frames(container)):
            pieces += resampler.resample(frame)
            length += frame.samples * rate / frame.sample_rate
            if length >= wanted:
                if next(frames, None) is not None:
                    on_cut(path)
                break
        pieces += resampler.resample(None)
    if not pieces:
        raise UnusableMedia("the sound track is empty")
    sound = np.concatenate([piece.to_ndarray()[0] for piece in pieces])[:wanted]
    return np.nan_to_num(sound, posinf=0, neginf=0)


def _sound_frames(container: Any) -> Iterator[Any]:
    """An MP4's last frame is heard whole, as stored models heard it. FFmpeg would cut its padding off."""
    for packet in container.demux(audio=0):
        if "mp4" in container.format.name and (skipped := packet.get_sidedata("skip_samples")):
            memoryview(skipped)[4:8] = bytes(4)  # how many samples to drop at the end
            packet.set_sidedata(skipped)
        yield from packet.decode()


def read_frames(path: str, count: int, max_seconds: float, on_cut: OnCut = unnoted) -> list[Image.Image]:
    """Upright RGB frames: a picture's one, or up to `count` spread over an animation or a clip's first seconds."""
    try:
        with Image.open(path) as image:
            _check_size(*image.size)
            image.draft(None, (_ENOUGH, _ENOUGH))  # a large JPEG is decoded straight at a fraction of its size
            # A camera's file holds previews or depth maps beside the picture, not an animation.
            if image.format in ("MPO", "HEIF"):
                return [_picture(image, image.tell())]
            return [_picture(image, index) for index in _spread(getattr(image, "n_frames", 1), count)]
    except UnidentifiedImageError:
        return _video_frames(path, count, max_seconds, on_cut)
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnusableMedia(f"damaged picture: {error}") from error


def _picture(image: Image.Image, index: int) -> Image.Image:
    image.seek(index)
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def _video_frames(path: str, count: int, max_seconds: float, on_cut: OnCut) -> list[Image.Image]:
    # Listing packets decodes nothing, and unlike a container's stated duration it is always right.
    with _container(path) as container:
        if not container.streams.video:
            raise UnusableMedia("no picture track")
        stream = container.streams.video[0]
        _check_size(stream.cctx.width, stream.cctx.height)
        end = (stream.start_time or 0) + max_seconds / stream.time_base
        shown = (packet.pts for packet in container.demux(stream) if packet.pts is not None and not packet.is_discard)
        times = sorted(takewhile(lambda time: time < end, shown))
        if next(shown, None) is not None:
            on_cut(path)
    wanted, frames = [times[index] for index in _spread(len(times), count)], []
    with _container(path) as container:
        stream = container.streams.video[0]
        for packet in container.demux(stream):
            # A frame that no other frame refers to is decoded only if it is wanted.
            stream.cctx.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in packet.decode():
                if wanted and (frame.pts is None or frame.pts >= wanted[0]):
                    wanted.pop(0)
                    frames.append(Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True))
            if not wanted:
                break
    if not frames:
        raise UnusableMedia("the picture track is empty")
    return frames


def _spread(length: int, count: int) -> list[int]:
    return sorted({(2 * index + 1) * length // (2 * count) for index in range(count)}) if length else []


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > 200 * max(min(width, height), 1):
        raise UnusableMedia(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels or sides of 200 to 1")


@contextmanager
def _container(path: str) -> Iterator[Any]:
    try:
        # With no protocol allowed, a playlist posing as a clip cannot fetch an address or another file.
        options = {"protocol_whitelist": "none"}
        with open(path, "rb") as file, av.open(file, options=options) as container:  # noqa: PTH123
            yield container
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UnusableMedia(f"cannot be decoded: {getattr(error, 'strerror', error)}") from error
