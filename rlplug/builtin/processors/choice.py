"""`generator.processors=choice`: a grammar, as an automaton over tokens."""

import math
from dataclasses import dataclass, field

import numpy as np

from rlplug import Array, ArrayNamespace, Config, Processor, RlplugError, Tokenizer

NO_EDGE = -1


@dataclass(kw_only=True)
class Choice(Processor):
    """Limits the completion to one of a list of texts, in their usual tokens, followed by an end token."""

    free_text = ("texts",)  # `${...}` in a text is not interpolated.

    texts: list[str] = field(default_factory=list)

    def check(self, config: Config) -> None:
        if not self.texts or not all(self.texts):
            raise RlplugError(f"Set {self.config_key}.texts to a list of texts, none of them empty.")

    def bind(self, tokenizer: Tokenizer, vocabulary_size: int, xp: ArrayNamespace) -> None:
        edges: list[dict[int, int]] = [{}]  # A trie: for each state, the state after each token that it allows.
        for text in self.texts:
            state = 0
            for token in self.ids_of(text, tokenizer):
                if token not in edges[state]:
                    edges[state][token] = len(edges)
                    edges.append({})
                state = edges[state][token]
            edges[state] |= dict.fromkeys(tokenizer.end_ids, state)

        # The table has a column for each token on an edge. All other tokens share column 0.
        used = sorted({token for allowed in edges for token in allowed})
        columns = np.zeros(vocabulary_size, np.int64)
        columns[used] = 1 + np.arange(len(used))
        table = np.full((len(edges), 1 + len(used)), NO_EDGE, np.int64)
        for state, allowed in enumerate(edges):
            table[state, columns[list(allowed)]] = list(allowed.values())
        self._columns = xp.asarray(columns)
        self._table = xp.asarray(table)
        self._is_allowed = xp.asarray(table != NO_EDGE)

    def advance(self, states: Array, tokens: Array, xp: ArrayNamespace) -> Array:
        following = self._table[states, self._columns[tokens]]
        return xp.where(following == NO_EDGE, states, following)

    def process(self, logits: Array, states: Array, xp: ArrayNamespace) -> Array:
        return xp.where(self._is_allowed[states][:, self._columns], logits, -math.inf)
