"""A long prefix passes once for all the micro-batches that begin with it, as in AReaL-DTA's depth-first walk.

Its keys, values and recurrent states are cut off from its activations. Each micro-batch adds its gradient to the cut
ends, and the trunk's own backward pass takes the sums on after the last.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlplug.backends.prefix_tree import Tree, passes
from rlplug.backends.torch.kernels.attention import TreeLayout
from rlplug.backends.torch.kernels.recurrence import Forks, Mixer, State, mapped
from rlplug.backends.torch.kernels.scoring import Scoring


class Trunk:
    """The tokens from the end of the trunk before to `end`."""

    def __init__(self, end: int) -> None:
        self.end = end
        self.keys: dict[int, tuple[Tensor, Tensor]] = {}
        self.states: dict[int, State] = {}
        self._cuts: list[tuple[Tensor, Tensor]] = []

    def cut(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self._cuts.append((tensor, leaf := tensor.detach().requires_grad_()))
        return leaf

    def backward(self) -> None:
        if reached := [(tensor, leaf.grad) for tensor, leaf in self._cuts if leaf.grad is not None]:
            tensors, gradients = zip(*reached, strict=True)
            torch.autograd.backward(tensors, gradients)


class AfterTrunks:
    """The layout of a tree whose first nodes are `trunks`. It fills `into` with what later passes will need."""

    def __init__(
        self,
        tree: Tree,
        trunks: Sequence[Trunk],
        device: torch.device,
        dtype: torch.dtype,
        flex: bool,
        into: Trunk | None = None,
    ) -> None:
        self.known = trunks[-1].end if trunks else 0
        self._tree, self._trunks, self._into, self._device = tree, list(trunks), into, device
        self._layout = TreeLayout(tree, device, dtype, np.arange(self.known, len(tree.tokens)), flex)
        self._forks: Forks | None = None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # Activation checkpointing comes here a second time. The micro-batches' gradients add up in float32.
        if self._into and module.layer_idx not in self._into.keys:
            self._into.keys[module.layer_idx] = self._into.cut(key.float()), self._into.cut(value.float())
        if self._trunks:
            earlier = [trunk.keys[module.layer_idx] for trunk in self._trunks]
            key, value = (torch.cat(parts, 1) for parts in zip(*earlier, (key, value), strict=True))
        return self._layout.attend(module, query, key, value, scoring)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        self._forks = self._forks or Forks(passes(self._tree, self.known), self._device)
        start = self._trunks[-1].states[mixer.layer] if self._trunks else None
        output, states = self._forks.mix(mixer, hidden, repeat(start))
        if self._into and mixer.layer not in self._into.states:
            self._into.states[mixer.layer] = mapped(states[-1], self._into.cut)
        return output
