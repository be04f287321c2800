"""The decode batch's memory: preallocated KV slots, and the few integers that say what each row is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlplug.backends.scheduler import Row, Trunk
from rlplug.backends.torch.decoding.pool import KVPool
from rlplug.backends.torch.kernels.recurrence import State, joined, mapped, tensors_of
from rlplug.backends.torch.transfers import upload


@dataclass(frozen=True)
class Capacity:
    rows: int
    room: int
    """For each row's tokens after its trunk."""
    trunks: int
    trunk_length: int

    def holds(self, other: "Capacity") -> bool:
        return all(mine >= theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))


class Slots:
    """No tensor is ever replaced, so that a graph which has captured one stays valid."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.shared: dict[int, Tensor] = {}
        """Each layer's keys and values of the trunks, [2, kv heads, trunks, tokens, size]."""
        self.own: dict[int, Tensor] = {}
        """And of the rows, [2, rows, kv heads, tokens, size]."""
        self.states: dict[int, State] = {}
        """Of each recurrent layer, for each row."""
        self.plan = torch.zeros((5, capacity.rows), dtype=torch.int64, device=device)
        """Each row's token to read, its trunk's length, its own length, the tokens that it may yet draw, its cell."""
        self.cell_rows = torch.zeros(capacity.trunks * capacity.rows, dtype=torch.int64, device=device)
        """The row in each cell of a [trunks, width] grid. Unused ones have the first, and are never read."""
        self.uniforms = torch.zeros(capacity.rows, device=device)
        self._trunks: dict[Trunk, int] = {}

    def arrange(self, rows: Sequence[Row], pool: KVPool, before: "Slots | None", frees: bool = False) -> None:
        """Brings each row's keys, values and states to its place. `frees` gives up `before` a layer at a time."""
        if before is not self:
            self._trunks = {}
        sources = {place: row.source for place, row in enumerate(rows) if row.source is not None}
        if moved := {place: source for place, source in sources.items() if before is not self or source != place}:
            assert before is not None
            self._move(moved, max(rows[place].length for place in moved), pool, before, frees and before is not self)
        if new := {place: row for place, row in enumerate(rows) if row.source is None}:
            self._start(new, pool)
        self._load_trunks(list(dict.fromkeys(row.prompt.trunk for row in rows)), pool)

    def write_plan(self, rows: Sequence[Row], width: int, max_new_tokens: int) -> None:
        """The rows beyond these are padding, which has nothing left to draw."""
        plan, cell_rows = np.zeros(self.plan.shape, np.int64), np.zeros(self.capacity.trunks * width, np.int64)
        taken = dict.fromkeys(self._trunks, 0)
        for place, row in enumerate(rows):
            trunk = row.prompt.trunk
            cell, taken[trunk] = self._trunks[trunk] * width + taken[trunk], taken[trunk] + 1
            plan[:, place] = row.ids[-1], len(trunk.tokens), row.length, max_new_tokens - len(row.ids), cell
            cell_rows[cell] = place
        self.plan.copy_(upload(plan, self.device))
        self.cell_rows[: len(cell_rows)].copy_(upload(cell_rows, self.device))

    def keep(self, finished: Sequence[Row], pool: KVPool) -> None:
        """Copies what these rows have read of their completions to the pool."""
        slots = np.concatenate([pool.kept.extend(row.prompt.tokens, row.ids[:-1]) for row in finished])
        rows = np.concatenate([np.full(len(row.ids) - 1, row.source) for row in finished])
        columns = np.concatenate([np.arange(row.prompt.own, row.length) for row in finished])
        targets, *sources = upload(np.stack([slots, rows, columns]), self.device)
        for layer, own in self.own.items():
            pool.write(layer, targets, own.transpose(1, 2)[:, :, sources[0], sources[1]])

    @property
    def nbytes(self) -> int:
        states = (tensor for state in self.states.values() for tensor in tensors_of(state))
        return sum(tensor.nbytes for tensor in (*self.shared.values(), *self.own.values(), *states))

    def _move(self, sources: dict[int, int], length: int, pool: KVPool, before: "Slots", frees: bool) -> None:
        places, origins = upload(np.array([list(sources), list(sources.values())]), self.device)
        if frees:
            before.shared.clear()
        for layer in pool.layers:
            old = before.own.pop(layer) if frees else before.own[layer]
            self._own(layer, pool)[:, :, :, :length].index_copy_(
                1, places, old[:, :, :, :length].index_select(1, origins)
            )
        for layer, state in before.states.items():
            self._set_states(layer, places, mapped(state, lambda tensor: tensor.index_select(0, origins)))

    def _start(self, rows: dict[int, Row], pool: KVPool) -> None:
        places, prompts = upload(np.array(list(rows)), self.device), [row.prompt for row in rows.values()]
        length, starts = max(prompt.own for prompt in prompts), [len(prompt.trunk.tokens) for prompt in prompts]
        slots = pool.padded_slots([prompt.tokens for prompt in prompts], length, starts) if length else None
        for layer, held in pool.layers.items():
            own = self._own(layer, pool)
            if slots is not None:
                own[:, :, :, :length].index_copy_(1, places, held[:, :, slots].transpose(1, 2))
        states = [pool.states(prompt.tokens) for prompt in prompts]
        for layer in states[0]:
            self._set_states(layer, places, joined([each[layer] for each in states]))

    def _load_trunks(self, trunks: list[Trunk], pool: KVPool) -> None:
        self._trunks = {trunk: self._trunks[trunk] for trunk in trunks if trunk in self._trunks}
        if not (new := [trunk for trunk in trunks if trunk not in self._trunks]):
            return
        free = sorted({*range(self.capacity.trunks)} - {*self._trunks.values()})[: len(new)]
        self._trunks |= dict(zip(new, free, strict=True))
        places = upload(np.array(free), self.device)
        slots = pool.padded_slots([trunk.tokens for trunk in new], self.capacity.trunk_length)
        for layer, held in pool.layers.items():
            if layer not in self.shared:
                shape = *held.shape[:2], self.capacity.trunks, self.capacity.trunk_length, held.shape[3]
                self.shared[layer] = held.new_zeros(shape)
            self.shared[layer].index_copy_(2, places, held[:, :, slots])

    def _own(self, layer: int, pool: KVPool) -> Tensor:
        """Zeros, since a masked NaN would still spoil the sum."""
        if layer not in self.own:
            _, heads, _, size = (held := pool.layers[layer]).shape
            self.own[layer] = held.new_zeros((2, self.capacity.rows, heads, self.capacity.room, size))
        return self.own[layer]

    def _set_states(self, layer: int, places: Tensor, state: State) -> None:
        if layer not in self.states:
            self.states[layer] = mapped(state, lambda x: x.new_zeros((self.capacity.rows, *x.shape[1:])))
        for held, new in zip(tensors_of(self.states[layer]), tensors_of(state), strict=True):
            held.index_copy_(0, places, new.to(held.dtype))
