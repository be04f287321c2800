from dataclasses import dataclass

from rlplug import Needs, Reward, Turn
from rlplug.builtin.answers import marked_answer, numbers, stated_numbers, value


@dataclass
class Exact(Reward):
    """1 if the reply's final answer is the task's, else 0.

    The final answer is the marked one. Failing that, it is the last number if the task's answer is a number, and
    otherwise the whole reply.
    """

    zero_truncated: bool = False
    """Whether a reply that was cut off scores 0."""
    ignore_case: bool = False

    def needs(self) -> Needs:
        return Needs(answers=True)

    def score(self, turn: Turn) -> float | None:
        if turn.task.answer is None:
            return None
        if self.zero_truncated and turn.truncated:
            return 0.0
        return float(any(self._matches(turn.text, gold.strip()) for gold in turn.task.answers()))

    def _matches(self, text: str, gold: str) -> bool:
        marked = marked_answer(text)
        if numbers(gold) == [gold]:
            given = stated_numbers(marked) if marked else numbers(text)[-1:]
            return [value(number) for number in given] == [value(gold)]
        return self._plain(marked or text) == self._plain(gold)

    def _plain(self, text: str) -> str:
        text = text.strip().removesuffix(".")
        return text.casefold() if self.ignore_case else text
