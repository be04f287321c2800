"""Finds the final answer in a text."""

import re
from decimal import Decimal

NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?")
_HASHES = re.compile(rf"####\s*\$?({NUMBER.pattern})")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.IGNORECASE | re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_UNBRACED = re.compile(r"[^\s,;.!?$]*")


def marked_answer(text: str) -> str | None:
    """The last box, else the first `<answer>` tag, else the number after the last `####`."""
    tagged = _TAGGED.search(text)
    return boxed(text) or (tagged and tagged[1].strip()) or after_hashes(text)


def after_hashes(text: str) -> str | None:
    found = _HASHES.findall(text)
    return found[-1].replace(",", "").replace("$", "") if found else None


def boxed(text: str) -> str | None:
    """The content of the last box that is closed and not empty."""
    for box in reversed(list(_BOX.finditer(text))):
        rest = text[box.end() :]
        content = _braced(rest) if rest.startswith("{") else _UNBRACED.findall(rest)[0]
        if content.strip():
            return content.strip()
    return None


def numbers(text: str) -> list[str]:
    return NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))


def value(number: str) -> Decimal | str:
    """What to compare a number by. A fraction, or a code such as 007, stays text."""
    plain = number.replace(",", "").replace("$", "")
    return plain if "/" in plain or re.match(r"-?0\d", plain) else Decimal(plain)


def _braced(text: str) -> str:
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()]
    return ""
