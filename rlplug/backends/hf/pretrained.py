"""The options and files of `model=causal_lm`: what `Backend.load_language_model` is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from rlplug.backends.hf.adapter_files import TensorReader, check_base, read_adapter
from rlplug.backends.hf.hub import DEFAULT_MODEL, fetch, model_folder, revision_to_load
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.lora import Adapter, LoRA, Shapes, is_in_tower, new_adapter
from rlplug.interfaces.compute import Model
from rlplug.interfaces.errors import RlplugError
from rlplug.runs.base_dtype import read_base_dtype


@dataclass(kw_only=True)
class Pretrained(Model):
    locations = ("name", "adapter", "reference")  # These may be local paths, which the run stores as absolute ones.
    model_options = ("name", "reference")  # These may be runs or checkpoints, which are first exported.
    may_change = ("adapter_fits",)  # A resumed run may change this.
    frozen: ClassVar[bool] = False
    """Whether no weight trains, as in a teacher or a reference."""

    name: str = DEFAULT_MODEL
    """A hub name, a folder with safetensors weights, or a run or checkpoint to start from."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub."""
    lora: LoRA = field(default_factory=LoRA)
    quantize: int = 0
    """Bits for the frozen weights under an adapter; 0 leaves them as they are.

    torch takes 4 (NF4, with the extra `quantize`), and MLX takes 2 to 6 or 8.
    """
    adapter: str | None = None
    """A PEFT adapter to train on. It brings its own rank, scale and layers.

    DoRA, per-layer ranks and extra trained modules are refused. The KL reference is the starting adapter.
    """
    reference: str | None = None
    """A model with the same vocabulary to measure KL from, in place of the starting policy."""
    trust_remote_code: bool = False
    """Allows the model's own Python code to run."""
    adapter_revision: str | None = None
    """A branch, tag or commit of an adapter on the hub."""
    adapter_fits: bool = False
    """Declares that `name` is the adapter's base model, although the adapter's config calls that something else."""
    router: Literal["auto", "frozen", "trained"] = "auto"
    """Whether a mixture of experts' routers train. With auto they do in full training, and not under an adapter."""
    router_replay: bool = False
    """In a mixture of experts, the trainer sends each token to the experts that the sampler chose for it.

    In 16 bits, rounding can make the sampler and the trainer choose different experts, which `routing/mismatch` counts.
    Replay needs `sampler=local`, the fast path and one process. The router keeps its gradient.
    """
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Settings for transformers' processor, such as `max_pixels` for Qwen or `do_image_splitting` for SmolVLM."""
    train_vision: bool = False
    """Trains the vision tower and its projector too. Under LoRA, all their linear layers get an adapter."""
    why_no_images: str | None = field(default=None, init=False, repr=False, compare=False)
    """Set by `starting_adapter`, if it has left out layers of the vision tower."""

    @cached_property
    def folder(self) -> Path:
        return model_folder(self.name, "model.name", self.revision, self.trust_remote_code)

    @cached_property
    def text(self) -> ChatTokenizer:
        """The tokenizer."""
        return ChatTokenizer(self.folder, self.trust_remote_code, image_options=self.processor_kwargs)

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora.rank or self.adapter)

    @property
    def trains_router(self) -> bool:
        if self.router == "auto":
            return not self.has_adapter
        return self.router == "trained"

    @property
    def loads_all_weights(self) -> bool:
        """Whether the model is known to load all the weights in its files. That is true of `CausalLM` itself.

        A subclass may load fewer, so only then is a run refused in advance as too large (`memory/planning.py`).
        """
        return False

    def base_dtype(self) -> str:
        """The type that the model is stored in, such as "bfloat16"."""
        return read_base_dtype(self.folder)

    def pin(self, option: str, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Fixes the commit of an option that names a hub repository, and returns the record that the run stores.

        A resumed run gives that record back as `earlier`, and gets the same commit. The commit goes into the options,
        since under torchrun the other processes load the model from the options.
        """
        revisions = {"name": self.revision, "adapter": self.adapter_revision, "reference": None}
        if option not in revisions:  # An option that a subclass has added.
            return {}
        asked = revisions[option]
        revision = revision_to_load(asked, earlier)
        is_fetched = "folder" in vars(self)  # The cached property has been read.
        if option == "name" and is_fetched and revision == asked:
            folder = self.folder  # The commit in use is kept, since the branch may have moved.
        else:
            with_code = self.trust_remote_code and option != "adapter"
            folder = fetch(getattr(self, option), f"model.{option}", revision, with_code)
        # The hub's cache names a snapshot's folder after its commit.
        if option == "name":
            self.revision = folder.name
        elif option == "adapter":
            self.adapter_revision = folder.name
        else:
            self.reference = str(folder)
        return {"revision": asked, "commit": folder.name}

    def starting_adapter(self, shapes: Shapes, seed: int, read_tensors: TensorReader) -> Adapter | None:
        """The adapter to attach: the one in `model.adapter`, a new one, or None if all the weights train."""
        if self.adapter is None:
            return new_adapter(self.lora, shapes, seed) if self.lora.rank else None
        folder = fetch(self.adapter, "model.adapter", self.adapter_revision)
        adapter = read_adapter(folder, read_tensors)
        if not self.adapter_fits:
            check_base(folder, self.name, self.folder)
        if self.lora.rank not in (0, adapter.rank):
            raise RlplugError(f"model.adapter has rank {adapter.rank}. Remove model.lora.rank={self.lora.rank}.")
        fitted = adapter.fitted_to(shapes)
        if self.train_vision and not any(map(is_in_tower, fitted.layers)):
            raise RlplugError(
                "model.adapter has no layers in the vision tower, so model.train_vision has nothing to train. "
                "Set it to false, or merge the adapter and give the result as model.name."
            )
        if not self.train_vision and any(map(is_in_tower, adapter.layers)):
            self.why_no_images = "model.adapter also adapts the vision tower. For images, set model.train_vision=true."
        return fitted
