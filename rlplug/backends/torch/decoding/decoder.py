"""The device's part of decoding, and what it keeps from one call to the next."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlplug.backends.prefix_tree import Ints
from rlplug.backends.scheduler import Drawn, Prompt, Row, bucket
from rlplug.backends.torch.decoding.graphs import Captured, compiled_blocks
from rlplug.backends.torch.decoding.pool import KVPool
from rlplug.backends.torch.decoding.slots import Capacity, Slots
from rlplug.backends.torch.decoding.step import Step, packed
from rlplug.backends.torch.experts import fused_experts, recording_routes
from rlplug.backends.torch.kernels.attention import tree_attention
from rlplug.backends.torch.kernels.cpu import PackedWeights
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.towers import decoder_of
from rlplug.backends.torch.transfers import upload
from rlplug.interfaces.types import Floats, Sampling

ROOM = 32
"""Without static shapes, the rows' KV cache grows by so many tokens. It is read whole, so matmuls' shapes are few."""
FIRST_ROOM = 256
"""With them, it starts with room for so many, and then grows by half. Most completions never reach their limit."""


@dataclass(frozen=True)
class Mode:
    static: bool = False
    """Whether shapes come from a few buckets."""
    compiled: bool = False
    captured: bool = False
    flex: bool = False


@dataclass
class _Recorded:
    """Slots with the CUDA graphs over them, which take turns in one pool of memory."""

    slots: Slots
    graphs: dict[Any, Captured] = field(default_factory=dict)
    memory: Any = None


class Decoder:
    def __init__(self, model: Any, head: Head, dtype: torch.dtype, recurrent: bool, budget: float, mode: Mode) -> None:
        """`budget` is in bytes, for the pool, and again for the slots that graphs hold between calls."""
        self._model, self._head, self._dtype, self._recurrent = model, head, dtype, recurrent
        self.mode, self._budget, self._device = mode, budget, model.device
        self._experts = list(fused_experts(model).values())
        self._recorded: dict[Capacity, _Recorded] = {}
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self.drop()

    def drop(self) -> None:
        """Forgets all that was made from the weights' values. Graphs hold only their addresses."""
        self.pool = KVPool(self._model, self._dtype, self._recurrent, self.mode.flex)
        self._packed: PackedWeights | None = None

    @contextmanager
    def decoding(
        self, sampling: Sampling, end_ids: frozenset[int], batch_size: int, packs: bool = True
    ) -> Iterator[None]:
        self._follow_weights()
        self._sampling, self._end_ids = sampling, tuple(sorted(end_ids))
        self._current: _Recorded | None = None
        with ExitStack() as stack:
            stack.enter_context(tree_attention(self._model))
            stack.enter_context(torch.inference_mode(self._device.type == "cpu" and not self.mode.compiled))
            stack.enter_context(torch.no_grad())
            routes = stack.enter_context(recording_routes(self._experts))
            self._routes = routes if self._experts else None
            if self.mode.compiled:
                stack.enter_context(compiled_blocks(decoder_of(self._model)))
            elif packs and self._device.type == "cpu" and not self.mode.static:
                self._packed = self._packed or PackedWeights(self._model, batch_size, self._dtype)
                stack.enter_context(self._packed.active())
            try:
                yield
            except BaseException:  # The pool may list slots that were never written.
                self.drop()
                raise
            finally:
                self._current = None
                self._trim()

    def prefill(self, prompts: list[Prompt], owners: Ints, uniforms: Floats, unfinished: list[Prompt]) -> Drawn:
        if self.pool.nbytes > self._budget:
            self.pool.shrink([prompt.tokens for prompt in unfinished])
        logits = self._head.logits(self.pool.prefill([prompt.tokens for prompt in prompts]))
        drawn = packed(logits, upload(uniforms, self._device), self._sampling, upload(owners, self._device))
        return _read(drawn[None])

    def advance(self, rows: list[Row], uniforms: Floats) -> Drawn:
        step = self.prepare(rows, len(uniforms))
        if uniforms.shape[1] > len(rows):
            owners = np.repeat(np.arange(len(rows)), [len(row.completions) for row in rows])
            return _read(step.drawn(step.hidden(), *(upload(x, self._device) for x in (uniforms[0], owners)))[None])
        run, drawn = self.runner(step), []
        for numbers in upload(uniforms, self._device):
            step.slots.uniforms[: len(rows)].copy_(numbers)
            drawn.append(run())
        return _read(torch.stack(drawn)[:, :, : len(rows)])

    def keep(self, finished: list[Row]) -> None:
        assert self._current is not None
        if not self._recurrent and self.pool.nbytes < self._budget:  # A recurrent state runs on past a row's end.
            self._current.slots.keep(finished, self.pool)

    def prepare(self, rows: Sequence[Row], steps: int) -> Step:
        """Lays the rows out for so many steps."""
        sharing, limit = Counter(row.prompt.trunk for row in rows), self._sampling.max_new_tokens
        room = max(row.length + min(steps, limit - len(row.ids)) for row in rows)
        longest = max(len(trunk.tokens) for trunk in sharing)
        needed = Capacity(sum(len(row.completions) for row in rows), room, len(sharing), longest)
        before = self._current.slots if self._current else None
        if self._current is None or not self._current.slots.capacity.holds(needed):
            self._current = self._slots_for(needed, max(row.prompt.own for row in rows))
        slots, count, width = self._current.slots, len(rows), max(sharing.values())
        slots.arrange(rows, self.pool, before, frees=before is not None and before.capacity not in self._recorded)
        if self.mode.static:
            count, width = bucket(count, 8), bucket(width, 8)
        slots.write_plan(rows, width, limit)
        end_ids = upload(np.array(self._end_ids, np.int64), self._device)
        settings = self.pool.windows, self._sampling, end_ids, self._routes, self.mode.compiled
        return Step(self._model, self._head, slots, count, width, *settings)

    def runner(self, step: Step) -> Callable[[], Tensor]:
        assert self._current is not None
        if not self.mode.captured:
            return step
        sampling, current = step.sampling, self._current
        key = step.rows, step.width, sampling.temperature, sampling.top_k, sampling.top_p, self._end_ids
        if key not in current.graphs:
            current.memory = current.memory or torch.cuda.graph_pool_handle()
            current.graphs[key] = Captured(step, self._device, current.memory)
        return current.graphs[key]

    def _slots_for(self, needed: Capacity, longest_own: int) -> _Recorded:
        if not self.mode.static:
            room, length = needed.room + -needed.room % ROOM, max(needed.trunk_length, 1)
            return _Recorded(Slots(Capacity(needed.rows, room, needed.trunks, length), self._device))
        room = max(needed.room, longest_own + min(self._sampling.max_new_tokens - 1, FIRST_ROOM))
        lengths = bucket(room, ROOM, fine=True), bucket(needed.trunk_length, ROOM, fine=True)
        capacity = Capacity(bucket(needed.rows, 8), lengths[0], bucket(needed.trunks, 2), lengths[1])
        self._trim()
        recorded = self._recorded.pop(capacity, None) or _Recorded(Slots(capacity, self._device))
        if self.mode.captured:
            self._recorded[capacity] = recorded
        return recorded

    def _trim(self) -> None:
        """Those used longest ago go first. Large slots mean long completions, which repay a new capture."""
        while sum(each.slots.nbytes for each in self._recorded.values()) > self._budget:
            del self._recorded[next(iter(self._recorded))]

    def _follow_weights(self) -> None:
        weights = list(self._model.parameters())
        if (versions := [weight._version for weight in weights]) != self._versions:
            self.drop()
        if self.mode.captured and (addresses := [weight.data_ptr() for weight in weights]) != self._addresses:
            self._recorded, self._addresses = {}, addresses
        self._versions = versions


def _read(drawn: Tensor) -> Drawn:
    """From [steps, 2 or 3, completions]. This is the only place where the host waits."""
    tokens, bits, *routes = drawn.cpu().numpy().swapaxes(0, 1)
    return Drawn(tokens, bits.astype(np.int32).view(np.float32), *routes)
