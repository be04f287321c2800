"""What a pass can give of a turn's next-token distributions, beyond the log-probs of its tokens and the entropy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlplug.interfaces.types import Floats, Turn


@dataclass(frozen=True, eq=False)
class Distributions:
    """A frozen model's whole next-token distributions along one turn, held as the states that its head reads."""

    states: Floats
    """[tokens, width]"""
    network: Any = field(repr=False)
    """Whose head turns them into logits."""


@dataclass(frozen=True, eq=False)
class Query:
    """Further outputs for one turn. All the turns of a pass ask for the same kinds, with the same numbers."""

    top_k: int = 0
    """Gives "top_ids" and "top_logprobs", [tokens, k], the likeliest first. They have no gradient."""
    among: int | None = None
    """Keeps the top k below this id, for a model whose vocabulary is padded further than another's."""
    candidates: NDArray[np.int64] | None = None
    """Token ids, [tokens, k]. Gives their "candidate_logprobs"."""
    target: Distributions | None = None
    """Gives each token's "divergence" from it, over the whole vocabulary."""
    beta: float = 1.0
    """Which divergence: see `rlplug.toolkit.generalised_jsd`."""
    states: bool = False
    """Gives the "states" that make up `Distributions`."""

    @property
    def outputs(self) -> list[str]:
        asked = {
            "top_ids": self.top_k > 0,
            "top_logprobs": self.top_k > 0,
            "candidate_logprobs": self.candidates is not None,
            "divergence": self.target is not None,
            "states": self.states,
        }
        return [name for name, wanted in asked.items() if wanted]


@dataclass(eq=False, kw_only=True)
class Queried(Turn):
    """The copy of a turn that a network gets. The turn itself may be checkpointed, and so holds no query."""

    query: Query


def with_query(turn: Turn, query: Query) -> Queried:
    return Queried(**{f.name: getattr(turn, f.name) for f in fields(Turn)}, query=query)


def with_queries(turns: Sequence[Turn], queries: Mapping[Turn, Query] | None) -> dict[Turn, Turn]:
    """What a network is to get for each turn."""
    return {turn: with_query(turn, queries[turn]) if queries else turn for turn in turns}


def queries_of(turns: Sequence[Turn]) -> list[Query]:
    """One for each turn of a pass, or none."""
    return [turn.query for turn in turns if isinstance(turn, Queried)]
