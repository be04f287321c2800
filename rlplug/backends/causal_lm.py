"""The component for a Hugging Face causal language model."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rlplug import Backend, Config, Model, Network, RlplugError
from rlplug.backends.frameworks import Framework
from rlplug.backends.hub import DEFAULT_MODEL, model_folder
from rlplug.backends.tokenizer import ChatTokenizer


@dataclass(kw_only=True)
class CausalLM(Model):
    """A causal language model from the Hugging Face hub or a folder."""

    name: str = DEFAULT_MODEL
    revision: str | None = None
    reference: str | None = None
    """A model with the same vocabulary to measure KL from, in place of the starting policy."""
    trust_remote_code: bool = False

    @cached_property
    def folder(self) -> Path:
        return model_folder(self.name, "model.name", self.revision, self.trust_remote_code)

    @cached_property
    def text(self) -> ChatTokenizer:
        return ChatTokenizer(self.folder, self.trust_remote_code)

    def check(self, config: Config) -> None:
        if not isinstance(config.backend, Framework):
            raise RlplugError("model=causal_lm runs only with backend=torch or backend=mlx.")
        if self.reference and not config.needs().ref_logprobs:
            raise RlplugError("model.reference is set, but nothing uses a reference. Set loss.kl.coef, or remove it.")

    def tokenizer(self) -> ChatTokenizer:
        return self.text

    def load(self, backend: Backend) -> Network:
        return self._load(backend, critic=False)

    def load_critic(self, backend: Backend) -> Network:
        return self._load(backend, critic=True)

    def load_reference(self, backend: Backend, policy: Network) -> Network:
        if self.reference is None:
            return self.load(backend)
        folder = model_folder(self.reference, "model.reference", None, self.trust_remote_code)
        other = replace(self, name=str(folder))
        if other.text.vocabulary() != self.text.vocabulary():
            raise RlplugError(f"model.reference has another vocabulary than {self.name}. Choose one of its family.")
        return other.load(backend)

    def _load(self, backend: Backend, critic: bool) -> Network:
        assert isinstance(backend, Framework)
        network: Network = backend.engine.load(self, critic)
        return network
