import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from rlplug import RlplugError, Runtime, Turn, option
from rlplug.builtin.answers import (
    Gold,
    announced_number,
    closing_words,
    final_answer,
    golds,
    is_right,
    marked_answer,
    unwrapped,
)
from rlplug.builtin.numbers import Number, as_number, stated_number, without_exponents, without_scale_words
from rlplug.builtin.rewards import math_worker
from rlplug.builtin.rewards.slow import SlowReward
from rlplug.builtin.rewards.text import AnswerReward
from rlplug.toolkit import Call, WorkerPool, boxed_answer

logger = logging.getLogger(__name__)
_TIME_OR_DATE = re.compile(r"\d+(?::\d\d)+(?!\d).*|\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_WORD = re.compile(r"[A-Za-z]{4,}")
"""Fewer letters, as in xyz, are more likely a product."""
_PERCENTAGE = re.compile(r"(?<!\d)(\d*\\frac\{\d+\}\{\d+\}|(?:\d*\.)?\d+) ?(?:\\?%|\\text\{ ?\\?%\})")
_UNIT = re.compile(r"[~ ]*(?:\\text\{ ?[A-Za-z]{2}[A-Za-z ]*\}|\u00b0[CF]?)$|(?: [A-Za-z]{4,})+$")
"""math-verify takes some of these for factors."""
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z]{2,}")


@dataclass
class Math(SlowReward, AnswerReward):
    """1 if math-verify finds the completion's answer equal to the task's, else 0.

    Only what follows the reasoning is read. An answer that is no mathematics, such as 7:30, is compared as text.
    """

    timeout: float = option(10.0, above=0)
    """Seconds for one completion."""
    workers: int = option(1, at_least=1, at_most=1024)
    retries: int = option(0, at_least=0)
    on_failure: Literal["lowest", "unscored"] = "lowest"
    """What a completion gets on which math-verify hangs or raises: its group's lowest reward, or no score."""

    def new_pool(self) -> WorkerPool:
        function, warm_up = f"{math_worker.__file__}:compare", Call(("$1$", [("$1$", 6)]))
        try:
            return WorkerPool(
                function, workers=self.workers, timeout=self.timeout, retries=self.retries, wait=0, warm_up=warm_up
            )
        except RlplugError as error:
            raise RlplugError(f"The reward '{self.label}' cannot load math-verify: {error}") from error

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float | None]:
        scores: dict[Turn, float | None] = {}
        calls: dict[Turn, Call] = {}
        for turn in (turn for turn in turns if turn.task.answer is not None):
            text, expected = self.reader.after_reasoning(turn), golds(turn.task)
            if not any(unwrapped(gold.text).strip("$") for gold in expected):
                self._report(turn, f"its answer {turn.task.answer!r} is blank", runtime)
                turn.reward_failed = True
            elif text is not None and any(_is_plainly_right(text, gold) for gold in expected):
                scores[turn] = 1.0
            elif text is not None and (call := _call(text, expected)):
                calls[turn] = call
            else:
                scores[turn] = 0.0
        outcomes = self.call(list(calls.values()), [[turn] for turn in calls], runtime)
        for turn, outcome in zip(calls, outcomes, strict=True):
            if not outcome.timed_out and outcome.value["error"]:
                self._report(turn, f"math-verify raised {outcome.value['error']}", runtime)
                self.fail(turn, outcome.value["error"])
            elif not outcome.timed_out:
                scores[turn] = float(outcome.value["right"])
        self.record(turns, ordered := [scores.get(turn) for turn in turns])
        return ordered

    def extracted_answer(self, turn: Turn) -> str | None:
        if turn.task.answer is None or (text := self.reader.after_reasoning(turn)) is None:
            return None
        expected = golds(turn.task)
        if stated := _stated(text, expected):
            return stated
        if (call := _call(text, expected)) is None or any(_is_plainly_right(text, gold) for gold in expected):
            return final_answer(text, expected[0])
        (outcome,) = self.pool().run([call])
        return outcome.value["answer"] if outcome.value else None

    def objection(self, turn: Turn) -> str | None:
        gold = golds(turn.task)[0]
        if gold.number or (call := _call(turn.text, [gold])) is None:
            return None if _is_plainly_right(turn.text, gold) else "given as the completion, it scores 0"
        (outcome,) = self.pool().run([call])
        if outcome.timed_out:
            return f"math-verify takes over {self.timeout:g} s on it"
        if outcome.value and outcome.value["readable"] and outcome.value["right"]:
            return None
        return "math-verify cannot read it, so a completion must spell it just so"

    def _report(self, turn: Turn, cause: str, runtime: Runtime) -> None:
        logger.warning("The reward '%s' has no score for task %s: %s.", self.label, turn.task.id, cause)
        runtime.count(f"reward/{self.label}/errors")


def _stated(text: str, expected: Sequence[Gold]) -> str | None:
    """The answer that the text marks, or the number that it announces or ends with. math-verify finds others."""
    closing = closing_words(text)
    marked = marked_answer(text, max(len(gold.parts) for gold in expected))
    announced = announced_number(text) if any(gold.number for gold in expected) else None
    return marked or announced or (closing if as_number(unwrapped(closing)) else None)


def _is_plainly_right(text: str, gold: Gold) -> bool:
    if (number := gold.number) is None:
        return is_right(text, gold)
    stated = unwrapped(_stated(text, [gold]) or "")
    given = stated_number(stated) if "%" in stated or as_number(_UNIT.sub("", stated[:200])) else None
    if given is None or given.value != number.value:
        return False
    # "What percent?" is answered by 40 and by 40% alike. But 0.4 is the share, and 0.4% another.
    return given.percent == number.percent or (isinstance(given.value, Decimal) and abs(given.value) >= 1)


def _call(text: str, expected: Sequence[Gold]) -> Call | None:
    """What to ask math-verify. It would work out a time or a date as arithmetic, so it is not asked about those."""
    if not (expected := [gold for gold in expected if not _TIME_OR_DATE.fullmatch(unwrapped(gold.text))]):
        return None
    stated = _stated(text, expected)
    if stated is None or (boxed_answer(text) is None and _PROSE.search(stated)):
        completion = without_exponents(without_scale_words(stated or text)).replace("\\%", "%")
    else:
        completion = _in_box(stated, is_list=any(len(gold.parts) > 1 for gold in expected))
    return Call((completion, [(_gold_in_box(gold), _places(gold.number)) for gold in expected]))


def _gold_in_box(gold: Gold) -> str:
    """A bare word would be read as the product of its letters, which any anagram of it equals."""
    return _in_box(f"\\text{{{gold.text}}}" if _WORD.fullmatch(gold.text) else gold.text, len(gold.parts) > 1)


def _in_box(answer: str, is_list: bool) -> str:
    """Numbers are respelled, since in a box math-verify takes 2e3 for 2·e·3 and 2,5 for a pair, and cannot read 40%."""
    text = without_scale_words(answer).strip().removesuffix(".")
    text = text.strip("$") if text.count("$") in (0, 2) else text
    if not is_list and (number := as_number(unwrapped(text))) and isinstance(number.value, Decimal):
        text = f"{number.value:f}" + "%" * number.percent
    return "\\boxed{" + _PERCENTAGE.sub(r"\\frac{\1}{100}", text) + "}"


def _places(gold: Number | None) -> int:
    """math-verify's six decimal places would make all tiny numbers equal. This keeps three digits of one."""
    return max(6, 2 - gold.value.adjusted()) if gold and isinstance(gold.value, Decimal) and gold.value else 6
