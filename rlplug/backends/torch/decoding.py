"""The fast sampler. Prompts are prefilled as a tree, and a prompt's KV cache is read once for all its completions.

Completions that have been equal so far are one *branch*, which takes one row of the batch until they differ.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlplug.backends.prefix_tree import Ints, Pass, Tree, pack
from rlplug.backends.torch.kernels.attention import Scoring, TreeLayout, additive, float32_scores, hidden_states
from rlplug.backends.torch.kernels.cpu import packed_weights
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.kernels.recurrence import Forks, Mixer, State, joined, selected
from rlplug.backends.torch.sampling import choose
from rlplug.interfaces.types import Request
from rlplug.toolkit.completions import Completions

PREFILL_TOKENS = 4096
ROOM = 32
"""The branches' cache grows by so many tokens, and is read whole. So the matmuls' shapes are aligned, and few."""


def decode(
    model: Any,
    head: Head,
    requests: Sequence[Request],
    completions: Completions,
    dtype: torch.dtype,
    after_token: Callable[[Ints], None],
) -> None:
    """`after_token` follows each pass over sampled tokens, with each unfinished completion's row in that pass."""
    numbers: dict[tuple[int, ...], int] = {}
    branches = np.array([numbers.setdefault(tuple(request.prompt_ids), len(numbers)) for request in requests])
    prompts = PromptCache([list(prompt) for prompt in numbers], model.device, dtype)
    hidden, cache = prompts.fill(model), BranchCache(prompts)
    with packed_weights(model, len(requests), dtype) if model.device.type == "cpu" else nullcontext():
        while True:
            _, kept = choose(head.logits(hidden)[branches], completions)
            if not kept:
                return
            continued = np.stack([branches[kept], completions.last_tokens()])
            (parents, tokens), inverse = np.unique(continued, axis=1, return_inverse=True)
            branches = inverse.ravel()
            cache.advance(parents, len(kept))
            hidden = hidden_states(model, tokens, cache.positions(), cache)
            after_token(branches)


class PromptCache:
    """Each layer's keys and values, [2, kv heads, prompts, longest prompt, size]."""

    def __init__(self, prompts: list[list[int]], device: torch.device, dtype: torch.dtype) -> None:
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self.longest = max(map(len, prompts))
        self.layers: dict[int, Tensor] = {}
        self.windows: dict[int, int | None] = {}
        self.states: dict[int, dict[int, State]] = {}
        """Of each recurrent layer, after each prompt."""
        self._prompts, self._dtype = prompts, dtype

    def fill(self, model: Any) -> Tensor:
        """Returns each prompt's last hidden state."""
        last: dict[int, Tensor] = {}
        for batch in pack(self._prompts, PREFILL_TOKENS):
            tree, self._batch = Tree.of([self._prompts[index] for index in batch]), batch
            nodes = np.stack([np.pad(path, (0, self.longest - len(path)), "edge") for path in tree.paths])
            self._nodes = torch.as_tensor(nodes, device=model.device)
            self._tree = TreeLayout(tree, model.device, self._dtype)
            self._paths = tree.paths
            hidden = hidden_states(model, tree.tokens, tree.positions, self)
            last |= dict(zip(self._batch, hidden[self._nodes[:, -1]], strict=True))
        return torch.stack([last[index] for index in range(len(self._prompts))])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if layer not in self.layers:
            self.windows[layer] = scoring.window
            shape = 2, len(key), len(self._prompts), self.longest, key.shape[-1]
            self.layers[layer] = key.new_empty(shape, dtype=self._dtype)
        self.layers[layer][:, :, self._batch] = torch.stack([key, value]).to(self._dtype)[:, :, self._nodes]
        return self._tree.attend(layer, query, key, value, scoring)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Each prompt passes whole and unpadded, which asks nothing of the layer but its final state."""
        output, states = Forks([Pass(None, path[None]) for path in self._paths], hidden.device).mix(mixer, hidden)
        self.states.setdefault(mixer.layer, {}).update(zip(self._batch, states, strict=True))
        return output


class BranchCache:
    """The branches' own keys and values, [2, branches, kv heads, tokens, size], and attention over both caches.

    For the prompt's part, queries are laid out in a [prompts, slots] grid, so that it is one batched matmul.
    """

    def __init__(self, prompts: PromptCache) -> None:
        self._prompts, self._owners = prompts, np.arange(len(prompts.lengths))
        self._layers: dict[int, Tensor] = {}
        self._states = {layer: joined([x[n] for n in sorted(x)]) for layer, x in prompts.states.items()}
        self._length = 0

    def advance(self, parents: Ints, unfinished: int) -> None:
        """Each new branch continues a parent. There can never be more of them than `unfinished` completions."""
        if not np.array_equal(parents, np.arange(len(self._owners))):
            self._states = {layer: selected(state, parents) for layer, state in self._states.items()}
        self._owners, self._capacity = self._owners[parents], unfinished
        if len(moved := np.flatnonzero(parents != np.arange(len(parents)))):
            first = moved[0]
            for cache in self._layers.values():
                cache[:, first : len(parents), :, : self._length] = cache[:, parents[first:], :, : self._length]
        self._length += 1
        self._room = self._length + -self._length % ROOM
        slots = np.tril(self._owners == self._owners[:, None], -1).sum(1)
        self._slots = int(slots.max()) + 1
        self._cells = torch.as_tensor(self._owners * self._slots + slots, device=self._prompts.lengths.device)
        # The grid's unused cells hold the first branch's query, and their scores are never read.
        self._cell_branches = self._cells.new_zeros(len(self._prompts.lengths) * self._slots)
        self._cell_branches[self._cells] = torch.arange(len(slots), device=self._cells.device)
        self._starts = self._prompts.lengths[self._cells // self._slots]
        self._masks: dict[int | None, Tensor] = {}

    def positions(self) -> Tensor:
        return self._starts + self._length - 1

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        shared = self._prompts.layers[layer]
        own = self._store(layer, key.transpose(0, 1), value.transpose(0, 1), shared.dtype)
        if shared.dtype == torch.float32:  # In 16 bits a scaled query would be rounded again, unlike the trainer's.
            query, scoring = query * scoring.scale, replace(scoring, scale=1.0)
        query = query.permute(2, 0, 1, 3).to(shared.dtype)  # [branches, kv heads, group, size]
        scores = [self._with_prompts(float32_scores, query, shared[0].mT), float32_scores(query, own[0].mT)]
        weights = scoring.weights(torch.cat(scores, -1), self._mask(scoring.window)).to(shared.dtype)
        on_prompt, on_own = weights.split([self._prompts.longest, self._room], -1)
        return self._with_prompts(torch.matmul, on_prompt, shared[1]).add_(on_own @ own[1]).permute(1, 2, 0, 3)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        output, self._states[mixer.layer] = mixer(hidden[:, None], self._states[mixer.layer])
        return output[:, 0]

    def _store(self, layer: int, key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        cache, branches, at = self._layers.get(layer), len(key), self._length - 1
        if cache is None or at == cache.shape[3]:
            grown = key.new_zeros((2, self._capacity, key.shape[1], self._room, key.shape[2]), dtype=dtype)
            if cache is not None:
                grown[:, :branches, :, :at] = cache[:, :branches]
            cache = self._layers[layer] = grown
        own = cache[:, :branches]
        own[0, :, :, at], own[1, :, :, at] = key, value
        return own

    def _with_prompts(self, matmul: Callable[[Tensor, Tensor], Tensor], rows: Tensor, matrices: Tensor) -> Tensor:
        """Each branch's rows times its prompt's matrix."""
        (_, heads, group, size), prompts = rows.shape, matrices.shape[1]
        grid = rows.transpose(0, 1).index_select(1, self._cell_branches)
        products = matmul(grid.view(heads, prompts, -1, size), matrices)
        return products.view(heads, prompts * self._slots, group, -1).transpose(0, 1).index_select(0, self._cells)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            starts, longest = self._starts[:, None], self._prompts.longest
            columns = torch.arange(longest + self._room, device=starts.device)
            seen = (columns < starts) | ((columns >= longest) & (columns < longest + self._length))
            if window is not None:
                positions = torch.where(columns < longest, columns, columns - longest + starts)
                seen &= self.positions()[:, None] - positions < window
            self._masks[window] = additive(seen, torch.float32)[:, None, None]
        return self._masks[window]
