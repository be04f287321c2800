"""Chooses the next tokens from logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rlplug.backends.torch.transfers import upload
from rlplug.interfaces.types import Sampling
from rlplug.toolkit.completions import Completions


def choose(logits: Tensor, completions: Completions) -> Tensor:
    """Extends each unfinished completion, and returns its token."""
    tokens, logprobs = draw(logits, upload(completions.uniforms(), logits.device), completions.sampling)
    completions.extend(tokens.tolist(), logprobs.tolist())
    return tokens


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob."""
    probabilities = (logits if sampling.logprob_temperature == 1 else logits / sampling.temperature).softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif not sampling.top_k and sampling.top_p == 1:
        tokens = _draw(probabilities, uniforms[:, None])
    else:
        tokens = _draw_top(probabilities, uniforms[:, None], sampling)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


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
