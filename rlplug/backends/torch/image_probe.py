"""Holds a network's reading of an image to the model's own forward pass, before it samples or trains on any.

The probe takes the run's first image. Both sides get the same features, so it costs no further run of the tower. What
it tests is where they go: embeddings, deepstack, per-layer inputs, rotary positions and the attention mask.
"""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rlplug.backends.hf.image_processor import ImageProcessor
from rlplug.backends.prefix_tree import Tree
from rlplug.backends.scheduler import rows_after
from rlplug.backends.torch import plain
from rlplug.backends.torch.decoding.decoder import Decoder, Mode
from rlplug.backends.torch.kernels.attention import TreeLayout, tree_attention, tree_states
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.kernels.recomputation import layers_of, without_recomputation
from rlplug.backends.torch.probe import Check, computing_in, probe_dtypes, tolerance
from rlplug.backends.torch.vision import Vision, token_types
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.images import Image
from rlplug.interfaces.types import Sampling


@torch.no_grad()
def probe_image(
    model: Any,
    vision: Vision,
    processor: ImageProcessor,
    image: Image,
    dtype: torch.dtype,
    head: Head | None,
    tree: bool,
) -> str | None:
    """Why the fast path cannot read images, or None. Raises if the plain path is needed and cannot either.

    Sampling is probed if there is a `head`, and training on a prefix tree if `tree`.
    """
    name = model.config.model_type
    if "mm_encoder_outputs" not in inspect.signature(model.base_model.forward).parameters:
        raise RlplugError(
            f"In transformers {transformers.__version__}, {name} does not take an image's features as an input. "
            "Run pip install --upgrade transformers, or use another model."
        )
    features = vision.features(image)  # In the run's own precision, since the cache keeps them.
    row = [5, 6, *processor.ids(image), 7, 8, 9]
    # A recomputed norm rounds its output to 16 bits. A block's own `forward` stays, since a hybrid's follows layouts.
    parts = set(model.modules()) - set(layers_of(model))
    failure: str | None = None
    for probe_dtype in probe_dtypes(dtype):
        with without_recomputation(parts), computing_in(model, probe_dtype, has_16_bit_copy=True):
            try:
                expected = _own_states(model, vision, processor.token_id, image, features, row)
            except Exception as error:  # The model's own code may raise anything. The error below reports it.
                failure = f"its own forward pass fails ({first_line(error):.200})"
                continue
            probe = _Probe(model, vision, probe_dtype, row, expected)
            reason = probe.failure(lambda: probe.decoding(head)) if head else None  # noqa: B023
            if tree and not reason:
                reason = probe.failure(probe.tree)
            failure = probe.failure(probe.plain) if reason or not tree else None
            if failure is None:
                return reason and f"with an image, {name} {reason}"
            failure = f"rlplug's pass {failure}"
            break
    raise RlplugError(f"This {name} model cannot be given images: {failure}. Use another, or data without images.")


def _own_states(model: Any, vision: Vision, placeholder: int, image: Image, features: Any, row: list[int]) -> Tensor:
    base_model = model.base_model
    ids = torch.tensor([row], device=model.device)
    inputs = {name: value for name, value in vision.processed(image, base_model.forward).items() if "pixel" not in name}
    inputs |= token_types(model, ids < 0)
    try:
        output = base_model(
            input_ids=ids.masked_fill(ids < 0, placeholder),
            mm_encoder_outputs={"image": features.mapped(Tensor.float)},
            use_cache=False,
            **inputs,
        )
    finally:
        if vision.has_multimodal_rope:  # Qwen keeps this row's offset, and would add it to later text.
            base_model.rope_deltas = None
    states: Tensor = output.last_hidden_state[0]
    return states


@dataclass(frozen=True)
class _Probe:
    model: Any
    vision: Vision
    dtype: torch.dtype
    row: list[int]
    expected: Tensor
    """The model's own hidden states for the row."""

    def failure(self, check: Check) -> str | None:
        try:
            actual, expected = (states.float() for states in check())
        except torch.OutOfMemoryError:  # That says nothing of the path.
            raise
        except Exception as failure:  # Whatever the cause, a slower path may avoid it. The log reports it.
            return f"cannot run ({first_line(failure):.200})"
        # A mean, since among an image's many tokens, rounding may send one to other experts.
        error = float((actual - expected).norm(dim=-1).mean() / expected.norm(dim=-1).mean())
        return None if error <= tolerance(self.dtype) else f"is off by {error:.2g} of its own result"

    def decoding(self, head: Head) -> tuple[Tensor, Tensor]:
        """Prefills the image, and decodes the last two tokens."""
        decoder = Decoder(self.model, head, self.dtype, flex=False, mode=Mode(), vision=self.vision)
        with decoder.decoding(decoder.footprint.demand_for(rows=1, tokens=len(self.row)), Sampling()):
            (row,) = rows_after(decoder, [self.row[:-1]])
            actual = [decoder.hidden([row]), decoder.hidden([replace(row, tokens=self.row, source=0)])]
        decoder.drop()
        return torch.cat(actual), self.expected[-2:]

    def tree(self) -> tuple[Tensor, Tensor]:
        """The row, in a tree with a branch before the image and one after it."""
        tree = Tree.of([self.row, [*self.row[:-2], 4], [5, 4]], self.vision.bidirectional)
        layout = TreeLayout(tree, self.model.device, self.dtype)
        with tree_attention(self.model):
            hidden = tree_states(self.model, tree, np.arange(len(tree.tokens)), layout, self.vision)
        return hidden[tree.paths[0]], self.expected

    def plain(self) -> tuple[Tensor, Tensor]:
        with plain.inputs_of(self.model, self.vision, [self.row], "right") as inputs:
            return self.model.base_model(**inputs, use_cache=False).last_hidden_state[0], self.expected
