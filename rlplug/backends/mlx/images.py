"""Puts images into the forward pass of an mlx-lm model. A network makes its `Vision` when it meets its first image.

`towers.py` turns an image into *features*, which take the place of its tokens' embeddings. In Qwen3-VL, further ones
are added after the first blocks. What else an image changes, rotary positions and Gemma's masks, reaches the model
through a `Layout`, which arranges a prefix tree as a batch (`attention.py`). A token's *slot* is its index there.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from rlplug.backends import prefix_tree
from rlplug.backends.feature_cache import FeatureCache
from rlplug.backends.hf.image_processor import ImageProcessor
from rlplug.backends.mlx.attention import Layout, TokenRope, ropes_of
from rlplug.backends.mlx.corrections import embedding_scale
from rlplug.backends.mlx.modules import body_of, embedding_of, extend, extended
from rlplug.backends.mlx.towers import Tower
from rlplug.backends.prefix_tree import Ints, Tree
from rlplug.interfaces.images import Image

THUMBNAIL = 1, 2, 3
"""The tokens of the probe's image in time, height and width."""


@dataclass(frozen=True)
class FrozenTower:
    """A tower that no update changes, with the features that it has computed. Networks on one model share it."""

    module: Tower
    cache: FeatureCache[mx.array]

    def __deepcopy__(self, memo: Any) -> "FrozenTower":
        return self


class Vision:
    def __init__(self, model: Any, processor: ImageProcessor, tower: Tower | FrozenTower) -> None:
        """A tower that is not frozen is a part of `model`, and runs in every pass."""
        self._model = model
        self._processor = processor
        self._source = tower
        self._grid_shapes: dict[tuple[int, int], tuple[int, ...]] = {}
        """By an image's size in pixels."""
        if self._tower.rope_style:
            for rope in ropes_of(model):
                extend(rope, TokenRope, axes=self._tower.rope_axes(rope.dims // 2))
        for_each_block = body_of(model).get("embed_tokens_per_layer")  # Gemma 4's.
        if for_each_block:
            extend(for_each_block, _UntrainedPadding, padding=self._tower.stand_in_token)

    @property
    def _tower(self) -> Tower:
        return self._source.module if isinstance(self._source, FrozenTower) else self._source

    def thumbnail(self, image: Image) -> "Thumbnail":
        features = self._features(image)
        rows = mx.arange(math.prod(THUMBNAIL)) % features.shape[1]
        return Thumbnail(self._model, self._processor, self._source, features[:, rows])

    def placed(self, tree: Tree) -> tuple[Tree, Ints | None]:
        """The tree with this family's masks, and its nodes' rotary positions, [3, nodes], unless they are depths."""
        if tree.tokens.min() >= 0:
            return tree, None
        tree = replace(tree, bidirectional=self._tower.bidirectional)
        return tree, prefix_tree.rotary_positions(tree, self._grid) if self._tower.rope_style else None

    def rotary_offset(self, tokens: Sequence[int]) -> int:
        """The rotary position of any text after these tokens, minus its depth."""
        return prefix_tree.rotary_offset(tokens, self._grid) if self._tower.rope_style else 0

    def read(self, module: Any, layout: Layout, caches: list[Any]) -> mx.array:
        """The forward pass of `module`, which is the model or its body."""
        tokens = layout.tree.tokens[layout.nodes]
        images = prefix_tree.image_nodes(layout.tree, layout.nodes.ravel(), self._count)
        if not images:
            return module(mx.array(tokens), cache=caches)
        ids = mx.array(np.where(tokens < 0, self._tower.stand_in_token, tokens))
        slots = mx.array(np.concatenate([each.indices for each in images]))
        features = mx.concatenate([self._features(each.image)[:, mx.array(each.rows)] for each in images], 1)

        body = body_of(self._model)
        embedded = embedding_of(body)(ids).flatten(0, 1)
        # Gemma's body scales whatever it is given, and transformers scales only the tokens' own embeddings.
        embedded[slots] = (features[0].astype(mx.float32) / embedding_scale(body)).astype(embedded.dtype)
        with _added_after(self._model.layers, slots, features[1:]):
            return module(ids, cache=caches, input_embeddings=embedded.reshape(*ids.shape, -1))

    def _count(self, image: Image) -> int:
        return self._processor.count(image)

    def _features(self, image: Image) -> mx.array:
        if isinstance(self._source, FrozenTower):
            return self._source.cache.get(image, self._evaluated)
        return self._computed(image)

    def _evaluated(self, image: Image) -> mx.array:
        features = self._computed(image)
        mx.eval(features)  # Left lazy, they would hold the pixels, and many towers would run at once.
        return features

    def _computed(self, image: Image) -> mx.array:
        features = self._tower(self._processor.inputs(image))
        self._processor.check_vectors(image, features.shape[1])
        return features

    def _grid(self, image: Image) -> Ints:
        """[3, features]: each of the image's tokens' place in time, height and width."""
        size = image.width, image.height
        if size not in self._grid_shapes:
            self._grid_shapes[size] = self._tower.grid_shape(self._processor.inputs(image))
        return np.indices(self._grid_shapes[size], np.int64).reshape(3, -1)


class Thumbnail(Vision):
    """For the probe: a `Vision` to which an image is only a few of its features. A whole one may have thousands."""

    def __init__(self, model: Any, processor: ImageProcessor, tower: Tower | FrozenTower, features: mx.array) -> None:
        super().__init__(model, processor, tower)
        self.features = features

    def _count(self, image: Image) -> int:
        return math.prod(THUMBNAIL)

    def _features(self, image: Image) -> mx.array:
        return self.features

    def _grid(self, image: Image) -> Ints:
        return np.indices(THUMBNAIL, np.int64).reshape(3, -1)


@contextmanager
def _added_after(blocks: Sequence[Any], slots: mx.array, features: mx.array) -> Iterator[None]:
    """Within it, `features[i]` is added to the output of block `i` at `slots`."""
    with ExitStack() as stack:
        for block, added in zip(blocks, features, strict=False):
            # The mixin comes before that for activation checkpointing, through which no gradient would reach `added`.
            stack.enter_context(extended(block, _AddingFeatures))
            vars(block)["added_features"] = slots, added
            stack.callback(vars(block).pop, "added_features")
        yield


class _UntrainedPadding(nn.Module):
    """An embedding with torch's `padding_idx`. All of an image's tokens read that row, and must not train it."""

    def __call__(self, tokens: mx.array) -> Any:
        embedded = super().__call__(tokens)
        return mx.where(tokens[..., None] == self.padding, mx.stop_gradient(embedded), embedded)


class _AddingFeatures(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = super().__call__(*args, **kwargs)
        slots, added = self.added_features
        return hidden.flatten(0, 1).at[slots].add(added.astype(hidden.dtype)).reshape(hidden.shape)
