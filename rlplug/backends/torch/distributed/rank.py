"""What each rank does with its share of the turns, when `data_parallel.py` calls it through the process group.

A sharded network holds either its float32 *masters*, which the optimiser updates, or their values rounded to 16 bits,
with which it computes (`rounded_shards.py`). It samples through a copy that has whole weights (`sampling_copy.py`).
A *snapshot* is a copy of a network's trained weights.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlplug.backends.hf.hub import fetch
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.lora import Adapter
from rlplug.backends.loss_scale import LossScale
from rlplug.backends.memory.devices import DeviceMemory
from rlplug.backends.memory.plan import MemoryPlan
from rlplug.backends.tensor_files import TensorFiles
from rlplug.backends.torch.distributed.machines import several_machines
from rlplug.backends.torch.distributed.process_group import ProcessGroup
from rlplug.backends.torch.distributed.rounded_shards import RoundedShards
from rlplug.backends.torch.distributed.sampling_copy import SamplingCopy
from rlplug.backends.torch.distributed.sent_files import SentTensorFiles, from_first_rank, local_model_folder
from rlplug.backends.torch.distributed.sharded_model import ShardedModel
from rlplug.backends.torch.distributed.sharding import is_shard
from rlplug.backends.torch.distributed.shared_features import share_features
from rlplug.backends.torch.engine import TorchEngine
from rlplug.backends.torch.optimizer import TorchOptimizer
from rlplug.backends.torch.towers import tower_modules
from rlplug.backends.torch.transformer import Transformer
from rlplug.interfaces.images import Image
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.processors import Processor
from rlplug.interfaces.queries import Queried
from rlplug.interfaces.types import Floats, Request, Turn

T = TypeVar("T")


class Rank:
    """Networks, optimisers and snapshots are named by their indices, in lists that are the same on all ranks."""

    def __init__(self, engine: TorchEngine, group: ProcessGroup) -> None:
        self.networks: list[Transformer] = []
        self._engine = engine
        self._group = group
        self._shard = engine.options.shards_weights
        self._sharded: dict[int, ShardedModel] = {}
        self._rounded: dict[int, RoundedShards] = {}
        self._copies: dict[int, SamplingCopy] = {}
        self._optimizers: list[TorchOptimizer] = []
        self._snapshots: list[Any] = []
        self._swapped = ExitStack()
        self._outputs: dict[str, torch.Tensor] = {}
        self._local_folder = cache(local_model_folder)  # A critic and a reference have the policy's files.

    def memory(self) -> DeviceMemory:
        return self._engine.memory()

    def end_step(self) -> dict[str, float]:
        """The back end's metrics, which also trims its caches. Rank 0's loop asks for its own."""
        return {} if self._group.is_first else self._engine.options.metrics()

    def load(
        self, model: Pretrained, critic: bool, seed: int, plan: MemoryPlan | None, processors: dict[str, Processor]
    ) -> int:
        """Loads a network and returns its index. `plan` has rank 0's choice of KV budget and checkpointing."""
        self._engine.options.follow(plan)
        self._engine.options.processors.by_signature = processors
        self._engine.options.last_seed = seed
        self._engine.seed(seed)
        if several_machines():
            model = self._on_this_machine(model)
        network = self._engine.load_transformer(model, critic, self._shard)
        index = len(self.networks)
        if self._shard:
            if not critic:
                self._copies[index] = SamplingCopy(network, self._engine.device)
            self._sharded[index] = ShardedModel(network, self._engine.device)
            trained: dict[str, torch.Tensor] = {}
            # `network.model` leaves out a critic's value head, which computes in float32.
            for name, weight in network.model.named_parameters():
                if weight.requires_grad and is_shard(weight):
                    trained[name] = weight
            self._rounded[index] = RoundedShards(trained, self._engine.dtype, network.options.rounding)
        self.networks.append(network)
        return index

    def _on_this_machine(self, model: Pretrained) -> Pretrained:
        """The model with the files that rank 0 has found for it. The other machines need neither those nor the hub."""
        is_first = dist.get_rank() == 0
        folder = self._local_folder(from_first_rank(model.folder.absolute() if is_first else None))
        local = replace(model, name=str(folder))
        if model.adapter:
            found = fetch(model.adapter, "model.adapter", model.adapter_revision).absolute() if is_first else None
            local.adapter = str(self._local_folder(from_first_rank(found)))
            local.adapter_fits = True  # Rank 0 checks that, by the model's own name.
        return model if is_first else local

    def clone(self, index: int) -> int:
        self.networks.append(self.networks[index].clone())
        return len(self.networks) - 1

    def receive_images(self, index: int, needs: list[list[str]], new: list[Image]) -> None:
        """`needs` has the hashes of each rank's images. Those that are `new` here became known as they unpickled."""
        network = self.networks[index]
        if not tower_modules(network.model):
            share_features(network.vision, needs, self._group.on_host)

    def prepare_images(self, index: int, digest: str) -> None:
        network = self.networks[index]
        if not network.reads_images:  # A clone has its original's result.
            with torch.no_grad():
                self._with_weights(index, partial(network.prepare_images, Image.with_hash(digest)))
            network.reads_images = True
        if index in self._copies:
            self._copies[index].network.reads_images = True
            self._copies[index].network.shares_prompts = network.shares_prompts

    def sample(self, index: int, batch_size: int, requests: list[Request]) -> list[Turn]:
        network = self.networks[index]
        if self._shard:
            if not any(weight.requires_grad for weight in network.module.parameters()):
                self._release_copies(but=index)  # The memory plan has room for the policies' copies, and not a judge's.
            self._copies[index].gather()  # A rank without requests must take part too.
            network = self._copies[index].network
        with torch.no_grad():
            return network.sample_queue(requests, batch_size) if requests else []

    def drop_kv_cache(self, index: int) -> None:
        if index in self._copies:
            self._copies[index].release()
        else:
            self.networks[index].drop_kv_cache()

    def _release_copies(self, but: int | None = None) -> None:
        for index, copy in self._copies.items():
            if index != but:
                copy.release()

    def forward(self, index: int, training: bool, turns: list[Turn]) -> dict[str, Floats]:
        for turn in turns:
            if isinstance(turn, Queried) and turn.query.target:  # The turn asks for its divergence from a teacher.
                teacher = self.networks[turn.query.target.network]  # It was sent as its index.
                turn.query = replace(turn.query, target=replace(turn.query.target, network=teacher))
        with torch.set_grad_enabled(training):
            self._outputs = self._with_weights(index, lambda: self.networks[index].forward(turns))
        return {name: values.numpy(force=True) for name, values in self._outputs.items()}

    def backward(self, optimizer: int, gradients: dict[str, Floats]) -> None:
        """Backpropagates the loss's gradients with respect to the outputs of the last `forward`."""
        outputs = self._outputs
        self._outputs = {}
        factor = dist.get_world_size() if self._shard else 1.0  # FSDP averages the ranks' gradients, and we want sums.
        factor *= self._optimizers[optimizer].loss_scale.factor
        # The hidden states of a frozen block below an adapter depend on no trained weight.
        gradients = {name: values for name, values in gradients.items() if outputs[name].requires_grad}
        scaled = [torch.as_tensor(values * factor, device=self._engine.device) for values in gradients.values()]
        torch.autograd.backward([outputs[name] for name in gradients], scaled)

    def make_optimizer(self, index: int, settings: AdamW) -> int:
        loss_scale = LossScale(self._engine.precision == "fp16")
        open_files = partial(SentTensorFiles, device=self._engine.device) if several_machines() else TensorFiles
        self._optimizers.append(TorchOptimizer(self.networks[index], settings, loss_scale, open_files=open_files))
        return len(self._optimizers) - 1

    def sum_gradients(self, optimizer: int) -> None:
        if self._shard:  # FSDP has summed them in the backward pass.
            return
        for gradient in self._optimizers[optimizer].accumulated().values():
            dist.all_reduce(gradient)

    def optimize(self, index: int, optimizer: int, method: str, *arguments: Any) -> Any:
        """Calls a method of the optimiser of the network at `index`."""
        self._with_masters(index)
        return getattr(self._optimizers[optimizer], method)(*arguments)

    def move_towards(self, index: int, optimizer: int, other_index: int, other_optimizer: int, rate: float) -> None:
        self._with_masters(other_index)
        self.optimize(index, optimizer, "move_towards", self._optimizers[other_optimizer], rate)

    def adapter(self, index: int) -> Adapter | None:
        return self._with_masters(index).adapter()

    def save_merged(self, index: int, folder: Path, dtype: str) -> None:
        self._with_masters(index).save_merged(folder, dtype)

    def snapshot(self, index: int) -> int:
        self._snapshots.append(self._with_masters(index).trained_weights())
        return len(self._snapshots) - 1

    def swap_in(self, index: int, snapshot: int) -> None:
        """Gives a network the weights of a snapshot, until `swap_out`."""
        self._swapped.enter_context(self._with_masters(index).using(self._snapshots[snapshot]))
        self._swapped.enter_context(self.networks[index].routes.paused())
        self._swapped.callback(self._with_masters, index)

    def swap_out(self) -> None:
        self._swapped.close()

    def _with_masters(self, index: int) -> Transformer:
        """The network, holding its unrounded float32 weights, which the caller may change."""
        network = self.networks[index]
        if self._shard:
            self._release_copies()
            self._rounded[index].hold_masters()
            if tower_modules(network.model):  # Its cache sees no change, since gathered weights keep their version.
                network.vision.tower.cache.clear()
        return network

    def _with_weights(self, index: int, compute: Callable[[], T]) -> T:
        """Runs `compute` with the network's rounded weights, inside FSDP's forward pass if they are sharded."""
        if not self._shard:
            return compute()
        self._release_copies()
        self._rounded[index].hold_rounded()
        result: T = self._sharded[index](compute)
        return result
