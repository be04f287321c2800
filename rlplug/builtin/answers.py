"""Finds the final answer in a text."""

import re
from decimal import Decimal

from rlplug.toolkit import boxed_answer, tagged_answer

NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?")
_HASHES = re.compile(rf"####\s*\$?((?>{NUMBER.pattern}))(?![.):] +\S)")  # "#### 2. Check" is a heading.
_DECORATION = re.compile(r"\\[!,;$%]|\^\{?\\circ\}?|(?<=-) +|\\(?:text|mathrm|mathbf|textbf)\b")
_FORMULA = re.compile(r"\\[A-Za-z]|[\^_+!]|\d[a-z]\b|[a-z]\d")


def marked_answer(text: str) -> str | None:
    """The last box, else the first `<answer>` tag, else the number after the last `####`."""
    return boxed_answer(text) or tagged_answer(text) or after_hashes(text)


def after_hashes(text: str) -> str | None:
    found = _HASHES.findall(text)
    return found[-1].replace(",", "").replace("$", "") if found else None


def numbers(text: str) -> list[str]:
    return NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))


def stated_numbers(marked: str) -> list[str]:
    """Those of a marked answer, which may have words and units. A formula such as 2\\pi states none."""
    plain = _DECORATION.sub("", marked)
    return [] if _FORMULA.search(plain) else numbers(plain)


def value(number: str) -> Decimal | str:
    """What to compare a number by. A fraction, or a code such as 007, stays text."""
    plain = number.replace(",", "").replace("$", "")
    return plain if "/" in plain or re.match(r"-?0\d", plain) else Decimal(plain)
