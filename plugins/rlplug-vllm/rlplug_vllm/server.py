"""One vLLM server: the weights that it holds, the requests that it has, and its recovery from a failure.

All of it runs on one event loop. New weights abort the requests under way, which return their tokens so far and are
then continued. So one version answers each request, and its KV cache is always that version's. Keeping them paused
would not say which tokens came before the change, and a request cannot change its adapter.
"""

import asyncio
import logging
import os
import resource
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from rlplug import RlplugError, Sampling
from rlplug.toolkit import HttpError, Unavailable
from rlplug_vllm.completions import Ask, Piece
from rlplug_vllm.connection import Connection
from rlplug_vllm.process import ServerProcess, cause_of_failure
from rlplug_vllm.weights import ExportedWeights, WeightExports

logger = logging.getLogger("rlplug.vllm")
T = TypeVar("T")

REQUIRED_FLAGS = {
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
    "/reset_prefix_cache": "VLLM_SERVER_DEV_MODE=1",
    "/v1/load_lora_adapter": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
}
"""For each optional endpoint, how vLLM must be started to have it."""
HEALTH_SECONDS = 10.0
"""It is short, so that a retry on a frozen server fails quickly."""
WATCH_SECONDS = 2.0
UNWATCHED_SECONDS = 5.0
"""No vLLM restarts in less. After a longer time without requests, a server is asked which weights it holds."""
LONGEST_WAIT = 600.0
SPARE_DESCRIPTORS = 128
"""Those that the sockets leave to the rest of the run."""
PORT_ATTEMPTS = 5


class MissingEndpoint(RlplugError):
    """The server was started without what a request needs."""


@dataclass(frozen=True)
class Limits:
    """The sampler's options of the same names, and how many servers it has."""

    servers: int
    max_requests: int
    timeout: float
    start_timeout: float
    retries: int
    wait: float


class Server:
    def __init__(self, source: str | ServerProcess, exports: WeightExports, limits: Limits) -> None:
        """`source` is the address of a server that runs already, or a process to start."""
        self.assigned = 0
        """How many completions it has to finish."""
        self.retries = 0
        self.restarts = 0
        self.slots = asyncio.Semaphore(limits.max_requests)
        """A completion holds one from its first request to its last."""
        self.processed_logprobs = False
        """Whether its log-probs are taken after temperature, top-p and top-k."""
        self.max_model_len: int | None = None
        self._source = source
        self._exports = exports
        self._limits = limits
        self._connection: Connection | None = None
        self._base_model: dict[str, Any] = {}
        self._base_is_restored = False
        self._is_probed = False
        self._loaded: dict[str, ExportedWeights] = {}
        self._adapter_names: dict[str, str] = {}
        self._label: str | None = None
        """What the server was told to call its weights. It forgets that when it restarts."""
        self._lock = asyncio.Lock()
        """Held while the server is checked or gets weights. No request is sent meanwhile."""
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._interruptions = 0
        self._last_reply = 0.0
        self._last_check = 0.0
        self._needs_check = True
        self._failure: RlplugError | None = None

    @property
    def url(self) -> str:
        return self._source if isinstance(self._source, str) else self._source.url

    def on_finished(self, completion: object) -> None:
        self.assigned -= 1

    async def update(self) -> None:
        """Starts the server if need be, and gives it the latest weights."""
        async with self._lock:
            await self._prepare()

    async def complete(self, policy: str, ask: Ask) -> Piece:
        """Samples from the latest weights until the completion ends, or newer ones arrive."""
        return await self._with_retries(lambda: self._complete_once(policy, ask))

    async def close(self) -> None:
        if self._connection is None:
            return
        if isinstance(self._source, str) and not self._failure:
            try:
                for policy in list(self._adapter_names):
                    await self._unload(policy)
            except Unavailable as error:  # Only a warning, so as not to hide why the run is ending.
                logger.warning("An adapter is left on a vLLM server (%s).", error)
        await self._connection.close()

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        failures = 0
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                self._needs_check = True
                if failures == self._limits.retries:
                    raise RlplugError(f"vLLM failed {failures + 1} times in a row ({error}). {self._fix()}") from error
            await asyncio.sleep(min(self._limits.wait * 2**failures, LONGEST_WAIT))
            failures += 1
            self.retries += 1

    def _fix(self) -> str:
        if isinstance(self._source, str):
            return "Start the server as the manual says, and continue with resume=true."
        return f"Its log is {self._source.log}. Continue with resume=true."

    async def _complete_once(self, policy: str, ask: Ask) -> Piece:
        async with self._lock:
            await self._prepare()
            assert self._connection is not None
            version = self._loaded[policy].version
            interruptions = self._interruptions
            body = ask.body(self._adapter_names.get(policy, self._base_model["id"]))
            request = asyncio.create_task(self._connection.ask_slow(ask.route, body))
            self._in_flight.add(request)
            request.add_done_callback(self._on_reply)
        try:
            piece = ask.read(await self._reply(request), version, self.url)
            if not piece.ids:
                raise Unavailable(f"{self.url} aborted a request")
            return piece
        except Unavailable as error:
            if self._interruptions == interruptions or error.timed_out:
                raise
            return Piece([], [], None, version, aborted=True)  # New weights came before its first token.
        except HttpError as error:
            if error.status != 404:
                raise
            if body["model"] == self._adapter_names.get(policy):  # The server has lost the adapter.
                self._loaded.pop(policy, None)
            raise Unavailable(str(error)) from error

    def _on_reply(self, request: asyncio.Task[Any]) -> None:
        self._in_flight.discard(request)
        if not request.cancelled() and request.exception() is None:
            self._last_reply = time.monotonic()

    async def _reply(self, request: asyncio.Task[Any]) -> Any:
        """Waits for as long as the server finishes other requests, since this one may be in its queue."""
        timeout = self._limits.timeout
        sent = time.monotonic()
        try:
            while not request.done():
                left = max(sent, self._last_reply) + timeout - time.monotonic()
                if left <= 0:
                    raise Unavailable(f"{self.url} finished no request within {timeout:g} s", timed_out=True)
                await asyncio.wait([request], timeout=min(left, LONGEST_WAIT))
            return request.result()
        finally:
            request.cancel()

    async def _prepare(self) -> None:
        """The caller holds the lock. If this fails, so do all the requests that wait for it."""
        if self._failure is None:
            try:
                return await self._with_retries(self._prepare_once)
            except RlplugError as error:
                self._failure = error
        raise self._failure

    async def _prepare_once(self) -> None:
        if self._is_in_doubt():
            await self._check()
            self._needs_check = False
            self._last_check = time.monotonic()
        latest = self._exports.latest
        stale = {policy: weights for policy, weights in latest.items() if self._loaded.get(policy) is not weights}
        if stale:
            await self._load(stale)

    def _is_in_doubt(self) -> bool:
        if self._needs_check or self._connection is None or self._connection.is_broken:
            return True
        if not isinstance(self._source, str):
            return not self._source.is_running
        return not self._in_flight and time.monotonic() > max(self._last_reply, self._last_check) + UNWATCHED_SECONDS

    async def _check(self) -> None:
        """Makes sure that the server answers, and forgets any weights that it has lost."""
        process = self._source
        if isinstance(process, str):
            self._connection = self._connection or Connection(process, os.environ.get("VLLM_API_KEY"), use_proxy=True)
            return await self._connect()
        if process.is_running:
            with suppress(Unavailable):  # It is frozen or ending, and is replaced.
                return await self._connect()
        if self._connection:
            self.restarts += 1
            cause = cause_of_failure(process.output())
            logger.warning("A vLLM server has stopped, and is replaced. Its log is %s, with: %s", process.log, cause)
            process.terminate()
            await asyncio.to_thread(process.wait)
        await self._start(process)
        await self._connect()

    async def _start(self, process: ServerProcess) -> None:
        self._forget_weights()
        for _ in range(PORT_ATTEMPTS):
            if self._connection:
                await self._connection.close()
            process.start()
            self._connection = Connection(process.url, process.key, use_proxy=False)
            deadline = time.monotonic() + self._limits.start_timeout
            while process.is_running:
                with suppress(Unavailable, HttpError):  # Another run's server on this port refuses the key.
                    await self._connection.open(HEALTH_SECONDS)
                    if self._connection.has_gateway:
                        return
                if time.monotonic() > deadline:
                    raise RlplugError(
                        f"vLLM did not start within {self._limits.start_timeout:g} s. Its log is {process.log}. "
                        "If it needs longer, raise sampler.start_timeout."
                    )
                await asyncio.sleep(0.1)
            if "address already in use" not in process.output().lower():
                break
        raise RlplugError(f"vLLM could not start: {cause_of_failure(process.output())}\nIts log is {process.log}.")

    async def _connect(self) -> None:
        assert self._connection is not None
        await self._check_health()
        await self._connection.open(min(HEALTH_SECONDS, self._limits.timeout))
        if not self._base_model:
            await self._read_model()
            if not self._connection.has_gateway:
                self._limit_sockets()
        elif self._loaded and not await self._holds_our_weights():
            self._forget_weights()

    async def _check_health(self) -> None:
        assert self._connection is not None
        try:
            await self._connection.ask("/health", timeout=min(HEALTH_SECONDS, self._limits.timeout), parse=False)
        except Unavailable as error:
            if not error.timed_out:
                await self._connection.close_stream()  # A vLLM whose engine has died exits once it has no connections.
            raise

    async def _watch_health(self) -> None:
        """Raises once the server is known to have failed. One that is only slow to say so may be busy."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                await self._check_health()
            except Unavailable as error:
                if not error.timed_out:
                    raise

    async def _read_model(self) -> None:
        models = [model for model in (await self._ask("/v1/models"))["data"] if not model.get("parent")]
        if not models:
            raise RlplugError(f"{self.url} lists no base model. Set sampler.url to a vLLM server that has loaded one.")
        self._base_model = models[0]
        self.max_model_len = self._base_model.get("max_model_len")

    def _limit_sockets(self) -> None:
        """Raises the process's limit on descriptors for a socket a request. Failing that, fewer are in flight."""
        limits = self._limits
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = limits.servers * limits.max_requests + 8 * SPARE_DESCRIPTORS
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        sockets = max(1, (soft - SPARE_DESCRIPTORS) // limits.servers)
        if sockets < limits.max_requests:
            self.slots = asyncio.Semaphore(sockets)
            logger.warning(
                "The limit of %d open files allows only %d requests in flight at %s. Raise it, or start the server "
                "with rlplug's gateway, as the manual says.",
                *(soft, sockets, self.url),
            )

    async def _holds_our_weights(self) -> bool:
        if self._label is None:  # It cannot say. But a request for an adapter that it has lost gets a 404.
            return bool(self._adapter_names)
        return bool((await self._ask("/weight_info"))["weight_version"] == self._label)

    def _forget_weights(self) -> None:
        self._loaded.clear()
        self._base_is_restored = False

    async def _load(self, stale: dict[str, ExportedWeights]) -> None:
        is_paused = await self._interrupt()
        for policy, weights in stale.items():
            self._loaded.pop(policy, None)
            if weights.adapter:
                await self._restore_base()
                await self._unload(policy)
                # The prefix cache is keyed by the adapter's name, so a new name cannot hit a stale entry.
                name = self._adapter_names[policy] = f"rlplug-{os.urandom(8).hex()}"
                adapter = {"lora_name": name, "lora_path": str(weights.folder)}
                await self._ask("/v1/load_lora_adapter", adapter, parse=False)
            else:
                await self._replace_weights(str(weights.folder))
        label = f"rlplug-{os.urandom(8).hex()}"
        self._label = label if await self._try("/update_weight_version", {"new_version": label}) else None
        if is_paused:
            await self._ask("/resume", {}, parse=False)
        await self._probe_logprobs_mode()
        self._loaded |= stale  # Last, so that after a failure the server is resumed again.

    async def _interrupt(self) -> bool:
        """Pauses the server, and waits for the replies to all its requests. Returns False if it cannot pause."""
        self._interruptions += 1
        # A pause that clears the caches also lets the reload borrow the KV cache's memory.
        while await self._try("/pause?mode=abort&clear_cache=true", {}):
            if self._in_flight:
                await asyncio.wait(self._in_flight, timeout=0.1)
            if not self._in_flight:
                return True
            # A request that was still on its way would wait in the queue, and so get the new weights.
        if self._in_flight:
            logger.warning("%s gets new weights only when idle. Start it with VLLM_SERVER_DEV_MODE=1.", self.url)
            await asyncio.wait(self._in_flight)
        return False

    async def _restore_base(self) -> None:
        """Reloads the base model once, since another run without an adapter may have left its weights there."""
        if self._base_is_restored or not isinstance(self._source, str):
            return
        with suppress(MissingEndpoint):  # Without the endpoint, no run can have replaced them.
            await self._replace_weights(await asyncio.to_thread(self._exports.base, self._base_model["root"]))
        self._base_is_restored = True

    async def _replace_weights(self, path: str) -> None:
        await self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}, parse=False)
        if not (await self._ask("/reset_prefix_cache", {}))["success"]:
            raise Unavailable(f"{self.url}: other requests hold its prefix cache")

    async def _unload(self, policy: str) -> None:
        name = self._adapter_names.pop(policy, None)
        if name:
            with suppress(HttpError):  # A server that has restarted has lost it already.
                await self._ask("/v1/unload_lora_adapter", {"lora_name": name}, HEALTH_SECONDS, parse=False)

    async def _probe_logprobs_mode(self) -> None:
        """vLLM does not say whether its log-probs are processed. If so, top_k=1 gives the likeliest token 0.

        Temperature 0 picks the same token without that filter, and so gives a far lower log-prob.
        """
        if self._is_probed:
            return
        logprobs = []
        for sampling in Sampling(max_new_tokens=1, temperature=0), Sampling(max_new_tokens=1, top_k=1):
            ask = Ask(prompt=[5, 9, 7], sampling=sampling, seed=0, end_ids=[])
            piece = ask.read(await self._ask(ask.route, ask.body(self._base_model["id"])), 0, self.url)
            if not piece.ids:
                raise Unavailable(f"{self.url} aborted a request")
            logprobs += piece.logprobs
        greedy, filtered = logprobs
        self.processed_logprobs = filtered > greedy / 2  # Nearer to 0 than to the greedy log-prob.
        self._is_probed = True

    async def _try(self, path: str, body: dict[str, Any]) -> bool:
        """Posts to an endpoint that the server may lack. Returns whether it has it."""
        try:
            await self._ask(path, body, parse=False)
        except HttpError as error:
            if error.status != 404:
                raise
            return False
        return True

    async def _ask(self, path: str, body: Any = None, timeout: float | None = None, parse: bool = True) -> Any:
        assert self._connection is not None
        timeout = min(timeout or self._limits.timeout, self._limits.timeout)
        asking = asyncio.create_task(self._connection.ask(path, body, timeout=timeout, parse=parse))
        watching = asyncio.create_task(self._watch_health())  # vLLM never answers what it had passed to a dead engine.
        try:
            await asyncio.wait([asking, watching], return_when=asyncio.FIRST_COMPLETED)
            return (asking if asking.done() else watching).result()
        except HttpError as error:
            if error.status == 404 and path in REQUIRED_FLAGS:
                fix = f"Start vLLM with {REQUIRED_FLAGS[path]}, where it can read sampler.weights_dir."
                raise MissingEndpoint(f"{error} {fix}") from error
            raise
        finally:
            asking.cancel()
            watching.cancel()
