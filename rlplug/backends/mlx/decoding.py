"""The fast sampler: prompts are prefilled once, as a tree, and finished completions leave the batch."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from rlplug.backends.mlx.attention import TreeCache, gather, stacked
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.sampling import choose
from rlplug.backends.prefix_tree import Tree, pack
from rlplug.interfaces.types import Request
from rlplug.toolkit.completions import Completions

PREFILL_TOKENS = 4096
GROWTH = 64


def decode(model: Any, head: Head, requests: Sequence[Request], completions: Completions) -> None:
    prompts = [request.prompt_ids for request in requests]
    rows = Rows(mx.array([len(prompt) for prompt in prompts]), max(map(len, prompts)))
    hidden, stores = _prefill(model, prompts, rows.longest)
    room = min(GROWTH, completions.sampling.max_new_tokens)
    caches = [CompletionCache(rows, stores.pop(0), room) for _ in model.layers]
    while True:
        tokens, kept = choose(head.logits(hidden), completions)
        if not kept:
            return
        if len(kept) < len(tokens):
            index = mx.array(kept)
            tokens, rows.starts = tokens[index], rows.starts[index]
            for cache in caches:
                cache.stores = [store[index] for store in cache.stores]
        rows.length += 1
        hidden = model.model(tokens[:, None], caches)[:, 0]


def _prefill(model: Any, prompts: list[list[int]], longest: int) -> tuple[mx.array, list[list[mx.array]]]:
    """Each reply's last hidden state, and each layer's keys and values, with the prompts on the left."""
    batches, hidden, recorded = pack(prompts, PREFILL_TOKENS), [], []
    for batch in batches:
        tree = Tree.of([prompts[index] for index in batch])
        layout = TreeCache(tree)
        slots = mx.array(layout.slots[stacked(tree.paths, longest)])
        recorders = [_Recorder(layout, slots) for _ in model.layers]
        hidden.append(layout.hidden_states(model, recorders)[slots[:, -1]])
        recorded.append([recorder.stores for recorder in recorders])
        mx.eval(hidden, recorded)
    order = mx.array(np.argsort(np.concatenate(batches)))
    layers = zip(*recorded, strict=True)
    stores = [[mx.concatenate(list(parts))[order] for parts in zip(*layer, strict=True)] for layer in layers]
    return mx.concatenate(hidden)[order], stores


class _Recorder:
    """One layer's view of a tree, which keeps each prompt's keys and values."""

    def __init__(self, layout: TreeCache, slots: mx.array) -> None:
        self._layout, self._slots = layout, slots
        self.offset, self.make_mask = layout.offset, layout.make_mask

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.stores = [gather(keys, self._slots), gather(values, self._slots)]
        return self._layout.update_and_fetch(keys, values)


class Rows:
    """Where the unfinished completions are. All write to the same column, after the longest prompt."""

    def __init__(self, starts: mx.array, longest: int) -> None:
        self.starts, self.longest, self.length = starts, longest, 0


class CompletionCache:
    def __init__(self, rows: Rows, stores: list[mx.array], room: int) -> None:
        self._rows, self.stores, self._room = rows, stores, room

    @property
    def offset(self) -> mx.array:
        return self._rows.starts + self._rows.length - 1

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        starts, longest = self._rows.starts[:, None], self._rows.longest
        columns = mx.arange(longest + self._rows.length)
        seen = (columns < starts) | (columns >= longest)
        if window_size is not None:
            positions = mx.where(columns < longest, columns, columns - longest + starts)
            seen = seen & (self.offset[:, None] - positions < window_size)
        return seen[:, None, None]

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        end = self._rows.longest + self._rows.length
        if end > self.stores[0].shape[2]:
            self.stores = [mx.pad(store, [(0, 0), (0, 0), (0, self._room), (0, 0)]) for store in self.stores]
        for store, column in zip(self.stores, new, strict=True):
            store[:, :, end - 1 : end] = column
        return [store[:, :, :end] for store in self.stores]
