"""One decode step, all on the device: each row reads its token, draws the next, and notes whether it has ended."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlplug.backends.torch.decoding.slots import Slots
from rlplug.backends.torch.kernels.attention import hidden_states
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.kernels.recurrence import Mixer, mapped, tensors_of
from rlplug.backends.torch.kernels.scoring import Scoring, additive, float32_scores
from rlplug.backends.torch.sampling import draw
from rlplug.interfaces.types import Sampling


@dataclass(frozen=True)
class Step:
    """Its shapes depend only on these, and it reads and writes only `slots`. So a graph can hold it."""

    model: Any
    head: Head
    slots: Slots
    rows: int
    width: int
    """The most rows that share a trunk."""
    windows: dict[int, int | None]
    sampling: Sampling
    end_ids: Tensor
    routes: Callable[[], Tensor] | None = None
    compiled: bool = False

    def __call__(self) -> Tensor:
        """A row that has ended reads its last token again, which changes nothing that is used."""
        tokens, _, lengths, left, _ = self.slots.plan[:, : self.rows]
        drawn = self.drawn(self.hidden(), self.slots.uniforms[: self.rows])
        left.copy_(torch.where((drawn[0, :, None] == self.end_ids).any(1), 0, left - 1).clamp(min=0))
        tokens.copy_(torch.where(left > 0, drawn[0], tokens))
        lengths.add_(left > 0)
        return drawn

    def hidden(self) -> Tensor:
        tokens, starts, lengths, _, _ = self.slots.plan[:, : self.rows]
        return hidden_states(self.model, tokens, starts + lengths, Batch(self))

    def drawn(self, hidden: Tensor, uniforms: Tensor, owners: Tensor | None = None) -> Tensor:
        """Tokens, their log-probs' bits and perhaps routes. `owners` has the row of each completion, if they share."""
        drawn = packed(self.head.logits(hidden), uniforms, self.sampling, owners)
        if self.routes is None:
            return drawn
        return torch.cat([drawn, (self.routes() if owners is None else self.routes()[owners])[None]])


def packed(logits: Tensor, uniforms: Tensor, sampling: Sampling, owners: Tensor | None) -> Tensor:
    """In one tensor, so that the host reads once."""
    tokens, logprobs = draw(logits if owners is None else logits[owners], uniforms, sampling)
    return torch.stack([tokens, logprobs.view(torch.int32).long()])


class Batch:
    """The layout of one step."""

    def __init__(self, step: Step) -> None:
        self._step, self.compiled = step, step.compiled
        _, starts, self._lengths, _, self._cells = step.slots.plan[:, : step.rows]
        self._masks = {window: self._mask(starts[:, None], window) for window in set(step.windows.values())}
        self._rows = torch.arange(step.rows, device=starts.device)

    def layer(self, index: int) -> "Layer":
        slots, rows = self._step.slots, self._step.rows
        own, cell_rows = slots.own[index], slots.cell_rows[: slots.capacity.trunks * self._step.width]
        mask = self._masks[self._step.windows[index]]
        return Layer(slots.shared[index], own, mask, self._rows[:rows], self._lengths, self._cells, cell_rows)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return self.layer(module.layer_idx).attend(module, query, key, value, scoring)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        state = mapped(self._step.slots.states[mixer.layer], lambda tensor: tensor[: len(hidden)])
        held = tensors_of(state)
        output, state = mixer(hidden[:, None], state)
        for old, new in zip(held, tensors_of(state), strict=True):
            if new is not old:
                old.copy_(new)
        return output[:, 0]

    def _mask(self, starts: Tensor, window: int | None) -> Tensor:
        """Over the trunk's columns, and then the row's own."""
        capacity, last = self._step.slots.capacity, starts + self._lengths[:, None]
        shared, own = (torch.arange(size, device=starts.device) for size in (capacity.trunk_length, capacity.room))
        distances = torch.cat([torch.where(shared < starts, last - shared, -1), last - starts - own], 1)
        seen = distances >= 0 if window is None else (distances >= 0) & (distances < window)
        return additive(seen, torch.float32)[:, None, None]


class Layer(NamedTuple):
    """One layer's attention. It has only tensors, so one compiled block serves every layer.

    For the trunks' part, queries are laid out in a [trunks, width] grid, so that it is one batched matmul.
    """

    shared: Tensor
    own: Tensor
    mask: Tensor
    rows: Tensor
    lengths: Tensor
    cells: Tensor
    cell_rows: Tensor

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        shared, dtype = self.shared, self.own.dtype
        self.own[:, self.rows, :, self.lengths] = torch.stack([key, value]).permute(2, 0, 1, 3).to(dtype)
        own = self.own[:, : len(self.rows)]
        if dtype == torch.float32:  # In 16 bits a scaled query would be rounded again, unlike the trainer's.
            query, scoring = query * scoring.scale, replace(scoring, scale=1.0)
        query = query.permute(2, 0, 1, 3).to(dtype)  # [rows, kv heads, group, size]
        scores = [self._with_trunks(float32_scores, query, shared[0].mT), float32_scores(query, own[0].mT)]
        weights = scoring.weights(torch.cat(scores, -1), self.mask).to(dtype)
        on_trunk, on_own = weights.split([shared.shape[3], own.shape[3]], -1)
        return self._with_trunks(torch.matmul, on_trunk, shared[1]).add_(on_own @ own[1]).permute(1, 2, 0, 3)

    def _with_trunks(self, matmul: Callable[[Tensor, Tensor], Tensor], rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row's vectors times its trunk's matrix."""
        (_, heads, group, size), trunks = rows.shape, matrices.shape[1]
        grid = rows.transpose(0, 1).index_select(1, self.cell_rows)
        products = matmul(grid.view(heads, trunks, -1, size), matrices)
        return products.view(heads, len(self.cell_rows), group, -1).transpose(0, 1).index_select(0, self.cells)
