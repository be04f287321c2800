"""The recurrent layers of a hybrid model, such as linear attention or a short convolution, on a prefix tree.

Each runs its own forward pass, with transformers' cache to hold its state. A branch starts from a copy of that state.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from rlplug.backends.prefix_tree import Pass
from rlplug.backends.torch.transfers import upload

State: TypeAlias = Any
"""One layer of transformers' cache, with a row for each sequence."""


@dataclass(frozen=True)
class Mixer:
    layer: int
    forward: Callable[..., Tensor]
    empty: DynamicCache

    def __call__(self, rows: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Reads [rows, tokens, width]. It uses `state` up, and returns the state after the last token."""
        cache = copy.copy(self.empty)
        cache.layers = list(cache.layers)
        cache.layers[self.layer] = copy.deepcopy(cache.layers[self.layer]) if state is None else state
        return self.forward(rows, cache), cache.layers[self.layer]


class _Differentiable(DynamicCache):
    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # transformers overwrites the old state, which the backward pass still needs.
            self.layers[layer_idx] = joined([self.layers[layer_idx]])
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)


def follow_layouts(decoder: Any) -> list[Mixer]:
    """Makes each recurrent layer hand its work to the layout that the model is called with, if there is one."""
    mixers: list[Mixer] = []
    for block in (module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)):
        recurrent: list[Any] = list(filter(_is_recurrent, block.children()))
        for module in recurrent:
            empty = mixers[0].empty if mixers else _Differentiable(config=decoder.config)
            mixers.append(mixer := Mixer(module.layer_idx, module.forward, empty))
            module.forward = partial(_mix, module, mixer)
            block.forward = partial(_lending_layout, module, block.forward)
    return mixers


def _is_recurrent(module: Any) -> bool:
    """All known ones begin with a short convolution. The probe catches any other."""
    return hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())


def _lending_layout(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Not every block passes its keywords on to its recurrent layer."""
    vars(module)["layout"] = kwargs.get("rlplug_layout")
    try:
        return forward(*args, **kwargs)
    finally:
        del vars(module)["layout"]


def _mix(module: nn.Module, mixer: Mixer, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (layout := vars(module).get("layout")) is None:
        return mixer.forward(hidden_states, *args, **kwargs)
    output: Tensor = layout.mix(mixer, hidden_states[0])
    return output[None]


class Forks:
    def __init__(self, passes: Sequence[Pass], device: torch.device) -> None:
        nodes = np.concatenate([each.rows.ravel() for each in passes])
        _, first_uses, places = np.unique(nodes, return_index=True, return_inverse=True)
        self._passes, self._nodes, self._first_uses = passes, upload(places, device), upload(first_uses, device)

    def mix(
        self, mixer: Mixer, hidden: Tensor, starts: Iterable[State | None] = repeat(None)
    ) -> tuple[Tensor, list[State]]:
        """The output for each of their nodes, and each pass's final state. One without a parent takes its start."""
        inputs = hidden.index_select(0, self._nodes).split([each.rows.size for each in self._passes])
        outputs, states = [], list[State]()
        for each, rows, start in zip(self._passes, inputs, starts, strict=False):
            start = start if each.parent is None else states[each.parent]
            start = None if start is None else _repeated(start, len(each.rows))
            output, state = mixer(rows.view(*each.rows.shape, -1), start)
            outputs.append(output.flatten(0, 1))
            states.append(state)
        return torch.cat(outputs).index_select(0, self._first_uses), states


def _repeated(state: State, rows: int) -> State:
    return mapped(state, lambda tensor: tensor.repeat(rows, *[1] * (tensor.ndim - 1)))


def mapped(state: State, function: Callable[[Tensor], Tensor]) -> State:
    return _combined([state], lambda tensors: function(tensors[0]))


def tensors_of(state: State) -> list[Tensor]:
    """Those with a row for each sequence, always in the same order."""
    values = (x for value in vars(state).values() for x in (value.values() if isinstance(value, dict) else [value]))
    return [value for value in values if isinstance(value, Tensor) and value.ndim]


def joined(states: Sequence[State]) -> State:
    """A copy that has the rows of them all."""
    return _combined(states, torch.cat)


def _combined(states: Sequence[State], combine: Callable[[list[Tensor]], Tensor]) -> State:
    def visit(values: list[Any]) -> Any:
        if isinstance(first := values[0], dict):
            return {key: visit([value[key] for value in values]) for key in first}
        if isinstance(first, Tensor):
            return combine(values) if first.ndim else first.clone()  # A scalar is a count of tokens, and goes unused.
        return first

    result = copy.copy(states[0])
    vars(result).update(visit([vars(state) for state in states]))
    return result
