"""The device's part of decoding, and what it keeps from one call to the next."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from rlplug.backends.mlx.arrays import LastSeen, flat
from rlplug.backends.mlx.decoding.pool import KVPool
from rlplug.backends.mlx.decoding.tiles import (
    WIDTHS,
    CellStates,
    Places,
    Shape,
    TileCache,
    Tiles,
    best_cells,
    own_columns,
    rebuilt,
)
from rlplug.backends.mlx.experts import RouteLog, routes_of
from rlplug.backends.mlx.frozen_blocks import FrozenBlocks, Rows, watching
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.sampling import draw
from rlplug.backends.mlx.trees import Stores, TreeReader
from rlplug.backends.prefix_tree import Ints
from rlplug.backends.scheduler import Drawn, Prompt, Row, bucket
from rlplug.interfaces.types import Floats, Sampling

ROOM = {False: 16, True: 64}
"""The cells' KV cache is read whole, and grows by so many tokens, or with static shapes from so many by half."""
WORTH_MOVING = 0.8
"""Finished rows leave their cells empty, until new tiles would cost less than this share."""


class Decoder:
    def __init__(
        self,
        model: Any,
        reader: TreeReader,
        head: Head,
        routes: RouteLog | None,
        budget: float,
        compiled: bool,
        frozen: FrozenBlocks | None = None,
    ) -> None:
        """`budget` is the pool's, in bytes."""
        self._model, self._reader, self._head, self._routes = model, reader, head, routes
        self._budget, self.compiled, self.frozen = budget, compiled, frozen
        self._graphs: dict[Any, Callable[..., Any]] = {}
        self._made_from = LastSeen()
        self.drop()

    def drop(self) -> None:
        self.pool = KVPool(self._reader, self.frozen)

    @contextmanager
    def decoding(self, sampling: Sampling, end_ids: frozenset[int]) -> Iterator[None]:
        weights = list(flat(self._model.parameters()).values())  # An update makes new arrays.
        if self._made_from.differs_from(weights):
            self.drop()
        self._sampling = sampling
        self._end_ids, self._weights = tuple(sorted(end_ids)), self._model.parameters()
        self._tiles: Tiles | None = None
        self._below: dict[int, list[Rows]] = defaultdict(list)
        """The frozen blocks' output for what each unfinished completion has read."""
        if self.frozen:
            self.frozen.follow_weights()
        try:
            yield
        except BaseException:  # The pool may list slots that were never written.
            self.drop()
            raise
        finally:
            self._tiles, self._weights, self._below = None, {}, {}

    def prefill(self, prompts: list[Prompt], owners: Ints, uniforms: Floats, unfinished: list[Prompt]) -> Drawn:
        if self.pool.nbytes > self._budget:
            self.pool.shrink([prompt.tokens for prompt in unfinished])
        logits = self._head.logits(self.pool.prefill([prompt.tokens for prompt in prompts]))
        if self._routes:
            self._routes.take()
        return _read([draw(logits[mx.array(owners)], mx.array(uniforms), self._sampling)], slice(None))

    def advance(self, rows: list[Row], uniforms: Floats) -> Drawn:
        tiles, plan = self._arrange(rows, len(uniforms))
        cells = np.repeat(tiles.cells, [len(row.completions) for row in rows])
        if len(cells) > len(rows):  # Equal completions share a cell for this one step.
            hidden, tiles.stores, below = self._hidden(tiles.shape, tiles.stores, plan)
            drawn = self._drawn(self._sampling, hidden, mx.array(uniforms[0]), mx.array(cells))
            result = _read([drawn], slice(None), tiles.stores, below)
            self._note_below(rows, cells, below)
            return result
        numbers = np.zeros((len(uniforms), plan.shape[1]), np.float32)
        numbers[:, cells] = uniforms
        step, steps, below = self._step_for(tiles.shape), [], []
        for own in mx.array(numbers):
            tiles.stores, plan, drawn, outputs = step(tiles.stores, plan, own)
            mx.async_eval(tiles.stores, plan, drawn, outputs)  # The device computes while the host builds the next.
            steps.append(drawn)
            below += outputs
        result = _read(steps, cells)
        self._note_below(rows, cells, below)
        return result

    def keep(self, finished: list[Row]) -> None:
        assert self._tiles is not None
        if self.frozen:
            for row in finished:  # Steps past a completion's end read nothing new.
                outputs = np.concatenate(self._below.pop(row.completions[0]))[: len(row.ids) - 1]
                self.frozen.add(row.prompt.tokens + row.ids[:-1], outputs)
        if any(self._reader.state_sizes) or self.pool.nbytes >= self._budget:  # A state runs on past a row's end.
            return
        for row in finished:
            self.pool.kept.extend(row.prompt.tokens, row.ids[:-1])
        cells = np.concatenate([np.full(len(row.ids) - 1, self._tiles.cells[row.source]) for row in finished])
        columns = np.concatenate([np.arange(row.prompt.own, row.length) for row in finished])
        for layer, stores in enumerate(self._tiles.stores):
            self.pool.write(layer, [own_columns(store, self._tiles.shape, cells, columns) for store in stores])
        mx.eval(list(self.pool.layers.values()))

    def hidden(self, rows: list[Row], width: int) -> mx.array:
        """Each row reads its token, in tiles of this width."""
        tiles, plan = self._arrange(rows, 1, [width])
        hidden, tiles.stores, _ = self._hidden(tiles.shape, tiles.stores, plan)
        return hidden[mx.array(tiles.cells)]

    def _note_below(self, rows: list[Row], cells: Ints, steps: list[mx.array]) -> None:
        if steps:
            outputs = np.stack([np.asarray(step) for step in steps])
            for index, cell in zip((index for row in rows for index in row.completions), cells, strict=True):
                self._below[index].append(outputs[:, cell].copy())

    def _arrange(self, rows: list[Row], steps: int, widths: Sequence[int] = WIDTHS) -> tuple[Tiles, mx.array]:
        """The plan has each cell's token to read, its trunk's length, its own, and the tokens that it may yet draw."""
        limit, tiles, least = self._sampling.max_new_tokens, self._tiles, ROOM[self.compiled]
        needed = max(row.length + min(steps, limit - len(row.ids)) for row in rows)
        room = bucket(needed, least, fine=True) if self.compiled else needed + -needed % least
        shape, cells = best_cells(rows, room, self.compiled, widths)
        sources = [row.source for row in rows if row.source is not None]
        fits = tiles is not None and len(set(sources)) == len(rows) and needed <= tiles.shape.room
        if tiles and fits and shape.cost >= WORTH_MOVING * tiles.shape.cost:
            tiles.cells = tiles.cells[sources]
        else:
            self._tiles = tiles = rebuilt(rows, shape, cells, self.pool, tiles, self._reader.state_sizes)
        plan = np.zeros((4, tiles.shape.tiles * tiles.shape.width), np.int32)
        for cell, row in zip(tiles.cells, rows, strict=True):
            plan[:, cell] = row.ids[-1], len(row.prompt.trunk.tokens), row.length, limit - len(row.ids)
        return tiles, mx.array(plan)

    def _step_for(self, shape: Shape) -> Callable[..., Any]:
        step = partial(self._step, shape, sampling := self._sampling, self._end_ids)
        if not self.compiled:
            return step

        # Compiling freezes whatever a function captures. With the weights as arguments, an update changes no graph.
        def with_weights(weights: Any, *arguments: Any) -> Any:
            self._model.update(weights)
            try:
                return step(*arguments)
            finally:
                self._model.update(self._weights)

        key = shape, sampling.temperature, sampling.top_k, sampling.top_p, self._end_ids
        return partial(self._graphs.setdefault(key, mx.compile(with_weights)), self._weights)

    def _step(
        self,
        shape: Shape,
        sampling: Sampling,
        end_ids: Sequence[int],
        stores: Stores,
        plan: mx.array,
        uniforms: mx.array,
    ) -> tuple[Stores, mx.array, tuple[mx.array, ...], list[mx.array]]:
        """A cell that has ended reads its last token again, which changes nothing that is used."""
        hidden, stores, below = self._hidden(shape, stores, plan)
        drawn, (tokens, starts, lengths, left) = self._drawn(sampling, hidden, uniforms, slice(None)), plan
        left = mx.maximum(mx.where((drawn[0][:, None] == mx.array([-1, *end_ids])).any(1), 0, left - 1), 0)
        plan = mx.stack([mx.where(left > 0, drawn[0], tokens), starts, lengths + (left > 0), left])
        return stores, plan, drawn, below

    def _hidden(self, shape: Shape, stores: Stores, plan: mx.array) -> tuple[mx.array, Stores, list[mx.array]]:
        """The last is the frozen blocks' output, if that is kept."""
        tokens, starts, lengths, _ = plan.reshape(4, shape.tiles, shape.width)
        places, layers = Places(shape, starts, lengths), zip(stores, self._reader.state_sizes, strict=True)
        caches: list[Any] = [CellStates(own) if size else TileCache(places, own) for own, size in layers]
        with watching(self.frozen) as below:
            hidden = self._reader.body(tokens, cache=caches).flatten(0, 1)
        return hidden, [cache.stores for cache in caches], below

    def _drawn(self, sampling: Sampling, hidden: mx.array, uniforms: mx.array, cells: Any) -> tuple[mx.array, ...]:
        drawn = draw(self._head.logits(hidden)[cells], uniforms, sampling)
        return (*drawn, routes_of(self._routes.take())[cells]) if self._routes else drawn


def _read(steps: list[tuple[mx.array, ...]], columns: Ints | slice, *others: Any) -> Drawn:
    """The host waits here, and where tiles are rebuilt."""
    stacks = [mx.stack(list(parts)) for parts in zip(*steps, strict=True)]
    mx.eval(stacks, others)
    return Drawn(*(np.array(stack)[:, columns] for stack in stacks))
