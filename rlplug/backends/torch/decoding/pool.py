"""Prefill. The keys and values of all that the model reads go to a pool, and no later prompt reads them again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlplug.backends.prefix_tree import Ints, Kept, Pass, Reading
from rlplug.backends.torch.kernels.attention import TreeLayout, hidden_states
from rlplug.backends.torch.kernels.recurrence import Forks, Mixer, State, tensors_of
from rlplug.backends.torch.kernels.scoring import Scoring
from rlplug.backends.torch.transfers import upload


class KVPool:
    def __init__(self, model: Any, dtype: torch.dtype, recurrent: bool, flex: bool = False) -> None:
        self.model, self.dtype, self.flex = model, dtype, flex
        self.kept = Kept(recurrent)
        self.layers: dict[int, Tensor] = {}
        """Keys and values, [2, kv heads, slots, size]."""
        self.windows: dict[int, int | None] = {}

    def prefill(self, prompts: Sequence[list[int]]) -> Tensor:
        """Returns each prompt's last hidden state."""
        order, last, device = [], [], self.model.device
        for reading in self.kept.readings(prompts):
            tree, layout = reading.tree, _Prefill(self, reading, [prompts[index] for index in reading.prompts])
            hidden = hidden_states(self.model, tree.tokens[reading.nodes], tree.positions[reading.nodes], layout)
            last.append(hidden[upload(np.searchsorted(reading.nodes, [path[-1] for path in tree.paths]), device)])
            order += reading.prompts
        return torch.cat(last)[upload(np.argsort(order), device)]

    def states(self, prompt: list[int]) -> dict[int, State]:
        """Of each recurrent layer, after a prompt that has been prefilled."""
        return dict(self.kept.states.get(tuple(prompt), {}))

    def padded_slots(self, prefixes: Sequence[list[int]], width: int, starts: Sequence[int] | None = None) -> Tensor:
        """[prefixes, width], each from its start on."""
        slots = np.zeros((len(prefixes), width), np.int64)
        for row, prefix, start in zip(slots, prefixes, starts or [0] * len(prefixes), strict=True):
            row[: len(prefix) - start] = self.kept.slots(prefix)[start:]
        return upload(slots, self.model.device)

    def write(self, layer: int, slots: Tensor, values: Tensor) -> None:
        held = self.layers.get(layer, values[:, :, :0])
        if held.shape[2] < self.kept.size:
            shape = *values.shape[:2], max(self.kept.size, held.shape[2] * 3 // 2), values.shape[3]
            self.layers[layer] = values.new_empty(shape, dtype=self.dtype)
            self.layers[layer][:, :, : held.shape[2]] = held
        self.layers[layer].index_copy_(2, slots, values.to(self.dtype))

    def shrink(self, prompts: Sequence[list[int]]) -> None:
        if (used := self.kept.shrink(prompts)) is not None:
            slots = upload(used, self.model.device)
            for layer, held in self.layers.items():
                self.layers[layer] = held.index_select(2, slots)

    @property
    def nbytes(self) -> int:
        per_slot = sum(2 * held.shape[1] * held.shape[3] * held.itemsize for held in self.layers.values())
        states: dict[int, State] = next(iter(self.kept.states.values()), {})
        per_prompt = sum(tensor.nbytes for state in states.values() for tensor in tensors_of(state))
        return per_slot * self.kept.size + per_prompt * len(self.kept.states)


class _Prefill:
    """The layout of one pass: new tokens, which also see the pool's."""

    def __init__(self, pool: KVPool, reading: Reading, prompts: list[list[int]]) -> None:
        device = pool.model.device
        self._pool, self._reading, self._prompts = pool, reading, prompts
        self._tree = TreeLayout(reading.tree, device, pool.dtype, reading.nodes, pool.flex)
        self._all, self._new = upload(reading.slots, device), upload(reading.slots[reading.nodes], device)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._pool.windows[module.layer_idx] = scoring.window
        self._pool.write(module.layer_idx, self._new, torch.stack([key, value]))
        key, value = self._pool.layers[module.layer_idx].index_select(2, self._all)
        return self._tree.attend(module, query, key, value, scoring)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Each prompt passes unpadded, which asks nothing of the layer but its final state."""
        reading, kept = self._reading, self._pool.kept.states
        rows: list[Ints] = [path[known:] for path, known in zip(reading.tree.paths, reading.known, strict=True)]
        starts = [
            kept[tuple(prompt[:known])][mixer.layer] if known else None
            for prompt, known in zip(self._prompts, reading.known, strict=True)
        ]
        forks = Forks([Pass(None, row[None]) for row in rows], hidden.device)
        output, states = forks.mix(mixer, hidden, starts)
        for prompt, state in zip(self._prompts, states, strict=True):
            kept.setdefault(tuple(prompt), {})[mixer.layer] = state
        return output
