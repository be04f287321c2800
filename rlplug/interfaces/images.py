"""Images in prompts.

An image is known by a hash of its file. In a text it stands as its *tag*, `<image:HASH>`. In a list of token ids, each
of its positions holds its *token*, a negative number made from the same hash. So a prompt is still text, and a context
is still a list of ints. Code that joins, compares or stores them keeps images apart and in place, unaware of them.

Only an image's place on disk stays in memory. Its pixels are decoded each time that they are asked for.
"""

from __future__ import annotations

import hashlib
import io
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rlplug.interfaces.errors import RlplugError

if TYPE_CHECKING:
    import PIL.Image

HASH_DIGITS = 15
"""60 bits of SHA-256, so that a token fits in an int64."""
TAG = re.compile(rf"<image:([0-9a-f]{{{HASH_DIGITS}}})>")


@dataclass(frozen=True, slots=True)
class Image:
    """A picture that a prompt can hold. `str(image)` is its tag, to be put where the model should see it."""

    hash: str
    width: int
    height: int
    """With `width`, in pixels, once the picture is turned as its EXIF says."""
    _source: Path | slice = field(repr=False, compare=False)
    """Its own file, or its bytes in the spool."""

    @staticmethod
    def of(value: Image | PIL.Image.Image | bytes | Path) -> Image:
        """The image in a file, in a file's bytes, or in a PIL image."""
        if isinstance(value, Image):
            return value
        data = _file_bytes(value)
        digest = _hash(data)
        if digest not in _known:
            width, height = _upright_size(data)
            source = value.absolute() if isinstance(value, Path) else _spool.add(data)
            _known[digest] = Image(digest, width, height, source)
        return _known[digest]

    @staticmethod
    def with_hash(digest: str) -> Image:
        """An image that this process has met, or that a run which it has opened stores."""
        if digest in _known:
            return _known[digest]
        for folder in _folders:
            for path in folder.glob(f"{digest}.*"):
                return Image.of(path)
        raise RlplugError(f"A prompt names <image:{digest}>, which is unknown here. Make tags with rlplug.Image.of().")

    @staticmethod
    def with_token(token: int) -> Image:
        return Image.with_hash(hash_of_token(token))

    @property
    def token(self) -> int:
        """The id at each of the image's positions in `prompt_ids`."""
        return -1 - int(self.hash, 16)

    def __str__(self) -> str:
        return f"<image:{self.hash}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.of, (self.read(),)  # Another process may have another disk.

    def read(self) -> bytes:
        """The bytes of its file."""
        if isinstance(self._source, slice):
            return _spool.read(self._source)
        data = _file_bytes(self._source)
        if _hash(data) != self.hash:
            raise RlplugError(f"The image {self._source} has changed since the run read it. Put the earlier one back.")
        return data

    def open(self) -> PIL.Image.Image:
        """Its pixels as the model gets them: upright, in RGB, and on white where it is transparent."""
        import PIL.Image
        import PIL.ImageOps

        picture = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(self.read())))
        if not picture.has_transparency_data:
            return picture.convert("RGB")
        white = PIL.Image.new("RGBA", picture.size, "white")
        return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")  # There is none before PIL is imported, and a run on text never does that.
    return module is not None and isinstance(value, module.Image)


def hash_of_token(token: int) -> str:
    return f"{-1 - int(token):0{HASH_DIGITS}x}"


def images_in_text(text: str) -> list[Image]:
    """The image of each tag, in order."""
    return [Image.with_hash(digest) for digest in TAG.findall(text)]


def images_in_ids(ids: Iterable[int]) -> list[Image]:
    """The distinct images of a context, in order."""
    return [Image.with_token(token) for token in dict.fromkeys(ids) if token < 0]


def find_images_in(folder: Path) -> None:
    """Makes the images of a folder known, once they are asked for. Each is a file named `HASH.EXTENSION`."""
    if folder.absolute() not in _folders:
        _folders.append(folder.absolute())


class _Spool:
    """Holds the images that have no file of their own. Its file has no name, so it ends with the process."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, data: bytes) -> slice:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        return slice(start, start + len(data))

    def read(self, place: slice) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), place.stop - place.start, place.start)


_known: dict[str, Image] = {}
_folders: list[Path] = []
_spool = _Spool()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:HASH_DIGITS]


def _file_bytes(value: PIL.Image.Image | bytes | Path) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, Path):
        return value.read_bytes()
    file = io.BytesIO()
    value.save(file, "PNG", compress_level=1, exif=value.getexif())
    return file.getvalue()


def _upright_size(data: bytes) -> tuple[int, int]:
    import PIL.ExifTags
    import PIL.Image

    try:
        picture = PIL.Image.open(io.BytesIO(data))
    except PIL.UnidentifiedImageError as error:
        raise RlplugError("It is not an image file.") from error
    lies_on_its_side = picture.getexif().get(PIL.ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (picture.height, picture.width) if lies_on_its_side else picture.size
