"""An image comes out as a person sees it, or is refused when it is first met."""

import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import pytest

from rlplug import Image, RlplugError
from rlplug.interfaces import images


def noise(seed, width=40, height=24):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_once_as_its_exif_says(kind):
    for orientation in range(1, 9):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        data = saved(noise(0), kind, exif=exif)
        expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB")
        assert expected.size == ((24, 40) if orientation >= 5 else (40, 24))
        from_file = Image.of(data)
        for image in (from_file, Image.of(PIL.Image.open(io.BytesIO(data))), Image.of(from_file.open())):
            assert (image.width, image.height) == expected.size
            assert image.open().tobytes() == expected.tobytes()


def palette(**info):
    picture = PIL.Image.new("P", (2, 2), 1)
    picture.putpalette([0, 0, 0, 10, 20, 30])
    picture.info = info
    return picture


def plain(mode, colour):
    return PIL.Image.new(mode, (2, 2), colour)


@pytest.mark.parametrize(
    ("picture", "kind", "seen"),
    [
        (plain("RGBA", (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (plain("RGBA", (255, 0, 0, 128)), "PNG", (255, 127, 127)),
        (plain("LA", (0, 0)), "PNG", (255, 255, 255)),
        (plain("L", 77), "PNG", (77, 77, 77)),
        (plain("1", 1), "BMP", (255, 255, 255)),
        (plain("I;16", 100 * 257), "PNG", (100, 100, 100)),
        (plain("I;16B", 100 * 257), "TIFF", (100, 100, 100)),
        (palette(), "GIF", (10, 20, 30)),
        (palette(transparency=1), "PNG", (255, 255, 255)),
        (plain("CMYK", (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (plain("HSV", (0, 255, 255)), None, (255, 0, 0)),
        (plain("YCbCr", (90, 128, 128)), None, (90, 90, 90)),
        (plain("RGBa", (0, 0, 0, 0)), None, (255, 255, 255)),
    ],
)
def test_each_mode_comes_out_in_rgb_on_white(picture, kind, seen):
    for value in [picture, saved(picture, kind)] if kind else [picture]:
        opened = Image.of(value).open()
        assert (opened.mode, opened.getpixel((0, 0))) == ("RGB", seen)


def test_cmyk_with_a_profile_that_does_not_fit_is_converted_without_it():
    profile = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
    data = saved(plain("CMYK", (0, 255, 255, 0)), "JPEG", icc_profile=profile)
    assert Image.of(data).open().getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "MPO"])
def test_of_several_frames_the_first_is_shown(kind):
    data = saved(plain("RGB", "white"), kind, save_all=True, append_images=[plain("RGB", "black")])
    assert Image.of(data).open().getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), *((kind, {}) for kind in ("PNG", "WEBP", "GIF", "BMP", "TIFF"))],
)
def test_a_file_that_is_cut_short_is_refused_at_once(kind, options):
    data = saved(noise(1, 96, 96), kind, **options)
    for length in (0, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RlplugError, match=r"cut short|not an image"):
            Image.of(data[:length])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_damaged_jpeg_is_refused_at_once_if_it_could_not_be_decoded_later(options):
    whole = saved(noise(1, 48, 48), "JPEG", **options)
    rng = np.random.default_rng(0)
    refused = 0
    for start in rng.integers(0, len(whole), 150):
        damaged = whole[:start] + bytes(rng.choice([255, *rng.integers(0, 256, 3)], 4).tolist()) + whole[start + 4 :]
        try:
            image = Image.of(damaged)
        except RlplugError:
            refused += 1
            continue
        if image.width * image.height < 100_000:  # Its header may now give any size.
            image.open()
    assert 0 < refused < 150


def test_what_cannot_be_shown_is_refused():
    flipped = bytearray(saved(noise(2), "PNG"))
    flipped[200] ^= 1
    header = b"P4 %d 10000 "
    for value, problem in [
        (bytes(flipped), "damaged"),
        (header % 8001, "8,001 x 10,000 pixels, and the limit is 80,000,000"),
        (header % 100_000, "too many pixels"),
        (plain("F", 0.5), "32 bits"),
        (PIL.Image.new("RGB", (0, 0)), "no pixels"),
        (saved(noise(2), "PCX"), "not an image in one of these formats"),
    ]:
        with pytest.raises(RlplugError, match=problem):
            Image.of(value)


def test_a_tool_may_overwrite_its_file_and_a_data_set_may_not(tmp_path):
    file = tmp_path / "plot.png"
    noise(3).save(file)
    copied = Image.of(file)
    noise(4).save(file)
    in_place = Image.in_file(file)
    moved = file.rename(tmp_path / "moved.png")
    noise(5).save(file)
    assert copied.open().tobytes() == noise(3).tobytes()
    with pytest.raises(RlplugError, match=r"plot\.png has changed"):
        in_place.open()
    assert Image.in_file(moved) == in_place and in_place.open().tobytes() == noise(4).tobytes()


def test_two_images_never_share_a_hash(monkeypatch):
    monkeypatch.setattr(images, "HASH_DIGITS", 1)
    monkeypatch.setattr(images, "_known", {})
    with pytest.raises(RlplugError, match="Two different images"):
        for seed in range(17):
            Image.of(noise(seed))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks_keep_their_own_images():
    files = [saved(noise(seed), "BMP") for seed in range(100, 300)]
    with ThreadPoolExecutor(8) as threads:
        before = list(threads.map(Image.of, files))
    child = os.fork()
    if not child:
        try:
            own = saved(noise(301), "BMP")
            os._exit(0 if Image.of(own).read() == own and before[0].read() == files[0] else 1)
        finally:
            os._exit(2)
    files.append(saved(noise(302), "BMP"))
    after = Image.of(files[-1])
    assert os.waitpid(child, 0)[1] == 0
    assert [image.read() for image in (*before, after)] == files
    assert files[-1] in pickle.dumps(after)
