"""Finds the right answers in a cell.

A stored run holds a hash of its answers. So this file shares no pattern with the rewards, which are free to improve.
"""

import re
from dataclasses import dataclass
from typing import Any

from rlplug.builtin.tasks.cells import as_text, decoded, is_chat, message_text

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_UNBRACED = re.compile(r"[^\s,;.!?$]*")
_NUMBER = re.compile(r"\$?(?:-\$?)?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:/\d+)?")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_TYPED_LATEX = re.compile(r"(?<!\\)\\(?:[abfv][a-z]|(?:text|theta|times|tan|tfrac|right|rho)\b)")
"""In a list that a person typed, the backslash of such a command begins no escape."""
_LISTING = re.compile(r"\b(?:and|or)\b|[,;]")
_CONCLUDING = re.compile(r"\b(?:so|thus|hence|therefore|finally|answer)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Box:
    content: str
    start: int
    end: int


def read_answers(value: Any, text_lists: bool | None) -> list[str]:
    """Each item of a list is a right answer, as is each of verl's `{"target": [...]}`.

    Text that spells a list is one if `text_lists` is true. With None its items must be quoted: [0, 1] is an interval.
    """
    if isinstance(value, str):
        spelled = _decoded_as_typed(value) if "[" in value or "{" in value else None
        if spelled is None or not _holds_answers(spelled, text_lists):
            return [answer] if (answer := _final(value)) else []
        value = spelled
    if (targets := _targets(value)) is not None:
        value = targets
    items = [message_text(value[-1])] if is_chat(value) else value if isinstance(value, list) else [value]
    finals = (_final(item) if isinstance(item, str) else as_text(item) for item in items)
    return [answer for answer in finals if answer]


def passes_over_a_box(solution: str) -> bool:
    """Whether it boxes a result that is no part of its final answer."""
    found = boxes(text := solution.rpartition("</think>")[2])
    return len({box.content for box in found}) > len(_last_results(text, found))


def boxes(text: str) -> list[Box]:
    """Each `\\boxed` or `\\fbox` that is closed and not empty."""
    found = []
    for command in _BOX.finditer(text):
        if not text.startswith("{", command.end()):
            bare = _UNBRACED.findall(text, command.end())[0]
            found.append(Box(bare, command.start(), command.end() + len(bare)))
            continue
        depth = 0
        for brace in _BRACE.finditer(text, command.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found.append(Box(text[command.end() + 1 : brace.start()].strip(), command.start(), brace.end()))
                break
    return [box for box in found if box.content]


def after_hashes(text: str) -> str:
    """What follows GSM8K's `####` on the last line, or else the whole text."""
    text = text.strip()
    _, hashes, final = text.rpartition("####")
    if not hashes or "\n" in final:
        return text
    final = final.strip()
    return re.sub("[,$]", "", final) if ("," in final or "$" in final) and _NUMBER.fullmatch(final) else final


def _decoded_as_typed(text: str) -> Any:
    return decoded(text.replace("\\", "\\\\") if _TYPED_LATEX.search(text) else text)


def _final(solution: str) -> str:
    if "\\" not in solution and "<" not in solution:
        return after_hashes(solution)
    text = solution.rpartition("</think>")[2].strip() or solution
    if found := boxes(text):
        return ", ".join(_last_results(text, found))
    return tagged[-1].strip() if (tagged := _TAGGED.findall(text)) else after_hashes(text)


def _last_results(text: str, found: list[Box]) -> list[str]:
    """The last box and those listed with it, such as an equation's roots. The distances are math-verify's."""
    first = len(found) - 1
    while first > 0 and found[first - 1].end <= found[first].start:
        between = text[found[first - 1].end : found[first].start]
        listed = len(between) < 10 or (len(between) < 70 and _LISTING.search(between))
        if not listed or _CONCLUDING.search(between):
            break
        first -= 1
    return list(dict.fromkeys(box.content for box in found[first:]))


def _targets(value: Any) -> Any:
    """A single target beside other fields, as in Countdown's puzzles, is part of the question and no answer."""
    if not isinstance(value, dict):
        return None
    alone = all(item is None for name, item in value.items() if name != "target")
    return value.get("target") if alone or isinstance(value.get("target"), list) else None


def _holds_answers(spelled: Any, text_lists: bool | None) -> bool:
    if _targets(spelled) is not None or is_chat(spelled):
        return True
    if not isinstance(spelled, list) or text_lists is not None:
        return isinstance(spelled, list) and bool(text_lists)
    return any(isinstance(item, str) for item in spelled) and not any(isinstance(item, list | dict) for item in spelled)
