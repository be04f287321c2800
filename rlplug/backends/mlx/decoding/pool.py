"""Prefill. The keys and values of all that the model reads go to a pool, and no later prompt reads them again."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from rlplug.backends.mlx.attention import Continued, Layout
from rlplug.backends.mlx.frozen_blocks import FrozenBlocks, watching
from rlplug.backends.mlx.recurrence import Plan, TreeState
from rlplug.backends.mlx.trees import Stores, TreeReader
from rlplug.backends.prefix_tree import Ints, Kept, Pass, Reading


class KVPool:
    def __init__(self, reader: TreeReader, frozen: FrozenBlocks | None) -> None:
        self._reader, self._frozen, self.kept = reader, frozen, Kept(recurrent=any(reader.state_sizes))
        self.layers: dict[int, list[mx.array]] = {}
        """Each attention cache's keys and values, [slots, heads, size]."""

    def prefill(self, prompts: Sequence[list[int]]) -> mx.array:
        """Returns each prompt's last hidden state."""
        order, last = [], []
        for reading in self.kept.readings(prompts):
            last.append(self._read(reading, [prompts[index] for index in reading.prompts]))
            order += reading.prompts
        return mx.concatenate(last)[mx.array(np.argsort(order))]

    def states(self, prefixes: Sequence[list[int]], layer: int) -> list[mx.array]:
        """A recurrent layer's, with a row for each prompt that has been prefilled."""
        rows = [self.kept.states[tuple(prefix)][layer] for prefix in prefixes]
        return [mx.concatenate(list(parts)) for parts in zip(*rows, strict=True)]

    def write(self, layer: int, new: list[mx.array]) -> None:
        """To the slots that were allotted last."""
        held, end = self.layers.setdefault(layer, [x[:0] for x in new]), self.kept.size
        for part, values in enumerate(new):
            if (size := len(held[part])) < end:
                held[part] = mx.pad(held[part], [(0, max(end - size, size // 2)), (0, 0), (0, 0)])
            held[part][end - len(values) : end] = values

    def shrink(self, prompts: Sequence[list[int]]) -> None:
        if (used := self.kept.shrink(prompts)) is not None:
            for layer in self.layers:
                self.layers[layer] = [held[mx.array(used)] for held in self.layers[layer]]
                mx.eval(self.layers[layer])

    @property
    def nbytes(self) -> int:
        per_slot = sum(x.shape[1] * x.shape[2] * x.itemsize for held in self.layers.values() for x in held)
        per_prompt = sum(x.nbytes for state in next(iter(self.kept.states.values()), {}).values() for x in state)
        return per_slot * self.kept.size + per_prompt * len(self.kept.states)

    def _read(self, reading: Reading, prompts: list[list[int]]) -> mx.array:
        tree, sizes = reading.tree, self._reader.state_sizes
        layout, known = (
            self._reader.layout(tree, reading.nodes),
            np.setdiff1d(np.arange(len(tree.tokens)), reading.nodes),
        )
        slots = mx.array(reading.slots[known])
        order = mx.array(np.argsort(np.concatenate([known, reading.nodes]))) if len(known) else None
        plan, rows = _unpadded(layout, reading) if any(sizes) else (None, [])
        starts = [prompt[:length] for prompt, length in zip(prompts, reading.known, strict=True) if length]
        caches: list[Any] = [
            TreeState(plan, size, self.states(starts, layer))
            if plan and size
            else Continued(layout, [held[slots] for held in self.layers[layer]] if len(known) else [], order)
            for layer, size in enumerate(sizes)
        ]
        with watching(self._frozen) as below:
            hidden = self._reader.hidden_states(layout, caches)
        hidden = hidden[mx.array(layout.slots[[path[-1] for path in tree.paths]])]
        stores: Stores = [cache.stores for cache in caches]
        del caches
        mx.eval(hidden, stores, below)
        if self._frozen:
            (outputs,) = map(np.asarray, below)
            for prompt, path, length in zip(prompts, tree.paths, reading.known, strict=True):
                self._frozen.add(prompt, outputs[layout.slots[path[length:]]])
        for layer, size in enumerate(sizes):
            if not size:
                self.write(layer, stores[layer])
            for prompt, row in zip(prompts, rows, strict=True) if size else ():
                self.kept.states.setdefault(tuple(prompt), {})[layer] = [x[row : row + 1] for x in stores[layer]]
        mx.eval(list(self.layers.values()))
        return hidden


def _unpadded(layout: Layout, reading: Reading) -> tuple[Plan, list[int]]:
    """A pass for the prompts with equally many new tokens, since padding would spoil their states, and their rows."""
    alike = defaultdict(list)
    for place, (path, known) in enumerate(zip(reading.tree.paths, reading.known, strict=True)):
        alike[len(path) - known, known > 0].append(place)
    carried = np.cumsum(np.array(reading.known) > 0) - 1
    passes, starts = [], list[Ints | None]()
    for (length, continues), places in alike.items():
        passes.append(Pass(None, np.stack([reading.tree.paths[place][-length:] for place in places])))
        starts.append(carried[places] if continues else None)
    return Plan(layout, passes, starts), np.argsort(np.concatenate(list(alike.values()))).tolist()
