"""MaxEnt-GRPO's rewards for mathematics."""

import re
from dataclasses import dataclass

from rlplug import Reward, Turn
from rlplug.toolkit import boxed_answer, tagged_answer
from rlplug_maxent.answers import TAGS, canonical, gold_answers, last_line

WELL_FORMED = re.compile(r"<think>.*</think>.*<answer>.*</answer>", re.IGNORECASE | re.DOTALL)
BY_DISTINCT_TAGS = (0.1, 0.25, 0.5, 0.75, 1.0)


@dataclass
class PureAccuracy(Reward):
    """1 for a right answer in think and answer tags, and less for fewer tags: a bare right box gets only 0.05."""

    def score(self, turn: Turn) -> float | None:
        if not (gold := gold_answers(turn.task)):
            return None
        text, tags = turn.text, [tag.lower() for tag in TAGS.findall(turn.text)]
        well_formed = len(tags) == 4 and WELL_FORMED.fullmatch(text.strip()) is not None
        match = any(canonical(answer) in gold for answer in (tagged_answer(text), boxed_answer(text)) if answer)
        turn.correct = match or canonical(last_line(text)) in gold
        if not turn.correct:
            return 0.05 * well_formed
        if match and well_formed:
            return 1.0
        return 0.5 * (0.5 if len(tags) > 4 else BY_DISTINCT_TAGS[len(set(tags))])


@dataclass
class BoxedAccuracy(Reward):
    """1 if the last box holds the task's answer, else 0."""

    def score(self, turn: Turn) -> float | None:
        gold = gold_answers(turn.task)
        return float(canonical(boxed_answer(turn.text) or "") in gold) if gold else None
