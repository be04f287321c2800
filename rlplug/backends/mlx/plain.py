"""The plain path: scores and samples with the model's own forward pass and cache, without sharing prefixes.

It suits any architecture, and is the fallback for a model that fails the checks in `probe.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

from rlplug.backends import prefix_tree
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.mlx.attention import Layout, stacked
from rlplug.backends.mlx.experts import SampledRoutes
from rlplug.backends.mlx.images import Vision
from rlplug.backends.mlx.sampling import choose
from rlplug.backends.processors import Binder
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions


def forward(model: Any, module: Any, turns: Sequence[Turn], vision: Vision | None) -> tuple[mx.array, prefix_tree.Ints]:
    """The output at every position, row after row, and the index in it that predicts each sampled token.

    `module` is the model or its body.
    """
    sequences = [prefix_tree.inputs(turn) for turn in turns]
    values = read(model, module, sequences, vision)
    paths = [row * values.shape[1] + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    return values.flatten(0, 1), prefix_tree.predictors(turns, paths)


def read(model: Any, module: Any, sequences: Sequence[list[int]], vision: Vision | None) -> mx.array:
    """The module's output for the sequences, [rows, tokens, width]. A causal model never sees padding on the right."""
    if not vision or min(min(sequence) for sequence in sequences) >= 0:
        return module(mx.array(stacked([np.array(sequence) for sequence in sequences])), cache=None)
    layout = _Rows(sequences, vision)
    caches = [None if isinstance(cache, ArraysCache) else layout for cache in make_prompt_cache(model)]
    return vision.read(module, layout, caches)


def score(logits: mx.array, targets: mx.array, temperature: float) -> tuple[mx.array, mx.array]:
    """The log-probs of `targets` and the entropies, from logits [tokens, vocabulary]."""
    logits = logits.astype(mx.float32) / temperature
    logprobs = logits - mx.logsumexp(logits, -1, keepdims=True)
    # A model may rule tokens out with -inf. The floor keeps 0 * -inf from giving NaN.
    entropy = -(mx.exp(logprobs) * mx.maximum(logprobs, -1e4)).sum(-1)
    return mx.take_along_axis(logprobs, targets[:, None], -1)[:, 0], entropy


def sample(
    model: Any,
    requests: Sequence[Request],
    tokenizer: ChatTokenizer,
    routes: SampledRoutes,
    bind: Binder | None = None,
    vision: Vision | None = None,
) -> list[Turn]:
    """Samples prompts of one length together, so that none is padded."""
    by_length = defaultdict(list)
    for index, request in enumerate(requests):
        by_length[len(request.prompt_ids)].append(index)
    turns: dict[int, Turn] = {}
    for indices in by_length.values():
        completions = Completions([requests[index] for index in indices], tokenizer)
        batch = _Batch(model, [requests[index].prompt_ids for index in indices], vision)
        tokens = None
        while rows := completions.alive:  # The indices of the unfinished completions.
            is_prefill = tokens is None
            logits = (batch.prefill() if is_prefill else batch.step(tokens))[:, -1]
            alive = mx.array(rows)
            tokens = mx.zeros((len(indices), 1), mx.int32)  # Finished rows stay in the batch, and read token 0.
            tokens[alive, 0] = choose(logits[alive], completions, bind)
            if not is_prefill:
                routes.record([indices[row] for row in rows], rows)
        turns.update(zip(indices, completions.turns(), strict=True))
    return [turns[index] for index in range(len(requests))]


class _Batch:
    """Prompts of one length, with mlx-lm's caches. Each method returns logits, [rows, tokens, vocabulary]."""

    def __init__(self, model: Any, prompts: list[list[int]], vision: Vision | None) -> None:
        self._model = model
        self._prompts = prompts
        self._vision = vision
        self._caches = make_prompt_cache(model)
        self._rotary_offsets = [vision.rotary_offset(prompt) for prompt in prompts] if vision else []

    def prefill(self) -> mx.array:
        if not self._vision:
            return self._model(mx.array(self._prompts), cache=self._caches)
        layout = _Rows(self._prompts, self._vision)
        caches = self._wrapped(lambda own: _CacheView(layout.offset, layout.make_mask, own.update_and_fetch))
        return self._vision.read(self._model, layout, caches)

    def step(self, tokens: mx.array) -> mx.array:
        if not any(self._rotary_offsets):
            return self._model(tokens, cache=self._caches)
        offsets = mx.array(self._rotary_offsets)[:, None]
        caches = self._wrapped(lambda own: _CacheView(own.offset + offsets, own.make_mask, own.update_and_fetch))
        return self._model(tokens, cache=caches)

    def _wrapped(self, wrap: Callable[[Any], Any]) -> list[Any]:
        """The caches, with `wrap` applied to those of attention layers."""
        return [cache if isinstance(cache, ArraysCache) else wrap(cache) for cache in self._caches]


@dataclass(frozen=True)
class _CacheView:
    """One of mlx-lm's caches, with other positions or masks. `attention.py` describes the three parts."""

    offset: Any
    make_mask: Callable[..., Any]
    update_and_fetch: Callable[..., Any]


class _Rows(Layout):
    """Each sequence in a row of its own. mlx-lm takes an image's positions and masks only from a cache such as this."""

    def __init__(self, sequences: Sequence[list[int]], vision: Vision) -> None:
        lengths = [len(sequence) for sequence in sequences]
        ends = np.cumsum(lengths)
        paths = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
        positions = np.concatenate([np.arange(length) for length in lengths])
        unshared = prefix_tree.Tree(np.concatenate(sequences), positions, np.repeat(ends, lengths), paths)
        tree, rotary = vision.placed(unshared)
        super().__init__(tree, paths, rotary)
        if rotary is None:
            self.offset = 0

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> Any:
        if self.tree.bidirectional == "none":
            return create_attention_mask(self.nodes, None, window_size, return_array)
        masks = []
        for nodes, path in zip(self.nodes, self.tree.paths, strict=True):
            masks.append(self.tree.mask(nodes, nodes, window_size) & (np.arange(length) < len(path)))
        return mx.array(np.stack(masks)[:, None])

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values
