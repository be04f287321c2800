"""The MLX `Decoder`: runs the prefills and decode steps that `backends/scheduler.py` asks for.

`PolicyNetwork` makes one and keeps it, so that the KV cache and the compiled step last from one call to the next. A
decode step is the model's own forward pass on one token of each row. A *row* is one sequence of the batch.

- A *tile* is a set of rows that gather their KV pages together (`tiles.py`). All tiles have the same number of places,
  their *width*, and each place is a *cell*. A tile with too few rows repeats its first row in the spare cells.
- The *frozen blocks* are the model's first blocks, below all that an adapter trains. Their output for each token is
  kept for training, under a number called the token's *entry*, which also stands for all the tokens before it
  (`mlx/frozen_blocks.py`). So `add` takes the entry that the new tokens follow, and returns the last one's.
- A token's *route* is a hash of the experts that it went to (`mlx/experts.py`).
- A `Demand` is what one call of the sampler asks of the KV cache, and a `Footprint` the cache's bytes for each token
  and sequence. `kept_bytes` bounds the unused pages that are kept for later prompts (`backends/pages.py`).
- A `TreeReader` runs the model on a prefix tree of prompts. Its `body` is the model without its head (`mlx/trees.py`).
- The *host* is this Python code, as opposed to the device.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from rlplug.backends.mlx.arrays import WeightWatcher, concatenated, flat
from rlplug.backends.mlx.decoding.cache import KVCache
from rlplug.backends.mlx.decoding.tiles import (
    CellStates,
    StepLayout,
    TileCache,
    Tiles,
    arrays_of,
    best_tiling,
    widths_for,
)
from rlplug.backends.mlx.experts import RouteLog, routes_of, side_by_side
from rlplug.backends.mlx.frozen_blocks import FrozenBlocks, recording_output
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.sampling import draw, top_tokens
from rlplug.backends.mlx.trees import Stores, TreeReader
from rlplug.backends.pages import Capacity, Demand, PagePool
from rlplug.backends.prefix_tree import Ints
from rlplug.backends.processors import Binder, Chain
from rlplug.backends.router_replay import ExpertTable
from rlplug.backends.scheduler import DecodeRow, Drawn, Prefill, make_writable
from rlplug.interfaces.types import Floats, Sampling

MOST_TRACES = 64
"""A compiled step keeps a trace for each shape, and long completions pass through many. Beyond so many, it is reset."""
COMPILED_PAGES = 4
"""For a compiled step, the numbers of pages are rounded up to a multiple of this, so that shapes change less often."""


class StepOutputs(NamedTuple):
    """Each array is [cells, ...]. An optional array is wrapped in a list, which is empty if the array is absent."""

    hidden: mx.array
    routes: list[mx.array]
    """In a mixture of experts, the cells' routes."""
    experts: list[mx.array]
    """Under `model.router_replay`, the cells' experts."""
    frozen_output: list[mx.array]
    """The frozen blocks' output, if it is kept for training."""


@dataclass(frozen=True)
class TiledBatch:
    tiles: Tiles
    row_of_cell: Ints
    cell_of_row: Ints
    """Each row's first cell. Any other cell of the row is a spare one, which computes the same."""
    rotary_offsets: list[mx.array]
    """What each cell's images add to its rotary position, [tiles, width]. The list is empty if that is always 0."""


class Decoder:
    def __init__(
        self,
        model: Any,
        reader: TreeReader,
        head: Head,
        routes: RouteLog | None,
        compiled: bool,
        frozen: FrozenBlocks | None = None,
        query_heads: int = 1,
    ) -> None:
        self._model = model
        self._reader = reader
        self._head = head
        self._routes = routes
        self.expert_table: ExpertTable | None = None
        """If it is set before the first decoding, prefills fill it, and `Drawn` has the decode steps' experts."""
        self.compiled = compiled
        self.frozen = frozen
        self.cache = KVCache(reader)
        self.footprint = self.cache.footprint
        # A layer's keys are [pages, page size, heads, size].
        kv_heads = min((arrays[0].shape[2] for arrays in self.cache.pages if arrays), default=1)
        # Metal's fused attention limits a tile's width times the query heads that share a KV head.
        self._widths = widths_for(query_heads // kv_heads, on_metal=mx.default_device() != mx.cpu)
        self._watcher = WeightWatcher()
        self._batch_size = 0
        """The largest so far. It never shrinks, since a change of capacity empties the cache."""
        self._reset_compiled_step()
        self._forget_routes()
        self.drop()

    def drop(self) -> None:
        """Frees the KV cache."""
        self._reset_cache(Capacity(pages=0, rows=0))

    @contextmanager
    def decoding(self, demand: Demand, sampling: Sampling, bind: Binder | None = None) -> Iterator[None]:
        """Prepares the KV cache. `copy`, `prefill`, `decode` and `hidden` work only within it.

        `bind` gives the logits processors, if `sampling` has any.
        """
        self._batch_size = max(self._batch_size, demand.batch_size)
        capacity = self.footprint.capacity(replace(demand, batch_size=self._batch_size))
        weights = list(flat(self._model.parameters()).values())
        if self._watcher.have_changed(weights) or capacity != self.pool.capacity:
            self._reset_cache(capacity, demand.kept_bytes)
        self._sampling = sampling
        self._bind = bind
        self._weights = self._model.parameters()
        self._states: Stores = [[] for _ in self.cache.pages]
        """Each recurrent layer's state for the last batch, as [cells, ...]."""
        self._last_cell_of_row = np.zeros(0, np.int64)
        self._frozen_entries: list[int | None] = []
        """For each row of the last batch, its last token's entry in `frozen`."""
        if self.frozen:
            self.frozen.drop_if_weights_changed()
        try:
            yield
        except BaseException:  # The cache is dropped, since the pool may list pages that were never written.
            self.drop()
            raise
        finally:
            self._weights = {}
            self._states = []

    def copy(self, sources: Ints, targets: Ints) -> None:
        """Copies keys and values between slots of the KV cache."""
        self.cache.copy(sources, targets)

    def prefill(self, prefill: Prefill) -> list[Any]:
        """Caches the prompts' new tokens. Returns each sequence's recurrent state, if the model has any."""
        tree = prefill.tree
        layout = self._reader.layout(tree, prefill.nodes)
        with recording_output(self.frozen) as frozen_output:
            states = self.cache.prefill(prefill, layout, frozen_output)
        if self._routes and self.expert_table is not None:
            by_slot = np.array(side_by_side(self._routes.take()))
            self.expert_table.add_nodes(tree, prefill.nodes, by_slot[layout.slots[prefill.nodes]])
        self._forget_routes()
        if self.frozen:
            outputs = np.asarray(frozen_output[0])
            for path, cached_count in zip(tree.paths, prefill.cached, strict=True):
                tokens = tree.tokens[path].tolist()
                entry = self.frozen.entry_after(tokens[:cached_count])
                self.frozen.add(entry, tokens[cached_count:], outputs[layout.slots[path[cached_count:]]])
        return states

    def decode(self, rows: Sequence[DecodeRow], uniforms: Floats) -> Drawn:
        """Takes decode steps. `uniforms` is [steps, completions]: the random number from which each token is drawn.

        The host synchronises only once, at the end. So a row that draws an end token goes on to the last step, and the
        host drops what follows that token.

        Completions whose tokens are equal so far may share a row, but only if the scheduler asks for one step at a
        time. Over several steps, each row has one completion, so a row's index is also its completion's.
        """
        batch = self._arrange(rows, self._widths)
        cell_of_completion = mx.array(np.repeat(batch.cell_of_row, [len(row.completions) for row in rows]))
        row_of_cell = mx.array(batch.row_of_cell)
        tokens, positions = _step_inputs(rows, batch)
        steps = []  # The arrays of `Drawn`, for each step.
        details = []
        progress = None  # Of the logits processors.
        experts = []
        frozen_outputs = []
        for step_uniforms in mx.array(uniforms):
            outputs = self._advance(batch, tokens, positions)
            logits = self._head.logits(outputs.hidden)[cell_of_completion]
            step_details = {}
            if self._bind:
                chain = self._bind(logits.shape[1])
                if progress is None:
                    progress = _progress(chain, rows)
                states = chain.advance(progress, tokens[cell_of_completion])
                logits = chain.process(logits.astype(mx.float32), states)
                logits = chain.floored(logits, self._sampling.logprob_temperature)
                progress = mx.stack([mx.ones_like(progress[0]), *states])
                step_details["processor_states"] = progress[1:].T
            drawn, logprobs = draw(logits, step_uniforms, self._sampling)
            details.append(step_details | top_tokens(logits, self._sampling))
            routes = [cell_routes[cell_of_completion] for cell_routes in outputs.routes]
            steps.append([drawn, logprobs, *routes])
            experts += [cell_experts[cell_of_completion] for cell_experts in outputs.experts]
            frozen_outputs += outputs.frozen_output
            del outputs, logits  # So that evaluation can free them.
            tokens = drawn[row_of_cell]  # Used only if there is a next step, when rows and completions match.
            positions = positions + 1
            # The device computes this step while the host builds the next.
            mx.async_eval(steps[-1], details[-1], experts[-1:], frozen_outputs[-1:], self.cache.pages, self._states)
        fields: list[Any] = [np.array(mx.stack(list(field))) for field in zip(*steps, strict=True)]
        stacked = {name: np.array(mx.stack([step[name] for step in details])) for name in details[0]}
        result = replace(Drawn(*fields), details=stacked)
        if experts:
            result = replace(result, experts=np.array(mx.stack(experts)))
        if self.frozen:
            self._keep_frozen_outputs(self.frozen, rows, batch, result.tokens, frozen_outputs)
        return result

    def hidden(self, rows: Sequence[DecodeRow], width: int) -> mx.array:
        """For the checks in `mlx/probe.py`: takes a step in tiles of `width`, and returns each row's hidden state."""
        make_writable(self, rows, steps=1)
        batch = self._arrange(rows, [width])
        tokens, positions = _step_inputs(rows, batch)
        return self._advance(batch, tokens, positions).hidden[mx.array(batch.cell_of_row)]

    def _reset_cache(self, capacity: Capacity, kept_bytes: float = 0) -> None:
        self.pool = PagePool(self.footprint, capacity, kept_bytes)
        self.cache.clear(capacity.pages)

    def _arrange(self, rows: Sequence[DecodeRow], widths: Sequence[int]) -> TiledBatch:
        """Divides the rows into tiles, and puts the recurrent states in the order of the cells."""
        tables = [[page.number for page in row.pages] for row in rows]
        self.cache.reserve(max(max(table) for table in tables))
        tiling = best_tiling(tables, widths)
        tiles, row_of_cell = arrays_of(tiling, tables, COMPILED_PAGES if self.compiled else 1)
        if self.pool.is_recurrent:
            self._arrange_states(rows, row_of_cell)
        _, cell_of_row = np.unique(row_of_cell, return_index=True)
        self._last_cell_of_row = cell_of_row
        offsets = self._rotary_offsets(rows)
        if not any(offsets):
            return TiledBatch(tiles, row_of_cell, cell_of_row, [])
        of_cells = mx.array(np.array(offsets, np.int32)[row_of_cell].reshape(-1, tiling.width))
        return TiledBatch(tiles, row_of_cell, cell_of_row, [of_cells])

    def _rotary_offsets(self, rows: Sequence[DecodeRow]) -> list[int | None]:
        vision = self._reader.vision
        if not vision:
            return []
        for row in rows:
            if row.rotary_offset is None:
                row.rotary_offset = vision.rotary_offset(row.tokens)
        return [row.rotary_offset for row in rows]

    def _arrange_states(self, rows: Sequence[DecodeRow], row_of_cell: Ints) -> None:
        # The states are gathered from those of the new rows, followed by those of the last batch's cells.
        new_states = [row.state for row in rows if row.source is None]
        sources = np.zeros(len(rows), np.int64)
        new_count = 0
        for index, row in enumerate(rows):
            if row.source is None:  # A new row. Otherwise `source` is the row's index in the last batch.
                sources[index] = new_count
                new_count += 1
            else:
                sources[index] = len(new_states) + self._last_cell_of_row[row.source]
        source_of_cell = mx.array(sources[row_of_cell])
        for layer, old in enumerate(self._states):
            if not self.cache.is_recurrent[layer]:
                continue
            if not new_states:
                arrays = old
            elif not old:
                arrays = self.cache.joined_states(new_states, layer)
            else:
                arrays = concatenated([self.cache.joined_states(new_states, layer), old])
            self._states[layer] = [array[source_of_cell] for array in arrays]

    def _advance(self, batch: TiledBatch, tokens: mx.array, positions: mx.array) -> StepOutputs:
        """Builds one step's graph, and takes over its updated pages and states."""
        # Each layer has either pages or a recurrent state.
        stores = [pages or states for pages, states in zip(self.cache.pages, self._states, strict=True)]
        step = self._compiled_for(batch.tiles, stores) if self.compiled else self._step
        stores, outputs = step(stores, tuple(batch.tiles), tokens, positions, batch.rotary_offsets)
        for layer, arrays in enumerate(stores):
            if self.cache.is_recurrent[layer]:
                self._states[layer] = arrays
            else:
                self.cache.pages[layer] = arrays
        return StepOutputs(*outputs)

    def _compiled_for(self, tiles: Tiles, stores: Stores) -> Callable[..., Any]:
        shapes = [array.shape for array in tiles] + [arrays[0].shape for arrays in stores]
        self._traced_shapes.add(tuple(shapes))
        if len(self._traced_shapes) > MOST_TRACES:
            self._reset_compiled_step()
        return partial(self._compiled_step, self._weights)

    def _reset_compiled_step(self) -> None:
        self._traced_shapes: set[Any] = set()
        # MLX keeps traces by the function's identity, so each reset compiles a new `partial`.
        self._compiled_step = mx.compile(partial(self._step_with_weights))

    def _step_with_weights(self, weights: Any, *arguments: Any) -> Any:
        """`_step`, with the weights as arguments. Compiling freezes captured arrays, and an update replaces them."""
        self._model.update(weights)
        try:
            return self._step(*arguments)
        finally:
            self._model.update(self._weights)

    def _step(
        self, stores: Stores, tiles: Sequence[mx.array], tokens: mx.array, positions: mx.array, offsets: list[mx.array]
    ) -> Any:
        """Returns the updated stores, and the fields of `StepOutputs`. It takes and returns only plain containers."""
        layout = StepLayout(Tiles(*tiles), positions, *offsets)
        caches: list[Any] = []
        for arrays, is_recurrent in zip(stores, self.cache.is_recurrent, strict=True):
            caches.append(CellStates(arrays) if is_recurrent else TileCache(layout, arrays))
        with recording_output(self.frozen) as frozen_output:
            hidden = self._reader.body(tokens.reshape(positions.shape), cache=caches).flatten(0, 1)
        choices = self._routes.take() if self._routes else []
        routes = [routes_of(choices)] if choices else []
        experts = [] if self.expert_table is None else [side_by_side(choices)]
        return [cache.stores for cache in caches], (hidden, routes, experts, frozen_output)

    def _keep_frozen_outputs(
        self, frozen: FrozenBlocks, rows: Sequence[DecodeRow], batch: TiledBatch, drawn: Ints, outputs: list[mx.array]
    ) -> None:
        """Adds the frozen blocks' output for each token that these steps have read."""
        by_step_and_cell = np.stack([np.asarray(step) for step in outputs])
        entries = []
        for index, row in enumerate(rows):
            entry = frozen.entry_after(row.tokens[:-1]) if row.source is None else self._frozen_entries[row.source]
            # `drawn[:-1]` is empty after a single step. After several, row `index` has only completion `index`.
            input_tokens = [row.tokens[-1], *drawn[:-1, index].tolist()]
            entries.append(frozen.add(entry, input_tokens, by_step_and_cell[:, batch.cell_of_row[index]]))
        self._frozen_entries = entries

    def _forget_routes(self) -> None:
        """Empties the route log, whose unevaluated choices hold their pass's activations in memory."""
        if self._routes:
            self._routes.take()


def _progress(chain: Chain, rows: Sequence[DecodeRow]) -> mx.array:
    """The logits processors' progress (`backends/processors.py`), with a column for each completion."""
    of_rows = chain.progress([row.tokens for row in rows], [row.processor_states for row in rows])
    return mx.array(np.repeat(of_rows, [len(row.completions) for row in rows], axis=1))


def _step_inputs(rows: Sequence[DecodeRow], batch: TiledBatch) -> tuple[mx.array, mx.array]:
    """Each cell's input token, [cells], and its position, [tiles, width]."""
    tokens = np.array([row.tokens[-1] for row in rows], np.int32)[batch.row_of_cell]
    positions = np.array([row.position for row in rows], np.int32)[batch.row_of_cell]
    return mx.array(tokens), mx.array(positions).reshape(batch.tiles.tables.shape[:2])
