"""Answers to a `Query`, which need whole next-token distributions. Those exist for a few tokens at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlplug.backends.torch.arrays import TorchNamespace
from rlplug.interfaces.queries import Query
from rlplug.toolkit import generalised_jsd

Reduction = Callable[[Tensor, slice], Tensor]
"""From the logits of a slice of the tokens to a result for each."""
RULED_OUT = -1e4
"""In place of a logit of -inf, whose terms would be NaN."""


@dataclass(frozen=True)
class Unembedding:
    """A head's weights as the model computes with them. Without any, the states are the logits already."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def products(self, states: Tensor) -> Tensor:
        return (
            states if self.weight is None else F.linear(states.to(self.weight.dtype), self.weight, self.bias)
        ).float()

    def finish(self, products: Tensor, temperature: float) -> Tensor:
        if self.cap:
            return (products * (self.scale / self.cap)).tanh() * (self.cap / temperature)
        return products.clamp(min=RULED_OUT) * (self.scale / temperature)

    def frozen(self, copy: bool) -> "Unembedding":
        weight, bias = (
            x if x is None else x.detach().clone() if copy else x.detach() for x in (self.weight, self.bias)
        )
        return Unembedding(weight, bias, self.scale, self.cap)


def answer(
    queries: Sequence[Query], states: Tensor, head: Unembedding, temperature: float, chunk_bytes: float
) -> dict[str, Tensor]:
    """`states` has a row for each token of the queries' turns."""
    query, xp, outputs = queries[0], TorchNamespace(states.device), {}
    size = max(int(chunk_bytes / 4 / (states.shape[1] if head.weight is None else len(head.weight))), 1)
    parts = [slice(start, start + size) for start in range(0, len(states), size)]

    def reduced(reduction: Reduction) -> Tensor:
        finished = partial(_finished, reduction, head, temperature)
        result: Tensor = _InChunks.apply(states, head.weight, head.bias, finished, parts)  # type: ignore[no-untyped-call]
        return result

    if query.states:
        outputs["states"] = states.detach().float()
    if query.top_k:
        with torch.no_grad():
            each = (head.finish(head.products(states[part]), temperature).log_softmax(-1) for part in parts)
            values, ids = zip(*(logprobs[:, : query.among].topk(query.top_k) for logprobs in each), strict=True)
        outputs |= {"top_logprobs": torch.cat(values), "top_ids": torch.cat(ids)}
    if query.candidates is not None:
        candidates = xp.asarray(np.concatenate([np.asarray(each.candidates, np.int64) for each in queries]))
        outputs["candidate_logprobs"] = reduced(lambda logits, part: logits.log_softmax(-1).gather(1, candidates[part]))
    if query.target is not None:
        targets = xp.asarray(np.concatenate([each.target.states for each in queries if each.target]))
        theirs: Unembedding = query.target.network.frozen_head()

        def divergence(logits: Tensor, part: slice) -> Tensor:
            other = theirs.finish(theirs.products(targets[part]), temperature)
            common = min(logits.shape[1], other.shape[1])  # One model may pad its vocabulary further.
            student, teacher = (x[:, :common].log_softmax(-1) for x in (logits, other))
            result: Tensor = generalised_jsd(student, teacher, query.beta, xp)
            return result

        outputs["divergence"] = reduced(divergence)
    return outputs


def _finished(reduction: Reduction, head: Unembedding, temperature: float, products: Tensor, part: slice) -> Tensor:
    return reduction(head.finish(products, temperature), part)


class _InChunks(torch.autograd.Function):
    """Computes each chunk's logits again in the backward pass, and adds up the head's gradient in float32."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor | None, bias: Tensor | None, reduction: Reduction, parts: list[slice]
    ) -> Tensor:
        ctx.save_for_backward(states, weight, bias)
        ctx.settings = reduction, parts
        return torch.cat([reduction(Unembedding(weight, bias).products(states[part]), part) for part in parts])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight, bias), (reduction, parts), needed = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad
        d_states = torch.empty_like(states)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if needed[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if needed[2] else None
        for part in parts:
            products = Unembedding(weight, bias).products(states[part]).detach().requires_grad_()
            with torch.enable_grad():
                (d_products,) = torch.autograd.grad(reduction(products, part), products, gradients[0][part])
            if d_bias is not None:
                d_bias += d_products.sum(0)
            if weight is None:
                d_states[part] = d_products
                continue
            d_products, rows = d_products.to(weight.dtype), states[part].to(weight.dtype)
            d_states[part] = d_products @ weight
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(d_products.T, rows)
            elif d_weight is not None:
                d_weight += d_products.T @ rows
        return d_states, d_weight, d_bias, None, None
