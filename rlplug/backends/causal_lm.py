"""`model=causal_lm`: a Hugging Face causal language model, on any back end that defines `load_language_model`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.adapter_files import write_adapter
from rlplug.backends.hf.hub import fetch, model_folder
from rlplug.backends.hf.image_processor import export_processor
from rlplug.backends.hf.model_files import has_experts, read_config, text_config, write_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.hf.tokenizer_files import copy_tokenizer, has_tokenizer, save_tokenizer, write_generation_config
from rlplug.backends.language_network import LanguageNetwork, Snapshot
from rlplug.backends.lora import DEFAULT_ALPHA, FULL_TRAINING_LR, LoRA
from rlplug.backends.router_replay import refuse
from rlplug.interfaces.compute import Backend
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.hookspecs import hookimpl
from rlplug.interfaces.images import Image
from rlplug.interfaces.networks import Network
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.settings import Config
from rlplug.runs.safetensors_bytes import follow_umask

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class CausalLM(Pretrained):
    """A causal language model from the Hugging Face hub or a folder.

    Dropout is always off, so that the policy which trains is the one that sampled.
    """

    check_prompts: bool = True
    """False lets the chat template drop or rewrite the text of messages, for a template that is meant to."""

    @cached_property
    def text(self) -> ChatTokenizer:
        """The tokenizer."""
        return ChatTokenizer(
            self.folder, self.trust_remote_code, self._adapter_folder, self.check_prompts, self.processor_kwargs
        )

    @cached_property
    def _adapter_folder(self) -> Path | None:
        """The folder of `adapter`, which may have a tokenizer, a chat template or end tokens of its own."""
        if not self.adapter:
            return None
        return fetch(self.adapter, "model.adapter", self.adapter_revision)

    @property
    def loads_all_weights(self) -> bool:
        return type(self) is CausalLM  # A subclass may load or train less than its files hold.

    def check(self, config: Config) -> None:
        if self.quantize and not self.has_adapter:
            raise RlplugError("Quantised weights cannot be trained. Add model.lora.rank=8 to train an adapter on them.")
        if self.router_replay and (config.sampler.own_weights or config.trainer.asynchronous):
            refuse("it reads the experts from the run's own network, and needs sampler=local in a synchronous run")
        self.lora.check()
        config.backend.check_language_model(self)

    def check_images(self, image: Image, config: Config) -> None:
        self.text.images.count(image)  # It refuses a model without a tower.
        if isinstance(config.backend, Framework):
            config.backend.check_tower(self)

    @hookimpl
    def rlplug_run_start(self, runtime: Runtime) -> None:
        """Logs what an adapter trains."""
        first_policy = runtime.config.generator.policies()[0]
        network = runtime.policy(first_policy).network
        if not self.has_adapter or not isinstance(network, LanguageNetwork):
            return
        adapter = network.adapter()
        if adapter is None:
            return
        config = text_config(read_config(self.folder))
        blocks = config.get("num_hidden_layers") or config.get("n_layer") or 0
        logger.info("%s", adapter.summary(blocks))
        lr = runtime.config.trainer.lr
        if 0 < lr <= FULL_TRAINING_LR and adapter.scale * adapter.rank <= DEFAULT_ALPHA:
            logger.info("If trainer.lr=%g is your rate for full training, an adapter needs about %g.", lr, 10 * lr)

    def tokenizer(self) -> ChatTokenizer:
        return self.text

    def plan_memory(self, config: Config, training: bool, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return config.backend.plan_memory(config, training, earlier)

    def load(self, backend: Backend) -> Network:
        network = backend.load_language_model(self, critic=False)
        if self.router_replay:
            if not isinstance(network, LanguageNetwork):
                refuse("it needs backend=torch or backend=mlx")
            network.start_router_replay()
        return network

    def load_critic(self, backend: Backend) -> Network:
        return backend.load_language_model(self, critic=True)

    def load_another(self, backend: Backend, policy: Network) -> Network:
        """A further policy. A built-in back end's is a clone that shares frozen weights. Any other loads again."""
        if isinstance(policy, LanguageNetwork):
            return policy.clone()
        return self.load(backend)

    def load_frozen(self, backend: Backend) -> Network:
        """The starting model, for scoring and sampling only. Where it can, it loads as the smaller `FrozenLM`."""
        if not self.loads_all_weights or self.has_adapter:
            return self.load(backend)
        frozen = FrozenLM(name=str(self.folder), quantize=self.quantize, trust_remote_code=self.trust_remote_code)
        frozen.processor_kwargs = self.processor_kwargs  # Under torchrun, each rank makes its own tokenizer.
        frozen.text = self.text
        return frozen.load(backend)

    def load_reader(self, backend: Backend, writer: ChatTokenizer) -> Network:
        """`load_frozen`, for a model that reads the ids which another model's tokenizer makes."""
        network = self.load_frozen(backend)
        if isinstance(network, LanguageNetwork):
            network.tokenizer.writer = writer
        return network

    def load_reference(self, backend: Backend, policy: Network) -> Network:
        """The model that KL is measured from: `model.reference`, or the cheapest exact copy of the starting policy."""
        if self.reference is not None:
            return self._other_model(self.reference).load_reader(backend, self.text)
        if isinstance(policy, LanguageNetwork):
            if self.has_adapter:
                return Snapshot(policy)
            if self._frozen_copy_is_exact(policy):
                return self.load_frozen(backend)
        return self.load(backend)

    def _other_model(self, reference: str) -> "CausalLM":
        """The model that `model.reference` names, which must have the policy's vocabulary."""
        folder = model_folder(reference, "model.reference", with_code=self.trust_remote_code)
        other = replace(self, name=str(folder), lora=LoRA(), adapter=None)
        # An adapter's tokenizer may have renamed a spare token, so the base model's vocabulary counts too.
        ours = [self, replace(self, adapter=None)]
        if not any(model.text.vocabulary() == other.text.vocabulary() for model in ours):
            raise RlplugError(f"model.reference has another vocabulary than {self.name}. Choose one of its family.")
        return other

    def _frozen_copy_is_exact(self, policy: LanguageNetwork) -> bool:
        """Whether a frozen copy has the policy's own log-probs, so that KL starts at 0."""
        if has_experts(self.folder):  # Frozen experts compute with other kernels.
            return False
        config = read_config(self.folder)
        stored_in_float16 = "float16" in (config.get("dtype"), config.get("torch_dtype"))
        # Sharded float16 weights are simply cast to bfloat16 when frozen, but rounded with noise when trained.
        return not (stored_in_float16 and policy.options.shards_weights)

    def export(self, network: Network, folder: Path, adapter: bool, dtype: str) -> None:
        """Writes a Hugging Face folder: only the PEFT adapter if `adapter` is true, and else the merged model."""
        if adapter:
            self._export_adapter(network, folder, dtype)
        else:
            network.save_merged(folder, dtype)
            write_config(self.folder, folder, dtype)
        if self._adapter_folder and has_tokenizer(self._adapter_folder):
            save_tokenizer(self.text.inner, folder)
        elif not adapter or "vision_config" in read_config(self.folder):  # A processor loads only with its tokenizer.
            copy_tokenizer(self.text.inner, self.folder, folder)
        export_processor(self.folder, self._adapter_folder, folder, self.processor_kwargs)
        write_generation_config(self.folder, folder, self.text.end_ids)
        follow_umask(folder)

    def _export_adapter(self, network: Network, folder: Path, dtype: str) -> None:
        if not isinstance(network, LanguageNetwork):
            raise RlplugError(f"{type(network).__name__} cannot write its adapter alone. Export it without --adapter.")
        adapter = network.adapter()
        if adapter is None:
            raise RlplugError("This run trained all the weights, so it has no adapter. Export it without --adapter.")
        write_adapter(adapter.rounded(dtype, network.options.rounding), folder, self.name, self.revision)


@dataclass(kw_only=True)
class FrozenLM(CausalLM):
    """A model that never trains, such as a teacher. Like an adapter's base, it has no float32 copy or gradients."""

    frozen = True
