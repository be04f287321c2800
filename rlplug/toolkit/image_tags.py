"""Works with texts that hold images as tags, where they are cut short or leave the process."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from rlplug.interfaces.images import TAG, Image


def images_in(value: Any) -> list[Image]:
    """The distinct images of a text, or of the texts in a prompt, a task or any other plain data, in order."""
    hashes = TAG.findall(value if isinstance(value, str) else repr(value))
    return [Image.with_hash(digest) for digest in dict.fromkeys(hashes)]


def without_images(text: str, stand_in: str = "") -> str:
    """The text with `stand_in` in place of each image."""
    return TAG.sub(lambda _: stand_in, text)


def texts_between_images(content: str) -> list[str]:
    return TAG.split(content)[::2]


def cut_text(text: str, max_chars: int) -> str:
    """Keeps the first `max_chars` characters, and all the images. An image counts as no character."""
    kept = ""
    room = max_chars
    start = 0
    for tag in TAG.finditer(text):
        piece = text[start : tag.start()][:room]
        room -= len(piece)
        kept += piece + tag[0]
        start = tag.end()
    return kept + text[start:][:room]


def openai_content(text: str) -> str | list[dict[str, Any]]:
    """A message's content for an OpenAI-compatible server: the text itself, or its parts if it has images."""
    if not TAG.search(text):
        return text
    return [_as_url(part["image"]) if part["type"] == "image" else part for part in content_parts(text)]


def _as_url(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_uri(image)}}


def content_parts(text: str) -> list[dict[str, Any]]:
    """A message's content as the parts that transformers takes, with an `Image` for each picture."""
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(TAG.split(text)):
        if index % 2:
            parts.append({"type": "image", "image": Image.with_hash(piece)})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def data_uri(image: Image) -> str:
    """Exactly the pixels that the policy gets, as a PNG. A server might read the file itself in another way."""
    file = io.BytesIO()
    image.open().save(file, "PNG", compress_level=1, icc_profile=None)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def with_data_uris(value: Any) -> Any:
    """A copy of plain data for a server, with each `Image` in it as a data URI of its own file."""

    @cache
    def as_uri(image: Image) -> str:
        subtype = "jpeg" if image.extension == "jpg" else image.extension
        return f"data:image/{subtype};base64,{base64.b64encode(image.read()).decode()}"

    return _converted(value, as_uri)


def with_pil_images(value: Any) -> Any:
    """A copy of plain data for a `Call`, whose function then gets each `Image` in it as a PIL image."""
    read = cache(Image.read)

    def for_call(image: Image) -> Any:
        from rlplug.toolkit.pil_images import ForCall  # It imports PIL, which a run on text does without.

        return ForCall(image, read(image))

    return _converted(value, for_call)


def _converted(value: Any, convert: Callable[[Image], Any]) -> Any:
    if isinstance(value, Image):
        return convert(value)
    if type(value) is list:
        return [_converted(item, convert) for item in value]
    if type(value) is dict:
        return {name: _converted(item, convert) for name, item in value.items()}
    return value


def with_its_images(value: Any) -> Any:
    """Wraps an argument or a result of a worker's call. It arrives as `value`, and its images are then known there."""
    images = images_in(value)
    return _Parcel(value, images) if images else value


@dataclass(frozen=True)
class _Parcel:
    value: Any
    images: list[Image]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.value, self.images)


def _unpack(value: Any, images: list[Image]) -> Any:
    return value  # Unpickling the images has made them known.
