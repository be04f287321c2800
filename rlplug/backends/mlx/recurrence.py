"""Recurrent and convolutional layers over a prefix tree: a prefix passes once, and its state starts each branch."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import ArraysCache

from rlplug.backends.mlx.attention import Layout
from rlplug.backends.prefix_tree import Pass


class Plan:
    """The passes of each recurrent layer over a tree."""

    def __init__(self, layout: Layout, passes: Sequence[Pass]) -> None:
        self.passes, self.inputs = passes, [mx.array(layout.slots[each.rows]) for each in passes]
        # A node's first place among the passes' tokens is never padding.
        _, places = np.unique(np.concatenate([each.rows.ravel() for each in passes]), return_index=True)
        self.outputs = mx.array(places[layout.nodes])


class TreeState:
    """In the place of a recurrent layer's cache, which holds `size` arrays."""

    def __init__(self, plan: Plan, size: int, keeps_states: bool = False) -> None:
        self._plan, self._size, self._keeps_states = plan, size, keeps_states
        self.stores: list[mx.array] = []
        """With `keeps_states`, the final state of each row of each pass."""

    def make_mask(self, length: int) -> None:
        return None

    def run(self, layer: Callable[[mx.array, Any], mx.array], x: mx.array) -> mx.array:
        tokens, outputs, states = x.flatten(0, 1), [], list[list[mx.array]]()
        for each, slots in zip(self._plan.passes, self._plan.inputs, strict=True):
            cache = ArraysCache(self._size)
            if each.parent is not None:
                cache.cache = [mx.repeat(state, len(slots), 0) for state in states[each.parent]]
            outputs.append(layer(tokens[slots], cache).flatten(0, 1))
            states.append(cache.cache)
        if self._keeps_states:
            self.stores = [mx.concatenate(list(parts)) for parts in zip(*states, strict=True)]
        return mx.concatenate(outputs)[self._plan.outputs]


class Forking(nn.Module):
    """A module that mixes tokens through a state."""

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        state = next((value for value in (*args, *kwargs.values()) if isinstance(value, TreeState)), None)
        if state is None:
            return call(x, *args, **kwargs)

        def with_cache(rows: mx.array, cache: Any) -> Any:
            options = {name: cache if value is state else value for name, value in kwargs.items()}
            return call(rows, *(cache if value is state else value for value in args), **options)

        return state.run(with_cache, x)
