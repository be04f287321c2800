"""MaxEnt-GRPO's way to find and compare mathematical answers: as strings, so 0.5 is not 1/2."""

import re

from rlplug import Task
from rlplug.toolkit import boxed_answer, tagged_answer

SYMBOLS = {"π": "pi", "Π": "Pi", "τ": "tau", "θ": "theta", "Θ": "Theta", "φ": "phi", "Φ": "Phi", "∞": "infty"}
TAGS = re.compile(r"</?(?:think|answer)>", re.IGNORECASE)
_NUMBER = r"\d+(?:\.\d+)?"
# A neighbour that would merge with the atom keeps the parentheses: 2(3) is not 23.
_ATOM = re.compile(rf"(?<![\w).])\(({_NUMBER}|[A-Za-z]|\\[A-Za-z]+)\)(?![\w(.\\])")


def extracted(text: str) -> str | None:
    return boxed_answer(text) or tagged_answer(text)


def last_line(text: str) -> str:
    """The last that holds more than tags, without them."""
    lines = [line.strip() for line in TAGS.sub("", text).splitlines()]
    return next((line for line in reversed(lines) if line), "")


def canonical(answer: str) -> str:
    text = answer.strip().translate({ord(symbol): f"\\{name}" for symbol, name in SYMBOLS.items()})
    text = boxed_answer(text) or text
    text = re.sub(r"\\frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}", r"(\1)/(\2)", text)
    text = re.sub(r"\\(?:left|right)(?![A-Za-z])|\\,|\$|\s", "", text)
    text = _ATOM.sub(r"\1", text)
    text = re.sub(rf"^\{{([^{{}}]*)\}}$|^\(([+-]?{_NUMBER})\)$", lambda found: found[1] or found[2] or "", text)
    text = re.sub(r"^([+-]?\d+)\.0+$", r"\1", text)
    return "0" if text in ("+0", "-0") else text


def gold_answers(task: Task) -> set[str]:
    return {canonical(answer) for answer in task.answers()} - {""}
