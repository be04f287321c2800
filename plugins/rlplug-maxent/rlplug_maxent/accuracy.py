"""MaxEnt-GRPO's rewards for mathematics."""

import re
from dataclasses import dataclass

from rlplug import Reward, Turn
from rlplug.toolkit import boxed_answer, tagged_answer
from rlplug_maxent.answers import TAGS, canonical, gold_answers, last_line

WELL_FORMED = re.compile(r"<think>.*</think>.*<answer>.*</answer>", re.IGNORECASE | re.DOTALL)
CREDIT_BY_DISTINCT_TAGS = (0.05, 0.125, 0.25, 0.375, 0.5)
"""The reward for a right answer in a completion that is not well formed, with 0 to 4 of the tags."""


@dataclass
class PureAccuracy(Reward):
    """1 for a right answer in think and answer tags, and less for fewer tags: a bare right box gets only 0.05.

    A right boxed or tagged answer gets 1 if a think block comes first, an answer block last, and each tag once. Any
    other right answer gets 0.05, 0.125, 0.25, 0.375 or 0.5 for 0 to 4 distinct tags, and 0.25 if over four tags occur.
    A wrong answer in a well-formed completion gets 0.05. pass@k counts every right answer.

    Answers are compared as strings in a canonical form, with simple fractions as a/b. So 0.5 does not equal 1/2.
    """

    def score(self, turn: Turn) -> float | None:
        gold = gold_answers(turn.task)
        if not gold:
            return None
        text = turn.text
        tags = [tag.lower() for tag in TAGS.findall(text)]
        # Each of the four tags once.
        is_well_formed = len(tags) == 4 and WELL_FORMED.fullmatch(text.strip()) is not None
        marked_answers = [tagged_answer(text), boxed_answer(text)]
        marked_is_right = any(canonical(answer) in gold for answer in marked_answers if answer)
        ends_with_answer = not turn.truncated and canonical(last_line(text)) in gold
        turn.correct = marked_is_right or ends_with_answer

        if not turn.correct:
            return 0.05 if is_well_formed else 0.0
        if marked_is_right and is_well_formed:
            return 1.0
        if len(tags) > 4:  # Some tag is repeated.
            return 0.25
        return CREDIT_BY_DISTINCT_TAGS[len(set(tags))]


@dataclass
class BoxedAccuracy(Reward):
    """1 if the last box holds the task's answer, else 0."""

    def score(self, turn: Turn) -> float | None:
        gold = gold_answers(turn.task)
        if not gold:
            return None
        return float(canonical(boxed_answer(turn.text) or "") in gold)
