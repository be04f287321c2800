"""A pretrained model's options and files, which is all that a framework needs to load it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rlplug.backends.hf.adapter_files import TensorReader, read_adapter
from rlplug.backends.hf.hub import DEFAULT_MODEL, fetch, model_folder
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.lora import Adapter, LoRA, Shapes, new_adapter
from rlplug.interfaces.compute import Model
from rlplug.interfaces.errors import RlplugError


@dataclass(kw_only=True)
class Pretrained(Model):
    locations = ("name", "adapter", "reference")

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

    def starting_adapter(self, shapes: Shapes, seed: int, read_tensors: TensorReader) -> Adapter | None:
        if self.adapter is None:
            return new_adapter(self.lora, shapes, seed) if self.lora.rank else None
        adapter = read_adapter(fetch(self.adapter, "model.adapter"), self.name, read_tensors)
        if self.lora.rank not in (0, adapter.rank):
            raise RlplugError(f"model.adapter has rank {adapter.rank}. Remove model.lora.rank={self.lora.rank}.")
        adapter.check_fits(shapes)
        return adapter
