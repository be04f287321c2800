"""Samples a batch of answers, each from its own memory and its own stream of random numbers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlplug import Request, Sampling
from rlplug_memory.nn.transformer import ReactiveTransformer, padded
from rlplug_memory.vocabulary import EOS


def decode(
    model: ReactiveTransformer, memory: Tensor, requests: Sequence[Request]
) -> list[tuple[list[int], list[float]]]:
    """Each answer's ids and log-probs. Finished answers leave the batch."""
    sampling, caches = requests[0].sampling, model.caches()
    streams = [np.random.default_rng(request.seed).random(sampling.max_new_tokens, np.float32) for request in requests]
    uniforms = torch.as_tensor(np.stack(streams), device=memory.device)
    answers: list[tuple[list[int], list[float]]] = [([], []) for _ in requests]
    ids, real = padded([request.prompt_ids for request in requests], memory.device)
    rows = torch.arange(len(requests), device=memory.device)
    for place in range(sampling.max_new_tokens):
        logits = model.head(model.read(memory, ids, real, caches)[:, -1])
        logprobs = (logits / sampling.logprob_temperature).log_softmax(-1)
        ids = choose(logprobs, uniforms[rows, place, None], sampling)
        chosen = ids[:, 0].tolist(), logprobs.gather(1, ids)[:, 0].tolist()
        for row, token, logprob in zip(rows.tolist(), *chosen, strict=True):
            answers[row][0].append(token)
            answers[row][1].append(logprob)
        real, going = functional.pad(real, (0, 1), value=True), ids[:, 0] != EOS
        if not going.any():
            break
        if not going.all():
            rows, ids, real, memory = rows[going], ids[going], real[going], memory[going]
            for cache in caches:
                cache.keep(going)
    return answers


def choose(logprobs: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """[rows, 1]. Top-p applies to what top-k leaves."""
    if sampling.temperature == 0:
        return logprobs.argmax(-1, keepdim=True)
    weights = logprobs.exp()
    if sampling.top_k or sampling.top_p < 1:
        best, tokens = weights.topk(min(sampling.top_k or weights.shape[1], weights.shape[1]))
        kept = best.cumsum(-1) - best < sampling.top_p * best.sum(-1, keepdim=True)
        weights = torch.zeros_like(weights).scatter(1, tokens, best * kept)
    totals = weights.cumsum(-1)
    # The first token whose running total reaches a point in (0, total], which one of no weight cannot be.
    return (totals < (1 - uniforms) * totals[:, -1:]).sum(-1, keepdim=True)
