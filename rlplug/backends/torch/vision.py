"""Puts images into a pass of the language model, with transformers' own `get_image_features` and `get_rope_index`.

An image's *features* are the tower's vectors, which replace the embeddings of its tokens. Qwen3-VL has further,
*deepstack* features, which its first blocks add there. `prefix_tree/images.py` says which row goes to which node.

A trained tower is a part of the model. A frozen one stands beside it: it loads with the first image, and all networks
of the same files share it and its cache. So a run without images never loads one.
"""

import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rlplug.backends import prefix_tree
from rlplug.backends.feature_cache import FeatureCache
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.prefix_tree import Bidirectional, Ints, Tree
from rlplug.backends.torch.kernels.cpu import pack_frozen_linears
from rlplug.backends.torch.loading import load_tower
from rlplug.backends.torch.towers import decoder_of, tower_modules
from rlplug.backends.torch.transfers import upload
from rlplug.interfaces.images import Image

_LOADING_LOCK = threading.Lock()
"""Under `trainer.overlap`, two threads may meet their first image together."""


@dataclass(frozen=True)
class Features:
    """The parts of a tower's output that the language model reads, in transformers' names and nesting."""

    pooler_output: Any
    deepstack_features: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tree_leaves([self.pooler_output, self.deepstack_features]))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Features":
        return Features(tree_map(function, self.pooler_output), tree_map(function, self.deepstack_features))

    def stacked(self) -> Tensor:
        """[1 + deepstack layers, features, width]."""
        levels = [self.pooler_output, *self.deepstack_features]
        return torch.stack([torch.cat([part.flatten(0, -2) for part in tree_leaves(level)]) for level in levels])


@dataclass
class Tower:
    model: Any
    """transformers' base model. Only its `get_image_features` is called."""
    cache: FeatureCache[Features] = field(default_factory=FeatureCache)
    """Its features are on the host, so that a step's images take none of the device's memory."""
    grids: dict[tuple[int, int], Ints] = field(default_factory=dict)
    """Qwen's `image_grid_thw`, by the image's size."""


@dataclass(frozen=True)
class PassInputs:
    """What images add to a pass over [rows, tokens] nodes."""

    ids: Tensor
    """With an ordinary token in place of each of an image's."""
    is_image: Tensor
    positions: Tensor | None
    """[3, rows, tokens], if the model has multimodal RoPE."""
    indices: Tensor
    """Where the features go among the flattened tokens, in ascending order."""
    features: Tensor | None
    """[1 + deepstack layers, indices, width]. None if all the images come before the pass."""

    def keywords(self, embeddings: Tensor) -> dict[str, Any]:
        """The keywords of the language model, given the embeddings of `ids`."""
        keywords: dict[str, Any] = {"inputs_embeds": embeddings}
        if self.positions is not None:
            keywords["position_ids"] = self.positions
        if self.features is None:
            return keywords
        first, *deepstack = self.features.to(embeddings.dtype)
        keywords["inputs_embeds"] = embeddings.flatten(0, 1).index_copy(0, self.indices, first).view_as(embeddings)
        if deepstack:
            keywords |= {"visual_pos_masks": self.is_image, "deepstack_visual_embeds": deepstack}
        return keywords


class Vision:
    """One network's access to images. It costs nothing until it is asked about one."""

    def __init__(
        self, model: Any, spec: Pretrained, options: Framework, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model = model
        self._tokenizer = spec.text
        self._folder = spec.folder
        self._options = options
        self._device = device
        self._dtype = dtype
        self._own_tower = Tower(model.base_model) if tower_modules(model) else None
        self._cached_for: list[int] = []
        """The versions of the trained tower's weights that its cache was filled with."""
        self.has_multimodal_rope = hasattr(model.base_model, "get_rope_index")
        self.bidirectional = _bidirectional_layers(model.config)

    @property
    def tower(self) -> Tower:
        if self._own_tower:
            return self._own_tower
        towers = self._options.frozen_towers
        with _LOADING_LOCK:
            if self._tower_key not in towers:
                towers[self._tower_key] = self._load_frozen_tower()
        tower: Tower = towers[self._tower_key]
        return tower

    @cached_property
    def _tower_key(self) -> tuple[str, str]:
        return str(self._folder.resolve()), self._tokenizer.images.inner.image_processor.to_json_string()

    @torch.inference_mode(False)
    def _load_frozen_tower(self) -> Tower:
        model = load_tower(self._folder, self._device, self._dtype, self._options.rounding)
        if self._device.type == "cpu":
            pack_frozen_linears(model, self._dtype)
        return Tower(model)

    def features(self, image: Image) -> Features:
        """On the device. A trained tower computes them anew for a training pass, since they need their gradient."""
        tower = self.tower
        if self._own_tower:
            weights = [weight for module in tower_modules(self._model) for weight in module.parameters()]
            if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
                return self._run_tower(image)
            versions = [weight._version for weight in weights]
            if versions != self._cached_for:
                tower.cache.clear()
                self._cached_for = versions
        self._options.feature_caches.add(tower.cache)
        return tower.cache.get(image, self._features_on_host).mapped(lambda tensor: upload(tensor, self._device))

    def _features_on_host(self, image: Image) -> Features:
        # Training reads what sampling has cached, and cannot use a tensor of inference mode.
        with torch.inference_mode(False), torch.no_grad():
            return self._run_tower(image).mapped(Tensor.cpu)

    def _run_tower(self, image: Image) -> Features:
        encode = self.tower.model.get_image_features
        inputs = self.processed(image, encode)
        in_16_bits = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype if in_16_bits else None, in_16_bits, cache_enabled=False):
            output = encode(**inputs, return_dict=True)
        return Features(output.pooler_output, list(getattr(output, "deepstack_features", None) or []))

    def processed(self, image: Image, function: Callable[..., Any]) -> dict[str, Tensor]:
        """Those of the processor's outputs that `function` names, on the device."""
        names = inspect.signature(function).parameters
        return {name: upload(value, self._device) for name, value in self._process(image).items() if name in names}

    def _process(self, image: Image) -> Mapping[str, Any]:
        inputs = self._tokenizer.images.inputs(image)
        if self.has_multimodal_rope:
            self.tower.grids[image.width, image.height] = inputs["image_grid_thw"]
        return inputs

    def _rotary_grid(self, image: Image) -> Ints:
        """[3, features]: the rotary positions of an image that stands alone. They are computed on the host."""
        size = image.width, image.height
        if size not in self.tower.grids:
            self._process(image)
        is_image = torch.ones((1, self._tokenizer.images.count(image)), dtype=torch.int64)
        positions, _ = self._model.base_model.get_rope_index(
            input_ids=is_image * self._tokenizer.images.token_id,
            mm_token_type_ids=is_image,
            image_grid_thw=torch.from_numpy(self.tower.grids[size]),
        )
        grid: Ints = positions[:, 0].numpy()
        return grid

    def rotary_offset(self, tokens: list[int]) -> int:
        return prefix_tree.rotary_offset(tokens, self._rotary_grid)

    def pass_inputs(self, tree: Tree, nodes: Ints) -> PassInputs:
        """For `nodes`, [rows, tokens]. Each distinct image among them is encoded, or fetched, once."""
        tokens = tree.tokens[nodes]
        found = prefix_tree.image_nodes(tree, nodes.ravel(), self._tokenizer.images.count)
        features = None
        if found:
            order = np.argsort(np.concatenate([each.indices for each in found]))
            features = torch.cat([self._rows_of(each) for each in found], 1).index_select(1, self._upload(order))
        positions = None
        if self.has_multimodal_rope:
            positions = self._upload(prefix_tree.rotary_positions(tree, self._rotary_grid)[:, nodes])
        ids = self._upload(np.where(tokens < 0, self._filler, tokens))
        return PassInputs(ids, self._upload(tokens < 0), positions, self._upload(np.flatnonzero(tokens < 0)), features)

    def decoder_inputs(self, tree: Tree, nodes: Ints) -> dict[str, Any]:
        """The keywords of the language model for these nodes of a tree, as one row."""
        decoder = decoder_of(self._model)
        inputs = self.pass_inputs(tree, nodes[None])
        keywords = {"position_ids": self._upload(tree.positions[nodes])[None]}
        if self._has_per_layer_inputs:
            keywords["per_layer_inputs"] = decoder.get_per_layer_inputs(inputs.ids, None)
        return keywords | inputs.keywords(decoder.get_input_embeddings()(inputs.ids))

    def _rows_of(self, nodes: prefix_tree.ImageNodes) -> Tensor:
        features = self.features(nodes.image).stacked()
        self._tokenizer.images.check_vectors(nodes.image, features.shape[1])
        return features.float().index_select(1, self._upload(nodes.rows))  # A repeated row's gradients add in float32.

    @property
    def _has_per_layer_inputs(self) -> bool:
        """Whether each token also has an embedding for each block, as in Gemma 4."""
        return bool(getattr(self._model.config.get_text_config(), "hidden_size_per_layer_input", 0))

    @property
    def _filler(self) -> int:
        """The id that stands under an image's features. Only per-layer inputs read it, and they take the pad's."""
        return int(self._model.config.get_text_config().pad_token_id) if self._has_per_layer_inputs else 0

    def _upload(self, values: Any) -> Tensor:
        return upload(np.ascontiguousarray(values), self._device)


def token_types(model: Any, is_image: Tensor) -> dict[str, Tensor]:
    """The keyword that tells the model's own forward pass which tokens belong to images, if it has one."""
    names = inspect.signature(model.base_model.forward).parameters
    return {name: is_image.long() for name in ("token_type_ids", "mm_token_type_ids") if name in names}


def _bidirectional_layers(config: Any) -> Bidirectional:
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return "sliding"
    return "all" if config.model_type == "gemma3" else "none"
