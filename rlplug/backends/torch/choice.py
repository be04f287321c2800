"""Chooses the next tokens from logits."""

import torch
from torch import Tensor

from rlplug.backends.replies import Replies


def choose(logits: Tensor, replies: Replies) -> tuple[Tensor, list[int]]:
    """Extends each unfinished reply. Returns the tokens, and the places of the replies that go on."""
    sampling = replies.sampling
    logprobs = (logits if sampling.logprob_temperature == 1 else logits / sampling.temperature).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        uniforms = torch.as_tensor(replies.uniforms(), device=logits.device)[:, None]
        tokens = _draw(logprobs.exp(), uniforms, sampling.top_k, sampling.top_p)
    return tokens[:, 0], replies.extend(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist())


def _draw(probabilities: Tensor, uniforms: Tensor, top_k: int, top_p: float) -> Tensor:
    """By inverting the cumulative distribution. Top-p applies to what top-k leaves."""
    size = probabilities.shape[1]
    order = None
    if top_k or top_p < 1:
        probabilities, order = probabilities.topk(min(top_k or size, size))
    cumulative = probabilities.cumsum(-1)
    last = torch.searchsorted(cumulative, cumulative[:, -1:] * top_p).clamp_(max=cumulative.shape[1] - 1)
    places = torch.searchsorted(cumulative, uniforms * cumulative.gather(1, last), right=True).minimum(last)
    return places if order is None else order.gather(1, places)
