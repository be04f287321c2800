"""The `Optimizer` of the torch back end: accumulates gradients, takes the step, and saves and loads its state.

AdamW moves the weights, except those that the user's *update rule*, such as Muon, takes (`update_rules.py`).
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from rlplug.backends import optimizer_state
from rlplug.backends.hf.model_files import check_shapes
from rlplug.backends.loss_scale import LossScale
from rlplug.backends.projection import projected_parts
from rlplug.backends.tensor_files import TensorFiles
from rlplug.backends.torch.arrays import TorchNamespace
from rlplug.backends.torch.distributed import shard_files
from rlplug.backends.torch.distributed.sharding import first_row, is_shard, local, whole
from rlplug.backends.torch.memory import Peaks
from rlplug.backends.torch.update_rules import RuleOptimizer
from rlplug.backends.update_rules import rule_of, taken_by
from rlplug.backends.weight_edits import refusing_frozen_edits
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import polling
from rlplug.interfaces.networks import AdamW, Network, Objective, Optimizer
from rlplug.interfaces.types import Floats, Turn

MOMENTS = {"exp_avg": "m", "exp_avg_sq": "v"}
"""torch's name for each of AdamW's moments, and its suffix in a checkpoint."""


@contextmanager
def checking_edits(module: torch.nn.Module) -> Iterator[None]:
    """Refuses a block that replaces a weight, or changes a frozen one."""
    weights = dict(module.named_parameters())
    frozen = {name: weight for name, weight in weights.items() if not weight.requires_grad}
    with refusing_frozen_edits(lambda: {name: x.sum(dtype=torch.float32).item() for name, x in frozen.items()}):
        yield
    for name, weight in module.named_parameters():
        if weights.get(name) is not weight:
            raise RlplugError(f"The weight {name} was replaced. Change it in place, as with add_ or copy_.")


class TorchOptimizer(Optimizer):
    """Updates the weights that are trainable at its creation. If one is later frozen, its moments stay unchanged."""

    def __init__(
        self,
        network: Network,
        settings: AdamW,
        loss_scale: LossScale,
        peaks: Peaks | None = None,
        open_files: Callable[[Path, str, str], TensorFiles] = TensorFiles,
    ) -> None:
        """`loss_scale` keeps float16 gradients from underflowing. `peaks` measures the memory of each update.

        `open_files` opens a checkpoint, which several ranks do together.
        """
        self._open_files = open_files
        self._network = network
        self.loss_scale = loss_scale
        self._peaks = peaks
        self._weights = {name: weight for name, weight in network.module.named_parameters() if weight.requires_grad}
        self._steps = 0
        rule = rule_of(settings, self._weights)
        rule_weights = taken_by(rule, self._weights)
        self._rule = RuleOptimizer(rule, rule_weights, settings) if rule else None
        self._adamw_weights = {name: weight for name, weight in self._weights.items() if name not in rule_weights}
        self._adamw = torch.optim.AdamW(
            [{"params": list(self._adamw_weights.values())}],  # A group may be empty, where a list of weights may not.
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def allocate_state(self) -> None:
        """On CUDA, allocates AdamW's moments early, so that they do not land in and fragment the KV cache's memory."""
        for weight in self._adamw_weights.values():
            if weight.is_cuda and weight.requires_grad and weight not in self._adamw.state:
                moments = {moment: torch.zeros_like(weight) for moment in MOMENTS}
                self._adamw.state[weight] = moments | {"step": torch.zeros((), device=weight.device)}

    def accumulate(self, turns: Sequence[Turn], objective: Objective) -> dict[str, float]:
        with torch.enable_grad():
            scalars = self._backward(objective(self._network.forward(turns)))
        return {name: value.item() for name, value in scalars.items()}

    def accumulate_all(
        self, batches: Sequence[Sequence[Turn]], objective: Callable[[Sequence[Turn]], Objective]
    ) -> tuple[Counter[str], float]:
        """Backpropagates every micro-batch. Returns the sums of the objective's scalars, and the gradient's norm.

        Both are read in a single host synchronisation, at the end.
        """
        if self._peaks:
            self._peaks.begin_update()
        scalars: list[tuple[str, torch.Tensor]] = []
        with torch.enable_grad():
            for batch, outputs in zip(polling(batches), self._network.forward_each(batches), strict=True):
                batch_objective = objective(batch)
                scalars += self._backward(batch_objective(outputs)).items()
        row_norms = self._row_norms()
        values = [value.to(row_norms).view(1) for _, value in scalars]
        on_host = torch.cat([*values, row_norms]).cpu()
        sums: Counter[str] = Counter()
        for (name, _), value in zip(scalars, on_host.numpy(), strict=False):
            sums.update({name: float(value)})
        return sums, self._norm_of(on_host[len(scalars) :])

    def gradient_norm(self) -> float:
        return self._norm_of(self._row_norms().cpu())

    def _backward(self, scalars: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        torch.autograd.backward(scalars["loss"] * self.loss_scale.factor)
        return {name: value.detach() for name, value in scalars.items()}

    def _row_norms(self) -> torch.Tensor:
        """The norm of each row of each gradient. On a CPU, one float32 norm of a whole embedding would lose digits."""
        gradients = self.accumulated().values()
        return torch.cat([torch.linalg.vector_norm(local(gradient), dim=-1).flatten() for gradient in gradients])

    def _norm_of(self, row_norms: torch.Tensor) -> float:
        """The whole gradient's norm, over all ranks if it is sharded, and without the loss scale."""
        squares = row_norms.double().square().sum()
        any_gradient = next(iter(self.accumulated().values()))
        if is_shard(any_gradient):
            squares = squares.to(any_gradient.device)
            torch.distributed.all_reduce(squares)
        return float(squares.sqrt().numpy(force=True)) / self.loss_scale.factor

    def lower_loss_scale(self) -> bool:
        return self.loss_scale.lower()

    def gradients(self) -> dict[str, Floats]:
        factor = self.loss_scale.factor
        return {name: whole(gradient).numpy() / factor for name, gradient in self.accumulated().items()}

    def project_gradient(self, size: int, seed: int) -> Floats:
        gradients = self.accumulated()
        any_gradient = next(iter(gradients.values()))
        xp = TorchNamespace(any_gradient.device)
        projection = torch.zeros(size, device=any_gradient.device)
        for name, gradient in gradients.items():
            start = first_row(gradient) * math.prod(gradient.shape[1:])
            for part in projected_parts(name, local(gradient).flatten(), size, seed, xp, start, gradient.numel()):
                projection += part
        if is_shard(any_gradient):
            torch.distributed.all_reduce(projection)
        return (projection / self.loss_scale.factor).numpy(force=True)

    def step(self, lr: float, gradient_scale: float) -> None:
        gradients = [local(gradient) for gradient in self.accumulated().values()]
        gradient_scale /= self.loss_scale.factor
        if gradient_scale != 1:
            torch._foreach_mul_(gradients, gradient_scale)
        self._adamw.param_groups[0]["lr"] = lr
        self._adamw.step()
        if self._rule:
            self._rule.step(lr)
        # `working_copy.py` notices an update by the weights' version counters, which fused AdamW may not increment.
        torch.autograd.graph.increment_version(list(self._weights.values()))
        self._steps += 1
        self.loss_scale.count_step()
        if self._peaks:
            self._peaks.end_update()

    def clear(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    @contextmanager
    def editing_weights(self) -> Iterator[None]:
        with self._changing_weights(), checking_edits(self._network.module):
            yield

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        with torch.no_grad():
            yield
        # A change through `.data` or NumPy leaves the version counters as they were.
        torch.autograd.graph.increment_version(list(self._weights.values()))

    def trained_weights(self) -> dict[str, torch.Tensor]:
        return {name: weight for name, weight in self._weights.items() if weight.requires_grad}

    def broadcast_weights(self) -> None:
        """Gives every rank the weights of rank 0."""
        with self._changing_weights():
            for weight in self._weights.values():
                torch.distributed.broadcast(weight.detach(), src=0)

    def move_towards(self, other: Optimizer, rate: float) -> None:
        assert isinstance(other, TorchOptimizer)
        with self._changing_weights():
            for name, weight in self._weights.items():
                local(weight).lerp_(local(other._weights[name]), rate)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self._weights.items()}

    def saved_bytes(self) -> tuple[int, int]:
        """Estimates a checkpoint's bytes of weights and of optimiser state, at 4 bytes a number."""
        weight_bytes = 4 * sum(weight.numel() for weight in self._weights.values())
        adamw_bytes = 4 * sum(weight.numel() for weight in self._adamw_weights.values())
        return weight_bytes, weight_bytes + adamw_bytes  # AdamW has two moments, and most other rules one.

    def save(self, folder: Path) -> None:
        any_weight = next(iter(self._weights.values()))
        sharded = is_shard(any_weight)
        shard_files.write(dict(self._weights), folder, "weights", {}, sharded)
        tensors = {}
        behind = {}  # The step counts of weights that were frozen for a time. AdamW's bias correction needs them.
        for name, weight in self._adamw_weights.items():
            state = self._adamw.state.get(weight, {})
            if state:
                for moment, suffix in MOMENTS.items():
                    tensors[f"{name}.{suffix}"] = state[moment]
            steps = int(state.get("step", 0))
            if steps != self._steps:
                behind[name] = steps
        metadata = {"steps": str(self._steps), "behind": json.dumps(behind)} | self.loss_scale.metadata()
        if self._rule:
            rule_tensors, rule_metadata = optimizer_state.pack(self._rule.state(), torch.Tensor)
            tensors |= rule_tensors
            metadata |= rule_metadata
        shard_files.write(tensors, folder, "optimizer", metadata, sharded)

    @torch.no_grad()
    def load_weights(self, folder: Path) -> None:
        files = self._open_files(folder, "weights", "pt")
        check_shapes(folder, files.shapes, self.shapes())
        for name, weight in self._weights.items():
            weight.copy_(shard_files.read(files, name, weight))

    @torch.no_grad()
    def load_moments(self, folder: Path) -> None:
        files = self._open_files(folder, "optimizer", "pt")
        self._steps = int(files.metadata["steps"])
        self.loss_scale.restore(files.metadata)
        behind = json.loads(files.metadata.get("behind", "{}"))  # MLX's checkpoints have none.
        if self._rule:
            self._rule.load_state(optimizer_state.unpack(files.metadata, partial(self._read_rule_state, files)))
        for name, weight in self._adamw_weights.items():
            steps = behind.get(name, self._steps)
            if steps == 0:
                continue
            state = {moment: shard_files.read(files, f"{name}.{suffix}", weight) for moment, suffix in MOMENTS.items()}
            self._adamw.state[weight] = state | {"step": torch.tensor(float(steps), device=weight.device)}

    def _read_rule_state(self, files: TensorFiles, name: str) -> torch.Tensor:
        """Reads one tensor of the update rule's state. If it has its weight's shape, it is sharded like the weight."""
        weight_name = name.removeprefix(f"{optimizer_state.LAYOUT}.weights.").rpartition(".")[0]
        weight = self._weights.get(weight_name)
        if weight is not None and weight.shape == files.shapes[name]:
            return shard_files.read(files, name, weight)
        return shard_files.read(files, name, None)

    def accumulated(self) -> dict[str, torch.Tensor]:
        """The gradients by name. A weight without one gets zeros, so that torch still applies its momentum."""
        for weight in self._weights.values():
            if weight.grad is None and weight.requires_grad:
                weight.grad = torch.zeros_like(weight)
        return {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
