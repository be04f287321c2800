"""The base classes of what computes: models, samplers and back ends."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.options import Component, option, title
from rlplug.interfaces.types import Array, Floats, Prompt, Request, Sampling, Stop, Turn

if TYPE_CHECKING:
    from rlplug.interfaces.arrays import ArrayNamespace
    from rlplug.training.runtime import Runtime

Objective: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
"""From a network's outputs to named scalars, of which "loss" is differentiated."""


def several_processes() -> bool:
    """Whether torchrun has started this as one of several."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


class Tokenizer(ABC):
    context_length: int | None = None
    end_ids: frozenset[int] = frozenset()

    @abstractmethod
    def encode(self, prompt: Prompt, **template_options: Any) -> list[int]:
        """The ids of a whole prompt, ready for the reply."""

    @abstractmethod
    def decode(self, ids: Sequence[int], special: bool = False) -> str: ...

    def stop_reason(self, ids: Sequence[int], sampling: Sampling) -> Stop | None:
        """Why a reply ends at the last of these tokens, if it does."""
        if ids[-1] in self.end_ids:
            return Stop.END
        if sampling.stop:
            # A token holds at least one byte. One more keeps a leading space that decoding would strip.
            tail = self.decode(ids[-max(len(stop.encode()) for stop in sampling.stop) - 1 :], special=True)
            if any(stop in tail for stop in sampling.stop):
                return Stop.STRING
        return Stop.LENGTH if len(ids) >= sampling.max_new_tokens else None

    def reply(self, request: Request, ids: list[int], logprobs: Sequence[float], stop: Stop) -> Turn:
        """The turn. Its text lacks the end token, and runs to the end of a stop string."""
        text = self.decode(ids[: -1 if stop is Stop.END else None])
        end = min((text.index(each) + len(each) for each in request.sampling.stop if each in text), default=None)
        return request.reply(ids, logprobs, text[:end], stop)

    def quote(self, text: str) -> str:
        """For a model's words within a prompt: `encode` then keeps a special token that they spell out as text."""
        return text

    def encode_after(
        self, history: Prompt, reply: Sequence[int], messages: list[dict[str, Any]], **template_options: Any
    ) -> list[int]:
        """The ids that close the sampled `reply` to `history`, add `messages` and open the next reply."""
        raise NotImplementedError(f"{type(self).__name__} cannot continue a conversation.")


class Network(ABC):
    """A loaded model, written in one back end's framework."""

    module: Any
    """A `torch.nn.Module` or an `mlx.nn.Module`. The back end trains and saves its unfrozen parameters."""
    vocabulary_size: int | None = None
    """How many tokens a policy chooses among, if it has a vocabulary."""

    @abstractmethod
    def forward(self, turns: Sequence[Turn]) -> dict[str, Array]:
        """Float32 vectors over the turns' sampled tokens, end to end.

        A policy gives "logprobs" and "entropy". A critic gives "values", each of the state before its token.
        """

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        """A reply to each request. They share their sampling settings."""
        raise NotImplementedError(f"{type(self).__name__} does not sample.")

    def split(self, turns: Sequence[Turn], max_tokens: int) -> list[list[Turn]]:
        """Micro-batches within the budget, in any order. A turn that exceeds it goes alone."""
        batches: list[list[Turn]] = []
        longest = 0
        for turn in sorted(turns, key=lambda turn: -len(turn.prompt_ids) - len(turn.ids)):
            if not batches or longest * (len(batches[-1]) + 1) > max_tokens:
                batches.append([])
                longest = len(turn.prompt_ids) + len(turn.ids)
            batches[-1].append(turn)
        return batches


@dataclass(kw_only=True)
class Model(Component, ABC):
    """Says which networks a run trains."""

    kind = "model"

    @property
    def has_adapter(self) -> bool:
        """Whether only an adapter trains, which `export` can write alone."""
        return False

    def tokenizer(self) -> Tokenizer | None:
        """None for a model that reads no text."""
        return None

    @abstractmethod
    def load(self, backend: Backend) -> Network:
        """A policy at its starting weights. The back end's generator is seeded alike before each call."""

    def load_another(self, backend: Backend, policy: Network) -> Network:
        """A further policy, which may share frozen weights with `policy`. That is still at its starting weights."""
        return self.load(backend)

    def load_reference(self, backend: Backend, policy: Network) -> Network:
        """The frozen policy that KL is measured from. `policy` is still at its starting weights."""
        return self.load(backend)

    def load_critic(self, backend: Backend) -> Network:
        raise RlplugError(f"The {title(self)} has no critic. Choose an advantage that needs none.")

    def export(self, network: Network, folder: Path, adapter: bool, dtype: str) -> None:
        """Writes a trained policy for use elsewhere. It may go on training, unless an adapter was merged into it."""
        raise RlplugError(f"The {title(self)} has no export. Its weights are in the run's checkpoints.")


@dataclass(kw_only=True)
class Sampler(Component, ABC):
    """The engine under any generator."""

    kind = "sampler"
    logprobs_mode: ClassVar[Literal["processed", "raw"]] = "raw"
    """Whether its log-probs include the temperature. Raw ones are accepted only at temperature 1."""
    own_weights: ClassVar[bool] = False
    """Whether it samples from a copy of the weights, which an update leaves alone. `trainer.overlap` needs that."""

    may_change: ClassVar[tuple[str, ...]] = ("retries",)

    retries: int = option(3, at_least=0)
    """How often a request that got no reply is sent again."""

    @abstractmethod
    def sample(self, requests: Sequence[Request], runtime: Runtime) -> Sequence[Turn | None]:
        """A reply to each request, or None where it failed. They share a policy and sampling settings."""

    def refresh(self, runtime: Runtime) -> None:
        """Brings its own weights up to each policy's `version`. The core calls it whenever that may have changed."""


@dataclass(kw_only=True)
class AdamW:
    lr: float = option(1e-5, at_least=0)
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = option(1e-8, above=0)
    weight_decay: float = option(0.0, at_least=0)
    max_grad_norm: float = option(1.0, at_least=0)
    """0 turns clipping off."""


class Optimizer(ABC):
    """AdamW with bias correction over one network, on float32 weights."""

    @abstractmethod
    def accumulate(self, turns: Sequence[Turn], objective: Objective) -> dict[str, float]:
        """Adds one micro-batch's gradient, and returns the objective's scalars."""

    @abstractmethod
    def gradient_norm(self) -> float: ...

    @abstractmethod
    def gradients(self) -> dict[str, Floats]:
        """A copy of what has accumulated, by parameter name."""

    @abstractmethod
    def step(self, lr: float, gradient_scale: float) -> None:
        """Applies the accumulated gradient, times `gradient_scale`."""

    @abstractmethod
    def clear(self) -> None:
        """Drops the accumulated gradient."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes `weights.safetensors` and `optimizer.safetensors`."""

    @abstractmethod
    def load_weights(self, folder: Path) -> None: ...

    @abstractmethod
    def load_moments(self, folder: Path) -> None: ...


@dataclass(kw_only=True)
class Backend(Component, ABC):
    """Arrays, gradients and the optimiser. It imports its framework only when it is used."""

    kind = "backend"
    framework: ClassVar[str]
    """What `Needs.backend` is compared with."""

    @property
    @abstractmethod
    def xp(self) -> ArrayNamespace: ...

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seeds the framework's own generator."""

    @abstractmethod
    def score(self, network: Network, turns: Sequence[Turn]) -> dict[str, Floats]:
        """`network.forward` without gradients."""

    @abstractmethod
    def optimizer(self, network: Network, settings: AdamW) -> Optimizer: ...

    @abstractmethod
    def hardware(self) -> dict[str, Any]:
        """The device and precision in use. Raises `RlplugError` if what was asked for is missing."""

    def processes(self) -> AbstractContextManager[bool]:
        """Entered for a run. Gives False, once the run is over, in a process that has only computed for another."""
        if several_processes():
            raise RlplugError(f"backend={self.framework} runs in one process. Start it without torchrun.")
        return nullcontext(True)

    def metrics(self) -> dict[str, float]:
        """Logged after each step."""
        return {}
