"""Samples a batch of answers, each from its own memory and its own stream of random numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rlplug import Request, Tokenizer, Turn
from rlplug.toolkit import Completions
from rlplug_memory.nn.transformer import ReactiveTransformer, padded


def decode(
    model: ReactiveTransformer, memory: Tensor, requests: Sequence[Request], vocabulary: Tokenizer
) -> list[Turn]:
    """Finished answers leave the batch."""
    answers, caches = Completions(requests, vocabulary), model.caches()
    ids, real = padded([request.prompt_ids for request in requests], memory.device)
    while True:
        logits = model.head(model.read(memory, ids, real, caches)[:, -1])
        kept = answers.choose((logits / answers.sampling.logprob_temperature).log_softmax(-1).cpu().numpy())
        if not kept:
            return answers.turns()
        ids, real = (
            torch.tensor(answers.last_tokens(), device=memory.device)[:, None],
            functional.pad(real, (0, 1), value=True),
        )
        if len(kept) < len(memory):
            going = torch.tensor(kept, device=memory.device)
            real, memory = real[going], memory[going]
            for cache in caches:
                cache.keep(going)
