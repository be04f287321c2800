"""Lays out a decode batch for `decoder.py`, so that a model's own attention can read a paged KV cache.

MLX has no paged attention, so each step gathers pages. To gather few, the rows are divided into *tiles* of equal
*width*. The model takes a tile for one sequence of `width` tokens, whose keys are all the pages of the tile's rows, and
a mask shows each row only its own. A *cell* is one place in a tile. A spare cell repeats its tile's first row.

Either rows that share a prompt go together, so that the prompt is gathered once, or long rows go with short ones, so
that tiles need little padding.

A *row* is one sequence of the batch. Its *table* lists its pages, each of which caches `PAGE_SIZE` tokens.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from rlplug.backends.mlx.decoding.cache import PAGE_SIZE
from rlplug.backends.mlx.recurrence import RecurrentCache
from rlplug.backends.prefix_tree import Ints

WIDTHS = (1, 2, 4, 8)
FUSED_QUERIES = 32
"""The most queries for Metal's fused attention kernel: a tile's width, times the query heads that share a key head."""
CELL_COST = 64
"""A cell's matmuls take as long as gathering and reading so many tokens of the KV cache."""
NEVER = 2**30
"""A position that no row reaches. A page that starts there is masked out."""


@dataclass(frozen=True)
class Tiling:
    """One way to divide the rows into tiles."""

    members: list[list[int]]
    """Each tile's rows."""
    width: int
    pages: list[list[int]]
    """Each tile's page numbers, sorted. A page that its rows share comes once."""

    @staticmethod
    def of(members: list[list[int]], width: int, tables: Sequence[list[int]]) -> "Tiling":
        """`tables` has the page numbers of each row, here and in the functions below."""
        pages = []
        for rows in members:
            pages.append(sorted({page for row in rows for page in tables[row]}))
        return Tiling(members, width, pages)

    @property
    def cost(self) -> float:
        """An estimate of a step's time, in tokens gathered. All tiles are padded to the one with the most pages."""
        tokens = PAGE_SIZE * max(len(pages) for pages in self.pages)
        cost_of_token = 1 + self.width / 16  # 1 to gather it, and 1/16 for each cell's attention score.
        return len(self.members) * (tokens * cost_of_token + self.width * CELL_COST)


class Tiles(NamedTuple):
    """A `Tiling` as the arrays that a decode step takes."""

    gathered: mx.array
    """[tiles, gathered pages]: the page numbers of each tile."""
    starts: mx.array
    """[tiles, width, gathered pages]: the position at which each page starts in a cell's row, or `NEVER`."""
    tables: mx.array
    """[tiles, width, pages of a row]: each cell's page table."""


def widths_for(group: int, on_metal: bool) -> list[int]:
    """The widths worth trying, where `group` query heads share a key head."""
    if not on_metal:
        return list(WIDTHS)
    return [width for width in WIDTHS if width == 1 or width * group <= FUSED_QUERIES]


def best_tiling(tables: Sequence[list[int]], widths: Sequence[int]) -> Tiling:
    """Tries both ways of grouping rows at each width, and returns the cheapest."""
    prefix_groups = _by_shared_prefix(tables)
    longest_first = sorted(range(len(tables)), key=lambda row: -len(tables[row]))
    candidates = []
    for width in widths:
        members = []
        for rows in prefix_groups:
            members += [rows[start : start + width] for start in range(0, len(rows), width)]
        candidates.append(Tiling.of(members, width, tables))
        if width > 1:
            candidates.append(Tiling.of(_balanced(longest_first, width), width, tables))
    return min(candidates, key=lambda tiling: tiling.cost)


def _by_shared_prefix(tables: Sequence[list[int]]) -> list[list[int]]:
    """Groups the rows that share the first quarter of their pages."""
    groups: list[list[int]] = []
    for row in sorted(range(len(tables)), key=tables.__getitem__):
        quarter = len(tables[row]) // 4 + 1
        if groups and tables[groups[-1][0]][:quarter] == tables[row][:quarter]:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def _balanced(longest_first: list[int], width: int) -> list[list[int]]:
    """Deals the rows out to the tiles, forwards and backwards in turn, so that the tiles have similar lengths."""
    tile_count = math.ceil(len(longest_first) / width)
    members: list[list[int]] = [[] for _ in range(tile_count)]
    for index, row in enumerate(longest_first):
        sweep, tile = divmod(index, tile_count)
        if sweep % 2 == 1:
            tile = tile_count - 1 - tile
        members[tile].append(row)
    return members


def arrays_of(tiling: Tiling, tables: Sequence[list[int]], multiple: int) -> tuple[Tiles, Ints]:
    """The tiling's arrays, and the row in each cell. Their numbers of pages are rounded up to a `multiple`."""

    def padded_length(lists: Sequence[list[int]]) -> int:
        longest = max(len(pages) for pages in lists)
        return math.ceil(longest / multiple) * multiple

    tile_count = len(tiling.members)
    gathered_count = padded_length(tiling.pages)
    cell_rows = np.zeros((tile_count, tiling.width), np.int64)
    gathered = np.zeros((tile_count, gathered_count), np.int32)
    starts = np.full((tile_count, tiling.width, gathered_count), NEVER, np.int32)
    cell_tables = np.zeros((tile_count, tiling.width, padded_length(tables)), np.int32)
    for tile, (rows, pages) in enumerate(zip(tiling.members, tiling.pages, strict=True)):
        gathered[tile, : len(pages)] = pages
        for cell in range(tiling.width):
            row = rows[cell] if cell < len(rows) else rows[0]
            table = tables[row]
            cell_rows[tile, cell] = row
            starts[tile, cell, np.searchsorted(pages, table)] = PAGE_SIZE * np.arange(len(table))
            cell_tables[tile, cell, : len(table)] = table
    return Tiles(mx.array(gathered), mx.array(starts), mx.array(cell_tables)), cell_rows.ravel()


class StepLayout:
    """Where each cell writes in one decode step, and what it sees. All attention layers share it."""

    def __init__(self, tiles: Tiles, positions: mx.array, rotary_offsets: mx.array | None = None) -> None:
        """`positions` is [tiles, width]. So are `rotary_offsets`, which images add to the rotary positions."""
        self.tiles = tiles
        self.positions = positions
        self.rotary_positions = positions if rotary_offsets is None else positions + rotary_offsets
        pages = mx.take_along_axis(tiles.tables, positions[..., None] // PAGE_SIZE, 2)[..., 0]
        self.new_slots = pages, positions % PAGE_SIZE
        """The page and the offset in it, each [tiles, width], at which each cell caches its token."""
        self._masks: dict[int | None, mx.array] = {}

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        """[tiles, 1, width, gathered tokens]."""
        if window_size not in self._masks:
            key_positions = (self.tiles.starts[..., None] + mx.arange(PAGE_SIZE)).flatten(2, 3)
            distances = self.positions[..., None] - key_positions
            seen = distances >= 0
            if window_size is not None:
                seen = seen & (distances < window_size)
            self._masks[window_size] = seen[:, None]
        return self._masks[window_size]


class TileCache:
    """The cache object that an attention layer gets in a decode step. `mlx/attention.py` describes the interface."""

    def __init__(self, layout: StepLayout, stores: list[mx.array]) -> None:
        """`stores` has the layer's pages of keys and of values."""
        self._layout = layout
        self.stores = stores
        self.offset = layout.rotary_positions
        self.make_mask = layout.make_mask

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        """Takes [tiles, heads, width, size], and returns [tiles, heads, gathered tokens, size]."""
        for pages, cells in zip(self.stores, new, strict=True):
            pages[self._layout.new_slots] = cells.swapaxes(1, 2)
        return [pages[self._layout.tiles.gathered].flatten(1, 2).swapaxes(1, 2) for pages in self.stores]


class CellStates(RecurrentCache):
    """The cache object that a recurrent layer gets in a decode step. There, each cell is a sequence of its own."""

    def __init__(self, stores: list[mx.array]) -> None:
        self.stores = stores

    def run(self, layer: Callable[[mx.array, Any], mx.array], x: mx.array) -> mx.array:
        cache = ArraysCache(len(self.stores))
        cache.cache = list(self.stores)
        output = layer(x.flatten(0, 1)[:, None], cache)
        self.stores = list(cache.cache)
        return output.reshape(*x.shape[:2], -1)
