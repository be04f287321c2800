"""`reward=memory_similarity`, after Reactive AI's RxNN."""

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
    """BLEU against the reference answer, and cosines with the reference and with an interaction saved in memory.

    The reward is b * BLEU + (1 - b) * (r * cos(reference) + (1 - r) * cos(saved)), with cosines between mean token
    embeddings. In negative mode, where a long-range episode changes its topic, 1 - cos(saved) replaces cos(saved).

    BLEU is unsmoothed BLEU-4 on token ids, so it is 0 for a reference of fewer than four tokens. The embeddings are a
    frozen copy from the end of the warm start.
    """

    bleu_weight: float = option(0.5, at_least=0, at_most=1)
    """b in the formula. The cosines get the rest."""
    reference_weight: float = option(0.5, at_least=0, at_most=1)
    """r in the formula: the reference's share of the cosines."""
    negative_bleu_weight: float | None = option(None, at_least=0, at_most=1)
    """Replaces `bleu_weight` in negative mode."""
    negative_reference_weight: float | None = option(None, at_least=0, at_most=1)
    """Replaces `reference_weight` in negative mode."""
    saved_is_reference: bool = False
    """Whether BLEU takes the saved interaction as a second reference."""

    def check(self, config: Config) -> None:
        reactive(config, "reward=memory_similarity")

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float]:
        embedding = policy_network(runtime).reward_embedding()
        scores = []
        for turn in turns:
            turn.correct = recalled(turn)
            # `sample_episodes` in `episodes.py` put the reference, the saved interaction and the mode in `info`.
            answer = [ANSWER, *turn.ids]
            scores.append(
                self.compare(answer, turn.info["reference"], turn.info["saved"], turn.info["mode"], embedding)
            )
        return scores

    def compare(
        self, answer: list[int], reference: list[int], saved: list[int], mode: Mode, embedding: Floats
    ) -> float:
        """The reward for three lists of token ids. `embedding` is [vocabulary, width]."""
        answer_vector = embedding[answer].mean(0)
        to_reference = cosine(answer_vector, embedding[reference].mean(0))
        to_saved = cosine(answer_vector, embedding[saved].mean(0))
        bleu_weight = self.bleu_weight
        reference_weight = self.reference_weight
        if mode == "negative":
            to_saved = 1 - to_saved
            if self.negative_bleu_weight is not None:
                bleu_weight = self.negative_bleu_weight
            if self.negative_reference_weight is not None:
                reference_weight = self.negative_reference_weight

        references = [reference, saved] if self.saved_is_reference else [reference]
        similarity = reference_weight * to_reference + (1 - reference_weight) * to_saved
        return bleu_weight * bleu(answer, references) + (1 - bleu_weight) * similarity


def cosine(a: Floats, b: Floats) -> float:
    return float(a @ b) / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-8)


def bleu(answer: Sequence[int], references: Sequence[Sequence[int]]) -> float:
    """Unsmoothed BLEU-4 (Papineni et al. 2002) on token ids."""
    precision_product = 1.0
    for n in range(1, 5):  # From single tokens to 4-grams.
        counts = _ngrams(answer, n)
        max_counts: Counter[tuple[int, ...]] = Counter()
        for reference in references:
            max_counts |= _ngrams(reference, n)
        matched = (counts & max_counts).total()
        if not matched:
            return 0.0
        precision_product *= matched / counts.total()
    nearest_length = min(map(len, references), key=lambda length: (abs(length - len(answer)), length))
    brevity_penalty = min(1.0, math.exp(1 - nearest_length / len(answer)))
    return brevity_penalty * math.pow(precision_product, 0.25)  # The geometric mean of the four precisions.


def _ngrams(ids: Sequence[int], size: int) -> Counter[tuple[int, ...]]:
    plain = [int(token) for token in ids]  # A tensor's elements hash by identity, and would never match.
    return Counter(tuple(plain[start : start + size]) for start in range(len(plain) - size + 1))
