import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import Config, Floats, Reward, Runtime, Turn, option
from rlplug_memory.episodes import Mode, recalled
from rlplug_memory.model import policy_network, reactive
from rlplug_memory.vocabulary import ANSWER


@dataclass
class Similarity(Reward):
    """BLEU against the reference answer, and cosines with the reference and with a saved interaction.

    In negative mode, which is a long-range episode's change of topic, it pays for distance from the saved interaction.
    """

    bleu_weight: float = option(0.5, at_least=0, at_most=1)
    """The cosines get the rest."""
    reference_weight: float = option(0.5, at_least=0, at_most=1)
    """The reference's share of the cosines. The saved interaction gets the rest."""
    negative_bleu_weight: float | None = option(None, at_least=0, at_most=1)
    negative_reference_weight: float | None = option(None, at_least=0, at_most=1)
    saved_is_reference: bool = False
    """Whether BLEU takes the saved interaction as a second reference."""

    def check(self, config: Config) -> None:
        reactive(config, "reward=memory_similarity")

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float]:
        embedding = policy_network(runtime).reward_embedding()
        for turn in turns:
            turn.correct = recalled(turn)
        return [
            self.compare([ANSWER, *turn.ids], turn.info["reference"], turn.info["saved"], turn.info["mode"], embedding)
            for turn in turns
        ]

    def compare(
        self, answer: list[int], reference: list[int], saved: list[int], mode: Mode, embedding: Floats
    ) -> float:
        own = embedding[answer].mean(0)
        to_reference, to_saved = (cosine(own, embedding[ids].mean(0)) for ids in (reference, saved))
        outer, inner = self.bleu_weight, self.reference_weight
        if mode == "negative":
            to_saved = 1 - to_saved
            outer = outer if self.negative_bleu_weight is None else self.negative_bleu_weight
            inner = inner if self.negative_reference_weight is None else self.negative_reference_weight
        overlap = bleu(answer, [reference, saved] if self.saved_is_reference else [reference])
        return outer * overlap + (1 - outer) * (inner * to_reference + (1 - inner) * to_saved)


def cosine(a: Floats, b: Floats) -> float:
    return float(a @ b) / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-8)


def bleu(answer: Sequence[int], references: Sequence[Sequence[int]]) -> float:
    """Unsmoothed BLEU-4 (Papineni et al. 2002) on token ids. The brevity penalty takes the nearest length."""
    product = 1.0
    for size in range(1, 5):
        own, allowed = _ngrams(answer, size), Counter[tuple[int, ...]]()
        for reference in references:
            allowed |= _ngrams(reference, size)
        if not (matched := (own & allowed).total()):
            return 0.0
        product *= matched / own.total()
    nearest = min(map(len, references), key=lambda length: (abs(length - len(answer)), length))
    return min(1.0, math.exp(1 - nearest / len(answer))) * math.pow(product, 0.25)


def _ngrams(ids: Sequence[int], size: int) -> Counter[tuple[int, ...]]:
    plain = [int(token) for token in ids]  # A tensor's elements hash by identity, and would never match.
    return Counter(tuple(plain[start : start + size]) for start in range(len(plain) - size + 1))
