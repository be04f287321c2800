"""`reward=exact`: compares a completion's final answer with the task's. `answers.py` has the rules."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import Floats, Runtime, Turn
from rlplug.builtin.equality import Gold, is_equal
from rlplug.builtin.rewards.text import AnswerReward


@dataclass
class Exact(AnswerReward):
    """1 if the completion's final answer is the task's, else 0.

    Only what follows the reasoning is read. The final answer is the one in `\\boxed{}`, in `<answer>` or after `####`.
    Failing that, it is what follows "answer is", or else the last number or the whole completion. A completion that
    was cut off needs a closed box or tag.

    What counts as equal, by example:

    - `2500` equals `$2,500`, `2.5e3`, `2.5 thousand`, `2500 kg` and `2500%`, but not `2500 million`, `2500K` or
      `2500x`. If the prompt asks "in millions", both `5` and `5 million` are right for `5`.
    - `5 cm` equals `5` and `5 centimetres`, but not `5 km`.
    - `025` equals `25`. With more than three digits, as in `02134`, it is a code.
    - `B` equals `(B)` and `B: nine`, but not `B or C`. `true` equals `True` and `Yes`.
    - `2, 7` equals `2 and 7`. It equals `7, 2` only if the row's solution boxes the two apart.
    - JSON is compared by value. `Paris` equals `**Paris**`, but not `Rome beats Paris`.

    Boxes in a list are one answer. An announced answer is withdrawn by a later "Wait," or "Actually,". A bare letter,
    yes or no must open or end the completion. A worked solution serves as the task's answer if it marks or announces
    its result, and is otherwise refused before training.
    """

    zero_truncated: bool = False
    """Whether a completion that was cut off scores 0, even if it has closed a box or an answer tag."""
    ignore_case: bool = False
    """Whether words are compared without regard to case."""

    def matches(self, answer: str, gold: Gold) -> bool:
        return is_equal(answer, gold, self.ignore_case)

    def score(self, turn: Turn) -> float | None:
        readings = self.readings(turn)
        if readings is None:
            return None
        if self.zero_truncated and turn.truncated:
            return 0.0
        return float(any(self.matches(answer, gold) for answer, gold in readings))

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> Sequence[float | Floats | None]:
        scores = super().score_batch(turns, runtime)
        self.mark_correct(turns, scores)
        return scores
