"""The bookkeeping of a decoding loop: random numbers, stop conditions, and the finished turns.

Both back ends decode with `Completions`, and so can a plugin's own model:

    completions = Completions(requests, tokenizer)
    while completions.alive:
        completions.choose(logprobs)  # One row for each completion in `alive`.
    return completions.turns()

A loop that samples on its device uses a pair of methods in place of `choose`. For one token at a time, it draws with
`uniforms` and passes the tokens to `extend`. For several at a time, the pair is `next_uniforms` and `add`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rlplug.interfaces.compute import several_processes
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import poll
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Floats, Request, Sampling, Stop, Turn

Details: TypeAlias = Mapping[str, NDArray[Any]]
"""The further arrays that a `Sampling` asks for, by the names that `Turn.details` gives them."""


class Completions:
    """A batch of completions being decoded, for requests that share their sampling options.

    Each completion has its own stream of random numbers, so it does not depend on what else is in the batch.
    """

    def __init__(self, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        self.sampling = requests[0].sampling
        """The sampling options of all the requests."""
        self.alive = list(range(len(requests)))
        """The indices of the unfinished completions."""
        self.requests = requests
        self._samplings = [request.sampling_after_stem for request in requests]
        self._tokenizer = tokenizer
        self._rngs = [np.random.default_rng(request.seed) for request in requests]
        self._ids: list[list[int]] = [[] for _ in requests]
        self._logprobs: list[list[float]] = [[] for _ in requests]
        self._details: dict[int, list[Details]] = defaultdict(list)
        """For each completion, those of each call of `add`."""
        self._stops: dict[int, Stop] = {}

    def choose(self, logprobs: Floats) -> list[int]:
        """Samples each unfinished completion's next token and appends it. The result is as for `extend`.

        `logprobs` is [unfinished completions, vocabulary], with the temperature applied. With a large vocabulary it is
        faster to sample on the device, with `uniforms`, and to call `extend`.
        """
        tokens = draw_tokens(logprobs, self.uniforms(), self.sampling)
        chosen_logprobs = logprobs[np.arange(len(tokens)), tokens]
        details = {}
        if self.sampling.top_logprobs:
            top_ids = np.argsort(-logprobs, -1, kind="stable")[:, : self.sampling.top_logprobs]
            details = {"sampler_top_ids": top_ids, "sampler_top_logprobs": np.take_along_axis(logprobs, top_ids, -1)}
        return self.extend(tokens.tolist(), chosen_logprobs.tolist(), details)

    def uniforms(self) -> Floats:
        """Draws one random number in [0, 1) from each unfinished completion's stream."""
        return np.asarray(self.next_uniforms(self.alive, 1)[0])

    def next_uniforms(self, indices: Sequence[int], count: int) -> Floats:
        """Draws `count` random numbers from the stream of each completion at `indices`, as [count, completions]."""
        rows = [self._rngs[index].random(count, np.float32) for index in indices]
        return np.array(rows, np.float32).reshape(len(indices), count).T.copy()

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], details: Details | None = None) -> list[int]:
        """Appends one token to each unfinished completion. Each of `details` is [completions, width].

        Returns the positions in `tokens` of the completions that go on, which are the rows of a KV cache to keep.
        """
        extended = self.alive
        of_one_step = {name: values[None] for name, values in (details or {}).items()}
        self.add(extended, [[token] for token in tokens], [[logprob] for logprob in logprobs], of_one_step)
        return [position for position, index in enumerate(extended) if index not in self._stops]

    def add(
        self,
        indices: Sequence[int],
        tokens: Sequence[Sequence[int]],
        logprobs: Sequence[Sequence[float]],
        details: Details | None = None,
    ) -> None:
        """Appends several tokens to each completion at `indices`. Tokens after a completion's stop are dropped.

        Each of `details` is [steps, completions, width].
        """
        if not several_processes():  # A signal must not stop one rank while the others go on.
            poll()  # Raises if Ctrl-C or another stop signal has come.
        for column, (index, new_tokens, new_logprobs) in enumerate(zip(indices, tokens, logprobs, strict=True)):
            if index in self._stops:
                continue
            if details:
                self._details[index].append({name: values[:, column] for name, values in details.items()})
            if self._cannot_stop(index, new_tokens):
                self._ids[index] += new_tokens
                self._logprobs[index] += new_logprobs
                continue
            for token, logprob in zip(new_tokens, new_logprobs, strict=True):
                self._ids[index].append(token)
                self._logprobs[index].append(logprob)
                stop = self._tokenizer.stop_reason(self._ids[index], self._samplings[index])
                if stop:
                    self._stops[index] = stop
                    break
        self.alive = [index for index in self.alive if index not in self._stops]

    def take_over(self, index: int, earlier: "Completions", earlier_index: int) -> None:
        """Gives a completion the tokens that it has in an `earlier` batch. Its stream of random numbers starts anew."""
        self._ids[index] = earlier._ids[earlier_index]
        self._logprobs[index] = earlier._logprobs[earlier_index]
        if earlier_index in earlier._details:
            self._details[index] = earlier._details[earlier_index]

    def ids(self, index: int) -> list[int]:
        """A completion's tokens so far."""
        return self._ids[index]

    def tokens(self, index: int) -> list[int]:
        """A completion's prompt and its tokens so far."""
        return self.requests[index].prompt_ids + self._ids[index]

    def processor_states(self, index: int) -> tuple[int, ...]:
        """The processors' states when an unfinished completion's last token was drawn. Empty before its first."""
        if not self._ids[index]:
            return self.requests[index].stem_states
        return tuple(self._details[index][-1]["processor_states"][-1].tolist())

    def last_tokens(self) -> list[int]:
        """Each unfinished completion's last token, which is the input of the next decode step."""
        return [self._ids[index][-1] for index in self.alive]

    def turns(self) -> list[Turn]:
        """A turn for each request, once all the completions have finished."""
        return [self.turn(index) for index in range(len(self.requests))]

    def turn(self, index: int) -> Turn:
        """The turn of a finished completion."""
        turn = self._tokenizer.reply(self.requests[index], self._ids[index], self._logprobs[index], self._stops[index])
        if self.sampling.processors and np.isnan(turn.sampler_logprobs).any():
            raise RlplugError(
                f"The logits processors {', '.join(self.sampling.processors)} left no token to sample, or gave NaN. "
                "Look for one that bans what another forces."
            )
        parts = self._details.get(index, [{}])
        for name in parts[0]:
            setattr(turn, name, np.concatenate([part[name] for part in parts])[: len(turn.ids)])
        return turn

    def _cannot_stop(self, index: int, tokens: Sequence[int]) -> bool:
        """Whether none of `tokens` can end the completion.

        This spares a call of `stop_reason` for each token, which takes a fifth of the host's time in GPU decoding.
        """
        # True if the tokenizer's class overrides `stop_reason`.
        has_custom_stops = type(self._tokenizer).stop_reason is not Tokenizer.stop_reason
        if self.sampling.stop or has_custom_stops:
            return False
        is_short = len(self._ids[index]) + len(tokens) < self._samplings[index].max_new_tokens
        return is_short and self._tokenizer.end_ids.isdisjoint(tokens)


def draw_tokens(logprobs: Floats, uniforms: Floats, sampling: Sampling) -> NDArray[np.intp]:
    """Samples a token for each row of `logprobs`, by inverting its cumulative distribution at the row's uniform."""
    if sampling.temperature == 0:
        return np.asarray(logprobs.argmax(-1))
    probs = np.exp(logprobs.astype(np.float64))
    if sampling.top_k or sampling.top_p < 1:
        probs = _top_k_then_top_p(probs, sampling)
    cumulative = probs.cumsum(-1)
    # The result is the first token whose cumulative probability reaches the point. A point of 0 could pick a token of
    # probability 0, so `1 - uniforms` moves the points from [0, total) to (0, total].
    points = (1 - uniforms[:, None]) * cumulative[:, -1:]
    return np.asarray((cumulative < points).sum(-1))


def _top_k_then_top_p(probs: Floats, sampling: Sampling) -> Floats:
    """Sets the probabilities of the tokens that the two filters remove to 0. The rest are not renormalised."""
    top_ids = np.argsort(-probs, -1, kind="stable")[:, : sampling.top_k or None]
    top_probs = np.take_along_axis(probs, top_ids, -1)
    mass_before = top_probs.cumsum(-1) - top_probs
    in_nucleus = mass_before < sampling.top_p * top_probs.sum(-1, keepdims=True)
    filtered = np.zeros_like(probs)
    np.put_along_axis(filtered, top_ids, top_probs * in_nucleus, -1)
    return filtered
