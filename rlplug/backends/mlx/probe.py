"""Decides whether a model may take each part of the fast path, by comparing that with the model's own forward pass.

The comparisons run on the model's device, on a few dozen tokens. Each returns why the model fails it, or None. A
reason is a clause for a warning, in which "it" is the model. `backends/language_network.py` explains the fast path.

A *row* is one sequence of a decode batch (`scheduler.py`). `rows_after` prefills prompts and returns their rows, whose
`source` is their index in the step before. `demand_for` sizes a KV cache. The token ids in this file are arbitrary.
A `TreeReader` runs the model on a prefix tree (`trees.py`).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from rlplug.backends.mlx import plain
from rlplug.backends.mlx.attention import Blocks, Layout
from rlplug.backends.mlx.corrections import ScaledByPosition
from rlplug.backends.mlx.decoding.decoder import Decoder
from rlplug.backends.mlx.deep_attention import OneRow
from rlplug.backends.mlx.gradients import tracing
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.modules import embedding_of, extended, holding, set_training
from rlplug.backends.mlx.trees import TreeReader
from rlplug.backends.prefix_tree import SHORTEST_FORKED_PREFIX, Tree
from rlplug.backends.scheduler import DecodeRow, make_writable, rows_after
from rlplug.backends.unsupported_configs import POSITION_DEPENDENT_SCALE, rope_settings, unsupported_feature
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Floats, Sampling

TOLERANCE = 1e-3
"""The largest error that passes in float32: of a hidden state relative to its norm, or of a log-prob."""
TOLERANCE_IN_16_BITS = 0.1
"""The same in float16 and bfloat16. It is a rough allowance for rounding, which alone may exceed `TOLERANCE`."""


def unsupported_config(model: Any, config: dict[str, Any]) -> str | None:
    """Why the config or the model's caches rule out the fast path, in a way that a few dozen tokens would not show."""
    reason = unsupported_feature(config)
    if reason:
        return reason
    scales_queries = any(rope.get("llama_4_scaling_beta") for rope in rope_settings(config))
    if scales_queries and not any(isinstance(module, ScaledByPosition) for module in model.modules()):
        return POSITION_DEPENDENT_SCALE
    for cache in make_prompt_cache(model):
        # A rotating cache with `keep` holds on to its first tokens, beyond its window.
        if type(cache) not in (KVCache, RotatingKVCache, ArraysCache) or vars(cache).get("keep"):
            return f"its {type(cache).__name__} cannot be copied where sequences branch"
    return None


class Probe:
    """The checks at load, on a small prefix tree that branches. They compute in float32 in every precision."""

    def __init__(self, model: Any, reader: TreeReader, head: Head, image_tokens: Sequence[int] = ()) -> None:
        """`image_tokens` go into the middle of the shared prefix."""
        self._model = model
        self._reader = reader
        self._head = head
        self._embedding = embedding_of(reader.body)
        # The prefix is just long enough for a recurrent layer to share it.
        prefix = [3 + 5 * position % 13 for position in range(SHORTEST_FORKED_PREFIX)]
        sequences = [[*prefix, 4, 5, 6], [*prefix, 7, 8, 9, 10], [11, 12, 13]]
        self._sequences = [_in_vocabulary(sequence, reader) for sequence in sequences]
        middle = len(prefix) // 2
        for sequence in self._sequences[:2]:
            sequence[middle:middle] = image_tokens
        self._tree, self._rotary = reader.placed(Tree.of(self._sequences))

    @cached_property
    def _expected(self) -> list[mx.array]:
        """The model's own hidden states for each sequence."""
        hidden = plain.read(self._model, self._reader.body, self._sequences, self._reader.vision)
        return [hidden[row, : len(sequence)] for row, sequence in enumerate(self._sequences)]

    def training_failure(self) -> str | None:
        """Checks the training pass. `size` is so few query tokens that the tree takes several rows of the layout."""
        layout = Blocks(self._tree, size=9, rotary=self._rotary)
        failure = self._compare("a prefix tree", lambda: self._read(layout))
        if failure:
            return failure
        for cache in make_prompt_cache(self._model):
            # `layout.masks` has a mask for each window size that the model asked for.
            if isinstance(cache, RotatingKVCache) and cache.max_size not in layout.masks:
                return (
                    "it applies its sliding window only by dropping keys from its cache, which a prefix tree cannot do"
                )
        return None

    def deep_tree_failure(self) -> str | None:
        """Checks the attention that long sequences take (`deep_attention.py`), with 13 query tokens at a time."""
        return self._compare("a deep tree", lambda: self._read(OneRow(self._tree, size=13, rotary=self._rotary)))

    def decoding_failure(self) -> str | None:
        set_training(self._model, False)
        try:
            return self._compare("a shared prompt", self._decode)
        finally:
            set_training(self._model, True)

    def _decode(self) -> tuple[mx.array, mx.array]:
        """Takes three decode steps. Returns their hidden states, and the model's own for the same tokens.

        The first step has all three sequences. The second drops sequence 0. In the third, sequence 0 comes back with a
        longer prompt, as a conversation's next turn does. `width` is how many rows gather their KV pages together.
        """
        decoder = Decoder(self._model, self._reader, self._head, routes=None, compiled=False)  # It logs no experts.
        sequences = self._sequences
        with decoder.decoding(decoder.footprint.demand_for(rows=3, tokens=len(sequences[1])), Sampling()):
            first = rows_after(decoder, [sequences[0][:-2], sequences[1][:-1], sequences[2][:-1]])
            actual = [decoder.hidden(first, width=2)]
            second = [replace(first[row], tokens=sequences[row], source=row) for row in (1, 2)]
            actual.append(decoder.hidden(second, width=2))
            actual.append(decoder.hidden(rows_after(decoder, sequences[:1]), width=1))
        # The (sequence, position) of each token that the three calls of `hidden` have read, in order.
        decoded = [(0, -3), (1, -2), (2, -2), (1, -1), (2, -1), (0, -1)]
        return mx.concatenate(actual), mx.stack([self._expected[row][position] for row, position in decoded])

    def _read(self, layout: Layout) -> tuple[mx.array, mx.array]:
        """The hidden states of all the sequences' tokens in turn, [tokens, width]: on `layout`, and the model's own."""
        nodes = np.concatenate(self._tree.paths)  # Each token's node in the tree.
        slots = mx.array(layout.slots[nodes])  # Each token's index in the layout's output.
        return self._reader.hidden_states(layout)[slots], mx.concatenate(self._expected)

    def _compare(self, subject: str, compute: Callable[[], tuple[mx.array, mx.array]]) -> str | None:
        """`compute` returns the fast path's hidden states and the model's own."""
        try:
            with extended(self._embedding, _Float32Embedding):  # Mixes that class into the embedding's.
                actual, expected = compute()
            error = _relative_error(actual, expected)
        except Exception as failure:  # An architecture's own code may raise anything on a cache that it does not know.
            return f"{self._model.model_type} cannot read {subject} ({first_line(failure)})"
        return None if error <= TOLERANCE else f"on {subject}, it is {error:.1%} off its own forward pass"


def _in_vocabulary(tokens: Iterable[int], reader: TreeReader) -> list[int]:
    """The checks' token ids are arbitrary, but a toy model may have fewer."""
    size = embedding_of(reader.body).weight.shape[0]
    return [token % size for token in tokens]


def compiled_decoding_failure(build: Callable[[bool], Decoder], reader: TreeReader, dtype: mx.Dtype) -> str | None:
    """Compares the compiled decode step with the eager one, which `build(False)` makes.

    It compares the likeliest token's log-prob, since rounding may tip which token that is.
    """

    def logprobs(decoder: Decoder) -> Floats:
        ids = _in_vocabulary(range(5, 21), reader)
        prefix = ids[:9]
        greedy = Sampling(max_new_tokens=8, temperature=0)
        drawn = []
        with decoder.decoding(decoder.footprint.demand_for(rows=3, tokens=16), greedy):
            rows = rows_after(decoder, [prefix, prefix + ids[9:11], ids[11:12]])
            for token in ids[12:]:
                drawn.append(_decode_once(decoder, rows))
                rows = [replace(row, tokens=[*row.tokens, token], source=index) for index, row in enumerate(rows)]
        return np.concatenate(drawn)

    try:
        error = float(np.abs(logprobs(build(True)) - logprobs(build(False))).mean())
    except Exception as failure:  # An architecture's own code may read a value on the host, which tracing refuses.
        return f"{first_line(failure):.200}"
    return None if error <= _tolerance(dtype) else f"with it log-probs are off by {error:.2g}"


def frozen_blocks_failure(decoder: Decoder, reader: TreeReader, dtype: mx.Dtype) -> str | None:
    """Compares a whole pass with one that skips the frozen blocks, which are those below the first that LoRA trains.

    No update changes their output, so training can reuse what the decoder recorded in sampling (`frozen_blocks.py`).
    """
    assert decoder.frozen is not None
    sequences = [_in_vocabulary([*range(5, 11), last], reader) for last in (11, 12)]
    layout = reader.layout(Tree.of(sequences))
    try:
        with decoder.decoding(decoder.footprint.demand_for(rows=2, tokens=8), Sampling(max_new_tokens=2)):
            _decode_once(decoder, rows_after(decoder, sequences))  # The decoder records the blocks' output.
        with decoder.frozen.skipped(layout) as is_skipped:
            actual = reader.hidden_states(layout)
        error = _relative_error(actual, reader.hidden_states(layout))
    except Exception as failure:  # An architecture may give its blocks something other than one state a token.
        return f"{first_line(failure):.200}"
    if not is_skipped:
        return "sampling does not record their output for every token"
    if error <= _tolerance(dtype):
        return None
    return f"with their output from sampling, hidden states are {error:.1%} off"


def _decode_once(decoder: Decoder, rows: Sequence[DecodeRow]) -> Floats:
    """Takes one decode step, and returns the sampled tokens' log-probs."""
    make_writable(decoder, rows, steps=1)  # Gives each row a page of the KV cache that no other row shares.
    uniforms = np.zeros((1, len(rows)), np.float32)  # [steps, rows]: the random numbers with which tokens are drawn.
    return decoder.decode(rows, uniforms).logprobs


def _relative_error(actual: mx.array, expected: mx.array) -> float:
    """The largest error of a token's vector, relative to its norm."""
    actual = actual.astype(mx.float32)
    expected = expected.astype(mx.float32)
    return float((mx.linalg.norm(actual - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)).max())


def _tolerance(dtype: mx.Dtype) -> float:
    return TOLERANCE if dtype == mx.float32 else TOLERANCE_IN_16_BITS


def check_trainable(model: Any) -> None:
    """Refuses a model with an operation that has no gradient. Building the graph shows that, without evaluating it."""

    def total(weights: Any) -> mx.array:
        with holding(model, weights):  # The model computes with `weights` in place of its trainable parameters.
            return model(mx.arange(3, 5)[None], cache=None).astype(mx.float32).sum()

    try:
        with tracing():
            mx.grad(total)(model.trainable_parameters())
    except (ValueError, RuntimeError) as error:
        raise RlplugError(
            f"mlx-lm cannot train {model.model_type} on this device ({first_line(error)}). Try backend=torch."
        ) from error


class _Float32Embedding(nn.Module):
    """An embedding whose output makes all that follows float32, since MLX promotes 16-bit weights to meet it.

    It is a mixin, so `super()` is the class of the model's embedding.
    """

    def __call__(self, tokens: mx.array) -> Any:
        return super().__call__(tokens).astype(mx.float32)
