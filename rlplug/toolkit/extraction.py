"""Finds the answer that a text marks as final."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.IGNORECASE | re.DOTALL)
"""It stops at the next tag, since a completion may mention `<answer>` before it uses it."""
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_UNBRACED = re.compile(r"[^\s,;.!?$]*")
_LAYOUT = re.compile(r"\\(?:q?quad|text|[()\[\],; ])|[${}*]")
_JOINING = re.compile(r"(?:[,;]|(?:,\s*)?(?:and|or))\s*(?:[A-Za-z](?:_\s*\w+)?\s*=)?")


class _Box(NamedTuple):
    content: str
    start: int
    end: int


def boxed_answer(text: str) -> str | None:
    """The content of the last `\\boxed` or `\\fbox` that is closed and not empty."""
    return next((box.content for box in _boxes_from_the_end(text)), None)


def boxed_answers(text: str, at_least: int = 1) -> list[str]:
    """The parts of an answer such as `\\boxed{2} or x = \\boxed{7}`, in order and without repeats.

    They are the last box, and those that a comma, "and" or "or" joins to it. While there are fewer than `at_least`,
    earlier boxes count whatever lies between.
    """
    parts: dict[str, None] = {}
    following = len(text)
    for box in _boxes_from_the_end(text):
        if box.end > following:  # It is around the last one.
            continue
        if len(parts) >= at_least and not _joins(text[box.end : following]):
            break
        parts[box.content], following = None, box.start
    return list(parts)[::-1]


def tagged_answer(text: str) -> str | None:
    """The content of the first `<answer>` tag that is closed and not empty."""
    return next(filter(None, (tagged[1].strip() for tagged in _TAGGED.finditer(text))), None)


def _boxes_from_the_end(text: str) -> Iterator[_Box]:
    closing = _closing_braces(text)
    for box in reversed(list(_BOX.finditer(text))):
        if text.startswith("{", box.end()):
            end = closing.get(box.end(), box.end()) + 1
            content = text[box.end() + 1 : end - 1]
        else:
            content = next(_UNBRACED.finditer(text, box.end()))[0]
            end = box.end() + len(content)
        if content.strip():
            yield _Box(content.strip(), box.start(), end)


def _closing_braces(text: str) -> dict[int, int]:
    """From the place of each opening brace to that of its closing one, if it has one."""
    closing, unclosed = {}, []
    for brace in re.finditer(r"\\.|[{}]", text):
        if brace[0] == "{":
            unclosed.append(brace.start())
        elif brace[0] == "}" and unclosed:
            closing[unclosed.pop()] = brace.start()
    return closing


def _joins(between: str) -> bool:
    return _JOINING.fullmatch(_LAYOUT.sub(" ", between).strip()) is not None
