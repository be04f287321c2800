"""Gives users' functions images as `datasets` would: PIL images, upright, and in their file's own mode.

The pixels are decoded only if the function reads them, and in its own process.
"""

import io
from typing import Any

import PIL.Image

from rlplug.interfaces.image_files import orientation, upright
from rlplug.interfaces.images import Image


class ForCall:
    """Stands for an image in a `Call`. Each copy of it is a PIL image, and `WorkerPool` copies or pickles calls."""

    def __init__(self, image: Image, data: bytes) -> None:
        self._image = image
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        if orientation(_opened(self._data)) == 1:  # A worker needs only PIL for these, and need not import rlplug.
            return PIL.Image.open, (_File(self._data),)
        return _Turned, (self._data, self._image.width, self._image.height)


class _File:
    """A `BytesIO` once it is copied. A pickle holds bytes once however many of these share them."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return io.BytesIO, (self._data,)


class _Turned(PIL.Image.Image):
    """A photo that is turned as it loads. `_size`, `_mode` and `load` are how PIL's plugins put off decoding."""

    _data: bytes | None = None

    def __init__(self, data: bytes, width: int, height: int) -> None:
        super().__init__()
        self._data = data
        self._size = width, height
        self._mode = _opened(data).mode

    def load(self) -> Any:
        if self._data is not None:
            picture = upright(_opened(self._data))
            self._data = None
            self.im = picture.im
            self.palette = picture.palette
        return super().load()


def _opened(data: bytes) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(data))
