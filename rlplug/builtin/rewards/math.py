import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import Needs, Runtime, Turn, option
from rlplug.builtin.answers import marked_answer
from rlplug.builtin.rewards.calls import Call
from rlplug.builtin.rewards.timed import TIMED_OUT, TimedReward
from rlplug.toolkit import boxed_answer

logger = logging.getLogger(__name__)


@dataclass
class Math(TimedReward):
    """1 if math-verify finds the reply's answer equal to the task's, else 0."""

    timeout: float = option(10.0, above=0)

    def needs(self) -> Needs:
        return Needs(answers=True)

    def target(self) -> str:
        return f"{__name__}:equivalent"

    def warm_up(self) -> Call:
        return Call((["1"], "1"))

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float | None]:
        scores: list[float | None] = []
        for turn in turns:
            verdict = None
            if turn.task.answer is not None:
                (verdict,) = self.call([Call((turn.task.answers(), turn.text))], [[turn]], runtime)
            if isinstance(verdict, str):
                logger.warning("The reward '%s' has no score for task %s: %s", self.label, turn.task.id, verdict)
                runtime.count(f"reward/{self.label}/errors")
                turn.reward_failed = True
            scores.append(None if verdict is TIMED_OUT or isinstance(verdict, str) else verdict)
        return scores


def equivalent(golds: list[str], reply: str) -> float | str:
    """The score, or why there is none. It runs in a worker, whose time limit replaces math-verify's alarm."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its alarm is off.
    if marked := marked_answer(reply):
        prose = boxed_answer(reply) is None and re.search(r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z]{2,}", marked)
        reply = marked if prose else _in_box(marked.removesuffix("."))
    try:
        given, *expected = (
            parse(text, parsing_timeout=None, raise_on_error=True) for text in (reply, *map(_in_box, golds))
        )
        if not all(expected):
            return f"math-verify cannot read the answer {' or '.join(map(repr, golds))}."
        return float(any(verify(gold, given, timeout_seconds=None, raise_on_error=True) for gold in expected))
    except Exception as error:  # A model's nonsense can break SymPy in any way, and must not end the run.
        return f"math-verify raised {type(error).__name__}."


def _in_box(answer: str) -> str:
    return f"\\boxed{{{answer.strip().strip('$')}}}" if answer.count("$") in (0, 2) else f"\\boxed{{{answer}}}"
