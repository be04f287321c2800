"""The base classes of the components that compute: models, samplers and back ends."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import Component, title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import polling
from rlplug.interfaces.networks import AdamW, Network, Optimizer, Tokenizer
from rlplug.interfaces.processors import Processor
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Floats, Request, Turn
from rlplug.interfaces.update_rules import OnlyAdamW, UpdateRule


def several_processes() -> bool:
    """Whether torchrun has started this process as one of several."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


def on_first_machine() -> bool:
    """False on torchrun's other machines. They only compute for the first, and need none of its files."""
    return os.environ.get("GROUP_RANK", "0") == "0"


@dataclass(kw_only=True)
class Model(Component, ABC):
    """An architecture and its starting weights. It loads the networks that a run trains."""

    kind = "model"

    @property
    def has_adapter(self) -> bool:
        """Whether only an adapter trains, which `export` can write alone."""
        return False

    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer, or None if it reads no text."""
        return None

    def plan_memory(self, config: Any, training: bool, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Plans the run's memory before anything loads. Raises `RlplugError` if the run cannot fit its device.

        This *memory plan* holds settings that fit the device. Its "max_tokens" is the default of `trainer.max_tokens`,
        the size of a micro-batch. The run records the whole plan, and passes it back as `earlier` when it resumes.
        """
        return {}

    @abstractmethod
    def load(self, backend: Backend) -> Network:
        """A policy at its starting weights. The framework's random generator gets the same seed before each call."""

    def load_another(self, backend: Backend, policy: Network) -> Network:
        """A further policy, which may share frozen weights with `policy`. `policy` has not trained yet."""
        return self.load(backend)

    def load_reference(self, backend: Backend, policy: Network) -> Network:
        """The frozen policy that KL is measured from. `policy` has not trained yet."""
        return self.load(backend)

    def load_frozen(self, backend: Backend) -> Network:
        """A network at the starting weights that only scores and samples. It may take less memory than `load`."""
        return self.load(backend)

    def load_critic(self, backend: Backend) -> Network:
        """A network whose `forward` gives "values", for an advantage such as GAE."""
        raise RlplugError(f"The {title(self)} has no critic. Choose an advantage that needs none.")

    def export(self, network: Network, folder: Path, adapter: bool, dtype: str) -> None:
        """Writes a trained policy for use elsewhere. It may go on training, unless an adapter was merged into it."""
        raise RlplugError(f"The {title(self)} has no export. Its weights are in the run's checkpoints.")


@dataclass(kw_only=True)
class Sampler(Component, ABC):
    """The inference engine, which answers a generator's requests with completions."""

    kind = "sampler"
    logprobs_mode: ClassVar[Literal["processed", "raw"]] = "raw"
    """Whether its log-probs include the temperature. Raw ones are accepted only at temperature 1."""
    own_weights: ClassVar[bool] = False
    """Whether it samples from a copy of the weights, which an update leaves alone. `trainer.overlap` needs that."""
    concurrent: ClassVar[bool] = False
    """Whether several threads may be in `sample` at once, and `refresh` may run meanwhile, as under `trainer.max_lag`.

    Completions under way then go on with the new weights, and `sample` sets each turn's `versions`. A subclass that
    overrides `sample` must set this again.
    """
    runs_processors: ClassVar[bool] = False
    """Whether it follows `Sampling.processors`, and sets `Turn.processor_states`."""

    may_change: ClassVar[tuple[str, ...]] = ("retries",)  # A resumed run may set this differently.

    retries: int = option(3, at_least=0)
    """How often a request that got no completion is sent again."""

    @abstractmethod
    def sample(self, requests: Sequence[Request], runtime: Runtime) -> Sequence[Turn | None]:
        """A completion to each request, or None where it failed. All requests share a policy and a `Sampling`."""

    def refresh(self, runtime: Runtime) -> None:
        """Copies each policy's weights. Once it returns, new requests get those.

        With `own_weights`, and in any asynchronous run, the trainer's thread calls it whenever a policy's `version` may
        have changed.
        """

    def device_share(self, config: Any, free_bytes: float) -> float:
        """The share of the trainer's device that another process will take for it. The memory plan leaves that free."""
        return 0.0


@dataclass(kw_only=True)
class Backend(Component, ABC):
    """A framework: arrays, gradients and the optimiser. It should import the framework only when it is used.

    For `rlplug export`, its networks define `save_merged`. If it has the options `device`, `precision` or `fast`, an
    export sets them to `cpu`, `fp32` and false.
    """

    kind = "backend"
    framework: ClassVar[str]
    """The library whose arrays and modules it uses, such as "torch". `Needs.backend` is compared with this."""

    @property
    @abstractmethod
    def xp(self) -> ArrayNamespace:
        """The array functions that losses are written with."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seeds the framework's global random generator."""

    @abstractmethod
    def score(self, network: Network, turns: Sequence[Turn]) -> dict[str, Floats]:
        """`network.forward` without gradients."""

    def score_each(self, network: Network, batches: Sequence[Sequence[Turn]]) -> list[dict[str, Floats]]:
        """`score` of each micro-batch."""
        return [self.score(network, batch) for batch in polling(batches)]

    @abstractmethod
    def optimizer(self, network: Network, settings: AdamW) -> Optimizer:
        """An optimiser for the network's trained weights.

        For a policy, `settings` is the config's `trainer`, whose `optimizer` has passed `check_optimizer`.
        """

    def check_optimizer(self, rule: UpdateRule) -> None:
        """Raises `RlplugError` if `optimizer` would not follow this choice of `trainer.optimizer`."""
        if type(rule) is not OnlyAdamW:
            raise RlplugError(f"The {title(self)} has only AdamW. Set trainer.optimizer=adamw.")

    @abstractmethod
    def hardware(self) -> dict[str, Any]:
        """The "device" and "precision" in use. Raises `RlplugError` if what was asked for is missing."""

    def load_language_model(self, model: Any, critic: bool) -> Network:
        """Loads a Hugging Face causal language model, for `model=causal_lm`, `model=scratch` and `teacher=local`.

        `model` has the options of `model=causal_lm`. Its `folder` holds the files, and `tokenizer()` gives the
        tokenizer. If `model.frozen`, no weight trains. A critic gives "values", and a policy scores and samples.
        """
        raise self._loads_no_language_model()

    def check_language_model(self, model: Any) -> None:
        """Raises `RlplugError` if `load_language_model` would not follow `model`'s options, such as `quantize`."""
        if type(self).load_language_model is Backend.load_language_model:  # No subclass overrides it.
            raise self._loads_no_language_model()

    def _loads_no_language_model(self) -> RlplugError:
        return RlplugError(
            f"The {title(self)} cannot load a Hugging Face model. "
            "Add load_language_model(model, critic) to it, or choose another backend or model."
        )

    def plan_memory(self, config: Any, training: bool, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """`Model.plan_memory` for a run whose model uses `load_language_model`. By default there is no plan."""
        return {}

    def use_processors(self, processors: Sequence[Processor]) -> None:
        """Called before any model loads, if the run has logits processors. `Sampling.processors` names these."""
        raise RlplugError(f"The {title(self)} runs no logits processors. Remove generator.processors.")

    def can_retry(self) -> bool:
        """Whether a pass that ran out of memory may be tried again."""
        return not several_processes()  # Other ranks may be waiting in a collective.

    def start_checkpointing(self) -> bool:
        """Turns activation checkpointing on for the rest of the run. False if it is on already, or is not allowed."""
        return False

    def processes(self) -> AbstractContextManager[bool]:
        """The context of a whole run, in which a back end joins the processes that torchrun has started.

        Entering it gives True on the main rank, which drives the run. Any other rank computes for the main one until
        the run is over, and only then gets False.
        """
        if several_processes():
            raise RlplugError(f"The {title(self)} runs in one process. Start it without torchrun.")
        return nullcontext(True)

    def metrics(self) -> dict[str, float]:
        """The back end's own metrics, which are logged after each step."""
        return {}
