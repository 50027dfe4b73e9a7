from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qmtl.data.media import UnusableMedia, read_frames, read_sound
from tests.made_up import clip

CASES = Path(__file__).with_name("cases")


@pytest.mark.parametrize(
    ("name", "layout", "rate"), [("a.mp4", "5.1", 48000), ("a.mkv", "stereo", 44100), ("a.mov", "mono", 8000)]
)
def test_speech_survives_any_container_layout_and_rate(tmp_path, name, layout, rate):
    sound = read_sound(str(clip(tmp_path / name, pitch=440, seconds=1, layout=layout, rate=rate)), 16000, 30)
    assert np.abs(np.fft.rfft(sound, 16000)).argmax() == pytest.approx(440, abs=2)
    assert sound.std() > 0.2


def test_an_overlong_clip_is_cut(tmp_path):
    path = str(clip(tmp_path / "long.mp4", shade=0, seconds=10))
    assert len(read_sound(path, 16000, 2)) == 32000
    assert [np.mean(frame) for frame in read_frames(path, 4, 4)] == pytest.approx([10, 30, 50, 70], abs=3)


def test_pictures_come_out_upright_and_rgb(tmp_path):
    def frames(name):
        return read_frames(str(tmp_path / name), 2, 30)

    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("CMYK", (30, 10)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 4), 2**15, np.uint16)).save(tmp_path / "deep.png")
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "animated.jpg", "GIF", save_all=True, append_images=[second])
    assert [(frame.size, frame.mode) for frame in frames("turned.jpg")] == [((10, 30), "RGB")]
    assert frames("clear.png")[0].getpixel((0, 0)) == (255, 255, 255)
    assert frames("deep.png")[0].getpixel((0, 0)) == (128, 128, 128)
    assert [frame.getpixel((0, 0)) for frame in frames("animated.jpg")] == [(255, 0, 0), (0, 0, 255)]


def test_unusable_files_say_why(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:900])
    with pytest.raises(UnusableMedia, match="damaged picture"):
        read_frames(str(tmp_path / "cut.png"), 1, 30)
    with pytest.raises(UnusableMedia, match="no sound track"):
        read_sound(str(clip(tmp_path / "silent.mp4", sound=False)), 16000, 30)


def test_a_playlist_posing_as_a_clip_opens_nothing_else(tmp_path):
    clip(tmp_path / "other.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UnusableMedia):
        read_sound(str(tmp_path / "list.mp4"), 16000, 30)


def test_a_tiled_picture_is_read_whole():
    assert [frame.size for frame in read_frames(str(CASES / "tiled.heic"), 4, 30)] == [(1536, 1024)]


def test_a_tag_in_another_encoding_does_not_cost_the_sound():
    assert len(read_sound(str(CASES / "latin1_tag.wav"), 16000, 30)) == 16000
