"""Logits processors, which change the distribution that each token is drawn from. `backends/processors.py` runs them.

A processor is part of the policy. The sampler draws from the processed logits and records their log-probs. The trainer,
the reference and a teacher score the turn through the same processors. So a forced token has the log-prob 0 under all
of them, and no gradient.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.component import Component, options_of
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Array


@dataclass(kw_only=True)
class Processor(Component, ABC):
    """Changes the logits before the temperature, top-k and top-p. Define `process`.

    All that it knows of a completion is one integer, its *state*, as in an automaton. A turn records the state at
    each token, so that training needs only `process`.

    `advance` and `process` may run in a CUDA graph. They must be pure, treat each row alone, and use only operators,
    `xp`, and arrays from `bind`. Rows that pad a batch begin in state 0, and may advance by any token.

    A processor is part of the policy. The trainer, the reference, a local teacher and every `Query` apply it at the
    recorded states, so a forced token has the log-prob 0 and no gradient. It still counts in lengths and in the loss's
    denominator. Given text is not processed. Each turn of a dialogue starts anew, and a continuation goes on from its
    stem.

    If `process` reads the logits, as min-p does, each of those models applies it to its own logits, and keeps the
    sampled token even where it would be ruled out. A KL between distributions of different supports is huge, so GKD
    then needs a `loss.beta` strictly between 0 and 1. The logits may already hold -inf from an earlier processor.

    A processor that reads a value on the host runs after the CUDA graph instead, with a warning. To process only some
    requests, give a generator an option that is a `Processor`, and put its `signature` in their `Sampling.processors`.
    """

    kind = "processor"

    @property
    def signature(self) -> str:
        """Names the class and its options in `Sampling.processors`, and so in the rollout files."""
        options = {option.name: getattr(self, option.name) for option in options_of(self)}
        digest = hashlib.sha256(json.dumps(options, sort_keys=True, default=repr).encode()).hexdigest()
        return f"{type(self).__name__}-{digest[:12]}"

    def bind(self, tokenizer: Tokenizer, vocabulary_size: int, xp: ArrayNamespace) -> None:
        """Looks up tokens and makes constant arrays. It is called on a new object that has only the options."""

    def start(self, prompt_ids: Sequence[int]) -> int:
        """The state before a turn's first token."""
        return 0

    def advance(self, states: Array, tokens: Array, xp: ArrayNamespace) -> Array:
        """The states after these tokens. All three are integers of shape [rows]."""
        return states

    @abstractmethod
    def process(self, logits: Array, states: Array, xp: ArrayNamespace) -> Array:
        """New float32 logits, [rows, vocabulary], with -inf for a token that is ruled out. Leave `logits` unchanged."""

    def ids_of(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """The ids that spell `text` within a completion, without those that a tokenizer puts before every prompt."""
        # SentencePiece adds a space before a text, and strips it in decoding. So the ids are also sought after a line
        # break, and are read back after other tokens.
        for ids in (tokenizer.encode(text), tokenizer.encode("\n" + text)):
            expected = tokenizer.decode(ids, special=True) + text
            for skipped in reversed(range(len(ids))):
                if tokenizer.decode(ids + ids[skipped:], special=True) == expected:
                    return ids[skipped:]
        raise RlplugError(f"The tokenizer cannot spell {text!r} for the processor {type(self).__name__}.")

    def id_of(self, token: str, tokenizer: Tokenizer) -> int:
        """The id of one token, given as its text."""
        ids = self.ids_of(token, tokenizer)
        if len(ids) > 1:
            raise RlplugError(
                f"The processor {type(self).__name__} needs single tokens, but this model writes {token!r} as {ids}."
            )
        return ids[0]
