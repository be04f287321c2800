import re
from dataclasses import dataclass

from rlplug import Reward, Turn

TAGS = ("<think>", "</think>", "<answer>", "</answer>")


@dataclass
class Format(Reward):
    """1 if the reply starts with a think block, ends with an answer block, and has each of the four tags once."""

    opened: bool = False
    """Whether the chat template has written `<think>` already."""

    def score(self, turn: Turn) -> float:
        text = (TAGS[0] * self.opened + turn.text).strip()
        once = all(text.count(tag) == 1 for tag in TAGS)
        return float(once and re.fullmatch(".*".join(TAGS), text, re.DOTALL) is not None)
