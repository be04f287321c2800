"""The bookkeeping of batched sampling: random numbers, stopping and text."""

from collections.abc import Sequence

import numpy as np

from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.interfaces.compute import several_processes
from rlplug.interfaces.interrupts import poll
from rlplug.interfaces.types import Floats, Request, Stop, Turn


class Completions:
    """Completions being sampled. Each has its own stream of random numbers, so batching does not change it."""

    def __init__(self, requests: Sequence[Request], tokenizer: ChatTokenizer) -> None:
        self.sampling = requests[0].sampling
        self.alive = list(range(len(requests)))
        self._requests, self._tokenizer = requests, tokenizer
        self._streams = [np.random.default_rng(request.seed) for request in requests]
        self._ids: list[list[int]] = [[] for _ in requests]
        self._logprobs: list[list[float]] = [[] for _ in requests]
        self._stops: dict[int, Stop] = {}

    def uniforms(self) -> Floats:
        """The next number in [0, 1) of each unfinished reply."""
        return np.array([self._streams[row].random(dtype=np.float32) for row in self.alive], np.float32)

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float]) -> list[int]:
        """Adds a token to each unfinished reply. Returns the places, among those, of the ones that go on."""
        if not several_processes():  # Those must finish a call together.
            poll()
        for row, token, logprob in zip(self.alive, tokens, logprobs, strict=True):
            self._ids[row].append(token)
            self._logprobs[row].append(logprob)
            if stop := self._tokenizer.stop_reason(self._ids[row], self.sampling):
                self._stops[row] = stop
        kept = [place for place, row in enumerate(self.alive) if row not in self._stops]
        self.alive = [self.alive[place] for place in kept]
        return kept

    def last_tokens(self) -> list[int]:
        """Of each unfinished reply."""
        return [self._ids[row][-1] for row in self.alive]

    def turns(self) -> list[Turn]:
        return [
            self._tokenizer.reply(request, self._ids[row], self._logprobs[row], self._stops[row])
            for row, request in enumerate(self._requests)
        ]
