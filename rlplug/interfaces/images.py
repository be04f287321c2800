"""Images in prompts.

An image is known by a hash of its file. In a text it stands as its *tag*, `<image:HASH>`. In a list of token ids, each
of its positions holds its *token*, a negative number made from the same hash. So a prompt is still text, and a context
is still a list of ints. Code that joins, compares or stores them keeps images apart and in place, unaware of them.

Only an image's place on disk stays in memory. Its pixels are decoded each time that they are asked for.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rlplug.interfaces import image_files
from rlplug.interfaces.errors import RlplugError

if TYPE_CHECKING:
    import PIL.Image

HASH_DIGITS = 15
"""60 bits of SHA-256, so that a token fits in an int64."""
TAG = re.compile(rf"<image:([0-9a-f]{{{HASH_DIGITS}}})>")
MAX_FILE_BYTES = 1_000_000_000
"""More than any image within the limit of pixels takes."""


@dataclass(frozen=True, slots=True)
class Image:
    """A picture that a prompt can hold. `str(image)` is its tag, to be put where the model should see it."""

    hash: str
    width: int
    height: int
    """With `width`, in pixels, once the picture is turned as its EXIF says."""
    extension: str
    """That of its file's format, such as "jpg"."""
    _sha256: bytes = field(repr=False)

    @staticmethod
    def of(value: Image | PIL.Image.Image | bytes | Path) -> Image:
        """The image in a file, in a file's bytes, or in a PIL image. It is copied, so the original may change."""
        if isinstance(value, Image):
            return value
        if isinstance(value, Path):
            return _registered(_read_file(value))
        if isinstance(value, bytes):
            return _registered(value)
        if is_pil_image(value):
            return _registered(image_files.as_png(value))
        raise RlplugError(f"Image.of takes a PIL image, a file's bytes or a Path, and not a {type(value).__name__}.")

    @staticmethod
    def in_file(path: Path) -> Image:
        """The image in a file that stays as it is while the run lasts, as a data set's does. It is not copied."""
        return _registered(_read_file(path), path.absolute())

    @staticmethod
    def with_hash(digest: str) -> Image:
        """An image that this process has met, or that a run which it has opened stores."""
        image = find_image(digest)
        if image is None:
            raise RlplugError(
                f"A prompt names <image:{digest}>, which is unknown here. Make tags with rlplug.Image.of(). "
                "If it is from a stored run, restore that run's folder `images`."
            )
        return image

    @staticmethod
    def with_token(token: int) -> Image:
        return Image.with_hash(hash_of_token(token))

    @property
    def token(self) -> int:
        """The id at each of the image's positions in `prompt_ids`."""
        return token_of_hash(self.hash)

    def __str__(self) -> str:
        return f"<image:{self.hash}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.of, (self.read(),)  # Another process may have another disk.

    def __deepcopy__(self, memo: Any) -> Image:
        return self

    def read(self) -> bytes:
        """The bytes of its file."""
        source = _sources[self.hash]
        if isinstance(source, _Spooled):
            return source.read()
        for path in self._paths(source):
            with suppress(RlplugError):  # Reported below.
                data = _read_file(path)
                if hashlib.sha256(data).digest() == self._sha256:
                    return data
        raise RlplugError(f"The image {source} has changed or gone since the run read it. Put it back.")

    def open(self) -> PIL.Image.Image:
        """Its pixels as the model gets them: upright, in RGB, and on white where it is transparent."""
        return image_files.decoded(self.read())

    def _paths(self, own: Path) -> Iterator[Path]:
        """Its own file, and then where runs would have stored it."""
        yield own
        for folder in _open_folders():
            yield folder / f"{self.hash}.{self.extension}"


def is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")  # There is none before PIL is imported, and a run on text never does that.
    return isinstance(value, getattr(module, "Image", ()))


def hash_of_token(token: int) -> str:
    return f"{-1 - int(token):0{HASH_DIGITS}x}"


def token_of_hash(digest: str) -> int:
    return -1 - int(digest, 16)


def images_in_text(text: str) -> list[Image]:
    """The image of each tag, in order."""
    return [Image.with_hash(digest) for digest in TAG.findall(text)]


def images_in_ids(ids: Iterable[int]) -> list[Image]:
    """The distinct images of a context, in order."""
    return [Image.with_token(token) for token in dict.fromkeys(ids) if token < 0]


def find_images_in(folder: Path) -> None:
    """Makes the images of a folder known, once they are asked for. Each is a file named `HASH.EXTENSION`."""
    _folders[folder.absolute()] = None


def find_image(digest: str) -> Image | None:
    """As `Image.with_hash`, but gives None for what may be a mere text that looks like a tag."""
    if digest in _known:
        return _known[digest]
    for folder in _open_folders():
        file = image_file(folder, digest)
        if file is None:
            continue
        try:
            image = Image.in_file(file)
        except RlplugError as error:
            raise RlplugError(f"{file}: {error}") from error
        if image.hash != digest:
            raise RlplugError(f"{file} has changed since the run stored it. Restore it from a copy.")
        return image
    return None


def image_file(folder: Path, digest: str) -> Path | None:
    """The file `HASH.EXTENSION` in a folder. The extensions are tried, since listing a large folder takes long."""
    files = (folder / f"{digest}.{extension}" for extension in image_files.EXTENSIONS.values())
    return next((file for file in files if file.is_file()), None)


@dataclass(frozen=True, slots=True)
class _Spooled:
    file: IO[bytes]
    start: int
    size: int

    def read(self) -> bytes:
        return os.pread(self.file.fileno(), self.size, self.start)


class _Spool:
    """Holds the images that have no file of their own. Its file has no name, so it ends with the process."""

    def __init__(self) -> None:
        self._begin()
        os.register_at_fork(after_in_child=self._begin)  # A child reads its parent's file, and writes to its own.

    def _begin(self) -> None:
        self._file: IO[bytes] | None = None
        self._end = 0
        self._lock = threading.Lock()

    def add(self, data: bytes) -> _Spooled:
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=_folder_on_disk(), buffering=0)  # noqa: SIM115
                place = _Spooled(self._file, self._end, len(data))
                self._end += len(data)
            written = 0
            while written < len(data):
                written += os.pwrite(place.file.fileno(), data[written:], place.start + written)
        except OSError as error:
            raise RlplugError(
                f"Cannot keep images in {_folder_on_disk()} ({error.strerror}). Set TMPDIR to a folder with more room."
            ) from error
        return place


def _folder_on_disk() -> str:
    """On many Linux systems /tmp is memory, while /var/tmp is meant for large files."""
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()


_known: dict[str, Image] = {}
_sources: dict[str, Path | _Spooled] = {}
_folders: dict[Path, None] = {}
_spool = _Spool()


def _open_folders() -> list[Path]:
    return [folder for folder in list(_folders) if folder.is_dir()]  # Another thread may add one.


def _registered(data: bytes, path: Path | None = None) -> Image:
    sha256 = hashlib.sha256(data).digest()
    digest = sha256.hex()[:HASH_DIGITS]
    image = _known.get(digest) or Image(digest, *image_files.checked(data), sha256)
    if image._sha256 != sha256:
        raise RlplugError(f"Two different images have the hash {digest}. Save one of them again.")
    if not isinstance(_sources.get(digest), _Spooled):  # The file where it was met before may be gone.
        _sources[digest] = path or _spool.add(data)
    return _known.setdefault(digest, image)


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise RlplugError(f"There is no file {path}.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise RlplugError(f"{path} has over {MAX_FILE_BYTES:,} bytes, which is too many for an image.")
        return path.read_bytes()
    except OSError as error:
        raise RlplugError(f"Cannot read {path} ({error.strerror}).") from error
