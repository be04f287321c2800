"""`model=reactive`, after Reactive AI's RxNN. Its networks are in `nn/`, imported late since they need torch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlplug import Backend, Config, Model, Needs, Network, RlplugError, Runtime, option
from rlplug.toolkit import existing_path
from rlplug_memory.memory import Initialisation, ShortTermMemory, SuppliesMemory
from rlplug_memory.recall import WORDS
from rlplug_memory.vocabulary import ByteVocabulary, PretrainedVocabulary, Vocabulary, WordVocabulary

if TYPE_CHECKING:
    from rlplug_memory.nn.networks import ReactivePolicy
    from rlplug_memory.nn.transformer import Dimensions

POLICY = "default"
WEIGHTS = "model.safetensors"
ARCHITECTURE = "reactive.json"


@dataclass(kw_only=True)
class Reactive(Model):
    """The Reactive Transformer: it sees only the current query, and keeps the conversation in memory slots.

    Each layer has self-attention, cross-attention to that layer's slots, and a gated SiLU feed-forward block, all with
    pre-RMSNorm. RoPE applies to tokens, and never to slots. The decoder is causal. The encoder is bidirectional, shares
    the embedding and the memory, and gives each layer's states E.

    Writing an interaction sets M = M + Attention(queries=N(M), keys=values=E) in each layer, where N(x) = g * w * x /
    sqrt(rms(x) + 1e-6) + (1 - g) * x. w starts at 1, and g at sigmoid(-4). Each update replays an episode's writes, and
    that replay is what trains the encoder and the memory attention.
    """

    suggests = {"backend": {"precision": "fp32"}}  # A default for the back end.

    vocabulary: str = "bytes"
    """bytes, recall (that task's words), or a Hugging Face tokenizer's folder or hub name."""
    layers: int = option(2, at_least=1)
    width: int = option(64, at_least=2)
    heads: int = option(4, at_least=1)
    feed_forward: int = option(128, at_least=1)
    """The hidden size of the feed-forward blocks."""
    slots: int = option(8, at_least=1)
    """The number of memory vectors in each layer. Slots have no weights, so evaluation may use another number."""
    initial_memory: Initialisation = "normal"
    """With ones or zeros, all slots stay equal for ever.

    `normal` has the deviation 0.02, `standard` 1, and `uniform` lies between 0 and 0.02.
    """
    weights: Path | None = None
    """An export, or a run's `warm_start` folder, to start from in place of random weights."""

    def needs(self) -> Needs:
        return Needs(backend="torch")

    def check(self, config: Config) -> None:
        if not isinstance(config.generator, SuppliesMemory):
            raise RlplugError("model=reactive needs a memory for each turn. Use generator=memory.")
        if self.width % (2 * self.heads):
            raise RlplugError("RoPE rotates pairs of features, so make model.width a multiple of twice model.heads.")
        if getattr(config.backend, "precision", None) in ("bf16", "fp16"):
            raise RlplugError("model=reactive computes in float32. Set backend.precision=fp32.")
        if self.weights is not None:
            self._check_weights(existing_path(self.weights, "model.weights"))

    @cached_property
    def loaded_vocabulary(self) -> Vocabulary:
        if self.vocabulary == "recall":
            return WordVocabulary(WORDS)
        if self.vocabulary == "bytes":
            return ByteVocabulary()
        return PretrainedVocabulary(self.vocabulary)

    def tokenizer(self) -> Vocabulary:
        return self.loaded_vocabulary

    def memory(self) -> ShortTermMemory:
        return ShortTermMemory(self.layers, self.slots, self.width, self.initial_memory)

    def load(self, backend: Backend) -> Network:
        from rlplug_memory.nn.networks import ReactivePolicy

        network = ReactivePolicy(self._dimensions(), self.loaded_vocabulary, _device(backend))
        if self.weights is not None:
            network.load(self.weights.expanduser() / WEIGHTS)
            network.copy_embedding_for_rewards()
        return network

    def load_critic(self, backend: Backend) -> Network:
        from rlplug_memory.nn.networks import ReactiveCritic

        return ReactiveCritic(self._dimensions(), _device(backend))

    def setup(self, runtime: Runtime) -> None:
        policy_network(runtime).train_only_memory(only=False)

    def export(self, network: Network, folder: Path, adapter: bool, dtype: str) -> None:
        if adapter:
            raise RlplugError("model=reactive trains all its weights and has no adapter. Export without --adapter.")
        as_reactive(network).save(folder / WEIGHTS, dtype)
        (folder / ARCHITECTURE).write_text(json.dumps(self._architecture(), indent=2), encoding="utf-8")

    def _architecture(self) -> dict[str, Any]:
        """The options that decide what the weights mean. An export stores them."""
        return {
            "vocabulary": self.vocabulary,
            "layers": self.layers,
            "width": self.width,
            "heads": self.heads,
            "feed_forward": self.feed_forward,
        }

    def _dimensions(self) -> Dimensions:
        from rlplug_memory.nn.transformer import Dimensions

        return Dimensions(self.loaded_vocabulary.size, self.layers, self.width, self.heads, self.feed_forward)

    def _check_weights(self, folder: Path) -> None:
        if not ((folder / WEIGHTS).is_file() and (folder / ARCHITECTURE).is_file()):
            raise RlplugError(f"model.weights: {folder} is not a reactive model. Make one with rlplug export.")
        own = self._architecture()
        try:
            saved = json.loads((folder / ARCHITECTURE).read_bytes())
            fixes = [f"model.{name}={saved[name]}" for name in own if saved[name] != own[name]]
        except (ValueError, LookupError, TypeError) as error:
            raise RlplugError(f"{folder / ARCHITECTURE} is damaged ({error!r}). Copy or export it again.") from error
        if fixes:
            raise RlplugError(f"The weights in {folder} are those of another architecture. Add {' '.join(fixes)}.")


def reactive(config: Config, user: str) -> Reactive:
    """The run's model, which must be `Reactive`. `user` names the component that needs it, for the error."""
    if not isinstance(config.model, Reactive):
        raise RlplugError(f"{user} works only with model=reactive. Choose that, or start from experiment=memory.")
    return config.model


def as_reactive(network: Network) -> ReactivePolicy:
    from rlplug_memory.nn.networks import ReactivePolicy

    assert isinstance(network, ReactivePolicy), "the components' checks allow only model=reactive"
    return network


def policy_network(runtime: Runtime) -> ReactivePolicy:
    return as_reactive(runtime.policy(POLICY).network)


def _device(backend: Backend) -> Any:
    """The torch device on which the back end makes its arrays."""
    return backend.xp.asarray(np.zeros(1)).device
