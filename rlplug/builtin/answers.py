"""Finds the final answer in a text, for every built-in reward, and compares it with a task's."""

import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from rlplug import Task
from rlplug.builtin.numbers import SCALES, Number, as_number, last_number, leading_number, stated_number
from rlplug.builtin.tasks.cells import message_text
from rlplug.toolkit import after_reasoning, boxed_answers, tagged_answer

_WRAPPED = re.compile(
    r"\\(?:text|textbf|textit|mathrm|mathbf|mbox|boldsymbol|underline|(?:text)?color\{\w+\})\s*\{([^{}]+)\}"
    r"|\*\*([^*]+)\*\*|\$\$?([^$]+)\$\$?|\\[(\[](.+)\\[)\]]"
)
_ANNOUNCEMENT = re.compile(r"(?:\banswer\b\**(?: is\b:?|:)|答案[是为:\uff1a]+)(?:\*\*(?=\s))?", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?]\s+|\n")
_LEAD_IN = re.compile(r"(?i)(?:^|[.!?\n])\W*(?:(?:so|thus|hence|therefore|the|my|final|correct)\W+)*$")
"""What may precede "answer is" in a sentence that commits to it, as "Maybe the" does not."""
_RETRACTION = re.compile(r"(?i)\b(?:wait|actually|oops|mistake|correction|instead)\b|[.?]\s+(?:no|or|but)\b")
_EXPLANATION = re.compile(r",? (?:because|since) | \((?=[^()\\]{0,40}[A-Za-z]{3})")
_UNIT = re.compile(r"(?: [A-Za-z]{3,}){0,2}\W*")
_STEPS = re.compile(r"\W*1[.)].*\s[*(]{0,3}2[.)]", re.DOTALL)
_VERDICT = re.compile(r"[\s*]*(?:((?i:yes|no|true|false))\**(?:[,.!]|\s[-\u2013\u2014]|\s*\n)|([A-Z])[.*]* *\n)")
_QUOTED = re.compile(r'["\u201c`*](.+)["\u201d`*]')
_WORD = re.compile(r"(?<![\w\\{])(?!(?:and|or|nor|not|never|negative)\b)[A-Za-z]{2,}[,:]?\s+", re.IGNORECASE)
_CHOICE = re.compile(
    r"\(?([A-Za-z])(?:\)|[:.](?=\s|$)|(?=,| because | since | \(| [-\u2013\u2014] \w\w)|$)(.*)", re.DOTALL
)
_SECOND_CHOICE = re.compile(r"\b[A-Z][):]|\n[A-Z]\.|(?:\band|\bor|[,/]) *\(?[A-Z]\b")
_CONCLUSION = re.compile(r"\b(?:so|thus|hence|therefore|finally|answer)\b", re.IGNORECASE)
_DENIAL = re.compile(r"(?:n['\u2019]t|\b(?:can)?not|\bnever|\brules? out)(?: [A-Za-z]+)?\W+\w+\W*$")
"""As in "It can't be C."."""
_HEADING = re.compile(r"[.):] +\S|[^\w\n]*[A-Z][a-z].*\n\s*\S")
"""What follows the number in "#### 2. Check", or in "#### 2.1 Costs" above further text."""
_ASKED_SCALE = re.compile(rf" (?:in|many) ({'|'.join(SCALES)})s?\b")
_BOOLEANS = ("true", "false", "yes", "no")


@dataclass(frozen=True)
class Gold:
    """A right answer."""

    text: str
    parts: tuple[str, ...]
    """The items of an answer such as `2, 7`. Any other is its only part."""
    ordered: bool = True
    """False for parts that a solution has boxed one by one, as it does an equation's roots."""

    @property
    def number(self) -> Number | None:
        return as_number(unwrapped(self.text)) if len(self.parts) == 1 else None


def golds(task: Task) -> list[Gold]:
    """The task's answers. One that is still a worked solution stands for what it marks as final."""
    expected = [_gold(answer, task) for answer in task.answers()]
    asked = task.prompt if isinstance(task.prompt, str) else " ".join(map(message_text, task.prompt))
    if unit := _ASKED_SCALE.search(asked.lower()):  # To "how many millions", 5 and 5 million are one answer.
        expected += [_gold(f"{gold.number.spelling} {unit[1]}", task) for gold in expected if gold.number]
    return expected


def final_answer(text: str, gold: Gold) -> str | None:
    """The answer in what follows a completion's reasoning. `gold` only says what kind of answer to look for."""
    if marked := marked_answer(text, len(gold.parts)):
        return marked
    if gold.number:
        return announced_number(text) or (number.spelling if (number := last_number(text)) else None)
    plain, closing = unwrapped(gold.text), closing_words(text)
    if explained := _explained_answer(text, plain):
        return explained
    if _choice_letter(plain):
        closes_with_it = bool(_chosen_letter(closing)) and not _announced(text)
    else:  # Other words may end a sentence by chance, as in "Rome beats Paris".
        closes_with_it = bool(re.search(r"\d", plain)) or plain.lower() in _BOOLEANS
    closes_with_it = closes_with_it and not _DENIAL.search(text[-80:])
    return (closing if closes_with_it else _announced(text) or text.strip()) or None


def marked_answer(text: str, parts: int = 1) -> str | None:
    """The last box with those joined to it, else the first `<answer>` tag, else the number after the last `####`."""
    if boxes := boxed_answers(text):
        is_short = len(_split(unwrapped(", ".join(boxes)))) < parts
        return ", ".join(boxed_answers(text, parts) if is_short else boxes)
    return tagged_answer(text) or next(_numbers_after_hashes(text), None)


def announced_number(text: str) -> str | None:
    """The number of "Answer: 18 eggs.", unless what follows is the working or comes to a conclusion of its own."""
    rest = _commitment(text) or ""
    sentence = _SENTENCE_END.split(rest)[0]
    if "=" in sentence or _CONCLUSION.search(rest) or _STEPS.match(rest):
        return None
    found = leading_number(unwrapped(_EXPLANATION.split(sentence)[0].replace("**", "")))
    return found[0] if found and _UNIT.fullmatch(found[1]) else None


def closing_words(text: str) -> str:
    """What the last sentence announces as the answer, or else what it ends with after its last word."""
    sentence = _SENTENCE_END.split(text.strip())[-1]
    return (_announced(sentence) or _WORD.split(sentence)[-1]).strip().removesuffix(".").removesuffix("!")


def is_right(text: str, gold: Gold, ignore_case: bool = False) -> bool:
    """Whether the final answer in `text` is `gold`, however either is spelled."""
    if _same_text(unwrapped(text), unwrapped(gold.text), ignore_case):  # It says nothing else.
        return True
    if (answer := final_answer(text, gold)) is None:
        return False
    left = _split(unwrapped(answer)) if len(gold.parts) > 1 else [answer]
    for part in gold.parts:
        matches = (item for item in (left[:1] if gold.ordered else left) if _same(item, part, ignore_case))
        if (match := next(matches, None)) is None:
            return False
        left.remove(match)
    return not left


def unwrapped(answer: str) -> str:
    """Without a closing full stop, and without the LaTeX or Markdown that sets the whole of it in another font."""
    text = answer.strip()
    for _ in range(4):
        text = text.removesuffix(".").strip() or text
        if not (wrapped := _WRAPPED.fullmatch(text)):
            break
        text = wrapped[wrapped.lastindex or 0].strip()
    return text


def _commitment(text: str) -> str | None:
    """All that follows the last "answer is", if that is no guess and is not taken back."""
    *before, rest = _ANNOUNCEMENT.split(text)
    return rest.strip() if before and _LEAD_IN.search(before[-1][-60:]) and not _RETRACTION.search(rest) else None


def _explained_answer(text: str, gold: str) -> str | None:
    """An answer that comes before its explanation, whose last words are then no answer."""
    rest = _commitment(text)
    if gold.lower() in _BOOLEANS or _choice_letter(gold):
        # A verdict that opens the completion needs no announcement.
        opening = "" if _ANNOUNCEMENT.search(text) or _RETRACTION.search(text) else text
        said, kind = rest or opening, 1 if gold.lower() in _BOOLEANS else 2
        first, last = (_VERDICT.match(f"{words}\n") for words in (said, closing_words(said)))
        concludes = last and last[kind] and _CONCLUSION.search(said)
        return first[kind] if first and not concludes else None
    if rest is None or _SENTENCE_END.search(gold):  # As in "St. Louis".
        return None
    sentence, *others = _SENTENCE_END.split(rest)
    is_working = re.search(r"\d", gold) and (_WORD.search(sentence) or _CONCLUSION.search(rest) or _STEPS.match(rest))
    return sentence.strip("* ") if others and not is_working else None


def _gold(answer: str, task: Task) -> Gold:
    text = after_reasoning(answer) or answer
    # A solution takes back none of its boxes, so all that follow its last conclusion make up the answer.
    endings = (text[found.end() :] for found in reversed(list(_CONCLUSION.finditer(text))))
    boxes = next(filter(None, (boxed_answers(ending, sys.maxsize) for ending in chain(endings, [text]))), [])
    if len(boxes) > 1:
        return Gold(", ".join(boxes), tuple(boxes), ordered=False)
    text = (marked_answer(text) or text).strip()
    parts = _parts(text)
    solutions = (value for value in task.data.values() if len(parts) > 1 and isinstance(value, str))
    boxed_apart = any(set(parts) <= set(boxed_answers(solution, sys.maxsize)) for solution in solutions)
    return Gold(text, tuple(parts), ordered=not boxed_apart)


def _parts(answer: str) -> list[str]:
    """Only a list of numbers or formulas has parts: "Paris, France" has none, and nor has 1,000."""
    text = unwrapped(answer)
    is_one = as_number(text) and not re.fullmatch(r"-?\d+,\d{1,2}", text)  # In a data set, 3,5 is a pair.
    parts = _split(text)
    return parts if not is_one and len(parts) > 1 and all(re.search(r"\d", part) for part in parts) else [answer]


def _split(text: str) -> list[str]:
    """At commas, "and" and "or" outside brackets. Beside a separator with a space, a bare comma is within a number."""
    spaced = r",\s+(?:(?:and|or)\s)?|\s(?:and|or)\s|\\text\{\s*(?:and|or)\s*\}"
    separator = spaced if re.search(spaced, text) else ","
    parts, depth, start = [], 0, 0
    for found in re.finditer(rf"({separator})|[()\[\]{{}}]", text):
        if found[1] is None:
            depth += 1 if found[0] in "([{" else -1
        elif depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def _same(answer: str, gold: str, ignore_case: bool) -> bool:
    answer, gold = unwrapped(answer), unwrapped(gold)
    if (number := as_number(gold)) is not None:
        return (given := stated_number(answer)) is not None and given.value == number.value
    if letter := _choice_letter(gold):
        chosen = _chosen_letter(answer)
        return (chosen.upper() if ignore_case else chosen) == letter
    quoted = _QUOTED.fullmatch(answer)
    return _same_text(answer, gold, ignore_case) or bool(quoted and _same_text(quoted[1], gold, ignore_case))


def _same_text(answer: str, gold: str, ignore_case: bool) -> bool:
    answer, gold = (unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ") for text in (answer, gold))
    if ignore_case or gold.lower() in _BOOLEANS:
        answer, gold = answer.casefold(), gold.casefold()
    return bool(gold) and answer == gold


def _choice_letter(gold: str) -> str | None:
    found = re.fullmatch(r"([A-Z])|\(([A-Z])\)", gold)
    return found[1] or found[2] if found else None


def _chosen_letter(answer: str) -> str:
    """The letter of "B", "(B)" or "B: nine". An answer that names a second choice has chosen none."""
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\b|\\(?=[ ,])|[{}*$]", "", answer).strip()
    found = _CHOICE.fullmatch(re.sub(r"(?i)^(?:option|choice)\s+", "", text))
    return found[1] if found and not _SECOND_CHOICE.search(found[2]) else ""


def _announced(text: str) -> str | None:
    """The rest of the line after the last "answer is" or "answer:"."""
    *before, rest = _ANNOUNCEMENT.split(text)
    return rest.strip().partition("\n")[0].removesuffix(".").strip("* \u3002") if before else None


def _numbers_after_hashes(text: str) -> Iterator[str]:
    """The last comes first."""
    for rest in text.split("####")[:0:-1]:
        if (found := leading_number(rest)) and not _HEADING.match(found[1]):
            yield found[0]
