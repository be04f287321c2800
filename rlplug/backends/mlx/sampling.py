"""Chooses the next tokens from logits."""

from typing import Any

import mlx.core as mx

from rlplug.interfaces.types import Sampling
from rlplug.toolkit.completions import Completions


def choose(logits: mx.array, completions: Completions) -> mx.array:
    """Extends each unfinished completion, and returns its token."""
    chosen: Any = draw(logits, mx.array(completions.uniforms()), completions.sampling)
    mx.eval(chosen)
    completions.extend(chosen[0].tolist(), chosen[1].tolist())
    return chosen[0]


def draw(logits: mx.array, uniforms: mx.array, sampling: Sampling) -> tuple[mx.array, mx.array]:
    """A token for each row, and its log-prob."""
    probabilities = mx.softmax(logits.astype(mx.float32) / sampling.logprob_temperature, -1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdims=True)
    else:
        tokens = _draw(probabilities, uniforms[:, None], sampling.top_k, sampling.top_p)
    return tokens[:, 0].astype(mx.int32), mx.log(mx.take_along_axis(probabilities, tokens, -1)[:, 0])


def _draw(probabilities: mx.array, uniforms: mx.array, top_k: int, top_p: float) -> mx.array:
    """By inverting the cumulative distribution. Top-p applies to what top-k leaves."""
    order = mx.argsort(-probabilities, -1)[:, : top_k or None] if top_k or top_p < 1 else None
    cumulative = mx.cumsum(probabilities if order is None else mx.take_along_axis(probabilities, order, -1), -1)
    last = (cumulative < cumulative[:, -1:] * top_p).sum(-1, keepdims=True)
    below = cumulative <= uniforms * mx.take_along_axis(cumulative, last, -1)
    places = mx.minimum(below.sum(-1, keepdims=True), last)
    return places if order is None else mx.take_along_axis(order, places, -1)
