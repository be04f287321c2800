"""Attention over a prefix tree, plugged into a transformers model through its `AttentionInterface`.

The model is called on one packed row of tokens, with a `Layout` in the keyword `rlplug_layout`. Its blocks pass that
keyword on to `_attention`, which leaves the work to the layout. Training and scoring use `TreeLayout`, and `decoding/`
has further layouts. A *node* is a token of the packed row, and a *run* is a stretch of query nodes that attend in one
call (`prefix_tree/tree.py`). `__init__.py` names the axes.

A `Scoring` holds an attention layer's scale, sliding window, soft cap and sinks (`scoring.py`).
`Forks` runs a recurrent layer over the tree, giving each branch a copy of the state where it parts (`recurrence.py`).
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlplug.backends.prefix_tree import Ints, Tree, passes
from rlplug.backends.torch.kernels.flex import FlexTree, runs_on
from rlplug.backends.torch.kernels.recurrence import Forks, Mixer
from rlplug.backends.torch.kernels.scoring import Scoring, additive
from rlplug.backends.torch.towers import decoder_of
from rlplug.backends.torch.transfers import upload

NAME = "rlplug_tree"
"""The `attn_implementation` under which transformers knows this attention."""
QUERIES = {"cpu": 128, "other": 1024}
"""The most queries in a run. Short runs waste less on masked pairs, and long ones suit a GPU."""
SCORES = {"cpu": 2**24, "other": 2**28}
"""The most attention scores of a run, over all heads, where runs are recomputed."""


class Layout(Protocol):
    """Knows which tokens of one packed row see which, and computes the layers that mix tokens."""

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """The query and result are [kv heads, group, tokens, size]. The key and value are [kv heads, tokens, size]."""

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Runs `mixer`, a recurrent layer such as Mamba's. `hidden` and the result are [tokens, width]."""


class Images(Protocol):
    """`Vision` in `vision.py`."""

    def decoder_inputs(self, tree: Tree, nodes: Ints) -> dict[str, Any]: ...


def tree_attention(model: Any) -> AbstractContextManager[None]:
    """Within it, the model attends through layouts. Outside it, the model keeps its own attention."""
    return attending_by(decoder_of(model).config, NAME)


@contextmanager
def attending_by(config: Any, implementation: str) -> Iterator[None]:
    """Within it, the model with this config uses the `attn_implementation` of that name."""
    previous = config._attn_implementation
    config._attn_implementation = implementation
    try:
        yield
    finally:
        config._attn_implementation = previous


def hidden_states(model: Any, tokens: Ints | Tensor, positions: Ints | Tensor, layout: Layout) -> Tensor:
    """The forward pass of one packed row, up to the head. Returns [tokens, width]."""
    if not isinstance(tokens, Tensor):
        tokens = upload(tokens, model.device)
    if not isinstance(positions, Tensor):
        positions = upload(positions, model.device)
    decoder = decoder_of(model)
    output = decoder(input_ids=tokens[None], position_ids=positions[None], use_cache=False, rlplug_layout=layout)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def tree_states(model: Any, tree: Tree, nodes: Ints, layout: Layout, images: Images | None) -> Tensor:
    """`hidden_states` for some nodes of a tree, which may hold images."""
    if tree.tokens.min() >= 0:
        return hidden_states(model, tree.tokens[nodes], tree.positions[nodes], layout)
    assert images is not None
    output = decoder_of(model)(**images.decoder_inputs(tree, nodes), use_cache=False, rlplug_layout=layout)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


class TreeLayout:
    """Each run of queries attends only to its ancestors and itself, so the cost is the tree's size times its depth."""

    def __init__(
        self, tree: Tree, device: torch.device, dtype: torch.dtype, nodes: Ints | None = None, flex: bool = False
    ) -> None:
        """`attend` takes queries for `nodes`, by default all. It always takes keys and values for all nodes.

        `flex` is whether it may use FlexAttention.
        """
        self._tree = tree
        self._device = device
        self._dtype = dtype
        self._nodes = np.arange(len(tree.tokens)) if nodes is None else nodes
        self._flex = FlexTree(tree, self._nodes, device, dtype) if flex and runs_on(device) else None
        self._device_kind = "cpu" if device.type == "cpu" else "other"
        self._is_deep = tree.is_deep
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}
        """Each run's mask, by window and group. The layers share them."""

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self._flex and self._flex.can_attend(query, scoring):
            return self._flex.attend(query, key, value, scoring)
        if scoring.is_plain and not self._is_deep:  # No soft cap or sinks, and masks that are small enough to keep.
            return self._attend_keeping_masks(query, key, value, scoring)
        return self._attend_recomputing(query, key, value, scoring)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        output, _ = self._forks.mix(mixer, hidden)
        return output

    @cached_property
    def _forks(self) -> Forks:
        return Forks(passes(self._tree), self._device)

    @cached_property
    def _blocks(self) -> tuple[list[tuple[Ints, Ints]], Tensor]:
        """Each run with its key nodes, and all those key nodes end to end on the device."""
        blocks = self._tree.blocks(QUERIES[self._device_kind], self._nodes)
        return blocks, upload(np.concatenate([keys for _, keys in blocks]), self._device)

    def _attend_keeping_masks(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """One fused call for each run. The runs' keys and masks stay in memory for the backward pass."""
        heads, group = query.shape[:2]
        blocks, key_nodes = self._blocks
        if (scoring.window, group) not in self._masks:
            self._masks[scoring.window, group] = [
                self._mask(self._tree.mask(run, keys, scoring.window), group) for run, keys in blocks
            ]
        masks = self._masks[scoring.window, group]
        # All runs' keys are gathered at once and then split. A gather for each run costs a full-size gradient for each.
        key_counts = [len(keys) for _, keys in blocks]
        run_keys = key.to(self._dtype).index_select(1, key_nodes)[None].split(key_counts, 2)
        run_values = value.to(self._dtype).index_select(1, key_nodes)[None].split(key_counts, 2)
        query_counts = [group * len(run) for run, _ in blocks]
        run_queries = _group_as_tokens(query.to(self._dtype))[None].split(query_counts, 2)
        outputs = []
        for run_query, run_key, run_value, mask in zip(run_queries, run_keys, run_values, masks, strict=True):
            outputs.append(_fused_attention(run_query, run_key, run_value, mask, scoring.scale))
        return torch.cat(outputs, 2).view(heads, -1, group, value.shape[-1]).transpose(1, 2)

    def _attend_recomputing(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Each run's keys, mask and scores are made again in the backward pass, so only one run's exist at a time."""
        heads, group = query.shape[:2]
        scores_per_query = heads * group * int(self._tree.positions.max() + 1)
        fitting_queries = max(
            SCORES[self._device_kind] // scores_per_query, 16
        )  # At least 16, so that runs do not get too many.
        runs = self._tree.runs(min(fitting_queries, QUERIES[self._device_kind]), self._nodes)
        # The runs' gradients add up in float32.
        key = key.float()
        value = value.float()
        run_queries = query.split([len(run) for run in runs], 2)
        outputs = []
        for run, run_query in zip(runs, run_queries, strict=True):
            outputs.append(checkpoint(self._attend_run, run, run_query, key, value, scoring, use_reentrant=False))
        return torch.cat(outputs, 2)

    def _attend_run(self, run: Ints, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes one run's queries, and the keys and values of all nodes."""
        heads, group = query.shape[:2]
        key_nodes = self._tree.keys(run, scoring.window)
        seen_by_all = 0
        if not scoring.window:  # The first keys are ancestors of the whole run, so their mask need not be computed.
            before_run = key_nodes[key_nodes < run[0]]
            seen_by_all = int((self._tree.ends[before_run] > run[-1]).sum())
        seen = self._tree.mask(run, key_nodes[seen_by_all:], scoring.window)
        index = upload(key_nodes, self._device)
        key = key.index_select(1, index)
        value = value.index_select(1, index).to(self._dtype)
        if scoring.is_plain:
            query = _group_as_tokens(query.to(self._dtype))
            mask = self._mask(seen, group, seen_by_all)
            output = _fused_attention(query[None], key.to(self._dtype)[None], value[None], mask, scoring.scale)
            return output.reshape(heads, len(run), group, -1).transpose(1, 2)
        with torch.autocast(self._device.type, enabled=False):
            products = torch.einsum("hgqd,hkd->qhgk", query.float(), key)
        weights = scoring.weights(products, self._mask(seen, group=1, seen_by_all=seen_by_all).float()[:, None, None])
        return torch.einsum("qhgk,hkd->hgqd", weights.to(self._dtype), value)

    def _mask(self, seen: NDArray[np.bool_], group: int, seen_by_all: int = 0) -> Tensor:
        """An additive mask, [queries * group, keys]. `seen` leaves out the first `seen_by_all` keys."""
        keys = seen_by_all + seen.shape[1]
        mask = additive(upload(seen, self._device), self._dtype).repeat_interleave(group, 0)
        # Padding and slicing makes each row start at a multiple of 8 elements. CUDA's kernel copies any other mask.
        return F.pad(mask, (seen_by_all, -keys % 8))[:, :keys]


def _group_as_tokens(query: Tensor) -> Tensor:
    """From [kv heads, group, tokens, size] to [kv heads, tokens * group, size], so that no key need be repeated."""
    return query.transpose(1, 2).flatten(1, 2)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    # These kernels keep the scores in float32. cuDNN's is left out, since it is compiled anew for each shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """What transformers calls. It takes [1, heads, tokens, size], and returns [1, tokens, query heads, size].

    A `NotImplementedError` makes `probe.py` fall back to padded rows, and its message is logged as the reason.
    """
    if "rlplug_layout" not in kwargs:
        raise NotImplementedError("its blocks do not pass keywords on to attention")
    arguments = kwargs | {"mask": mask}
    tensors = {name for name, argument in arguments.items() if isinstance(argument, Tensor)}
    unknown = tensors - {"position_ids", "cache_position", "s_aux"}
    if unknown:
        raise NotImplementedError(f"its attention takes a {min(unknown)}")
    heads = key.shape[1]
    value_size = value.shape[-1]
    sinks = kwargs.get("s_aux")  # transformers' name for attention sinks.
    scoring = Scoring(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=kwargs.get("sliding_window"),
        cap=kwargs.get("softcap"),
        sinks=None if sinks is None else sinks.view(heads, -1),
    )
    if value_size < key.shape[-1]:  # As in DeepSeek. Fused kernels and the KV cache want one size.
        value = F.pad(value, (0, key.shape[-1] - value_size))
    grouped_query = query.squeeze(0).unflatten(0, (heads, -1))
    output = kwargs["rlplug_layout"].attend(module, grouped_query, key.squeeze(0), value.squeeze(0), scoring)
    # From [kv heads, group, tokens, size] to [1, tokens, query heads, size], without the values' padding.
    return output[..., :value_size].permute(2, 0, 1, 3).contiguous().flatten(1, 2)[None], None


AttentionInterface.register(NAME, _attention)
