"""Finds the answer that a text marks as final."""

import re

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.IGNORECASE | re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_UNBRACED = re.compile(r"[^\s,;.!?$]*")


def boxed_answer(text: str) -> str | None:
    """The content of the last `\\boxed` or `\\fbox` that is closed and not empty."""
    for box in reversed(list(_BOX.finditer(text))):
        rest = text[box.end() :]
        content = _braced(rest) if rest.startswith("{") else _UNBRACED.findall(rest)[0]
        if content.strip():
            return content.strip()
    return None


def tagged_answer(text: str) -> str | None:
    """The content of the first `<answer>` tag, unless it is empty."""
    tagged = _TAGGED.search(text)
    return (tagged[1].strip() or None) if tagged else None


def _braced(text: str) -> str:
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()]
    return ""
