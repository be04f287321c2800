from collections.abc import Sequence
from dataclasses import dataclass, field

from rlplug import Array, Config, FrozenCopy, Needs, Request, RlplugError, Runtime, Sampler, Turn, option
from rlplug.toolkit import BackgroundSampler


@dataclass
class Local(Sampler):
    """Samples from the policy's own weights, in this process. An asynchronous run samples from a copy of them."""

    logprobs_mode = "processed"  # vLLM's word: the log-probs already include the temperature.
    runs_processors = True
    concurrent = True
    may_change = ("batch_size",)  # A resumed run may change it.

    batch_size: int = option(256, at_least=1)
    """The most completions that are decoded at a time."""
    _background: BackgroundSampler | None = field(default=None, init=False, repr=False, compare=False)
    _copies: dict[str, FrozenCopy] = field(default_factory=dict, init=False, repr=False, compare=False)
    _versions: dict[str, int] = field(default_factory=dict, init=False, repr=False, compare=False)

    def refresh(self, runtime: Runtime) -> None:
        versions = {name: runtime.policy(name).version for name in runtime.config.generator.policies()}
        if runtime.evaluating or versions == self._versions:
            return
        if self._background is None:
            self._copies = {name: runtime.frozen_copy("sampler", policy=name, saved=False) for name in versions}
            networks = {name: copy.network for name, copy in self._copies.items()}
            self._background = BackgroundSampler(networks, runtime.tokenizer, self.batch_size)
        with self._background.changing_weights(versions):
            for copy in self._copies.values():
                copy.move_towards_policy(1.0)
        self._versions = versions

    def close(self) -> None:
        if self._background is not None:
            self._background.close()
        self._background = None
        self._copies = {}
        self._versions = {}

    def sample(self, requests: Sequence[Request], runtime: Runtime) -> list[Turn]:
        if runtime.config.trainer.asynchronous and not runtime.evaluating:
            background = self._background
            if background is None:
                raise RlplugError("The run has ended.")
            return background.sample(requests)
        return runtime.policy(requests[0].policy).network.sample_queue(requests, self.batch_size)


@dataclass
class Coarse(Local):
    """Samples from a stale or rounded copy of the policy, to study a sampler that differs from the trainer.

    It saves no time or memory. Evaluation samples from the policy itself.
    """

    bits: int | None = option(None, at_least=2, at_most=16)
    """Rounds each row of the copy's matrices to signed integers of this many bits, as INT8 inference does. On torch."""
    every: int = option(1, at_least=1)
    """The number of steps between refreshes of the copy's weights."""

    def needs(self) -> Needs:
        return Needs(frozen_copies=1, backend="torch" if self.bits else None)

    def check(self, config: Config) -> None:
        if len(config.generator.policies()) > 1:
            raise RlplugError("sampler=coarse copies a single policy. Let the roles share one, or use sampler=local.")
        if getattr(config.model, "router_replay", False):
            raise RlplugError("sampler=coarse keeps no routes. Set model.router_replay=false.")
        if self.bits and getattr(config.model, "has_adapter", False):
            raise RlplugError("sampler.bits would round only the adapter. Train all weights, or set sampler.bits=null.")

    def setup(self, runtime: Runtime) -> None:
        self._copy = runtime.frozen_copy("sampler")
        self._copied_in: int | None = None

    def sample(self, requests: Sequence[Request], runtime: Runtime) -> list[Turn]:
        if runtime.evaluating:
            return super().sample(requests, runtime)
        if self._copied_in is None or runtime.step >= self._copied_in + self.every:
            self._copy_weights()
            self._copied_in = runtime.step
        turns = self._copy.network.sample_queue(requests, self.batch_size)
        self._copy.network.drop_kv_cache()  # Training takes turns with it for memory.
        return turns

    def state_dict(self) -> dict[str, int | None]:
        return {"copied_in": self._copied_in}

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        self._copied_in = state["copied_in"]

    def _copy_weights(self) -> None:
        self._copy.move_towards_policy(1.0)
        if self.bits:
            with self._copy.edit_weights() as module:
                for weight in module.parameters():
                    if weight.requires_grad and weight.ndim > 1:
                        weight.copy_(_rounded(weight, self.bits))


def _rounded(matrix: Array, bits: int) -> Array:
    """Absmax quantisation of a torch tensor, with one scale for each row."""
    largest_integer = 2 ** (bits - 1) - 1
    scale = matrix.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / largest_integer
    return (matrix / scale).round() * scale
