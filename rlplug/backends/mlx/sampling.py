"""Chooses the next tokens from logits."""

from typing import Any

import mlx.core as mx

from rlplug.toolkit.completions import Completions


def choose(logits: mx.array, completions: Completions) -> tuple[mx.array, list[int]]:
    """Extends each unfinished reply. Returns the tokens, and the places of the completions that go on."""
    sampling = completions.sampling
    probabilities = mx.softmax(logits.astype(mx.float32) / sampling.logprob_temperature, -1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdims=True)
    else:
        tokens = _draw(probabilities, mx.array(completions.uniforms())[:, None], sampling.top_k, sampling.top_p)
    chosen: Any = tokens[:, 0], mx.log(mx.take_along_axis(probabilities, tokens, -1)[:, 0])
    mx.eval(chosen)
    return chosen[0], completions.extend(chosen[0].tolist(), chosen[1].tolist())


def _draw(probabilities: mx.array, uniforms: mx.array, top_k: int, top_p: float) -> mx.array:
    """By inverting the cumulative distribution. Top-p applies to what top-k leaves."""
    order = mx.argsort(-probabilities, -1)[:, : top_k or None] if top_k or top_p < 1 else None
    cumulative = mx.cumsum(probabilities if order is None else mx.take_along_axis(probabilities, order, -1), -1)
    last = (cumulative < cumulative[:, -1:] * top_p).sum(-1, keepdims=True)
    below = cumulative <= uniforms * mx.take_along_axis(cumulative, last, -1)
    places = mx.minimum(below.sum(-1, keepdims=True), last)
    return places if order is None else mx.take_along_axis(order, places, -1)
