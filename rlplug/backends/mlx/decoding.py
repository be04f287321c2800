"""The fast sampler: prompts are prefilled once, as a tree, and finished completions leave the batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from rlplug.backends.mlx.attention import Layout, gather, stacked
from rlplug.backends.mlx.experts import SampledRoutes
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.recurrence import Plan, TreeState
from rlplug.backends.mlx.sampling import choose
from rlplug.backends.mlx.trees import TreeReader
from rlplug.backends.prefix_tree import Pass, Tree, pack
from rlplug.interfaces.types import Request
from rlplug.toolkit.completions import Completions

PREFILL_TOKENS = 4096
GROWTH = 64


def decode(
    reader: TreeReader, head: Head, requests: Sequence[Request], completions: Completions, routes: SampledRoutes
) -> None:
    prompts = [request.prompt_ids for request in requests]
    decoder = Decoder(reader, prompts, min(GROWTH, completions.sampling.max_new_tokens))
    tokens, kept = choose(head.logits(decoder.hidden), completions)
    while kept:
        alive = completions.alive
        decoder.read(tokens, kept)
        tokens, kept = choose(head.logits(decoder.hidden), completions)
        routes.note(alive)


class Decoder:
    """A row for each unfinished completion. `hidden` has the states that predict their next tokens."""

    def __init__(self, reader: TreeReader, prompts: list[list[int]], room: int) -> None:
        self._body = reader.body
        self._rows = Rows(mx.array([len(prompt) for prompt in prompts]), max(map(len, prompts)))
        self.hidden, stores = _prefill(reader, prompts, self._rows.longest)
        self._caches: list[Any] = []
        for size in reader.state_sizes:
            if size:
                self._caches.append(ArraysCache(size))
                self._caches[-1].cache = stores.pop(0)
            else:
                self._caches.append(CompletionCache(self._rows, stores.pop(0), room))

    def read(self, tokens: mx.array, kept: list[int]) -> None:
        """The `kept` rows each read their token, and the others leave."""
        if len(kept) < len(tokens):
            index = mx.array(kept)
            tokens, self._rows.starts = tokens[index], self._rows.starts[index]
            for cache in self._caches:
                cache.filter(index)
        self._rows.length += 1
        self.hidden = self._body(tokens[:, None], cache=self._caches)[:, 0]


def _prefill(reader: TreeReader, prompts: list[list[int]], longest: int) -> tuple[mx.array, list[list[mx.array]]]:
    """For each prompt, its last hidden state, and each layer's recurrent state or its keys and values from the left."""
    batches, hidden, recorded = pack(prompts, PREFILL_TOKENS), [], []
    for batch in batches:
        layout = reader.layout(Tree.of([prompts[index] for index in batch]))
        slots = mx.array(layout.slots[stacked(layout.tree.paths, longest)])
        plan, rows = _whole_prompts(layout) if any(reader.state_sizes) else (None, None)
        caches: list[Any] = [
            TreeState(plan, size, keeps_states=True) if plan and size else _Recorder(layout, slots)
            for size in reader.state_sizes
        ]
        hidden.append(reader.hidden_states(layout, caches)[slots[:, -1]])
        recorded.append(
            [[x[rows] for x in each.stores] if isinstance(each, TreeState) else each.stores for each in caches]
        )
        mx.eval(hidden, recorded)
    order = mx.array(np.argsort(np.concatenate(batches)))
    layers = zip(*recorded, strict=True)
    stores = [[mx.concatenate(list(parts))[order] for parts in zip(*layer, strict=True)] for layer in layers]
    return mx.concatenate(hidden)[order], stores


def _whole_prompts(layout: Layout) -> tuple[Plan, mx.array]:
    """A pass for the distinct prompts of each length, since padding would spoil their states, and each prompt's row."""
    by_length = defaultdict(list)
    for path in {path[-1]: path for path in layout.tree.paths}.values():
        by_length[len(path)].append(path)
    rows = {path[-1]: row for row, path in enumerate(path for paths in by_length.values() for path in paths)}
    plan = Plan(layout, [Pass(None, np.stack(paths)) for paths in by_length.values()])
    return plan, mx.array([rows[path[-1]] for path in layout.tree.paths])


class _Recorder:
    """One layer's view of a tree, which keeps each prompt's keys and values."""

    def __init__(self, layout: Layout, slots: mx.array) -> None:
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

    def filter(self, kept: mx.array) -> None:
        self.stores = [store[kept] for store in self.stores]

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        end = self._rows.longest + self._rows.length
        if end > self.stores[0].shape[2]:
            self.stores = [mx.pad(store, [(0, 0), (0, 0), (0, self._room), (0, 0)]) for store in self.stores]
        for store, column in zip(self.stores, new, strict=True):
            store[:, :, end - 1 : end] = column
        return [store[:, :, :end] for store in self.stores]
