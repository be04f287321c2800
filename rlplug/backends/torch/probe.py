"""Decides at load whether a model may take the fast path, by comparing that with the model's own forward pass.

The *fast path* packs sequences into a prefix tree (`prefix_tree/tree.py`), and samples with a paged KV cache. A model
that fails takes the *plain path* of padded rows (`plain.py`). The comparison, or *probe*, runs on the model's device,
on a few dozen tokens that form a branching prefix tree.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from rlplug.backends.prefix_tree import SHORTEST_FORKED_PREFIX, Tree
from rlplug.backends.scheduler import rows_after
from rlplug.backends.torch import plain
from rlplug.backends.torch.decoding.decoder import Decoder, Mode
from rlplug.backends.torch.kernels.attention import TreeLayout, hidden_states, tree_attention
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.kernels.paged import AttentionLayer
from rlplug.backends.torch.kernels.recurrence import Mixer
from rlplug.backends.torch.towers import decoder_of
from rlplug.backends.unsupported_configs import unsupported_feature
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.types import Sampling

Check: TypeAlias = Callable[[], tuple[Tensor, Tensor]]
"""Returns the fast path's result and the model's own."""
KNOWN_LAYERS = {
    "full_attention",
    "sliding_attention",
    "attention",
    "linear_attention",
    "conv",
    "hybrid",
    "mamba",
    "mlp",
    "moe",
}
"""The entries of a config's `layer_types` that the fast path supports."""


@dataclass(frozen=True)
class ProbeResult:
    head: Head | None = None
    """The LM head that computes logits in chunks, if it matches the model's logits. The plain path uses it too."""
    reason: str | None = None
    """Why the model must take the plain path, if it must."""
    only_in_training: bool = False
    """Whether `reason` applies only to scoring and training, so that sampling may still take the fast path."""


def probe(model: Any, mixers: Sequence[Mixer], dtype: torch.dtype) -> ProbeResult:
    """Compares in float32, or in `dtype` if the model's kernels refuse that, as some for linear attention do on CUDA.

    `mixers` are the model's recurrent layers.
    """
    if model.base_model is model:
        return ProbeResult(reason="its head cannot be chunked")
    rows = _branching_rows(model.get_input_embeddings().weight.shape[0])
    for probe_dtype in probe_dtypes(dtype):
        with torch.no_grad(), computing_in(model, probe_dtype):
            try:
                output = decoder_of(model)(**plain.padded(rows, "right", model.device), use_cache=False)
                hidden = output.last_hidden_state
            except Exception as error:  # The model's own code may raise anything. The log reports it.
                failure = f"its own forward pass fails in the probe on {model.device} ({first_line(error):.200})"
                continue
            expected = [states[: len(row)] for states, row in zip(hidden, rows, strict=True)]
            return _Probe(model, probe_dtype, rows, expected).run(mixers)
    return ProbeResult(reason=failure)


def probe_dtypes(dtype: torch.dtype) -> list[torch.dtype]:
    return [dtype] if dtype == torch.float32 else [torch.float32, dtype]


def tolerance(dtype: torch.dtype) -> float:
    """A rough allowance for rounding. A wrong mask or a wrong position gives a far larger error."""
    return 1e-3 if dtype == torch.float32 else 0.1


def _branching_rows(vocabulary_size: int) -> list[list[int]]:
    """Three sequences that branch after a shared prefix, and an unrelated fourth. The token ids are arbitrary."""
    prefix = list(range(5, 5 + SHORTEST_FORKED_PREFIX))
    rows = [[*prefix, 30, 31, 32, 33], [*prefix, 30, 34, 35], [*prefix, 36, 37], [38, 39, 40]]
    return [[token % vocabulary_size for token in row] for row in rows]


@dataclass(frozen=True)
class _Probe:
    model: Any
    dtype: torch.dtype
    rows: list[list[int]]
    expected: list[Tensor]
    """The model's own hidden states for each row."""

    def run(self, mixers: Sequence[Mixer]) -> ProbeResult:
        self._check_is_causal()
        head = Head.of(self.model)
        if head is None:
            return ProbeResult(reason="its head cannot be chunked")
        with tree_attention(self.model):
            reason = _unsupported_config(decoder_of(self.model).config)
            if reason is None:
                reason = self._failure(partial(self._decoding, head))
            if reason:
                return ProbeResult(head, reason)
            reason = self._failure(self._tree)
            if reason is None and mixers:
                reason = self._failure(partial(self._gradient, mixers[0]))
            return ProbeResult(head, reason, only_in_training=True)

    def _check_is_causal(self) -> None:
        """In a causal model, the states of a shared prefix do not depend on what follows it."""
        first, second = self.expected[:2]
        if _relative_error(first[:SHORTEST_FORKED_PREFIX], second[:SHORTEST_FORKED_PREFIX]) > tolerance(self.dtype):
            raise RlplugError(
                f"In this {self.model.config.model_type} model a token sees those after it, so it cannot be trained "
                "on what it samples. Choose a causal language model."
            )

    def _failure(self, check: Check) -> str | None:
        """Why the model fails `check`, or None."""
        name = self.model.config.model_type
        try:
            error = _relative_error(*check())
        except Exception as failure:  # Whatever the cause, the plain path avoids it. The log reports it.
            return f"{name} cannot run on a prefix tree ({first_line(failure):.200})"
        if error <= tolerance(self.dtype):
            return None
        return f"on a prefix tree, {name} is off by {error:.2g} of its own result"

    def _decoding(self, head: Head) -> tuple[Tensor, Tensor]:
        """Takes three decode steps. Returns their hidden states, and the model's own for the same tokens.

        The first step has rows 0, 1 and 3. The second drops row 0. In the third, row 0 comes back with a longer prompt,
        as a conversation's next turn does. `rows_after` prefills prompts, and `source` is an index in the step before.
        """
        decoder = Decoder(self.model, head, self.dtype, flex=False, mode=Mode())
        rows = self.rows
        _check_windows(decoder.shape.attention, decoder_of(self.model).config)
        # `demand_for` asks for a KV cache with room for so many sequences of this length.
        with decoder.decoding(decoder.footprint.demand_for(rows=3, tokens=len(rows[0])), Sampling()):
            first = rows_after(decoder, [rows[0][:-2], rows[1][:-1], rows[3][:-1]])
            actual = [decoder.hidden(first)]
            second = [replace(first[1], tokens=rows[1], source=1), replace(first[2], tokens=rows[3], source=2)]
            actual.append(decoder.hidden(second))
            actual.append(decoder.hidden(rows_after(decoder, rows[:1])))
        # The row and the position of each token that was decoded above, in order.
        decoded = [(0, -3), (1, -2), (3, -2), (1, -1), (3, -1), (0, -1)]
        return torch.cat(actual), torch.stack([self.expected[row][position] for row, position in decoded])

    def _tree(self) -> tuple[Tensor, Tensor]:
        """Passes all the rows as one prefix tree, as training does."""
        tree = Tree.of(self.rows)
        hidden = hidden_states(self.model, tree.tokens, tree.positions, TreeLayout(tree, self.model.device, self.dtype))
        return hidden[np.concatenate(tree.paths)], torch.cat(self.expected)

    @torch.enable_grad()
    def _gradient(self, mixer: Mixer) -> tuple[Tensor, Tensor]:
        """The gradient that reaches a shared prefix through a recurrent layer's state.

        This catches a kernel that gives its initial state no gradient, and so cuts prompts off from completions.
        """
        tree = Tree.of(self.rows)
        width = self.expected[0].shape[-1]
        # The inputs are arbitrary but not random, so that torch's random generator is left alone.
        inputs = torch.arange(len(tree.tokens) * width, device=self.model.device).square().sin().view(-1, width)
        # The loss is a weighted sum of the outputs, [nodes, width].
        weights = inputs.flip(0)
        weights[:SHORTEST_FORKED_PREFIX] = 0  # So the prefix gets its gradient only from the branches.
        inputs.requires_grad_()
        on_tree = TreeLayout(tree, self.model.device, self.dtype).mix(mixer, inputs) * weights
        tree_loss = inputs.new_zeros(())
        plain_loss = inputs.new_zeros(())
        for path in tree.paths:
            tree_loss = tree_loss + on_tree[path].sum()
            plain_loss = plain_loss + (mixer.forward(inputs[path][None])[0] * weights[path]).sum()
        (actual,) = torch.autograd.grad(tree_loss, inputs)
        (expected,) = torch.autograd.grad(plain_loss, inputs)
        return actual[:SHORTEST_FORKED_PREFIX], expected[:SHORTEST_FORKED_PREFIX]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error of a token's vector, relative to the mean norm of one."""
    errors = (actual.float() - expected.float()).norm(dim=-1)
    return float((errors / expected.float().norm(dim=-1).mean()).max())


def _unsupported_config(config: Any) -> str | None:
    """Why the config rules out the fast path, in a way that a few dozen tokens would not show."""
    unknown_layers = set(getattr(config, "layer_types", None) or ()) - KNOWN_LAYERS
    if unknown_layers:
        return f"it has layers of the kind {min(unknown_layers)}"
    return unsupported_feature(config.to_dict())


def _check_windows(attention: dict[int, AttentionLayer], config: Any) -> None:
    """Raises if a layer has its sliding window only in the model's attention mask, which the fast path replaces."""
    for layer, cache in enumerate(DynamicCache(config=config).layers):
        window = getattr(cache, "sliding_window", None)
        if layer in attention and window not in (None, attention[layer].window):
            raise NotImplementedError(f"layer {layer} does not tell attention of its sliding window of {window}")


@contextmanager
def computing_in(model: Any, dtype: torch.dtype, has_16_bit_copy: bool = False) -> Iterator[None]:
    """Makes the model's matmuls compute in `dtype`, whatever type its weights or their working copy have."""
    with ExitStack() as stack:
        if dtype != torch.float32:
            stack.enter_context(torch.autocast(model.device.type, dtype))
        elif has_16_bit_copy or any(weight.dtype != torch.float32 for weight in model.parameters()):
            stack.enter_context(_Float32Matmuls())
            for layer in model.modules():
                if hasattr(layer, "compute_dtype"):  # A layer of bitsandbytes.
                    stack.callback(setattr, layer, "compute_dtype", layer.compute_dtype)
                    layer.compute_dtype = dtype
        yield


class _Float32Matmuls(TorchFunctionMode):
    """Casts the arguments of each matmul to float32, so that frozen 16-bit weights are upcast one at a time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.linear, torch.matmul, Tensor.matmul):  # Mamba's blocks multiply by a weight themselves.
            args = [None if tensor is None else tensor.float() for tensor in args]
        return function(*args, **(kwargs or {}))
