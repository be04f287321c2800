"""Colours a completion's tokens by their log-probs or advantages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlplug.transcripts.episodes import Record
from rlplug.transcripts.tokens import Decoder

COLOURS = {"logprob": "log-prob", "advantage": "advantage"}
"""What tokens can be coloured by, with its name on a page."""


@dataclass(frozen=True)
class ColouredToken:
    text: str
    """Its id if there is no tokenizer."""
    value: float
    shade: float
    """From -1 (deep orange) to 1 (deep blue)."""


def coloured_tokens(turn: Record, group: Sequence[Record], colour: str, decoder: Decoder | None) -> list[ColouredToken]:
    values = token_values(turn, colour)
    if colour == "logprob":  # The probability minus 1, so that a certain token has no colour.
        shades = [math.exp(min(value, 0)) - 1 for value in values]
    else:
        largest = max((abs(value) for each in group for value in set(token_values(each, colour))), default=0)
        shades = [value / (largest or 1) for value in values]
    texts = decoder.token_texts(turn["ids"]) if decoder else [f"{token} " for token in turn["ids"]]
    return [ColouredToken(*token) for token in zip(texts, values, shades, strict=False)]


def token_values(turn: Record, colour: str) -> list[float]:
    """A value for each token, or none if the turn has none. A constant advantage is stored as one number."""
    values = turn["sampler_logprobs" if colour == "logprob" else "advantage"]
    if values is None:
        return []
    return values if isinstance(values, list) else [values] * len(turn["ids"])
