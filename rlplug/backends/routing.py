"""How often a mixture of experts routes a token otherwise in training than it did in sampling.

Rounding can tip a close choice of experts, and the token's log-prob then jumps. A token's *route* is one integer: the
sum, over all layers, of a random code for each expert that it went to.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from rlplug.backends.prefix_tree import Ints
from rlplug.interfaces.types import Turn


@cache
def expert_codes(layer: int, experts: int) -> Ints:
    return np.random.default_rng(layer).integers(2**40, size=experts)


@dataclass
class Tally:
    """Of all the policies of a back end, in one step."""

    compared: int = 0
    differing: int = 0
    period: int = 0

    def take(self) -> dict[str, float]:
        measured = {"routing/mismatch": self.differing / self.compared} if self.compared else {}
        self.compared, self.differing, self.period = 0, 0, self.period + 1
        return measured


@dataclass
class Routes:
    """One network's. A turn is compared once, in the first pass over it of the step that sampled it."""

    tally: Tally
    _sampled: dict[tuple[int, ...], Ints] = field(default_factory=dict)
    _period: int = 0
    _paused: bool = False

    def sampled(self, turns: Sequence[Turn], routes: Sequence[Sequence[int]]) -> None:
        """`routes` has one for each sampled token but the last, which the model never reads."""
        self._forget_earlier_steps()
        self._sampled |= {_key(turn): np.array(own, np.int64) for turn, own in zip(turns, routes, strict=True)}

    def compare(self, turns: Sequence[Turn], routes: Ints) -> None:
        """`routes` has that of the position which predicts each sampled token, turn after turn."""
        self._forget_earlier_steps()
        parts = np.split(routes, np.cumsum([len(turn.ids) for turn in turns])[:-1])
        for turn, own in () if self._paused else zip(turns, parts, strict=True):
            if (sampled := self._sampled.pop(_key(turn), None)) is not None:
                self.tally.compared += len(sampled)
                self.tally.differing += int((sampled != own[1:]).sum())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the network has other weights than the policy's."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _forget_earlier_steps(self) -> None:
        if self._period != self.tally.period:
            self._sampled, self._period = {}, self.tally.period


def _key(turn: Turn) -> tuple[int, ...]:
    return turn.seed, len(turn.prompt_ids), *turn.ids
