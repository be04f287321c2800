"""Makes an mlx-lm model read prefix trees. `Transformer` and the decoder pass all their trees through a `TreeReader`.

It puts together `attention.py` for shallow trees, `deep_attention.py` for deep ones, and `recurrence.py`.

A *run* is a stretch of consecutive queries that attend together (`prefix_tree/tree.py`). A `Layout` arranges a tree's
tokens as a batch, and a token's *slot* is its index there (`attention.py`). A *trunk* is a long prefix that several
micro-batches share (`trunks.py`).
"""

import inspect
from collections.abc import Sequence
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

from rlplug.backends.mlx import attention
from rlplug.backends.mlx.arrays import concatenated
from rlplug.backends.mlx.attention import Blocks, ContinuedCache, Layout, TokenRope, device_kind, ropes_of
from rlplug.backends.mlx.deep_attention import PAIRS, InRuns, OneRow
from rlplug.backends.mlx.images import Vision
from rlplug.backends.mlx.modules import body_of, children, extend
from rlplug.backends.mlx.recurrence import Forking, RecurrentPasses, TreeState
from rlplug.backends.prefix_tree import Ints, Tree, passes

Stores: TypeAlias = list[list[mx.array]]
"""For each of a model's caches, the keys and values of some tokens, or the recurrent state after them."""
DEEP_ON_A_CPU = 192
"""The mean position above which a CPU takes `OneRow`. There, the padded keys of `Blocks` cost more than recomputing."""
LONGEST_RUN = {"cpu": 64, "gpu": 1024}
"""The most queries in a run of `OneRow`."""


class TreeReader:
    """Adds mixins to a model's modules. With mlx-lm's own caches, or with none, the model computes as before."""

    def __init__(self, model: Any) -> None:
        self.body = body_of(model)
        self.state_sizes = [_state_size(cache) for cache in make_prompt_cache(model)]
        """For each of the model's caches, how many arrays a recurrent layer keeps there. It is 0 for attention."""
        self.attends_in_runs = True
        """Whether deep trees may take `OneRow`. The probe at load turns it off for a model on which that fails."""
        self.vision: Vision | None = None
        """It is set when the network meets its first image."""
        for rope in ropes_of(model):
            extend(rope, TokenRope)
        for layer in model.layers:
            for module in children(layer):
                if callable(module):
                    _extend_token_mixer(module)

    def layout(self, tree: Tree, nodes: Ints | None = None) -> Layout:
        """The layout that suits the tree's depth, for `nodes` or else for all."""
        tree, rotary = self.placed(tree)
        device = device_kind()
        block = attention.BLOCK[device]
        is_deep = tree.is_deep or (device == "cpu" and tree.positions.mean() > DEEP_ON_A_CPU)
        if not (is_deep and self.attends_in_runs):
            return Blocks(tree, block, nodes, rotary)
        fitting_queries = PAIRS[device] // int(tree.positions.max() + 1)
        return OneRow(tree, max(block, min(fitting_queries, LONGEST_RUN[device])), nodes, rotary)

    def placed(self, tree: Tree) -> tuple[Tree, Ints | None]:
        """`Vision.placed`, once there are images."""
        return self.vision.placed(tree) if self.vision else (tree, None)

    def hidden_states(self, layout: Layout, caches: list[Any] | None = None) -> mx.array:
        """The forward pass up to the head. Returns [slots, width]. Without `caches`, the layout must have all nodes."""
        if caches is None:
            caches = self.caches(layout, [])
            for index, state_size in enumerate(self.state_sizes):
                if state_size == 0:  # An attention layer. Nothing needs its keys later, so the layout is its cache.
                    caches[index] = layout
        if self.vision:
            return self.vision.read(self.body, layout, caches).flatten(0, 1)
        return self.body(mx.array(layout.tree.tokens[layout.nodes]), cache=caches).flatten(0, 1)

    def caches(self, layout: Layout, trunks: Sequence[Stores]) -> list[Any]:
        """The model's caches for a tree that begins with these trunks, whose nodes `layout` leaves out."""
        recurrent_passes = None
        if any(self.state_sizes):
            # The trunks are the tree's first nodes, so the layout's first node is also their length.
            planned = passes(layout.tree, known=int(layout.nodes[0, 0]))
            # Every row starts from the last trunk's state, which has a single row.
            starts = [np.zeros(len(each.rows), np.int64) if trunks else None for each in planned]
            recurrent_passes = RecurrentPasses(layout, planned, starts)
        caches: list[Any] = []
        for index, state_size in enumerate(self.state_sizes):
            if recurrent_passes and state_size:
                caches.append(TreeState(recurrent_passes, state_size, trunks[-1][index] if trunks else []))
            else:
                caches.append(ContinuedCache(layout, concatenated([stores[index] for stores in trunks])))
        return caches


def _state_size(cache: Any) -> int:
    return len(cache.cache) if isinstance(cache, ArraysCache) else 0


def _extend_token_mixer(module: Any) -> None:
    """Gives a child of a block the mixin `Forking` if it is a recurrent layer, or `InRuns` if it is attention."""
    if any(isinstance(part, nn.Conv1d) for part in module.modules()):  # All known recurrent layers have a convolution.
        extend(module, Forking)
        return
    names = list(inspect.signature(module).parameters)
    if "mask" in names and "cache" in names:
        extend(module, InRuns, argument_names=names[1:])
