"""What each of several processes does with its share of the turns. It runs no component but the model."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.lora import Adapter
from rlplug.backends.torch.distributed.sharding import Sharded
from rlplug.backends.torch.engine import TorchEngine
from rlplug.backends.torch.networks import Transformer
from rlplug.backends.torch.optimizer import TorchOptimizer
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.types import Floats, Request, Turn

T = TypeVar("T")


class Rank:
    """Networks and snapshots go by their slots in lists that grow alike in all processes."""

    def __init__(self, engine: TorchEngine, shard: bool) -> None:
        self.networks: list[Transformer] = []
        self._engine, self._shard = engine, shard
        self._sharded: dict[int, Sharded] = {}
        self._optimizers: dict[int, TorchOptimizer] = {}
        self._snapshots: list[Any] = []
        self._swapped = ExitStack()
        self._outputs: dict[str, torch.Tensor] = {}

    def load(self, model: Pretrained, critic: bool, seed: int) -> int:
        self._engine.options.last_seed = seed
        self._engine.seed(seed)
        # FSDP moves each block to the device as it shards it, so the whole model is never there.
        network = self._engine.load(model, critic, torch.device("cpu") if self._shard else None)
        if self._shard:
            self._sharded[len(self.networks)] = Sharded(network.module, self._engine.device)
        self.networks.append(network)
        return len(self.networks) - 1

    def twin(self, index: int) -> int:
        self.networks.append(self.networks[index].twin())
        return len(self.networks) - 1

    def sample(self, index: int, requests: list[Request]) -> list[Turn]:
        def decode() -> list[Turn]:
            with self._sharded[index].gathered() if self._shard else nullcontext():
                return self.networks[index].sample(requests) if requests else []

        with torch.no_grad():
            return self._with_weights(index, decode)

    def forward(self, index: int, training: bool, turns: list[Turn]) -> dict[str, Floats]:
        with torch.set_grad_enabled(training):
            self._outputs = self._with_weights(index, lambda: self.networks[index].forward(turns))
        return {name: values.numpy(force=True) for name, values in self._outputs.items()}

    def backward(self, cotangents: dict[str, Floats]) -> None:
        """Takes the loss's derivatives by the outputs of the last `forward`."""
        outputs, self._outputs = self._outputs, {}
        factor = dist.get_world_size() if self._shard else 1  # FSDP averages the processes' gradients.
        given = [torch.as_tensor(values * factor, device=self._engine.device) for values in cotangents.values()]
        torch.autograd.backward([outputs[name] for name in cotangents], given)

    def make_optimizer(self, index: int, settings: AdamW) -> None:
        self._optimizers[index] = TorchOptimizer(self.networks[index], settings)

    def sum_gradients(self, index: int) -> None:
        for gradient in () if self._shard else self._optimizers[index].accumulated().values():
            dist.all_reduce(gradient)

    def optimize(self, index: int, method: str, *arguments: Any) -> Any:
        if method in ("save", "gradients") and not self._takes_part():
            return None
        return getattr(self._optimizers[index], method)(*arguments)

    def adapter(self, index: int) -> Adapter | None:
        return self.networks[index].adapter() if self._takes_part() else None

    def save_merged(self, index: int, folder: Path, dtype: str) -> None:
        if self._takes_part():
            self.networks[index].save_merged(folder, dtype)

    def snapshot(self, index: int) -> int:
        self._snapshots.append(self.networks[index].trained_weights())
        return len(self._snapshots) - 1

    def swap_in(self, index: int, snapshot: int) -> None:
        self._swapped.enter_context(self.networks[index].using(self._snapshots[snapshot]))

    def swap_out(self) -> None:
        self._swapped.close()

    def _takes_part(self) -> bool:
        """In reading all the weights. Replicas are equal, so the first serves."""
        return self._shard or dist.get_rank() == 0

    def _with_weights(self, index: int, compute: Callable[[], T]) -> T:
        result: T = self._sharded[index](compute) if self._shard else compute()
        return result
