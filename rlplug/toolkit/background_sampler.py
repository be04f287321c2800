"""Decodes the requests of several threads in one continuous batch, on weights that may change between two tokens.

`sampler=local` uses it in asynchronous training. A *session* decodes on one version of the weights. It pauses when new
weights or new requests come, and the next one goes on with the unfinished completions. After new weights their KV cache
is computed again, so that each token's log-prob is exactly that of its own version.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import in_background, poll
from rlplug.interfaces.networks import Network, Tokenizer
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions


@dataclass(eq=False)
class _Call:
    """One call of `sample`."""

    unanswered: int
    is_over: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _Completion:
    request: Request
    call: _Call
    so_far: tuple[Completions, int] | None = None
    """The last session that had it, and its index there."""
    versions: list[int] = field(default_factory=list)
    turn: Turn | None = None

    def stamp(self, length: int, version: int) -> None:
        """Notes that `version` has sampled the tokens up to `length`."""
        self.versions += [version] * (length - len(self.versions))


class BackgroundSampler:
    """Samples from `networks`, by policy, in a thread of its own. Nothing else may use those networks."""

    def __init__(self, networks: Mapping[str, Network], tokenizer: Tokenizer | None, batch_size: int) -> None:
        self._networks = networks
        self._tokenizer = tokenizer
        self._batch_size = batch_size
        self._changed = threading.Condition()
        """Guards all that follows."""
        self._unfinished: dict[_Completion, None] = {}
        """An ordered set, oldest first."""
        self._versions: dict[str, int] = {}
        self._arrivals = 0
        self._is_decoding = False
        self._is_held = False
        self._error: BaseException | None = None
        self._thread = in_background(self._run)

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        """A turn for each request, with its `versions`. Any number of threads may call it."""
        call = _Call(len(requests))
        completions = [_Completion(request, call) for request in requests]
        with self._changed:
            if self._error is not None:
                raise self._error
            self._unfinished |= dict.fromkeys(completions)
            self._arrivals += 1
            self._changed.notify_all()
        # Only the main thread gets signals. Hundreds of others would wake for nothing.
        timeout = 0.1 if threading.current_thread() is threading.main_thread() else None
        while not call.is_over.wait(timeout):
            poll()
        if self._error is not None:
            raise self._error
        return [completion.turn for completion in completions if completion.turn is not None]

    @contextmanager
    def changing_weights(self, versions: Mapping[str, int]) -> Iterator[None]:
        """Decoding pauses within it. Later tokens record `versions`, by policy."""
        with self._changed:
            self._is_held = True
            self._changed.wait_for(lambda: not self._is_decoding)
        yield
        for network in self._networks.values():
            network.drop_kv_cache()
            network.drop_activations()
        with self._changed:
            self._versions = dict(versions)
            self._is_held = False
            self._changed.notify_all()

    def close(self) -> None:
        self._fail(RlplugError("The run has ended."))
        self._thread.result()  # A thread that is within a framework's call when Python exits would abort the process.

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            for completion in self._unfinished:
                completion.call.is_over.set()
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._error is not None or (self._unfinished and not self._is_held))
                if self._error is not None:
                    return
                oldest = next(iter(self._unfinished)).request
                alike = [each for each in self._unfinished if _can_share_a_batch(each.request, oldest)]
                arrivals = self._arrivals
                self._is_decoding = True
            try:
                self._decode(alike, self._networks[oldest.policy], self._versions[oldest.policy], arrivals)
            except BaseException as error:
                self._fail(error)
            with self._changed:
                self._is_decoding = False
                self._changed.notify_all()

    def _decode(self, session: list[_Completion], network: Network, version: int, arrivals: int) -> None:
        if not network.can_pause or self._tokenizer is None:  # New weights then wait for a whole batch.
            session = session[: self._batch_size]
            turns = network.sample_queue([each.request for each in session], self._batch_size)
            for completion, turn in zip(session, turns, strict=True):
                completion.versions.clear()  # If it had begun while the network could pause, it has started again.
                self._answer(completion, turn, version)
            return

        completions = Completions([each.request for each in session], self._tokenizer)
        for index, completion in enumerate(session):
            if completion.so_far:
                completions.take_over(index, *completion.so_far)
        unanswered = set(completions.alive)

        def should_pause() -> bool:
            if len(completions.alive) < len(unanswered):
                for index in unanswered.difference(completions.alive):
                    self._answer(session[index], completions.turn(index), version)
                    unanswered.remove(index)
            has_room_for_arrivals = self._arrivals > arrivals and len(unanswered) < self._batch_size
            return self._is_held or self._error is not None or has_room_for_arrivals

        network.decode_until(completions, self._batch_size, should_pause)
        for index in unanswered:
            session[index].stamp(len(completions.ids(index)), version)
            session[index].so_far = completions, index

    def _answer(self, completion: _Completion, turn: Turn, version: int) -> None:
        completion.stamp(len(turn.ids), version)
        turn.versions = np.array(completion.versions, np.int64)
        completion.turn = turn
        with self._changed:
            del self._unfinished[completion]
            completion.call.unanswered -= 1
            if not completion.call.unanswered:
                completion.call.is_over.set()


def _can_share_a_batch(request: Request, other: Request) -> bool:
    return request.policy == other.policy and request.sampling == other.sampling
