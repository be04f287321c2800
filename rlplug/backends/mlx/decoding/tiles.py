"""The decode batch. Rows that share a trunk form a *tile*, which the model takes for one sequence of several tokens.

A tile's KV cache has the trunk once, and then each cell's own columns. A mask keeps the cells apart. So the sharing
needs nothing of an architecture but its own attention.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from rlplug.backends.mlx.decoding.pool import KVPool
from rlplug.backends.mlx.recurrence import State
from rlplug.backends.mlx.trees import Stores
from rlplug.backends.prefix_tree import Ints
from rlplug.backends.scheduler import Row, bucket

WIDTHS = (1, 2, 4, 8, 16)
CELL_COST = 128
"""Of a cell's matmuls, in the columns of KV cache that take as long to read."""


@dataclass(frozen=True)
class Shape:
    tiles: int
    width: int
    """The cells of a tile."""
    trunk: int
    room: int
    """Each cell's own columns."""

    @property
    def cost(self) -> float:
        """A wide tile reads its trunk once for many cells, and computes more scores that are masked."""
        columns = self.trunk + self.width * self.room
        return self.tiles * (columns * (1 + self.width / 16) + self.width * CELL_COST)


@dataclass
class Tiles:
    shape: Shape
    cells: Ints
    """Of each row."""
    stores: Stores
    """Keys and values [tiles, heads, columns, size], or a recurrent layer's state for each cell."""


def best_cells(rows: Sequence[Row], room: int, static: bool, widths: Sequence[int] = WIDTHS) -> tuple[Shape, Ints]:
    sharing = defaultdict(list)
    for place, row in enumerate(rows):
        sharing[row.prompt.trunk].append(place)
    longest = max(len(trunk.tokens) for trunk in sharing)

    def shape_of(width: int) -> Shape:
        tiles = sum(-(-len(places) // width) for places in sharing.values())
        return (
            Shape(bucket(tiles, 1, True), width, bucket(longest, 32, True), room)
            if static
            else Shape(tiles, width, longest, room)
        )

    shape, cells, first = min(map(shape_of, widths), key=lambda shape: shape.cost), np.empty(len(rows), np.int64), 0
    for places in sharing.values():
        cells[places] = first + np.arange(len(places))
        first += len(places) + -len(places) % shape.width
    return shape, cells


def rebuilt(
    rows: Sequence[Row], shape: Shape, cells: Ints, pool: KVPool, before: Tiles | None, sizes: list[int]
) -> Tiles:
    """Trunks and new rows come from the pool, and the others from `before`, which is used up a layer at a time."""
    count = shape.tiles * shape.width
    trunk_slots, own_slots = np.zeros((shape.tiles, shape.trunk), np.int64), np.zeros((count, shape.room), np.int64)
    sources, new = np.zeros(count, np.int64), {}
    for cell, row in zip(cells.tolist(), rows, strict=True):
        length = len(row.prompt.trunk.tokens)
        if cell % shape.width == 0:
            trunk_slots[cell // shape.width, :length] = pool.kept.slots(row.prompt.trunk.tokens)
        if row.source is None:
            own_slots[cell, : row.prompt.own], new[cell] = (
                pool.kept.slots(row.prompt.tokens)[length:],
                row.prompt.tokens,
            )
        elif before:
            sources[cell] = before.cells[row.source]
    old = before if len(new) < len(rows) else None
    is_new, stores = mx.array(np.isin(np.arange(count), list(new))), []
    for layer, size in enumerate(sizes):
        if size:
            rank = mx.array(np.maximum(np.cumsum(np.array(is_new)) - 1, 0))
            fresh = [x[rank] for x in pool.states([new[cell] for cell in sorted(new)], layer)]
            moved = [x[mx.array(sources)] for x in old.stores[layer]] if old else []
        else:
            fresh = [held[mx.array(own_slots)] for held in pool.layers[layer]] if new else []
            moved = (
                [own_columns(x, old.shape, sources[:, None], np.arange(shape.room)) for x in old.stores[layer]]
                if old
                else []
            )
        parts = (
            [_either(is_new, *pair) for pair in zip(fresh, moved, strict=True)] if fresh and moved else fresh or moved
        )
        if not size:
            joined = zip(pool.layers[layer], parts, strict=True)
            parts = [_tiled(held[mx.array(trunk_slots)], own) for held, own in joined]
        if before:
            before.stores[layer] = []
        mx.eval(parts)
        stores.append(parts)
    return Tiles(shape, cells, stores)


def own_columns(store: mx.array, shape: Shape, cells: Ints, columns: Ints) -> mx.array:
    """[..., heads, size] at these cells and columns of theirs. One past the room gives the last again."""
    tiles, places = np.divmod(cells, shape.width)
    return store[mx.array(tiles), :, mx.array(shape.trunk + places * shape.room + np.minimum(columns, shape.room - 1))]


def _either(is_first: mx.array, first: mx.array, second: mx.array) -> mx.array:
    return mx.where(is_first.reshape(-1, *[1] * (first.ndim - 1)), first, second)


def _tiled(trunks: mx.array, own: mx.array) -> mx.array:
    parts = [trunks, own.reshape(len(trunks), -1, *own.shape[2:])]
    return mx.concatenate([part.swapaxes(1, 2) for part in parts], 2)


class Places:
    """Where each cell reads its token in one step, from its trunk's length and its own, both [tiles, width]."""

    def __init__(self, shape: Shape, starts: mx.array, lengths: mx.array) -> None:
        self._shape, self._starts, self._lengths = shape, starts, lengths
        self.offset = starts + lengths
        self.tiles = mx.arange(shape.tiles)[:, None]
        self._firsts = shape.trunk + shape.room * mx.arange(shape.width)
        self.columns = self._firsts + lengths
        self._masks: dict[int | None, mx.array] = {}

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        if window_size not in self._masks:
            columns = mx.arange(self._shape.trunk + self._shape.width * self._shape.room)
            own = mx.where(columns >= self._firsts[:, None], self.columns[..., None] - columns, -1)
            distances = mx.where(columns < self._starts[..., None], self.offset[..., None] - columns, own)
            seen = distances >= 0 if window_size is None else (distances >= 0) & (distances < window_size)
            self._masks[window_size] = seen[:, None]
        return self._masks[window_size]


class TileCache:
    def __init__(self, places: Places, stores: list[mx.array]) -> None:
        self._places, self.stores = places, stores
        self.offset, self.make_mask = places.offset, places.make_mask

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        for store, cells in zip(self.stores, new, strict=True):
            store[self._places.tiles, :, self._places.columns] = cells.swapaxes(1, 2)
        return self.stores


class CellStates(State):
    """To a recurrent layer, each cell is a sequence of its own."""

    def __init__(self, stores: list[mx.array]) -> None:
        self.stores = stores

    def run(self, layer: Callable[[mx.array, Any], mx.array], x: mx.array) -> mx.array:
        cache = ArraysCache(len(self.stores))
        cache.cache = list(self.stores)
        output = layer(x.flatten(0, 1)[:, None], cache)
        self.stores = list(cache.cache)
        return output.reshape(*x.shape[:2], -1)
