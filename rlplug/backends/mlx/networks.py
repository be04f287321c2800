"""An mlx-lm model as a policy or a critic, on the fast path where that is exact."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from rlplug.backends import prefix_tree
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.language_network import LanguageNetwork
from rlplug.backends.lora import Adapter
from rlplug.backends.mlx import attention, decoding, lora, plain
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.rounding import WorkingCopy
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions

MERGEABLE = attention.EXACT | {"gemma2", "gpt2", "phi"}
"""For other architectures mlx-lm may rearrange weights as it loads them, and transformers would misread the result."""


class Transformer(LanguageNetwork):
    def __init__(self, model: Any, tokenizer: ChatTokenizer, options: Framework, dtype: mx.Dtype) -> None:
        self.module = self.model = model
        self.tokenizer, self.options, self.dtype = tokenizer, options, dtype
        self.working_copy = WorkingCopy(dtype, options.rounding)
        self.head = Head.of(model) if options.fast else None
        obstacle = options.fast and attention.why_inexact(model)
        self.choose_path(options.fast, obstacle or (None if self.head else "its head cannot be chunked"))
        if self.shares_prefixes:
            attention.allow_token_positions(model)

    def constants(self) -> list[Any]:
        return [self.dtype]  # A copy of an array shares its memory as it is.

    def adapter(self) -> Adapter | None:
        return lora.adapter_of(self.model)

    def trained_weights(self) -> Any:
        return self.model.trainable_parameters()  # An update makes new arrays, and leaves these as they are.

    @contextmanager
    def using(self, weights: Any) -> Iterator[None]:
        current = self.trained_weights()
        self.model.update(weights)
        try:
            yield
        finally:
            self.model.update(current)

    def save_merged(self, folder: Path, dtype: str) -> None:
        if self.model.model_type not in MERGEABLE:
            raise RlplugError(f"MLX cannot merge a {self.model.model_type} model. Use --adapter, or backend=torch.")
        weights = lora.merged_weights(self.model, getattr(mx, dtype), self.options.rounding)
        mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})

    @contextmanager
    def computing(self, recompute: bool = False) -> Iterator[None]:
        """Puts the working copy in the place of the float32 masters. Entered again, it finds nothing left to round."""
        with ExitStack() as stack:
            stack.enter_context(self.using(self.working_copy.of(self.model)))
            for layer in self.model.layers if recompute else ():
                stack.callback(object.__setattr__, layer, "__class__", type(layer))
                object.__setattr__(layer, "__class__", _recomputed(layer.__class__))
            yield

    def hidden(self, turns: Sequence[Turn]) -> tuple[mx.array, mx.array]:
        """The distinct states that predict sampled tokens, and which of them predicts each."""
        if self.shares_prefixes:
            packed = prefix_tree.Tree.of([prefix_tree.inputs(turn) for turn in turns])
            layout = attention.TreeCache(packed)
            hidden, slots = layout.hidden_states(self.model), layout.slots[prefix_tree.predictors(turns, packed.paths)]
        else:
            hidden, slots = plain.forward(self.model.model, turns)
        distinct, rows = np.unique(slots, return_inverse=True)
        return hidden[mx.array(distinct)], mx.array(rows)


class PolicyNetwork(Transformer):
    def forward(self, turns: Sequence[Turn]) -> dict[str, mx.array]:
        (temperature,) = {turn.sampling.logprob_temperature for turn in turns}
        targets = mx.array(prefix_tree.targets(turns))
        with self.computing(self.options.gradient_checkpointing):
            if self.head:
                chunk_bytes = self.options.head_chunk_bytes(mx.default_device() == mx.cpu)
                logprobs, entropy = self.head.score(*self.hidden(turns), targets, temperature, chunk_bytes)
            else:
                logits, slots = plain.forward(self.model, turns)
                logprobs, entropy = plain.score(logits[mx.array(slots)], targets, temperature)
        return {"logprobs": logprobs, "entropy": entropy}

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        with self.computing():
            if not (self.head and self.shares_prefixes):
                return plain.sample(self.model, requests, self.tokenizer)
            decoding.decode(self.model, self.head, requests, completions := Completions(requests, self.tokenizer))
        return completions.turns()


class CriticNetwork(Transformer):
    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        if "model" not in model:
            raise RlplugError(f"MLX cannot put a value head on a {model.model_type} model. Use backend=torch.")
        self.module = nn.Module()
        self.module.model = model.model
        self.module.value_head = nn.Linear(model.model(mx.array([[0]]), cache=None).shape[-1], 1).apply(mx.zeros_like)

    def forward(self, turns: Sequence[Turn]) -> dict[str, mx.array]:
        with self.computing(self.options.gradient_checkpointing):
            hidden, rows = self.hidden(turns)
        return {"values": self.module.value_head(hidden.astype(mx.float32))[rows, 0]}


@cache
def _recomputed(block: Any) -> type:
    """A block's class with gradient checkpointing. Its weights must be arguments, or they would count as constants."""

    def call(layer: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        def run(weights: Any, x: mx.array) -> Any:
            layer.update(weights)
            return block.__call__(layer, x, *args, **kwargs)

        weights = layer.trainable_parameters()
        try:
            return mx.checkpoint(run)(weights, x)
        finally:
            layer.update(weights)

    return type(block.__name__, (block,), {"__call__": call})
