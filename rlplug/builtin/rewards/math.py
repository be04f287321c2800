"""`reward=math`: compares a completion's answer with the task's as mathematics.

Plain numbers and equal texts are settled here. The rest goes to math-verify, which runs in workers since it may hang.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from rlplug import RlplugError, Runtime, Task, Turn, option
from rlplug.builtin.equality import Gold, Kind, is_equal, split_list, unwrapped
from rlplug.builtin.numbers import Number, as_number, stated_number, without_scale_words
from rlplug.builtin.rewards import math_worker
from rlplug.builtin.rewards.slow import SlowReward
from rlplug.builtin.rewards.text import AnswerReward
from rlplug.builtin.units import UNIT_WORDS, measures_differ
from rlplug.toolkit import Call, WorkerPool, boxed_answer

_NO_ARITHMETIC = re.compile(
    r"""
      \d+ (?::\d\d)+ (?!\d) .* | \d{4}/\d\d?/\d\d? | \d\d?/\d\d?/\d{4}   # a time or a date,
    | \d+ (?:[-\u2013]\d+)+                                             # a range, a score or a telephone number,
    | \d+ (?:[ ]\d+)+ | 0\d{3,}                                         # a sequence or a code,
    | [A-Za-z\d]* [A-Za-z]\d [A-Za-z\d]*                                # a name such as H2O or e2e4
    """,
    re.VERBOSE,
)
_IN_BASE = re.compile(r"[\dA-F.]+_\{?(\d+)\}?")
_VARIABLES = re.compile(r"\\(?:text|mathrm|mbox)\{[^{}]*\}|\\[A-Za-z]+|(?<![A-Za-z])([a-z]{1,2})(?![A-Za-z])")
"""The group is one or two letters outside LaTeX's commands and text."""
_LAST_LETTERS = re.compile(r"(?<=[\d} ])(?![ei]\b)([a-z]{1,2})(?= *\}$)")
"""Those that end a box, other than the constants e and i."""
_PERCENTAGE = re.compile(r"(?<!\d)(\d*\\frac\{\d+\}\{\d+\}|\d+/\d+|(?:\d*\.)?\d+) ?(?:\\?%|\\text\{ ?\\?%\})")
_ROOT_SIGN = re.compile(r"√ ?(\d+(?:\.\d+)?|\([^()]*\)|\{[^{}]*\}|[a-z])")
_WORD = re.compile(r"(?<![\\\w])(?!and\b)[^\W\d]{3,}")
_DECIMAL_PLACES = 6
"""To which math-verify rounds by default."""


@dataclass
class Math(SlowReward, AnswerReward):
    """1 if math-verify finds the completion's answer equal to the task's, else 0.

    The answer is found as by `exact`. If it is not mathematics, such as 7:30, `exact` compares it too.
    """

    timeout: float = option(10.0, above=0)
    """Seconds for one completion."""
    workers: int = option(1, at_least=1, at_most=1024)
    """Processes that run math-verify at a time."""
    retries: int = option(0, at_least=0)
    """Further attempts at a completion on which math-verify fails."""
    on_failure: Literal["lowest", "unscored"] = "lowest"
    """If math-verify hangs or raises, whether the completion ranks last in its group or gets no score."""

    def new_pool(self) -> WorkerPool:
        function = f"{math_worker.__file__}:compare"
        warm_up = Call(([("$1$", "$1$", _DECIMAL_PLACES)],))  # The first call is slow: it imports math-verify.
        try:
            return WorkerPool(
                function, workers=self.workers, timeout=self.timeout, retries=self.retries, wait=0, warm_up=warm_up
            )
        except RlplugError as error:
            raise RlplugError(f"The reward '{self.label}' cannot load math-verify: {error}") from error

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        super().check_tasks(tasks)
        broken = [task for task in tasks if task.answers() and all(map(_leaves_a_brace_open, task.answers()))]
        self.refuse(broken, "leaves a brace open, so that no box can hold it", "Mend its LaTeX, or remove those rows.")

    def matches(self, answer: str, gold: Gold) -> bool:
        if not is_equal(answer, gold):
            return False
        given = stated_number(unwrapped(answer))
        if gold.number is None or given is None or given.percent == gold.number.percent:
            return True
        # "What percent?" is answered by 40 and by 40% alike. But 0.4 is a share, and 0.4% is a different one.
        return not isinstance(given.value, Decimal) or abs(given.value) >= 1

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float | None]:
        scores: dict[Turn, float | None] = {}
        calls: dict[Turn, Call] = {}
        for turn in turns:
            readings = self.readings(turn)
            if readings is None:
                continue
            if any(self.matches(answer, gold) for answer, gold in readings):
                scores[turn] = 1.0
                continue
            pairs = [_for_math_verify(answer, gold) for answer, gold in readings if _is_mathematics(answer, gold)]
            if pairs:
                calls[turn] = Call((pairs,))
            else:
                scores[turn] = 0.0
        outcomes = self.call(list(calls.values()), [[turn] for turn in calls], runtime)
        for turn, outcome in zip(calls, outcomes, strict=True):
            if outcome.timed_out:  # `self.call` has recorded the failure.
                continue
            if outcome.value["error"]:
                runtime.count(f"reward/{self.label}/errors")
                self.fail(turn, outcome.value["error"])
            else:
                scores[turn] = float(outcome.value["right"])
        in_order = [scores.get(turn) for turn in turns]
        self.mark_correct(turns, in_order)
        return in_order


def _leaves_a_brace_open(answer: str) -> bool:
    return "{" in answer and boxed_answer("\\boxed{" + answer + " }") is None


def _is_mathematics(answer: str, gold: Gold) -> bool:
    """Whether to ask math-verify. It would work out a date, drop units and bases, and find a formula in any text."""
    if gold.kind in (Kind.CHOICE, Kind.BOOLEAN) or (gold.quantity and measures_differ(answer, gold.plain)):
        return False
    if _NO_ARITHMETIC.fullmatch(gold.plain) and not (gold.number and isinstance(gold.number.value, Decimal)):
        return False
    bases = {found[1] for text in (unwrapped(answer), gold.plain) if (found := _IN_BASE.fullmatch(text))}
    if len(bases) > 1:
        return False
    if gold.kind is Kind.JSON and ('"' in gold.plain or "'" in gold.plain):  # [0, 1] may be an interval.
        return False
    if (
        gold.kind is Kind.WORDS
        and "," in gold.plain
        and _WORD.findall(gold.plain.lower()) != _WORD.findall(answer.lower())
    ):
        return False  # It takes any list for a set.
    return gold.kind is not Kind.WORDS or len(answer.split()) <= 3 or answer.startswith(("$", "\\"))


def _for_math_verify(answer: str, gold: Gold) -> tuple[str, str, int]:
    """One of the pairs that `math_worker.compare` takes."""
    gold_text = gold.text
    # math-verify reads a bare word as a product of letters, which any anagram equals.
    if gold.kind is Kind.WORDS and any(word.isalpha() and not _is_product(word) for word in gold_text.split()):
        gold_text = f"\\text{{{gold.plain}}}"
    if gold.number:
        answer = _without_words(answer)
    is_list = len(gold.parts) > 1
    boxes = [_in_box(answer, is_list), _in_box(gold_text, is_list)]
    if _has_variable(gold):  # Without braces, math-verify drops the last t of `6t^2 + 3t` as a unit.
        boxes = [_LAST_LETTERS.sub(r"{\1}", box) for box in boxes]
    return boxes[0], boxes[1], _decimal_places(gold.number)


def _has_variable(gold: Gold) -> bool:
    if gold.kind is not Kind.FORMULA or gold.quantity:
        return False
    found = _VARIABLES.findall(gold.plain.rpartition("=")[2])  # The x of `x = 5` only names the result.
    return any(len(letters) == 1 or letters not in UNIT_WORDS for letters in found if letters)


def _is_product(letters: str) -> bool:
    """Whether letters are variables, as in abc or mgh, and no word such as "cat" or "USA"."""
    is_unpronounced = list(letters) == sorted(letters) or not re.search("[aeiouAEIOU]", letters)
    return len(letters) == 1 or (len(letters) <= 3 and is_unpronounced)


def _in_box(answer: str, is_list: bool) -> str:
    """Puts the answer in `\\boxed{}`, with its numbers respelled.

    In a box, math-verify takes 2e3 for 2·e·3 and 2,5 for a pair, and cannot read 40% or √2.
    """
    text = without_scale_words(answer).strip().removesuffix(".")
    if is_list:
        text = ", ".join(unwrapped(item) for item in split_list(unwrapped(text)))
    elif text.startswith(("$", "\\(", "\\[")):
        text = unwrapped(text)
    number = None if is_list else as_number(unwrapped(text))
    if number:
        text = _in_latex(number.value)
        if number.percent:
            text += "%"
    text = _ROOT_SIGN.sub(r"\\sqrt{\1}", text)
    return "\\boxed{" + _PERCENTAGE.sub(r"\\frac{\1}{100}", text) + "}"


def _in_latex(value: Decimal | str) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    whole, space, fraction = value.partition(" ")
    top, _, bottom = fraction.partition("/")
    return f"{whole}\\frac{{{top}}}{{{bottom}}}" if space else value


def _without_words(answer: str) -> str:
    """The 0.5 of "0.5 cups" or "It is 0.5". math-verify would take some words for factors."""
    has_word = re.search(r"(?:^|[ {])[A-Za-z]{2}", answer)
    number = stated_number(answer) if has_word and "=" not in answer else None
    return number.spelling if number else answer


def _decimal_places(gold: Number | None) -> int:
    """The places to round to: six, or as many as keep three significant digits of a tiny gold answer."""
    if gold and isinstance(gold.value, Decimal) and gold.value:
        return max(_DECIMAL_PLACES, 2 - gold.value.adjusted())  # `adjusted` is the first digit's power of ten.
    return _DECIMAL_PLACES
