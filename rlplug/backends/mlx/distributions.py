"""Answers to a `Query`, which need whole next-token distributions. Those exist for a few tokens at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from rlplug.backends.mlx.arrays import MLXNamespace
from rlplug.interfaces.queries import Query
from rlplug.toolkit import generalised_jsd

Reduction = Callable[[slice, mx.array], mx.array]
"""From a slice of the tokens and their logits to a result for each."""
RULED_OUT = -1e4
"""In place of a logit of -inf, whose terms would be NaN."""


@dataclass(frozen=True)
class Unembedding:
    """A head's weight and bias as the model computes with them. Without those, the states are the logits already."""

    weights: tuple[mx.array, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    trains: bool = False

    def finish(self, products: mx.array, temperature: float) -> mx.array:
        if self.cap:
            return mx.tanh(products * (self.scale / self.cap)) * (self.cap / temperature)
        return mx.maximum(products, RULED_OUT) * (self.scale / temperature)


class _RowSums(MLXNamespace):
    """In two stages. On a CPU, MLX adds terms one by one, and a likely token's would round away the tail's."""

    def sum(self, x: mx.array, axis: int | None = None, keepdims: bool = False) -> mx.array:
        assert axis == -1
        return mx.pad(x, [(0, 0), (0, -x.shape[1] % 256)]).reshape(len(x), -1, 256).sum(2).sum(1, keepdims=keepdims)


def answer(
    queries: Sequence[Query], states: mx.array, head: Unembedding, temperature: float, chunk_bytes: float
) -> dict[str, mx.array]:
    """`states` has a row for each token of the queries' turns."""
    query, outputs = queries[0], {}
    size = max(int(chunk_bytes / 4 / (len(head.weights[0]) if head.weights else states.shape[1])), 1)
    parts = [slice(start, start + size) for start in range(0, len(states), size)]

    def reduced(reduction: Reduction) -> mx.array:
        return _in_chunks(lambda part, x: reduction(part, head.finish(x, temperature)), states, head, parts)

    if query.states:
        outputs["states"] = mx.stop_gradient(states).astype(mx.float32)
    if query.top_k:
        both = mx.stop_gradient(reduced(lambda _, logits: _top(_log_softmax(logits)[:, : query.among], query.top_k)))
        outputs |= {"top_logprobs": both[:, : query.top_k], "top_ids": both[:, query.top_k :].astype(mx.int32)}
    if query.candidates is not None:
        ids = mx.array(np.concatenate([np.asarray(each.candidates, np.int32) for each in queries]))
        outputs["candidate_logprobs"] = reduced(lambda part, x: mx.take_along_axis(_log_softmax(x), ids[part], 1))
    if query.target is not None:
        targets = mx.array(np.concatenate([each.target.states for each in queries if each.target]))
        theirs: Unembedding = query.target.network.frozen_head()

        def divergence(part: slice, logits: mx.array) -> mx.array:
            (rows,) = mx.depends([targets[part]], [mx.stop_gradient(logits)])
            other = mx.stop_gradient(theirs.finish(_products(rows, *theirs.weights), temperature))
            common = min(logits.shape[1], other.shape[1])  # One model may pad its vocabulary further.
            student, teacher = (_log_softmax(x[:, :common]) for x in (logits, other))
            return generalised_jsd(student, teacher, query.beta, _RowSums(mx))

        outputs["divergence"] = reduced(divergence)
    return outputs


def _in_chunks(reduction: Reduction, states: mx.array, head: Unembedding, parts: Sequence[slice]) -> mx.array:
    """Each chunk waits for the one before, or MLX would run many at once. The backward pass computes it again."""

    def forward(states: mx.array, *weights: mx.array) -> mx.array:
        results = []
        for part in parts:
            results.append(reduction(part, _products(states[part], *weights)))
            (states,) = mx.depends([states], results[-1:])
        return mx.concatenate(results)

    def backward(inputs: Any, cotangent: mx.array, _: Any) -> Any:
        states, *weights = inputs if head.weights else [inputs]
        (states,) = mx.depends([states], [cotangent])
        d_states, sums = [], [mx.zeros(x.shape) for x in weights]
        for part in parts:
            rows = states[part]
            _, (d_products,) = mx.vjp(partial(reduction, part), [_products(rows, *weights)], [cotangent[part]])
            narrow = d_products.astype(states.dtype)
            d_states.append(narrow @ weights[0] if weights else narrow)
            if head.trains:
                sums = [sums[0] + narrow.T @ rows, sums[1] + d_products.sum(0)]
            (states,) = mx.depends([states], [d_states[-1], *(sums if head.trains else [])])
        d_weights = [total.astype(x.dtype) for total, x in zip(sums, weights, strict=True)]
        return (mx.concatenate(d_states), *d_weights) if weights else mx.concatenate(d_states)

    chunked: Any = mx.custom_function(forward)
    chunked.vjp(backward)
    return chunked(states.astype(head.weights[0].dtype if head.weights else mx.float32), *head.weights)


def _products(states: mx.array, *weights: mx.array) -> mx.array:
    return (states.astype(weights[0].dtype) @ weights[0].T + weights[1] if weights else states).astype(mx.float32)


def _log_softmax(logits: mx.array) -> mx.array:
    shifted = logits - mx.stop_gradient(logits.max(1, keepdims=True))
    return shifted - mx.log(_RowSums(mx).sum(mx.exp(shifted), -1, keepdims=True))


def _top(logprobs: mx.array, k: int) -> mx.array:
    """The k largest, and then their ids, which float32 holds exactly."""
    ids = mx.argpartition(-logprobs, k - 1, 1)[:, :k]
    ids = mx.take_along_axis(ids, mx.argsort(-mx.take_along_axis(logprobs, ids, 1), 1), 1)
    return mx.concatenate([mx.take_along_axis(logprobs, ids, 1), ids.astype(mx.float32)], 1)
