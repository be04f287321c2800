"""Puts a row's images where its text has placeholders, for `task=file`.

Each `<image>` takes the next image, and `<image 2>` the second. Without any, they go before the first user's text.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from rlplug import Image, Message, Prompt, RlplugError
from rlplug.builtin.tasks.cells import lookup
from rlplug.builtin.tasks.conversations import text_of
from rlplug.builtin.tasks.image_cells import columns_of_row, holds_nothing
from rlplug.toolkit import Row, read_image

RowImages = Sequence[Image | None]
"""None is an empty one of several numbered columns."""
_PLACEHOLDER = re.compile(r"<image(?:[ _](\d{1,2}))?>")


def images_of_row(row: Row, keys: Collection[str]) -> RowImages:
    """`keys` are the table's image columns."""
    images: list[Image | None] = []
    for key in columns_of_row(row, keys):
        cell = lookup(row.columns, key)
        if holds_nothing(cell):
            images.append(None)
        else:
            images += map(read_image, cell if isinstance(cell, list) else [cell])
    return images


def with_images(row: Row, images: RowImages, prompt: Prompt, completions: list[Prompt]) -> tuple[Prompt, list[Prompt]]:
    """A conversation may have further placeholders after its prompt. The two of a pair share the same images."""
    if not _PLACEHOLDER.search(text_of(prompt, *completions)):
        return _before_the_question(row, images, prompt), completions
    for completion in completions or [""]:
        problem = _mismatch(images, text_of(prompt, completion))
        if problem:
            raise RlplugError(f"{row.place} {problem}. Give each image one placeholder.")
    for completion in completions:
        replies = completion if isinstance(completion, str) else _of_the_assistant(completion)
        if _PLACEHOLDER.search(text_of(replies)):
            raise RlplugError(f"{row.place} has an image in a reply, which a model cannot write. Move it to the user.")

    remaining = filter(None, images)
    prompt = _filled(prompt, images, remaining)
    later = list(remaining)
    return prompt, [_filled(completion, images, iter(later)) for completion in completions]


def question_with_images(row: Row, images: RowImages, question: Prompt) -> Prompt:
    """A `Task.question` lacks the template, and so any placeholder that was in it."""
    if _mismatch(images, text_of(question)):
        return _before_the_question(row, images, question)
    return _filled(question, images, filter(None, images))


def _mismatch(images: RowImages, text: str) -> str | None:
    found = _PLACEHOLDER.findall(text)
    numbers = {int(number) for number in found if number}
    given = {number for number, image in enumerate(images, 1) if image}
    if not numbers:
        return None if len(found) == len(given) else f"has {_some(given, 'image')} and {_some(found, 'placeholder')}"
    if "" in found:
        return "has both <image> and numbered placeholders"
    if numbers - given:
        return f"has a placeholder for image {min(numbers - given)}, which it lacks"
    return f"has no placeholder for its image {min(given - numbers)}" if given - numbers else None


def _some(items: Collection[object], noun: str) -> str:
    return f"1 {noun}" if len(items) == 1 else f"{len(items)} {noun}s"


def _of_the_assistant(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message["role"] == "assistant"]


def _filled(prompt: Prompt, images: RowImages, remaining: Iterator[Image]) -> Prompt:
    def tag(placeholder: re.Match[str]) -> str:
        return str(images[int(placeholder[1]) - 1] if placeholder[1] else next(remaining))

    if isinstance(prompt, str):
        return _PLACEHOLDER.sub(tag, prompt)
    return [message | {"content": _PLACEHOLDER.sub(tag, message["content"])} for message in prompt]


def _before_the_question(row: Row, images: RowImages, prompt: Prompt) -> Prompt:
    shown = text_of(prompt)
    # A template's slot or a message's own part may have placed an image.
    tags = "".join(str(image) for image in images if image and str(image) not in shown)
    if not tags:
        return prompt
    if isinstance(prompt, str):
        return tags + prompt
    for index, message in enumerate(prompt):
        if message["role"] == "user":
            return [*prompt[:index], message | {"content": tags + message["content"]}, *prompt[index + 1 :]]
    raise RlplugError(f"{row.place} has images, but no message from the user to put them in.")
