"""The component for a Hugging Face causal language model."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from rlplug import Backend, Config, Model, Network, RlplugError
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.adapter_files import read_adapter, write_adapter
from rlplug.backends.hf.hub import DEFAULT_MODEL, fetch, model_folder
from rlplug.backends.hf.model_files import read_config, write_config
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.language_network import LanguageNetwork, Snapshot
from rlplug.backends.lora import Adapter, LoRA, Shapes, new_adapter


@dataclass(kw_only=True)
class CausalLM(Model):
    """A causal language model from the Hugging Face hub or a folder."""

    name: str = DEFAULT_MODEL
    revision: str | None = None
    lora: LoRA = field(default_factory=LoRA)
    quantize: int = 0
    """Bits for the frozen weights under an adapter; 0 leaves them as they are."""
    adapter: str | None = None
    """A PEFT adapter to train on. It brings its own rank, scale and layers."""
    reference: str | None = None
    """A model with the same vocabulary to measure KL from, in place of the starting policy."""
    trust_remote_code: bool = False

    @cached_property
    def folder(self) -> Path:
        return model_folder(self.name, "model.name", self.revision, self.trust_remote_code)

    @cached_property
    def text(self) -> ChatTokenizer:
        return ChatTokenizer(self.folder, self.trust_remote_code)

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora.rank or self.adapter)

    def check(self, config: Config) -> None:
        if not isinstance(config.backend, Framework):
            raise RlplugError("model=causal_lm runs only with backend=torch or backend=mlx.")
        if self.quantize and not self.has_adapter:
            raise RlplugError("Quantised weights cannot be trained. Add model.lora.rank=8 to train an adapter on them.")
        if self.lora.targets and not self.lora.rank:
            raise RlplugError("model.lora.targets needs a model.lora.rank. Without one, all the weights train.")
        config.backend.check_bits(self.quantize)

    def tokenizer(self) -> ChatTokenizer:
        return self.text

    def load(self, backend: Backend) -> Network:
        return self._load(backend, critic=False)

    def load_another(self, backend: Backend, policy: Network) -> Network:
        assert isinstance(policy, LanguageNetwork)
        return policy.twin()

    def load_critic(self, backend: Backend) -> Network:
        return self._load(backend, critic=True)

    def load_reference(self, backend: Backend, policy: Network) -> Network:
        if self.reference is None:
            assert isinstance(policy, LanguageNetwork)
            return Snapshot(policy) if self.has_adapter else self.load(backend)
        folder = model_folder(self.reference, "model.reference", None, self.trust_remote_code)
        other = replace(self, name=str(folder), lora=LoRA(), adapter=None)
        if other.text.vocabulary() != self.text.vocabulary():
            raise RlplugError(f"model.reference has another vocabulary than {self.name}. Choose one of its family.")
        return other.load(backend)

    def export(self, network: Network, folder: Path, adapter: bool, dtype: str) -> None:
        assert isinstance(network, LanguageNetwork)
        if not adapter:
            network.save_merged(folder, dtype)
            write_config(self.folder, folder, dtype)
            self.text.inner.save_pretrained(folder)
        elif trained := network.adapter():
            write_adapter(trained, folder, self.name, self.revision)
        else:
            raise RlplugError("This run trained all the weights, so it has no adapter. Export it without --adapter.")

    def starting_adapter(self, shapes: Shapes, backend: Framework) -> Adapter | None:
        if self.adapter is None:
            return new_adapter(self.lora, shapes, backend.last_seed) if self.lora.rank else None
        adapter = read_adapter(fetch(self.adapter, "model.adapter"), self.name, backend.engine.read_tensors)
        if self.lora.rank not in (0, adapter.rank):
            raise RlplugError(f"model.adapter has rank {adapter.rank}. Remove model.lora.rank={self.lora.rank}.")
        adapter.check_fits(shapes)
        return adapter

    def _load(self, backend: Backend, critic: bool) -> Network:
        assert isinstance(backend, Framework)
        network: Network = backend.engine.load(self, critic)
        config = read_config(self.folder)
        network.vocabulary_size = (config.get("text_config") or config).get("vocab_size")
        return network
