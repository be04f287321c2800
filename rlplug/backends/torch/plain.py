"""The plain path: padded rows through the model's own `forward` and `generate`. It suits any architecture.

It is the fallback from the fast path, which shares prefixes and pages the KV cache (`backends/language_network.py`).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from rlplug.backends import prefix_tree
from rlplug.backends.processors import Binder
from rlplug.backends.torch.sampling import choose
from rlplug.backends.torch.towers import decoder_of
from rlplug.backends.torch.vision import Vision, token_types
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions


def padded(sequences: Sequence[list[int]], side: str, device: torch.device) -> dict[str, Tensor]:
    """The `input_ids` and `attention_mask` of a batch that is padded with zeros on one `side`."""
    rows = [torch.tensor(sequence, device=device) for sequence in sequences]
    return {
        "input_ids": pad_sequence(rows, batch_first=True, padding_side=side),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side),
    }


@contextmanager
def inputs_of(model: Any, vision: Vision, sequences: Sequence[list[int]], side: str) -> Iterator[dict[str, Tensor]]:
    """Yields the keywords for `model` or its base model, which may be called within it once or to generate.

    The base model takes images as text, and a hook puts their features in as it calls the language model. Left to
    itself, it would take each sampled placeholder for an image's, and run the tower again for each row.
    """
    inputs = padded(sequences, side, model.device)
    if min(map(min, sequences)) >= 0:
        yield inputs
        return
    tree = prefix_tree.Tree.of(sequences)
    width = max(map(len, sequences))
    text_node = np.argmax(tree.tokens >= 0)
    gaps = [(0, width - len(path)) if side == "right" else (width - len(path), 0) for path in tree.paths]
    nodes = [np.pad(path, gap, constant_values=text_node) for path, gap in zip(tree.paths, gaps, strict=True)]
    images = vision.pass_inputs(tree, np.stack(nodes))
    calls = count()

    def add_images(decoder: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        decoded = next(calls)
        if not decoded:
            return arguments, keywords | images.keywords(keywords["inputs_embeds"])
        if images.positions is None:
            return arguments, keywords
        return arguments, keywords | {"position_ids": images.positions[..., -1:] + decoded}

    inputs["input_ids"] = images.ids
    if vision.bidirectional != "none":
        inputs |= token_types(model, images.is_image)
    with decoder_of(model).register_forward_pre_hook(add_images, with_kwargs=True):
        yield inputs


def forward(model: Any, vision: Vision, turns: Sequence[Turn], output: str) -> tuple[Tensor, prefix_tree.Ints]:
    """Runs the turns as a padded batch. `output` is "logits" or "last_hidden_state".

    Returns that output as [turns * padded length, ...], and the index in it that predicts each sampled token.
    """
    sequences = [prefix_tree.inputs(turn) for turn in turns]
    module = model if output == "logits" else model.base_model
    with inputs_of(model, vision, sequences, "right") as inputs:
        values = module(**inputs, use_cache=False)[output]
    paths = [row * values.shape[1] + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    return values.flatten(0, 1), prefix_tree.predictors(turns, paths)


def score(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probs of `targets` and the entropies, from logits [tokens, vocabulary]."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)  # Avoids 0 * -inf for a ruled-out token.
    return logprobs[torch.arange(len(targets)), targets], entropy


def decode(
    model: Any, vision: Vision, requests: Sequence[Request], completions: Completions, bind: Binder | None = None
) -> None:
    """Fills `completions`. Greedy `generate` manages the model's KV cache, and is forced to the tokens we sample."""

    def force(ids: Tensor, logits: Tensor) -> Tensor:
        """Samples a token for each unfinished row, and returns scores of 0 for that token and -1 for all others."""
        alive = completions.alive
        forced = torch.full_like(logits, -1.0)
        if alive:
            forced[alive, choose(logits[alive].float(), completions, bind)] = 0.0
        return forced

    def done(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
        return torch.full((len(ids),), not completions.alive, device=ids.device)

    with inputs_of(model, vision, [request.prompt_ids for request in requests], "left") as inputs:
        model.generate(
            **inputs,
            generation_config=GenerationConfig(max_new_tokens=completions.sampling.max_new_tokens, do_sample=False),
            logits_processor=[force],
            stopping_criteria=[done],
        )
