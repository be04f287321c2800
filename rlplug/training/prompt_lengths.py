"""Finds the prompts that are too long, without tokenising all of a large data set. `training/data.py` calls it.

A token covers at least one byte. So a prompt's bytes, plus the tokens that the chat template adds, are an upper bound
on its tokens, and only the prompts whose bound is over the limit need to be tokenised.

Each new size of image costs a run of the model's processor, and photos come in thousands of sizes. So a prompt is
measured with stand-ins for its images, and with its own only if it is then near the limit.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import TAG, Image
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Message, Prompt, Task
from rlplug.toolkit.progress import tracked

ALWAYS_MEASURED = 1000
"""This many of the largest prompts are always tokenised, to check that the bound holds for this tokenizer."""
EDGE_TOKENS = 2
"""The tokens that a tokenizer may add at the edges of a message's text."""
WRAPPER_TOKENS = 32
"""More than the tokens by which the layouts of two images of one area differ, such as those that end rows of tiles."""


def fitting(
    tasks: Sequence[Task], limit: int, length: Callable[[Task], int], counts_only_the_prompt: bool, tokenizer: Tokenizer
) -> list[Task]:
    """The tasks whose `length` in tokens is within `limit`. None is cut to fit, so an image is never cut through.

    The upper bound from bytes is used only with `counts_only_the_prompt`. Otherwise `length` may count more, such as an
    SFT completion, and every task is measured.
    """
    quick_tasks = list(tasks)
    # How many tokens a task may have beyond its quick one, at least and at most.
    least = np.zeros(len(tasks), np.int64)
    most = np.zeros(len(tasks), np.int64)
    for index, task in enumerate(tasks):
        if has_images(task):
            with naming(task):
                quick_tasks[index], least[index], most[index] = _with_stand_ins(task, tokenizer)

    lengths: dict[int, int] = {}
    candidates: Sequence[int] = range(len(tasks))
    if counts_only_the_prompt and len(tasks) > ALWAYS_MEASURED:
        bounds = np.array(_upper_bounds(quick_tasks, length))
        largest = np.argsort(bounds)[-ALWAYS_MEASURED:].tolist()
        lengths = {index: length(quick_tasks[index]) for index in largest}
        if all(lengths[index] <= bounds[index] for index in largest):
            candidates = np.flatnonzero(bounds + most > limit).tolist()

    unmeasured = [index for index in candidates if index not in lengths]
    # `tracked` shows a progress bar, unless there are few items.
    for index in tracked(unmeasured, "Tokenising prompts", quiet=2000):
        lengths[index] = length(quick_tasks[index])
    too_long = {index for index, tokens in lengths.items() if tokens + least[index] > limit}
    near = [index for index, tokens in lengths.items() if tokens + least[index] <= limit < tokens + most[index]]
    for index in tracked(near, "Measuring images", quiet=100):
        with naming(tasks[index]):
            if length(tasks[index]) > limit:
                too_long.add(index)
    return [task for index, task in enumerate(tasks) if index not in too_long]


@contextmanager
def naming(task: Task, place: str = "") -> Iterator[None]:
    """Names the task in an error from within."""
    try:
        yield
    except RlplugError as error:
        raise RlplugError(f"Task {task.id}{place}: {error}") from error


def has_images(task: Task) -> bool:
    return any(TAG.search(text) for prompt in (task.prompt, *task.completions) for text in _texts(prompt))


def _with_stand_ins(task: Task, tokenizer: Tokenizer) -> tuple[Task, int, int]:
    """The task with other images, and the fewest and the most tokens that its own add to those."""
    least = 0
    most = 0

    def swapped(tag: re.Match[str]) -> str:
        nonlocal least, most
        image = Image.with_hash(tag[1])
        stand_in, more = tokenizer.stand_in(image)
        if (stand_in.width, stand_in.height) != (image.width, image.height):
            # Wrappers grow more slowly than an image. One of a pair's completions may lack it, and then adds nothing.
            least += min(2 * more, 0) - WRAPPER_TOKENS
            most += max(2 * more, 0) + WRAPPER_TOKENS
        return str(stand_in)

    def in_prompt(prompt: Prompt) -> Prompt:
        return _with_texts(prompt, lambda text: TAG.sub(swapped, text))

    quick = replace(task, prompt=in_prompt(task.prompt), completions=list(map(in_prompt, task.completions)))
    return quick, least, most


def _upper_bounds(tasks: Sequence[Task], length: Callable[[Task], int]) -> list[int]:
    """The most tokens that each task's prompt can have.

    A template adds the same tokens to all chats that differ only in their texts, so that overhead is measured once for
    each such shape. That also has the template check every shape before training starts.
    """
    overheads: dict[int, int] = {}
    bounds = []
    for task in tracked(tasks, "Checking the lengths of prompts"):
        without_text = _without_text(task.prompt)
        shape = hash(repr((without_text, task.tools, task.chat_template_kwargs)))
        if shape not in overheads:
            overheads[shape] = length(replace(task, prompt=without_text))
        bounds.append(overheads[shape] + sum(_most_tokens(text) for text in _texts(task.prompt)))
    return bounds


def _texts(prompt: Prompt) -> list[str]:
    """What `_without_text` takes out."""
    if isinstance(prompt, str):
        return [prompt]
    return [message["content"] for message in prompt if _has_text(message)]


def _has_text(message: Message) -> bool:
    content = message.get("content")  # A plugin's task may have its content in parts.
    return isinstance(content, str) and bool(content.strip())


def _most_tokens(text: str) -> int:
    if text.isascii():
        return len(text) + EDGE_TOKENS
    # A tokenizer may normalise the text first, which expands some characters into several.
    normalised = unicodedata.normalize("NFKC", text)
    return max(len(text.encode(errors="replace")), len(normalised.encode(errors="replace"))) + EDGE_TOKENS


def _without_text(prompt: Prompt) -> Prompt:
    """The prompt with one letter in place of each text. It is not empty, since a template may skip empty messages.

    Images stay. The bytes of a tag then count as well, which covers the edges of the texts around it.
    """
    return _with_texts(prompt, lambda text: "x" + "".join(f"{tag[0]}x" for tag in TAG.finditer(text)))


def _with_texts(prompt: Prompt, change: Callable[[str], str]) -> Prompt:
    if isinstance(prompt, str):
        return change(prompt)
    return [message | {"content": change(message["content"])} if _has_text(message) else message for message in prompt]
