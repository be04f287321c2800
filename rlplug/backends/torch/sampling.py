"""Chooses the next tokens from logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rlplug.interfaces.types import Sampling
from rlplug.toolkit.completions import Completions


def choose(logits: Tensor, completions: Completions) -> tuple[Tensor, list[int]]:
    """Extends each unfinished reply. Returns the tokens, and the places of the completions that go on."""
    sampling = completions.sampling
    probabilities = (logits if sampling.logprob_temperature == 1 else logits / sampling.temperature).softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        uniforms = torch.as_tensor(completions.uniforms(), device=logits.device)[:, None]
        whole = not sampling.top_k and sampling.top_p == 1
        tokens = _draw(probabilities, uniforms) if whole else _draw_top(probabilities, uniforms, sampling)
    return tokens[:, 0], completions.extend(tokens[:, 0].tolist(), probabilities.gather(1, tokens)[:, 0].log().tolist())


def _draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Inverts the cumulative distribution, first over blocks of tokens: a running sum of all of them is slow."""
    rows, size = probabilities.shape
    blocks = probabilities.view(rows, -1, width := math.gcd(size, 128))
    cumulative = F.pad(blocks.sum(-1).cumsum(-1), (1, 0))
    block = _reaching(cumulative, targets := uniforms * cumulative[:, -1:]) - 1
    within = blocks.take_along_dim(block[:, :, None], 1)[:, 0].cumsum(-1)
    return block * width + _reaching(within, targets - cumulative.gather(1, block))


def _draw_top(probabilities: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """Top-p applies to what top-k leaves."""
    size = probabilities.shape[1]
    kept, order = probabilities.topk(min(sampling.top_k or size, size))
    cumulative = kept.cumsum(-1)
    last = torch.searchsorted(cumulative, cumulative[:, -1:] * sampling.top_p).clamp_(max=kept.shape[1] - 1)
    return order.gather(1, _reaching(cumulative, uniforms * cumulative.gather(1, last)).minimum(last))


def _reaching(cumulative: Tensor, targets: Tensor) -> Tensor:
    """The first place where the sum exceeds its target. Rounding cannot take that past the last that adds to it."""
    last = torch.searchsorted(cumulative, cumulative[:, -1:].contiguous())
    return torch.searchsorted(cumulative, targets, right=True).minimum(last).clamp_(max=cumulative.shape[1] - 1)
