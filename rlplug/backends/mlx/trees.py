"""A model's body, made to read prefix trees."""

import inspect
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

from rlplug.backends.mlx import attention
from rlplug.backends.mlx.attention import Blocks, Layout, TokenRope, device_kind
from rlplug.backends.mlx.deep_attention import PAIRS, InRuns, OneRow
from rlplug.backends.mlx.modules import body_of, children, extend
from rlplug.backends.mlx.recurrence import Forking, Plan, TreeState
from rlplug.backends.prefix_tree import Tree, passes


class TreeReader:
    """The model's own forward pass, with its own caches or with none, computes what it did before."""

    def __init__(self, model: Any) -> None:
        self.body = body_of(model)
        self.state_sizes = [len(x.cache) if isinstance(x, ArraysCache) else 0 for x in make_prompt_cache(model)]
        """For each of the model's caches, how many arrays a recurrent layer keeps there; 0 for attention."""
        self.attends_in_runs = True
        for name, module in model.named_modules():
            if name.endswith((".rope", ".rotary_emb")):
                extend(module, TokenRope)
        for module in (child for layer in model.layers for child in children(layer) if callable(child)):
            if any(isinstance(part, nn.Conv1d) for part in module.modules()):
                extend(module, Forking)
            elif {"mask", "cache"} <= set(names := list(inspect.signature(module).parameters)):
                extend(module, InRuns, argument_names=names[1:])

    def layout(self, tree: Tree) -> Layout:
        block = attention.BLOCK[device_kind()]
        if not (tree.is_deep and self.attends_in_runs):
            return Blocks(tree, block)
        return OneRow(tree, max(block, min(PAIRS[device_kind()] // int(tree.positions.max() + 1), 8 * block)))

    def hidden_states(self, layout: Layout, caches: list[Any] | None = None) -> mx.array:
        """By slot."""
        if caches is None:
            plan = Plan(layout, passes(layout.tree)) if any(self.state_sizes) else None
            caches = [TreeState(plan, size) if plan and size else layout for size in self.state_sizes]
        return self.body(mx.array(layout.tree.tokens[layout.nodes]), cache=caches).flatten(0, 1)
