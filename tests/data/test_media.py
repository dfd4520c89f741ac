"""Folders and data sets of images and audio."""

import io

import numpy as np
import pytest
import soundfile
from PIL import Image

from splat_hf.data.media import Media


def tone(seconds, rate, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)


def picture(path, shade, mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (6, 4), shade).convert(mode).save(path, **options)


def shades(media):
    return [image.getpixel((0, 0))[0] for image in media]


def test_images_of_any_mode_come_upright_in_rgb_in_one_shuffled_order(tmp_path):
    names = ["cat/a.PNG", "cat/test tube.png", "train/b.bmp", "dog/c.tiff", "dog/d.gif", "dog/e.png"]
    for shade, (name, mode) in enumerate(zip(names, ["L", "RGBA", "RGB", "CMYK", "P", "LA"], strict=True)):
        picture(tmp_path / name, 51 * shade, mode)
    for litter in ("metadata.csv", ".DS_Store", "cat/._a.png"):
        (tmp_path / litter).write_text("x")
    media = Media([tmp_path], "images")
    assert {image.mode for image in media} == {"RGB"}
    assert sorted(shades(media)) == list(range(0, 256, 51))
    assert shades(media) == shades(media) != shades(Media([tmp_path], "images", seed=1))
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    picture(tmp_path / "turned.jpg", 0, exif=exif)
    assert [image.size for image in Media([tmp_path / "turned.jpg"], "images")] == [(4, 6)]


def test_a_folder_gives_only_the_split_that_is_asked_for(tmp_path):
    for shade, name in enumerate(["train/cat/1.png", "train/dog/1.png", "test/cat/1.png"]):
        picture(tmp_path / name, shade)
    assert sorted(shades(Media([tmp_path], "images"))) == [0, 1]
    assert shades(Media([tmp_path], "images", split="test")) == [2]


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8000), ("a.flac", 44100), ("a.mp3", 22050), ("a.ogg", 48000)])
def test_a_recording_comes_in_mono_clips_at_the_rate_that_is_asked_for(tmp_path, name, rate):
    sound = tone(2.5, rate)
    soundfile.write(tmp_path / name, np.stack([sound, 0 * sound], axis=1), rate)
    soundfile.write(tmp_path / "click.wav", tone(0.01, rate), rate)
    clips = list(Media([tmp_path], "audio", seconds=1))
    assert sorted(map(len, clips)) == [8000, 16000, 16000]
    for clip in clips:
        assert clip.dtype == np.float32
        assert np.abs(np.fft.rfft(clip, 16000)).argmax() == 440
        assert clip[-3000:-1000].max() == pytest.approx(0.25, abs=0.03)


def test_a_data_sets_column_is_found_and_decoded(tmp_path):
    import datasets

    sound = io.BytesIO()
    soundfile.write(sound, tone(1.5, 8000), 8000, format="wav")
    picture(tmp_path / "a.png", 7)
    cells = {"speech": [{"bytes": sound.getvalue()}, None], "photo": [{"bytes": (tmp_path / "a.png").read_bytes()}] * 2}
    table = datasets.Dataset.from_dict(cells).cast_column("speech", datasets.Audio())
    table.cast_column("photo", datasets.Image()).save_to_disk(tmp_path / "set")
    assert list(map(len, Media([tmp_path / "set"], "audio", seconds=1))) == [16000, 8000]
    assert shades(Media([tmp_path / "set"], "images")) == [7, 7]
    with pytest.raises(ValueError, match=r"It has: \['photo'\]"):
        Media([tmp_path / "set"], "images", column="speech")


def test_unusable_files_are_refused_by_name_before_any_work(tmp_path):
    for kind, name in (("images", "empty.jpg"), ("audio", "empty.wav")):
        with pytest.raises(FileNotFoundError, match=f"holds no file whose name ends in one of {name[5:]}"):
            Media([tmp_path], kind)
        (tmp_path / name).write_bytes(b"")
        with pytest.raises(ValueError, match=f"Cannot read .*{name} as {kind}"):
            Media([tmp_path], kind)
    soundfile.write(tmp_path / "empty.wav", tone(1, 100), 2**30)
    with pytest.raises(ValueError, match=r"empty\.wav.*beyond the limit"):
        Media([tmp_path], "audio")
    (tmp_path / "huge.ppm").write_bytes(b"P6 100000 100000 255 ")
    with pytest.raises(ValueError, match=r"huge\.ppm.*exceeds limit"):
        Media([tmp_path / "huge.ppm"], "images")
