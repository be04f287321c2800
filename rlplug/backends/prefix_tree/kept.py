"""The index of a KV pool: which slot holds the keys and values of each token that the model has read."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlplug.backends.prefix_tree.tree import Ints, Tree, common_length, depth_first

PREFILL_TOKENS = 4096
KNOWN_COST = 1 / 16
"""Of a token whose keys and values are only looked up, against one that passes through the model."""


@dataclass(frozen=True)
class Reading:
    """One pass of a prefill."""

    prompts: list[int]
    tree: Tree
    known: list[int]
    """How many tokens of each prompt need not pass."""
    nodes: Ints
    """Those that pass."""
    slots: Ints
    """Of every node."""


class Kept:
    def __init__(self, recurrent: bool) -> None:
        self.size = 0
        """The slots in use."""
        self.states: dict[tuple[int, ...], Any] = {}
        """Of a model with recurrent layers, after each prompt. It can go on only from those."""
        self._recurrent = recurrent
        self._sequences: list[list[int]] = []
        self._slots: list[Ints] = []

    def slots(self, tokens: list[int]) -> Ints:
        """Of the longest prefix that has been read. In sorted order, a neighbour has it."""
        place, best = bisect_left(self._sequences, tokens), np.empty(0, np.int64)
        for near in range(max(place - 1, 0), min(place + 1, len(self._sequences))):
            best = max(best, self._slots[near][: common_length(self._sequences[near], tokens)], key=len)
        return best

    def readings(self, prompts: Sequence[list[int]]) -> Iterator[Reading]:
        """The passes that read what is new in these prompts. Each counts as done once the next is asked for."""
        batch: dict[int, Ints] = {}
        cost = 0.0
        for index, shared in depth_first(prompts):
            known = self._known(prompts[index])
            cost += _cost(len(prompts[index]), len(known), shared)
            if batch and cost > PREFILL_TOKENS:
                yield from self._read(prompts, batch)
                batch, known = {}, self._known(prompts[index])
                cost = _cost(len(prompts[index]), len(known), 0)
            batch[index] = known
        yield from self._read(prompts, batch)

    def extend(self, prompt: list[int], tokens: list[int]) -> Ints:
        """New slots for the tokens that were read after a prompt."""
        new = self._allot(len(tokens))
        self._add(prompt + tokens, np.concatenate([self.slots(prompt), new]))
        return new

    def shrink(self, prompts: Sequence[list[int]]) -> Ints | None:
        """Forgets all that these prompts do not begin with, if that is at least half. Gives each slot's old number."""
        paths = [self.slots(prompt) for prompt in prompts]
        needed = {tuple(prompt[:end]) for prompt in prompts for end in (len(self._known(prompt)), None)}
        self.states = {prompt: state for prompt, state in self.states.items() if prompt in needed}
        if len(used := np.unique(np.concatenate(paths))) > self.size / 2:
            return None
        self.size, self._sequences, self._slots = len(used), [], []
        for prompt, path in zip(prompts, paths, strict=True):
            self._add(prompt[: len(path)], np.searchsorted(used, path))
        return used

    def _known(self, prompt: list[int]) -> Ints:
        """The last token always passes, for the hidden state that predicts the next."""
        slots = self.slots(prompt)[: len(prompt) - 1]
        if not self._recurrent:
            return slots
        lengths = sorted({len(each) for each in self.states if len(each) <= len(slots)}, reverse=True)
        return slots[: next((length for length in lengths if tuple(prompt[:length]) in self.states), 0)]

    def _read(self, prompts: Sequence[list[int]], known: dict[int, Ints]) -> Iterator[Reading]:
        tree = Tree.of([prompts[index] for index in known])
        slots, paths = np.empty(len(tree.tokens), np.int64), list(zip(tree.paths, known.values(), strict=True))
        for path, own in paths:
            slots[path[: len(own)]] = own
        nodes = np.unique(np.concatenate([path[len(own) :] for path, own in paths]))
        slots[nodes] = self._allot(len(nodes))
        yield Reading(list(known), tree, [len(own) for own in known.values()], nodes, slots)
        for index, path in zip(known, tree.paths, strict=True):
            self._add(prompts[index], slots[path])

    def _allot(self, count: int) -> Ints:
        self.size += count
        return np.arange(self.size - count, self.size)

    def _add(self, tokens: list[int], slots: Ints) -> None:
        place = bisect_left(self._sequences, tokens)
        self._sequences.insert(place, list(tokens))
        self._slots.insert(place, slots)


def _cost(length: int, known: int, shared: int) -> float:
    return length - max(known, shared) + KNOWN_COST * max(known - shared, 0)
