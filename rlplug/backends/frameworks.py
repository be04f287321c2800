"""The options and run state that the torch and MLX back ends share.

`torch/plugin.py` and `mlx/plugin.py` each register a subclass of `Framework`. The subclass imports torch or MLX only
on first use, by creating an `Engine`, so that listing components and composing a config need neither.

`language_network.py` explains the fast path and the plain path, and `memory/plan.py` the memory plan.
"""

import math
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar, Literal, Protocol
from weakref import WeakSet

from rlplug.backends.feature_cache import FeatureCache
from rlplug.backends.hf.model_files import read_config, text_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.memory.devices import DeviceMemory
from rlplug.backends.memory.plan import MemoryPlan
from rlplug.backends.processors import Processors
from rlplug.backends.rounding import Rounding
from rlplug.backends.routing import MismatchCounter
from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import title
from rlplug.interfaces.compute import Backend
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import AdamW, Network, Optimizer
from rlplug.interfaces.processors import Processor
from rlplug.interfaces.types import Floats, Turn
from rlplug.interfaces.update_rules import UpdateRule

_IDLE_CACHES_LOCK = threading.Lock()
"""Not a field of the back end, which has to be copied and pickled."""


class Engine(Protocol):
    """The part of a back end that imports its framework. `Backend` describes the methods of the same names."""

    @property
    def xp(self) -> ArrayNamespace: ...

    def seed(self, seed: int) -> None: ...

    def load(self, model: Pretrained, critic: bool) -> Network:
        """Loads the model as a policy, or with a value head as a critic."""

    def score_each(self, network: Network, batches: Sequence[Sequence[Turn]]) -> list[dict[str, Floats]]: ...

    def optimizer(self, network: Network, settings: AdamW) -> Optimizer: ...

    def hardware(self) -> dict[str, Any]: ...

    def memory(self) -> DeviceMemory:
        """The device's memory. The framework's own cache of freed buffers counts as free."""

    def metrics(self) -> dict[str, float]: ...


@dataclass(kw_only=True)
class Framework(Backend):
    """The base class of the built-in back ends. Their networks hold it as `options`."""

    quantization_bits: ClassVar[tuple[int, ...]]
    """The values of `model.quantize` that the back end supports, besides 0."""

    # A resumed run may change these options.
    may_change: ClassVar[tuple[str, ...]] = (
        "device",
        "memory_gb",
        "gradient_checkpointing",
        "head_chunk_mb",
        "compile",
        "sync_every",
        "kv_cache_mb",
        "kept_kv_mb",
    )

    device: str = "auto"
    """`auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The matmuls' type. auto is bf16 where the hardware has it, and fp16 on a V100 or T4. Trained weights are fp32."""
    rounding: Rounding = "unbiased"
    """How trained weights become 16-bit ones. `unbiased` rounds stochastically. `nearest` hides small updates."""
    fast: bool = True
    """False takes the plain path: padded rows through the model's own forward pass."""
    memory_gb: float | None = option(None, above=0, finite=True)
    """The device memory that the run plans with, for each process. By default, what is free.

    That is the recommended working set on a Mac, and the available RAM on a CPU. The plan uses 95% of it on CUDA, 85%
    on a Mac and 75% on a CPU.
    """
    gradient_checkpointing: bool | None = None
    """Computes each layer again in the backward pass. By default, only where the update would not fit otherwise."""
    head_chunk_mb: float | None = option(None, above=0, finite=True)
    """The fast path computes the logits in chunks of this size. By default 16 on a CPU, and else 256."""
    compile: bool | None = None
    """Decodes in one graph, and on CUDA trains with FlexAttention. By default only on a GPU."""
    sync_every: int | None = option(None, at_least=1)
    """Decode steps between host synchronisations. By default 1 on a CPU, and else 16."""
    kv_cache_mb: float | None = option(None, above=0, finite=True)
    """The sampler's KV cache, for each policy. By default it follows the device's free memory."""
    kept_kv_mb: float | None = option(None, at_least=0, finite=True)
    """The part of the KV cache kept for later turns. By default an eighth of it on a CPU or MLX, and all on CUDA."""

    last_seed: int = field(default=0, init=False, repr=False, compare=False)
    """The last argument of `seed`, from which a new adapter's weights are drawn."""
    plan: MemoryPlan | None = field(default=None, init=False, repr=False, compare=False)
    """The run's memory plan, once `follow` has been given one."""
    _ran_out_of_memory: bool = field(default=False, init=False, repr=False, compare=False)
    _idle_caches: WeakSet[Network] = field(default_factory=WeakSet, init=False, repr=False, compare=False)
    """The networks of this process that may hold a KV cache, and are not sampling now."""
    frozen_towers: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The frozen vision towers that have been loaded, which all networks of the same files share."""
    feature_caches: WeakSet[FeatureCache[Any]] = field(default_factory=WeakSet, init=False, repr=False, compare=False)
    """Those of the vision towers in this process. Each step's call of `metrics` trims them."""
    routing: MismatchCounter = field(default_factory=MismatchCounter, init=False, repr=False, compare=False)
    """Counts the tokens that the sampler and the trainer send to different experts."""
    processors: Processors = field(default_factory=Processors, init=False, repr=False, compare=False)
    """The run's logits processors."""
    preempted: int | None = field(default=None, init=False, repr=False, compare=False)
    """How many completions a full KV cache has evicted since the last `metrics`. None if the scheduler has not run."""

    @cached_property
    def engine(self) -> Engine:
        return self._create_engine()

    @abstractmethod
    def _create_engine(self) -> Engine:
        """Imports the framework, and chooses the device and the precision."""

    @property
    def xp(self) -> ArrayNamespace:
        return self.engine.xp

    def seed(self, seed: int) -> None:
        self.last_seed = seed
        self.engine.seed(seed)

    def check_language_model(self, model: Pretrained) -> None:
        supported = [0, *self.quantization_bits]
        if model.quantize not in supported:
            raise RlplugError(f"With backend={self.framework}, model.quantize is one of {supported}.")

    def check_tower(self, model: Pretrained) -> None:
        """Raises `RlplugError` if this back end cannot run the model's vision tower. It reads no weights."""

    def load_language_model(self, model: Pretrained, critic: bool) -> Network:
        self.check_language_model(model)  # A back end that wraps this one may not have passed the check on.
        network = self.engine.load(model, critic)
        network.vocabulary_size = text_config(read_config(model.folder)).get("vocab_size")
        return network

    def use_processors(self, processors: Sequence[Processor]) -> None:
        # `replace` copies only the options, so that the other ranks can be sent them.
        self.processors = Processors({processor.signature: replace(processor) for processor in processors})

    def score(self, network: Network, turns: Sequence[Turn]) -> dict[str, Floats]:
        return self.score_each(network, [turns])[0]

    def score_each(self, network: Network, batches: Sequence[Sequence[Turn]]) -> list[dict[str, Floats]]:
        return self.engine.score_each(network, batches)

    def optimizer(self, network: Network, settings: AdamW) -> Optimizer:
        return self.engine.optimizer(network, settings)

    def check_optimizer(self, rule: UpdateRule) -> None:
        if not rule.runs_on(self.framework):
            raise RlplugError(
                f"The {title(rule)} does not define on_{self.framework}. Choose another back end or trainer.optimizer."
            )

    def hardware(self) -> dict[str, Any]:
        return {"backend": self.framework, **self.engine.hardware()}

    def metrics(self) -> dict[str, float]:
        metrics = self.engine.metrics() | self.routing.take()
        if self.preempted is not None:
            metrics["sampler/preempted"] = self.preempted
            self.preempted = None
        self.trim_feature_caches()
        return metrics

    def trim_feature_caches(self) -> None:
        for cache in list(self.feature_caches):
            cache.end_step()

    def start_checkpointing(self) -> bool:
        """Called after running out of memory. Returns whether this call has turned activation checkpointing on."""
        was_on = self.recomputes_layers
        self._ran_out_of_memory = True
        return self.recomputes_layers and not was_on

    @property
    def recomputes_layers(self) -> bool:
        """Whether activation checkpointing is on: by the option, after running out of memory, or by the plan."""
        if self.gradient_checkpointing is not None:
            return self.gradient_checkpointing
        if self._ran_out_of_memory:
            return True
        return self.plan is not None and self.plan.recomputes_layers

    @property
    def shards_weights(self) -> bool:
        """Whether several processes would each hold a part of the weights, and not a copy."""
        return False

    def memory(self) -> DeviceMemory:
        """The device's memory, or `memory_gb` if that is set."""
        memory = self.engine.memory()
        if self.memory_gb is None:
            return memory
        return replace(memory, free=self.memory_gb * 1e9, limit=self.memory_gb * 1e9)

    def follow(self, plan: MemoryPlan | None) -> None:
        """Takes the KV budget and activation checkpointing from `plan`, where no option sets them."""
        self.plan = plan
        self._ran_out_of_memory = False

    def head_chunk_bytes(self, on_cpu: bool) -> float:
        """The bytes of logits that the fast path computes at a time."""
        default_mb = 16 if on_cpu else 256
        return (self.head_chunk_mb or default_mb) * 2**20

    def sync_interval(self, on_cpu: bool) -> int:
        """Decode steps between host synchronisations. On a CPU they cost nothing, and free finished rows sooner."""
        default = 1 if on_cpu else 16
        return self.sync_every or default

    def kv_cache_bytes(self) -> float:
        """The KV budget: the most bytes that one network's KV cache and recurrent states may take."""
        if self.kv_cache_mb:
            return self.kv_cache_mb * 2**20
        if self.plan:
            return self.plan.kv_cache
        return self._unplanned_kv_cache

    @cached_property
    def _unplanned_kv_cache(self) -> float:
        """Half of the memory that is free at the first sampling, rounded down to a power of two, and at least 256 MiB.

        The rest is left for the optimiser's moments, which the first update may still have to allocate.
        """
        half_of_free = max(self.memory().free / 2, 2**28)
        return 2.0 ** math.floor(math.log2(half_of_free))

    @contextmanager
    def using_kv_cache(self, network: Network) -> Iterator[None]:
        """Around sampling. In an asynchronous run another thread updates meanwhile, and must not free this cache."""
        with _IDLE_CACHES_LOCK:
            self._idle_caches.discard(network)
        try:
            yield
        finally:
            with _IDLE_CACHES_LOCK:
                self._idle_caches.add(network)

    def drop_kv_caches(self) -> None:
        """Frees every KV cache that is not in use, since any may hold the memory that another network's pass needs."""
        with _IDLE_CACHES_LOCK:
            for network in self._idle_caches:
                network.drop_kv_cache()


def require(feature: str, extra: str, *modules: str) -> None:
    """Refuses `feature` unless `modules` are installed, and names the pip extra that brings them."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise RlplugError(f"{feature} needs {' and '.join(missing)}. In rlplug's folder, run: pip install '.[{extra}]'")
