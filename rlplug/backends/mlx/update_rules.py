"""Optimisers of `mlx.optimizers`: the built-in ones, held to torch's formulas, and how any of them is stepped."""

from typing import Any

import mlx.core as mx
from mlx import optimizers

from rlplug.backends.mlx.arrays import Arrays
from rlplug.interfaces.component import blame
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.update_rules import UpdateRule


class SGD(optimizers.SGD):
    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        if self.momentum:  # MLX would keep a velocity that it never reads.
            super().init_single(parameter, state)


class Muon(optimizers.Muon):
    """MLX's adds the weight decay to the gradient, and scales its step by sqrt(max(1, rows / columns))."""

    def __init__(self, lr: float, momentum: float, weight_decay: float, nesterov: bool, ns_steps: int) -> None:
        super().__init__(lr, momentum, 0.0, nesterov, ns_steps)
        self._decoupled_decay = weight_decay

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]) -> mx.array:
        step = super().apply_single(gradient, mx.zeros_like(parameter), state)
        # With MLX's own factor, this makes 0.2 * sqrt(max(rows, columns)).
        factor = 0.2 * parameter.shape[1] ** 0.5
        return parameter * (1 - self.learning_rate * self._decoupled_decay) + factor * step


class RuleOptimizer:
    """The optimiser that a rule builds."""

    def __init__(self, rule: UpdateRule, settings: AdamW) -> None:
        self._rule = rule
        with blame(rule):
            self._optimizer = rule.on_mlx(settings)
            self._lr_ratio = float(self._optimizer.learning_rate) / settings.lr if settings.lr else 1.0

    def step(self, lr: float, weights: Arrays, gradients: Arrays) -> Arrays:
        """The new weights."""
        # One flat tree lets weights freeze and thaw between steps. MLX would read a dot in a name as nesting.
        keys = {name: name.replace(".", "/") for name in weights}
        weights, gradients = ({key: arrays[name] for name, key in keys.items()} for arrays in (weights, gradients))
        with blame(self._rule):
            self._optimizer.init(weights)  # It adds state only where there is none.
            self._optimizer.learning_rate = lr * self._lr_ratio
            updated = self._optimizer.apply_gradients(gradients, weights)
        return {name: updated[key] for name, key in keys.items()}

    def state(self) -> dict[str, Any]:
        return self._optimizer.state

    def load_state(self, state: dict[str, Any]) -> None:
        self._optimizer.state = state
