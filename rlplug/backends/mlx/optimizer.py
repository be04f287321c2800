"""The `Optimizer` of the MLX back end: accumulates gradients, takes the step, and saves and loads its state.

AdamW moves the weights, except those that the user's *update rule*, such as Muon, takes (`update_rules.py`).

A *trunk* is a long prefix that several micro-batches share (`trunks.py`). The *working copy* is the weights rounded to
the precision that the model computes in (`rounding.py`). *Scalars* are an objective's loss and metrics, by name.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map, tree_unflatten

from rlplug.backends import optimizer_state
from rlplug.backends.hf.model_files import check_shapes
from rlplug.backends.loss_scale import LossScale
from rlplug.backends.mlx.arrays import Arrays, MLXNamespace, flat, read_saved
from rlplug.backends.mlx.gradients import tracing
from rlplug.backends.mlx.networks import Transformer
from rlplug.backends.mlx.trunks import TrainedTrunks, Trunks
from rlplug.backends.mlx.update_rules import RuleOptimizer
from rlplug.backends.projection import projected_parts
from rlplug.backends.update_rules import rule_of, taken_by
from rlplug.backends.weight_edits import refusing_frozen_edits
from rlplug.interfaces.interrupts import polling
from rlplug.interfaces.networks import AdamW, Network, Objective, Optimizer
from rlplug.interfaces.types import Floats, Turn


# Compiling freezes whatever a function captures, so all that varies is an argument.
@partial(mx.compile, shapeless=True)
def adamw(weight: mx.array, gradient: mx.array, m: mx.array, v: mx.array, *scalars: mx.array) -> list[mx.array]:
    """The new weight and moments by torch's formula, so that one config means one update on both back ends."""
    gradient_scale, one_minus_beta1, one_minus_beta2, eps, decay_factor, step_size, v_correction = scalars
    gradient = gradient * gradient_scale
    m = m + one_minus_beta1 * (gradient - m)
    v = v + one_minus_beta2 * (gradient * gradient - v)
    return [weight * decay_factor - step_size * m / (mx.sqrt(v) / v_correction + eps), m, v]


class MLXOptimizer(Optimizer):
    def __init__(self, network: Network, settings: AdamW, loss_scale: LossScale) -> None:
        self.loss_scale = loss_scale
        self._network = network
        self._module = network.module
        self._settings = settings
        self._gradients: Arrays = {}
        """The accumulated gradient of each weight, in float32, still multiplied by the loss scale."""
        self._moments: Arrays = {}
        """AdamW's first and second moments, as "NAME.m" and "NAME.v"."""
        self._steps = 0
        self._rule = rule_of(settings, flat(self._module.trainable_parameters()))
        self._rule_optimizer = RuleOptimizer(self._rule, settings) if self._rule else None

    def accumulate(self, turns: Sequence[Turn], objective: Objective) -> dict[str, float]:
        if isinstance(self._network, Transformer):
            self._network.meet_images_of([turns])  # Here, since its probe must not run within the gradient's trace.
        scalars, _ = self._differentiate(
            lambda _: objective(self._network.forward(turns)), self.loss_scale.factor, inputs=[]
        )
        return scalars

    def accumulate_all(
        self, batches: Sequence[Sequence[Turn]], objective: Callable[[Sequence[Turn]], Objective]
    ) -> tuple[Counter[str], float]:
        """Adds all micro-batches' gradients, and computes each trunk once. Returns summed scalars and the norm."""
        network = self._network
        if not isinstance(network, Transformer):  # A plugin's own network has no trunks.
            return super().accumulate_all(batches, objective)
        network.meet_images_of(batches)
        network.options.drop_kv_caches()
        sums: Counter[str] = Counter()
        stack = TrainedTrunks(network.model, self._differentiate)
        for turns, walk in zip(polling(batches), network.walks(batches), strict=True):
            for end in walk.new:
                stack.push(network.with_trunk(turns[0].prompt_ids[:end], stack.trunks))
            scalars_of = partial(_scalars, objective(turns), network, turns)
            sums.update(stack.train(scalars_of, self.loss_scale.factor))
            while len(stack.trunks.tokens) > walk.stay:
                stack.pop(network.read_trunk)
        return sums, self.gradient_norm()

    def _differentiate(
        self, function: Callable[[Any], Arrays], factor: float, inputs: Any
    ) -> tuple[dict[str, float], Any]:
        """Calls `function(inputs)` for its scalars, and adds the gradient of their "loss" times `factor`.

        Returns the scalars, and that gradient with respect to `inputs`, which is any tree of arrays.
        """

        def loss(weights: Any, inputs: Any) -> tuple[mx.array, Arrays]:
            self._module.update(weights)
            scalars = function(inputs)
            return scalars["loss"] * factor, scalars

        with_gradients = mx.value_and_grad(loss, argnums=(0, 1))
        # The gradient is taken with respect to the working copy, so the weights are not rounded in each micro-batch.
        working_copy = self._network.computing() if isinstance(self._network, Transformer) else nullcontext()
        with working_copy:
            weights = self._module.trainable_parameters()
            try:
                with tracing():
                    (_, scalars), (gradients, input_gradients) = with_gradients(weights, inputs)
            finally:
                self._module.update(weights)
        gradients = {name: gradient.astype(mx.float32) for name, gradient in flat(gradients).items()}
        if self._gradients:
            gradients = {name: self._gradients[name] + gradient for name, gradient in gradients.items()}
        # Both variables are rebound to the sums, so that evaluation can free each old gradient once it is added.
        self._gradients = gradients
        mx.eval(self._gradients, scalars, input_gradients)
        return {name: float(value) for name, value in scalars.items()}, input_gradients

    def gradient_norm(self) -> float:
        if not self._gradients:
            return 0.0
        # Rows are summed first, since a float32 sum over a whole embedding loses digits.
        row_squares = [mx.square(mx.atleast_1d(gradient)).sum(-1).flatten() for gradient in self._gradients.values()]
        squares = np.array(mx.concatenate(row_squares)).sum(dtype=np.float64)
        return float(np.sqrt(squares)) / self.loss_scale.factor

    def lower_loss_scale(self) -> bool:
        return self.loss_scale.lower()

    def gradients(self) -> dict[str, Floats]:
        return {name: np.array(gradient / self.loss_scale.factor) for name, gradient in self._gradients.items()}

    def project_gradient(self, size: int, seed: int) -> Floats:
        projection = mx.zeros(size)
        for name, gradient in self._gradients.items():
            for part in projected_parts(name, gradient.flatten(), size, seed, MLXNamespace(mx)):
                projection = projection + part
                mx.eval(projection)  # Otherwise MLX may hold many chunks at once.
        return np.array(projection / self.loss_scale.factor)

    def step(self, lr: float, gradient_scale: float) -> None:
        self._steps += 1
        gradient_scale /= self.loss_scale.factor
        self.loss_scale.count_step()
        scalars = self._adamw_scalars(lr, gradient_scale)
        weights = flat(self._module.trainable_parameters())
        updated = self._step_rule(weights, lr, gradient_scale)
        for name, weight in weights.items():
            m = self._moments.get(f"{name}.m", mx.zeros_like(weight))
            v = self._moments.get(f"{name}.v", mx.zeros_like(weight))
            updated[name], m, v = adamw(weight, self._gradients.pop(name), m, v, *scalars)
            self._moments[f"{name}.m"] = m
            self._moments[f"{name}.v"] = v
        self._module.update(tree_unflatten(list(updated.items())))
        rule_state = self._rule_optimizer.state() if self._rule_optimizer else {}
        mx.eval(updated, self._moments, rule_state)

    def _adamw_scalars(self, lr: float, gradient_scale: float) -> list[mx.array]:
        """The last arguments of `adamw`, for this step."""
        settings = self._settings
        beta1, beta2 = settings.betas
        decay_factor = 1 - lr * settings.weight_decay
        step_size = lr / (1 - beta1**self._steps)
        v_correction = (1 - beta2**self._steps) ** 0.5
        numbers = gradient_scale, 1 - beta1, 1 - beta2, settings.eps, decay_factor, step_size, v_correction
        return [mx.array(number, mx.float32) for number in numbers]

    def _step_rule(self, weights: Arrays, lr: float, gradient_scale: float) -> Arrays:
        """Removes the update rule's weights from `weights`, and returns their new values."""
        names = list(taken_by(self._rule, weights))
        if not self._rule_optimizer or not names:
            return {}
        # Both are popped, so that evaluation frees each old weight and gradient once it has the new weight.
        rule_weights = {name: weights.pop(name) for name in names}
        gradients = {name: self._gradients.pop(name) * gradient_scale for name in names}
        return self._rule_optimizer.step(lr, rule_weights, gradients)

    def clear(self) -> None:
        self._gradients = {}

    @contextmanager
    def editing_weights(self) -> Iterator[None]:
        # Caches know a weight by the identity of its array, which `+=` keeps, and a snapshot holds that very array.
        # So the block gets new arrays, which share the old ones' memory until they are edited.
        self._module.update(tree_map(mx.array, self._module.trainable_parameters()))
        with refusing_frozen_edits(self._frozen_sums):
            yield
        mx.eval(self._module.trainable_parameters())

    def _frozen_sums(self) -> dict[str, float]:
        trained = flat(self._module.trainable_parameters())
        weights = flat(self._module.parameters())
        return {name: float(x.astype(mx.float32).sum()) for name, x in weights.items() if name not in trained}

    def trained_weights(self) -> Arrays:
        return flat(self._module.trainable_parameters())

    def move_towards(self, other: Optimizer, rate: float) -> None:
        assert isinstance(other, MLXOptimizer)
        targets = flat(other._module.parameters())
        moved = {}
        for name, weight in flat(self._module.trainable_parameters()).items():
            # Measured from the target, so that a rate of 1 reaches it exactly.
            moved[name] = targets[name] - (1 - rate) * (targets[name] - weight)
        self._module.update(tree_unflatten(list(moved.items())))
        mx.eval(moved)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: weight.shape for name, weight in flat(self._module.trainable_parameters()).items()}

    def saved_bytes(self) -> tuple[int, int]:
        """The size of a checkpoint's weights, and an estimate for its optimiser state. Both are float32."""
        weights = flat(self._module.trainable_parameters())
        weight_bytes = 4 * sum(weight.size for weight in weights.values())
        rule_bytes = 4 * sum(weight.size for weight in taken_by(self._rule, weights).values())
        return weight_bytes, 2 * weight_bytes - rule_bytes  # AdamW has two moments, and most other rules one.

    def save(self, folder: Path) -> None:
        mx.save_safetensors(str(folder / "weights.safetensors"), flat(self._module.trainable_parameters()))
        arrays = dict(self._moments)
        metadata = {"steps": str(self._steps)} | self.loss_scale.metadata()
        if self._rule_optimizer:
            rule_arrays, rule_metadata = optimizer_state.pack(self._rule_optimizer.state(), mx.array)
            arrays |= rule_arrays
            metadata |= rule_metadata
        mx.save_safetensors(str(folder / "optimizer.safetensors"), arrays, metadata)

    def load_weights(self, folder: Path) -> None:
        saved, _ = read_saved(folder, "weights")
        # Any frozen weight in the checkpoint is unfrozen, since the next checkpoint saves only trainable weights.
        modules = dict(self._module.named_modules())
        for name in saved.keys() - self.shapes().keys():
            path, _, key = name.rpartition(".")
            if key in modules.get(path, ()):
                modules[path].unfreeze(recurse=False, keys=key)
        check_shapes(folder, {name: weight.shape for name, weight in saved.items()}, self.shapes())
        self._module.update(tree_unflatten(list(saved.items())))

    def load_moments(self, folder: Path) -> None:
        self._moments, metadata = read_saved(folder, "optimizer")
        if self._rule_optimizer:  # Its arrays are popped, which leaves AdamW's.
            self._rule_optimizer.load_state(optimizer_state.unpack(metadata, self._moments.pop))
        self._steps = int(metadata["steps"])
        self.loss_scale.restore(metadata)


def _scalars(objective: Objective, network: Transformer, turns: Sequence[Turn], trunks: Trunks) -> Arrays:
    """One micro-batch's loss and metrics."""
    return objective(network.outputs(turns, trunks))
