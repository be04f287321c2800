"""Holds the fast path to the model's own forward pass at load, on a small tree that branches."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from rlplug.backends.mlx.attention import Blocks, Layout, stacked
from rlplug.backends.mlx.corrections import ScaledByPosition
from rlplug.backends.mlx.decoding.decoder import Decoder
from rlplug.backends.mlx.deep_attention import OneRow
from rlplug.backends.mlx.gradients import uncompiled
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.modules import embedding_of, extended, holding, set_training
from rlplug.backends.mlx.trees import TreeReader
from rlplug.backends.prefix_tree import SHORTEST_TRUNK, Tree
from rlplug.backends.scheduler import Prompt, Row, Trunk
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Floats, Sampling

TOLERANCE = 1e-3
"""Of a hidden state's error, relative to its norm. The probe computes in float32, whatever the run's precision."""
UNSEEN = {
    "attention_chunk_size": "its attention is chunked",
    "index_topk": "its attention is sparse",
    "dense_attention_every_n_layers": "its attention is sparse",
    "attn_temperature_tuning": "its attention's scale depends on the position",
    "use_logn_attn": "its attention's scale depends on the position",
}
"""Config keys for what begins only past the probe's length."""


def obstacle_in_config(model: Any, config: dict[str, Any]) -> str | None:
    rope = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    if {rope.get("type"), rope.get("rope_type")} & {"dynamic", "longrope", "su"}:
        return "its rotary embedding depends on the batch's length"
    if rope.get("llama_4_scaling_beta") and not any(isinstance(x, ScaledByPosition) for x in model.modules()):
        return UNSEEN["attn_temperature_tuning"]
    if reason := next((reason for key, reason in UNSEEN.items() if config.get(key)), None):
        return reason
    for cache in make_prompt_cache(model):
        if type(cache) not in (KVCache, RotatingKVCache, ArraysCache) or vars(cache).get("keep"):
            return f"its {type(cache).__name__} cannot be forked"
    return None


class Probe:
    """Each check returns why the model fails it, or None."""

    def __init__(self, model: Any, reader: TreeReader, head: Head) -> None:
        self._model, self._reader, self._head, self._embedding = model, reader, head, embedding_of(reader.body)
        trunk = [3 + 5 * place % 13 for place in range(SHORTEST_TRUNK)]
        self._sequences = [[*trunk, 4, 5, 6], [*trunk, 7, 8, 9, 10], [11, 12, 13]]
        self._tree = Tree.of(self._sequences)

    @cached_property
    def _expected(self) -> list[mx.array]:
        rows = self._reader.body(mx.array(stacked([np.array(each) for each in self._sequences])), cache=None)
        return [rows[row, : len(each)] for row, each in enumerate(self._sequences)]

    def training(self) -> str | None:
        layout = Blocks(self._tree, 9)
        if failure := self._compare("a prefix tree", lambda: self._read(layout)):
            return failure
        windows = {cache.max_size for cache in make_prompt_cache(self._model) if isinstance(cache, RotatingKVCache)}
        return None if windows <= layout.masks.keys() else "its sliding window is in its cache, and not in its masks"

    def deep_trees(self) -> str | None:
        return self._compare("a deep tree", lambda: self._read(OneRow(self._tree, 13)))

    def decoding(self) -> str | None:
        def decode() -> tuple[mx.array, mx.array]:
            """Two rows that share a trunk, of which one then leaves, and a later turn that goes on from the first."""
            decoder, trunk = (
                Decoder(self._model, self._reader, self._head, None, 0, False),
                Trunk(self._sequences[0][:9]),
            )
            trunks = trunk, trunk, Trunk([])
            prompts = [Prompt(each[:-2], own) for each, own in zip(self._sequences, trunks, strict=True)]
            with decoder.decoding(Sampling(), frozenset()):
                decoder.pool.prefill([prompt.tokens for prompt in prompts])
                later = decoder.pool.prefill(self._sequences[:1])
                decoder.hidden([Row(prompts[n], [n], self._sequences[n][-2:-1], None) for n in range(3)], width=2)
                last = decoder.hidden([Row(prompts[n], [n], self._sequences[n][-2:], n) for n in (1, 2)], width=2)
            return mx.concatenate([later, last]), mx.stack([rows[-1] for rows in self._expected])

        set_training(self._model, False)
        try:
            return self._compare("a shared prompt", decode)
        finally:
            set_training(self._model, True)

    def _read(self, layout: Layout) -> tuple[mx.array, mx.array]:
        slots = mx.array(layout.slots[np.concatenate(self._tree.paths)])
        return self._reader.hidden_states(layout)[slots], mx.concatenate(self._expected)

    def _compare(self, subject: str, compute: Callable[[], tuple[mx.array, mx.array]]) -> str | None:
        try:
            with extended(self._embedding, _InFloat32):
                actual, expected = compute()
            error = _relative_error(actual, expected)
        except Exception as failure:  # An architecture's own code may raise anything on a cache that it does not know.
            return f"{self._model.model_type} cannot read {subject} ({first_line(failure)})"
        return None if error <= TOLERANCE else f"on {subject}, it is {error:.1%} off its own forward pass"


def compiled_decoding(build: Callable[[bool], Decoder], dtype: mx.Dtype) -> str | None:
    """Why the compiled step cannot be trusted, or None. The likeliest token's log-prob survives a near tie."""

    def logprobs(decoder: Decoder) -> Floats:
        trunk, drawn = Trunk(list(range(5, 14))), []
        prompts = [Prompt(trunk.tokens, trunk), Prompt([*trunk.tokens, 14, 15], trunk), Prompt([16], Trunk([16]))]
        with decoder.decoding(Sampling(8, temperature=0), frozenset()):
            decoder.pool.prefill([prompt.tokens for prompt in prompts])
            for count in range(1, 5):
                ids = list(range(17, 17 + count))
                rows = [Row(prompt, [n], ids, n if count > 1 else None) for n, prompt in enumerate(prompts)]
                drawn.append(decoder.advance(rows, np.zeros((1, len(rows)), np.float32)).logprobs)
        return np.concatenate(drawn)

    try:
        error = float(np.abs(logprobs(build(True)) - logprobs(build(False))).mean())
    except Exception as failure:  # An architecture's own code may read a value on the host, which tracing refuses.
        return f"{first_line(failure):.200}"
    return None if error <= _tolerance(dtype) else f"with it log-probs are off by {error:.2g}"


def skipping(decoder: Decoder, reader: TreeReader, dtype: mx.Dtype) -> str | None:
    """Why a pass cannot take the frozen blocks' output from the sampler, or None."""
    assert decoder.frozen is not None
    prompt = Prompt(list(range(5, 11)), Trunk(list(range(5, 9))))
    layout = reader.layout(Tree.of([[*prompt.tokens, 11], [*prompt.tokens, 12]]))
    try:
        with decoder.decoding(Sampling(2), frozenset()):
            decoder.pool.prefill([prompt.tokens])
            decoder.advance([Row(prompt, [n], [11 + n], None) for n in range(2)], np.zeros((1, 2), np.float32))
            decoder.keep([Row(prompt, [n], [11 + n, 0], n) for n in range(2)])
        with decoder.frozen.skipped(layout) as skips:
            actual = reader.hidden_states(layout)
        error = _relative_error(actual, reader.hidden_states(layout))
    except Exception as failure:  # An architecture may pass its blocks other than one state for each token.
        return f"{first_line(failure):.200}"
    return None if skips and error <= _tolerance(dtype) else f"without them, hidden states are {error:.1%} off"


def _relative_error(actual: mx.array, expected: mx.array) -> float:
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    return float((mx.linalg.norm(actual - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)).max())


def _tolerance(dtype: mx.Dtype) -> float:
    return TOLERANCE if dtype == mx.float32 else 0.1


def check_trainable(model: Any) -> None:
    """An operation without a gradient fails as the graph is built, so nothing needs to be evaluated."""

    def total(weights: Any) -> mx.array:
        with holding(model, weights):
            return model(mx.arange(3, 5)[None], cache=None).astype(mx.float32).sum()

    try:
        with uncompiled():
            mx.grad(total)(model.trainable_parameters())
    except (ValueError, RuntimeError) as error:
        raise RlplugError(
            f"mlx-lm cannot train {model.model_type} on this device ({first_line(error)}). Try backend=torch."
        ) from error


class _InFloat32(nn.Module):
    """An embedding whose output makes all that follows float32, since MLX promotes 16-bit weights to meet it."""

    def __call__(self, tokens: mx.array) -> Any:
        return super().__call__(tokens).astype(mx.float32)
