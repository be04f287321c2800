from dataclasses import dataclass

from rlplug import Reward, Turn
from rlplug.builtin.answers import marked_answer, numbers, value


@dataclass
class Exact(Reward):
    """1 if the reply's final answer is the task's, else 0.

    The final answer is the marked one. Failing that, it is the last number if the task's answer is a number, and
    otherwise the whole reply.
    """

    require_stop: bool = False
    """Whether a reply that was cut off scores 0."""
    ignore_case: bool = False

    def score(self, turn: Turn) -> float | None:
        if turn.task.answer is None:
            return None
        if self.require_stop and turn.truncated:
            return 0.0
        gold, marked = turn.task.answer.strip(), marked_answer(turn.text)
        if numbers(gold) == [gold]:
            given = numbers(marked) if marked else numbers(turn.text)[-1:]
            return float([value(number) for number in given] == [value(gold)])
        return float(self._plain(marked or turn.text) == self._plain(gold))

    def _plain(self, text: str) -> str:
        text = text.strip().removesuffix(".")
        return text.casefold() if self.ignore_case else text
