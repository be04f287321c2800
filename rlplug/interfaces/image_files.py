"""Checks and decodes the bytes of an image's file, for `images.py`. PIL is imported only once there is an image."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from rlplug.interfaces.errors import RlplugError, first_line

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 80_000_000
"""An image with more is refused. A small file can declare any size, and these take 320 MB to decode."""
EXTENSIONS = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "GIF": "gif",
    "BMP": "bmp",
    "TIFF": "tiff",
    "AVIF": "avif",
    "PPM": "ppm",
    "JPEG2000": "jp2",
}
"""The formats that are read, by PIL's names. PIL has more, and for some of those it runs other programs."""
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
"""Without those that a scan may hold: an escaped 0xff, the restart markers, and padding."""
_JPEG_END = b"\xff\xd9"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What makes a picture upright, for each of EXIF's orientations. From 5 on, they swap its width and height."""


def checked(data: bytes) -> tuple[int, int, str]:
    """The upright width and height, and the file's extension. Refuses a file that could not be decoded later."""
    with _refusing_damage():
        picture = _opened(data)
        _check_pixels(picture)
        width, height = picture.size
        is_sideways = orientation(picture) >= 5
        if picture.format == "PNG":
            picture.verify()  # Its checksums show damage in a small part of the time that decoding takes.
        elif picture.format in ("JPEG", "MPO"):
            _check_jpeg(data)
        else:
            picture.load()
            width, height = picture.size
    extension = EXTENSIONS.get(str(picture.format), "jpg")  # PIL calls a JPEG with a preview or a depth map "MPO".
    return (height, width, extension) if is_sideways else (width, height, extension)


def decoded(data: bytes) -> PIL.Image.Image:
    """The first frame: upright, in RGB, and on white where it is transparent."""
    with _refusing_damage():
        picture = _in_rgb(upright(_opened(data)))
    picture.info = {}  # Whatever read its EXIF would turn it a second time.
    return picture


def as_png(picture: PIL.Image.Image) -> bytes:
    """A file of the upright picture, which keeps its mode if PNG has that."""
    file = io.BytesIO()
    with _refusing_damage():
        _check_pixels(picture)
        picture = upright(picture)
        if picture.mode not in _PNG_MODES:
            picture = _in_rgb(picture)
        picture.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def orientation(picture: PIL.Image.Image) -> int:
    """The EXIF orientation that `upright` corrects, or 1."""
    import PIL.ExifTags
    import PIL.Image

    if picture.format == "TIFF":  # PIL turns these as it loads them.
        return 1
    # PNG's own method decodes the pixels to look for EXIF behind them, where the standard does not allow it.
    found = PIL.Image.Image.getexif(picture).get(PIL.ExifTags.Base.Orientation)
    return int(found) if found in _TRANSPOSITIONS else 1


def upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    import PIL.Image

    name = _TRANSPOSITIONS.get(orientation(picture))
    return picture if name is None else picture.transpose(PIL.Image.Transpose[name])


def _opened(data: bytes) -> PIL.Image.Image:
    """Reads only the header."""
    import PIL.Image

    return PIL.Image.open(io.BytesIO(data), formats=_formats())


@cache
def _formats() -> list[str]:
    import PIL.Image

    PIL.Image.init()
    return [name for name in EXTENSIONS if name in PIL.Image.OPEN]


def _check_pixels(picture: PIL.Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_large(f"{picture.width:,} x {picture.height:,} pixels")
    if not picture.width * picture.height:
        raise RlplugError("The image has no pixels.")
    if picture.mode == "F" or (picture.mode == "I" and picture.format not in ("PNG", "PPM")):  # Theirs have 16 bits.
        raise RlplugError("The image has 32 bits a pixel, so nothing says what is white. Convert it to 8 or 16.")


def _check_jpeg(data: bytes) -> None:
    """Decodes what could fail, at an eighth of its size.

    A decoder accepts any bytes in a scan but a marker. So if the first scan runs to the marker that ends the image,
    it is left out, and only the tables before it are tried. That spares an ordinary photo most of the time.
    """
    import PIL.Image

    file = io.BytesIO(data)
    PIL.Image.open(file, formats=["JPEG"])  # It reads up to the first scan.
    scan_start = file.tell()
    marker = _JPEG_MARKER.search(data, scan_start)
    if marker and marker[0] == _JPEG_END:
        data = data[:scan_start] + _JPEG_END
    picture = _opened(data)
    picture.draft("L", (1, 1))
    picture.load()


def _too_large(size: str) -> RlplugError:
    return RlplugError(f"The image has {size}, and the limit is {MAX_PIXELS:,}. Shrink it.")


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """An RGB colour profile is not applied, since transformers and vLLM will not apply it for the trained model."""
    import PIL.Image

    if picture.mode.startswith("I"):  # Grey in 16 bits, of which PIL would make all above 255 white.
        levels = np.asarray(picture)
        levels = np.where(levels == picture.info.get("transparency", -1), 65535, levels)
        picture = PIL.Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    if picture.mode == "CMYK" and picture.info.get("icc_profile"):
        return _from_inks(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    if picture.mode == "La":  # PIL converts this only to LA.
        picture = picture.convert("LA")
    white = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _from_inks(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Converts CMYK by its profile. As in a browser, one that cannot be read counts as none."""
    from PIL import ImageCms

    profile = io.BytesIO(picture.info["icc_profile"])
    try:
        converted = ImageCms.profileToProfile(picture, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except ImageCms.PyCMSError:
        return picture.convert("RGB")
    assert converted is not None, "it is None only in place"
    return converted


@contextmanager
def _refusing_damage() -> Iterator[None]:
    import PIL.Image

    try:
        yield
    except (RlplugError, MemoryError):
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning) as error:
        raise _too_large("too many pixels") from error
    except PIL.UnidentifiedImageError as error:
        raise RlplugError(f"It is not an image in one of these formats: {', '.join(_formats())}.") from error
    except Exception as error:  # PIL's decoders raise many unrelated classes.
        raise RlplugError(f"The image is damaged or cut short ({first_line(error):.100}). Replace it.") from error
