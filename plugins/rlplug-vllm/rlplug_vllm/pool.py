"""Spreads completions over the servers, and continues those that new weights interrupt. It owns their event loop."""

import asyncio
import logging
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from rlplug import Request, RlplugError, Stop, Tokenizer, Turn
from rlplug.toolkit import result_of
from rlplug_vllm.completions import Ask, Piece
from rlplug_vllm.images import ImagePrompt, Unplaceable, has_images, image_prompt
from rlplug_vllm.server import Server

logger = logging.getLogger("rlplug.vllm")
T = TypeVar("T")


class Pool:
    """Its methods may be called from any thread. One thread carries all the requests."""

    def __init__(self, servers: Sequence[Server], tokenizer: Tokenizer) -> None:
        self.servers = servers
        self._tokenizer = tokenizer
        self._sampled_by: WeakKeyDictionary[Turn, Server] = WeakKeyDictionary()
        self._encoding = asyncio.Lock()
        self._has_warned = False
        self._is_closed = False
        self._closing_lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True)
        self._thread.start()

    def update(self) -> Future[list[None]]:
        """Has every server load the latest weights, in the background."""
        return self._submit(_all([server.update() for server in self.servers]))

    def sample(self, requests: Sequence[Request], server: Server | None = None) -> list[Turn | None]:
        future = self._submit(self._sample(requests, server))
        try:
            return result_of(future)
        except CancelledError:
            raise RlplugError("The run has ended.") from None
        finally:
            future.cancel()  # After Ctrl-C, the servers drop the requests.

    def take_counts(self) -> dict[str, int]:
        """The retries and restarts since the last call."""

        async def take() -> dict[str, int]:
            counts = {"sampler/retries": 0, "sampler/restarts": 0}
            for server in self.servers:
                counts["sampler/retries"] += server.retries
                counts["sampler/restarts"] += server.restarts
                server.retries = server.restarts = 0
            return counts

        return self._submit(take()).result()

    def close(self) -> None:
        with self._closing_lock:
            self._is_closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._closing_lock:
            if self._is_closed:
                work.close()
                raise RlplugError("The run has ended.")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _close(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)  # Their callers have the errors.
        await asyncio.gather(*(server.close() for server in self.servers))

    async def _sample(self, requests: Sequence[Request], only: Server | None) -> list[Turn | None]:
        """A new prompt goes to the least busy server. Its completions and later turns follow, for the prefix cache."""
        server_of: dict[tuple[int, ...], Server] = {}
        servers = []
        for request in requests:
            prompt = tuple(request.prompt_ids)
            if prompt not in server_of:
                parents = self._sampled_by.get(request.parent) if request.parent else None
                server_of[prompt] = only or parents or min(self.servers, key=lambda server: server.assigned)
            servers.append(server_of[prompt])
            servers[-1].assigned += 1
        tasks = []
        for request, server in zip(requests, servers, strict=True):
            tasks.append(asyncio.create_task(self._complete(request, server)))
            tasks[-1].add_done_callback(server.on_finished)
        return await _all(tasks)

    async def _prompt(self, ids: list[int]) -> list[int] | ImagePrompt:
        if not has_images(ids):
            return ids
        async with self._encoding:  # One at a time, so that a group's first request encodes its pictures for all.
            return await asyncio.to_thread(image_prompt, ids, self._tokenizer)

    async def _complete(self, request: Request, server: Server) -> Turn | None:
        sampling = request.sampling_after_stem
        end_ids = sorted(self._tokenizer.end_ids)
        pieces = []
        ids: list[int] = []
        stop = None
        async with server.slots:
            while stop is None:
                rest = replace(sampling, max_new_tokens=sampling.max_new_tokens - len(ids))
                try:
                    prompt = await self._prompt(request.prompt_ids + ids)
                    ask = Ask(prompt, rest, _seed(request.seed, len(ids)), end_ids)
                    piece = await server.complete(request.policy, ask)
                except Unplaceable as error:
                    self._report(request, error, is_continued=bool(ids))
                    return None
                pieces.append(piece)
                # The server may have sampled past a stop string, since it looks for them asynchronously.
                for token in piece.ids:
                    ids.append(token)
                    stop = self._tokenizer.stop_reason(ids, sampling)
                    if stop:
                        break
                if not stop and not piece.aborted:
                    stop = Stop.STRING
        turn = self._joined(request, pieces, ids, stop)
        self._sampled_by[turn] = server
        return turn

    def _report(self, request: Request, error: Unplaceable, is_continued: bool) -> None:
        """What the policy has sampled must not end the run, so its group is dropped. Any other cause does end it."""
        if not (is_continued or request.parent or request.stem_length):
            raise RlplugError(f"Task {request.task.id}: {error}. Use sampler=local.") from error
        if not self._has_warned:
            logger.warning("Task %s: %s. Such groups are counted in groups/dropped.", request.task.id, error)
            self._has_warned = True

    def _joined(self, request: Request, pieces: Sequence[Piece], ids: list[int], stop: Stop) -> Turn:
        length = len(ids)
        logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
        turn = self._tokenizer.reply(request, ids, logprobs[:length], stop)
        versions = [piece.version for piece in pieces for _ in piece.ids]
        turn.versions = np.array(versions[:length], np.int64)
        top_ks = [piece.top_k for piece in pieces if piece.top_k]
        if top_ks:
            turn.sampler_top_ids = np.concatenate([top_k.ids for top_k in top_ks])[:length]
            turn.sampler_top_logprobs = np.concatenate([top_k.logprobs for top_k in top_ks])[:length]
        return turn


def _seed(seed: int, sampled: int) -> int:
    """A continuation has a seed of its own. With the same, it would draw the random numbers of the first tokens."""
    return int(np.random.default_rng([seed, sampled]).integers(2**63)) if sampled else seed


async def _all(work: Sequence[Coroutine[Any, Any, T] | asyncio.Task[T]]) -> list[T]:
    """Every result. The first error cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
