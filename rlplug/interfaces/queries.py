"""How a loss or a teacher asks a forward pass for more than log-probs and entropy, such as the top-k tokens.

The logits, [tokens, vocabulary], are too large to return. So a `Query` says what the back end is to compute from them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Array, Floats, Turn

LogitsFunction: TypeAlias = Callable[[Array, Array, ArrayNamespace], Array]
"""`function(logits, logprobs, xp)` gives a number or a short vector for each token, from that token's row alone.

Both arrays are float32 [tokens, vocabulary], at the turn's temperature. They hold a chunk of the tokens at a time.
"""
RESERVED = ("logprobs", "entropy", "top_ids", "top_logprobs", "candidate_logprobs", "divergence", "states")


@dataclass(frozen=True, eq=False)
class Distributions:
    """A frozen model's next-token distributions along one turn, stored compactly as its last hidden states."""

    states: Floats
    """[tokens, hidden size]"""
    network: Any = field(repr=False)
    """The network whose LM head turns the states into logits."""


@dataclass(frozen=True, eq=False)
class Query:
    """Asks for further outputs for one turn. Within one pass, only `candidates` and `target` may differ by turn."""

    top_k: int = 0
    """Gives "top_ids" and "top_logprobs", [tokens, k], the likeliest first. They have no gradient."""
    among: int | None = None
    """Limits the top k to ids below this, as for a teacher whose vocabulary is padded further than the policy's."""
    candidates: NDArray[np.int64] | None = None
    """Token ids, [tokens, k]. Gives their "candidate_logprobs"."""
    target: Distributions | None = None
    """Gives each token's "divergence" from these distributions, over the whole vocabulary."""
    beta: float = 1.0
    """The `beta` of the generalised Jensen-Shannon divergence: see `rlplug.toolkit.generalised_jsd`."""
    states: bool = False
    """Gives the "states" that make up `Distributions`."""
    functions: Mapping[str, LogitsFunction] = field(default_factory=dict)
    """Gives each function's result under its name: [tokens] or [tokens, k].

    A function gets float32 `logits` and `logprobs`, [tokens, vocabulary], and `xp`. A token that a processor has ruled
    out has the logit -10,000. Leave such tokens out of any sum that is not weighted by probabilities.
    """
    layers: Sequence[int] = ()
    """Gives "layer_N", [tokens, hidden size]: the output of block N at the position that predicts each token.

    Blocks count from 0, or from the end if negative. The last block's output has not passed the final norm.
    """

    def __post_init__(self) -> None:
        for name in self.functions:
            if name in RESERVED or name in map(layer_output, self.layers):
                raise RlplugError(f"A Query has a function called '{name}', which is another output. Rename it.")

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs that this query asks for."""
        asked = {
            "top_ids": self.top_k > 0,
            "top_logprobs": self.top_k > 0,
            "candidate_logprobs": self.candidates is not None,
            "divergence": self.target is not None,
            "states": self.states,
        }
        names = [name for name, wanted in asked.items() if wanted]
        return [*names, *self.functions, *map(layer_output, self.layers)]


def layer_output(layer: int) -> str:
    """The name of the output with a block's hidden states."""
    return f"layer_{layer}"


def apply_function(name: str, function: LogitsFunction, logits: Array, logprobs: Array, xp: ArrayNamespace) -> Array:
    """For a back end: calls one of `Query.functions` on a chunk, and checks the shape of its result."""
    result = function(logits, logprobs, xp)
    shape = tuple(getattr(result, "shape", ()))  # A Python number has no shape.
    if len(shape) not in (1, 2) or shape[0] != len(logits):
        raise RlplugError(
            f"The Query's function '{name}' gave the shape {list(shape)} for logits of {list(logits.shape)}. "
            "Return [tokens] or [tokens, k], as xp.sum(x, axis=-1) does."
        )
    return result


@dataclass(eq=False, kw_only=True)
class Queried(Turn):
    """A copy of a turn that carries its query to the network. The original has none, since it may be checkpointed."""

    query: Query


def with_query(turn: Turn, query: Query) -> Queried:
    turn_fields = {each.name: getattr(turn, each.name) for each in fields(Turn)}
    return Queried(**turn_fields, query=query)


def with_queries(turns: Sequence[Turn], queries: Mapping[Turn, Query] | None) -> dict[Turn, Turn]:
    """Maps each turn to what the network gets: a copy with its query, or the turn itself if there are no queries."""
    if not queries:
        return {turn: turn for turn in turns}
    return {turn: with_query(turn, queries[turn]) for turn in turns}


def queries_of(turns: Sequence[Turn]) -> list[Query]:
    """For a back end: the query of each turn of a pass, or an empty list if the pass has none."""
    return [turn.query for turn in turns if isinstance(turn, Queried)]


def check_answered(query: Query, outputs: Mapping[str, object]) -> None:
    """Raises `RlplugError` if a model's outputs lack one that `query` asks for."""
    for name in query.outputs:
        if name not in outputs:
            raise RlplugError(f"A component asks for '{name}', which this model does not give. Use model=causal_lm.")
