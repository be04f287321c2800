"""`reward=length` and `reward=words`: scores from a completion's word count."""

from dataclasses import dataclass

from rlplug import Reward, Turn, option


@dataclass
class Length(Reward):
    """1 for a word count near the target, falling to 0 at none and at twice the target."""

    judges_form = True  # It grades form and not correctness, so pass@k ignores it.

    target: int = option(50, at_least=1)
    """The number of words that scores 1."""
    tolerance: float = option(0.2, at_least=0, below=1)
    """The share of the target by which the count may differ from it and still score 1."""

    def score(self, turn: Turn) -> float:
        distance = abs(len(turn.text.split()) - self.target) / self.target
        return min(max((1 - distance) / (1 - self.tolerance), 0.0), 1.0)


@dataclass
class Words(Reward):
    """1 if the word count is within bounds. Meant as a verifier; min=1 asks only for a completion that is not blank.

    A verifier is a reward that gates another: see `Reward.verifiers`.
    """

    judges_form = True  # It grades form and not correctness, so pass@k ignores it.

    min: int = option(10, at_least=0, at_most="max")
    max: int | None = option(500, at_least=0)

    def score(self, turn: Turn) -> float:
        words = len(turn.text.split())
        return float(self.min <= words and (self.max is None or words <= self.max))
