import re
from dataclasses import dataclass

from rlplug import Turn
from rlplug.builtin.rewards.text import TextReward

TAGS = ("<think>", "</think>", "<answer>", "</answer>")


@dataclass
class Format(TextReward):
    """1 if the completion starts with a think block, ends with an answer block, and has each of the four tags once."""

    judges_form = True

    opened: bool = False
    """Takes `<think>` as written already. Without this, it is so where the prompt ends with it."""

    def score(self, turn: Turn) -> float:
        opened = self.opened or self.reader.opening(turn) == TAGS[0]
        text = (TAGS[0] * opened + self.reader.text(turn)).strip()
        once = all(text.count(tag) == 1 for tag in TAGS)
        return float(once and re.fullmatch(".*".join(TAGS), text, re.DOTALL) is not None)
