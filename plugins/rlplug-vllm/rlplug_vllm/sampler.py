import logging
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from rlplug import (
    Config,
    Request,
    RlplugError,
    Runtime,
    Sampler,
    Sampling,
    Stop,
    Task,
    Tokenizer,
    Turn,
    hookimpl,
    option,
)
from rlplug.toolkit import Unavailable, in_threads, with_retries
from rlplug_vllm.server import Server
from rlplug_vllm.weights import WeightExports

logger = logging.getLogger("rlplug.vllm")


@dataclass
class VLLM(Sampler):
    """Samples from vLLM servers, and gives them the policy's weights after each update."""

    logprobs_mode = "processed"  # Each request is held to what the servers' own mode can give.
    own_weights = True
    suggests = {"loss": {"mismatch": {"mode": "token_truncate"}}}
    exempt = dict.fromkeys(("logprobs", "state"), "it needs a running server")

    may_change = ("url", "weights_dir", "max_requests", "timeout", "wait", "max_gap")

    url: list[str] = field(default_factory=lambda: ["http://127.0.0.1:8000"])
    weights_dir: Path | None = None
    """A folder that the servers see under the same path. By default, the run's."""
    max_requests: int = option(256, at_least=1)
    """Under way at a time, at each server."""
    timeout: float = option(600.0, above=0)
    wait: float = option(1.0, at_least=0)
    """Seconds before the first retry. It doubles for each further one."""
    max_gap: float = option(0.5, above=0)
    """The mean difference in log-probs from the trainer's, above which a server is taken to hold another model."""
    _closed: bool = field(default=False, init=False, repr=False)
    _servers: list[Server] = field(default_factory=list, init=False, repr=False)

    def check(self, config: Config) -> None:
        if not self.url or not all(re.fullmatch(r"https?://[^@?]+(?<!/v1)(?<!/v1/)", url) for url in self.url):
            raise RlplugError(
                "sampler.url lists addresses like http://HOST:8000, without /v1. A key goes in VLLM_API_KEY."
            )
        if len(config.generator.policies()) > 1 and not config.model.has_adapter:
            raise RlplugError("A vLLM server holds one model. For several policies, set model.lora.rank.")

    def setup(self, runtime: Runtime) -> None:
        if runtime.tokenizer is None:
            raise RlplugError("sampler=vllm serves only language models. Use sampler=local.")
        self._tokenizer: Tokenizer = runtime.tokenizer
        self._closed = False
        own = f".weights-{zlib.crc32(bytes(runtime.run_dir.resolve())):08x}"
        self._exports = WeightExports((self.weights_dir or runtime.run_dir).expanduser().resolve() / own)
        self._servers = [Server(url, self.timeout) for url in self.url]

    def close(self) -> None:
        self._closed = True  # After a signal or under trainer.overlap, requests may still be queued.
        for server in self._servers:
            try:
                for policy in list(server.held):
                    server.unload(policy)
            except Unavailable as error:  # Raising would hide why the run is ending.
                logger.warning("An adapter is left on a vLLM server (%s).", error)
        if self._servers:
            self._exports.clear()

    def refresh(self, runtime: Runtime) -> None:
        for policy in runtime.config.generator.policies():
            first = policy not in self._exports.latest
            self._exports.update(policy, runtime)
            self._on_each(
                partial(self._verify, policy, runtime) if first else None, policy, runtime, parallel=not first
            )

    @hookimpl
    def rlplug_step_end(self, metrics: Mapping[str, float]) -> None:
        """A new adapter changes nothing, so the check at the start cannot tell whether a server applies it."""
        if (gap := metrics.get("logprob_gap", 0.0)) > self.max_gap:
            raise RlplugError(
                f"vLLM's log-probs differed from the trainer's by {gap:.2g} on average in this step, so it samples "
                "from other weights. It may skip layers that it cannot adapt: narrow model.lora.targets, or raise "
                "sampler.max_gap."
            )

    def sample(self, requests: Sequence[Request], runtime: Runtime) -> list[Turn]:
        # A prompt's completions go to one server, whose cache then holds it. Prompts are dealt out in turn.
        prompts = {prompt: place for place, prompt in enumerate(dict.fromkeys(tuple(x.prompt_ids) for x in requests))}
        places = [prompts[tuple(request.prompt_ids)] % len(self._servers) for request in requests]
        turns: dict[Request, Turn] = {}

        def sample_share(server: Server) -> None:
            def ask(request: Request) -> None:
                if self._closed:
                    raise RlplugError("The run has ended.")
                turns[request] = self._reply(server, request)

            self._check_meaning(server, requests[0].sampling)
            own = [x for x, place in zip(requests, places, strict=True) if self._servers[place] is server]
            with ThreadPoolExecutor(self.max_requests) as threads:
                list(threads.map(ask, [request for request in own if request not in turns]))

        self._on_each(sample_share, requests[0].policy, runtime)
        return [turns[request] for request in requests]

    def _on_each(
        self, work: Callable[[Server], None] | None, policy: str, runtime: Runtime, parallel: bool = True
    ) -> None:
        """Gives each server the policy's weights if it may lack them, and then does `work` with it."""

        def attempt(server: Server, failures: int) -> None:
            if failures:
                server.held.clear()
                server.check_alive()
            server.load(policy, self._exports.latest[policy], partial(self._exports.base, runtime))
            if work:
                work(server)

        def count_retries(server: Server) -> int:
            try:
                return with_retries(partial(attempt, server), self.retries, self.wait)[1]
            except Unavailable as error:
                server.held.clear()
                raise RlplugError(
                    f"vLLM failed {1 + self.retries} times in a row ({error}). Start the server as the manual says, "
                    "and continue with resume=true."
                ) from error

        if failures := sum(in_threads(count_retries, self._servers) if parallel else map(count_retries, self._servers)):
            runtime.count("sampler/retries", failures)

    def _reply(self, server: Server, request: Request) -> Turn:
        ends, sampling, ids, stop = sorted(self._tokenizer.end_ids), request.sampling, [], None
        sampled, logprobs = server.complete(
            server.name(request.policy), request.prompt_ids, sampling, request.seed, ends
        )
        for token in sampled:  # The server finds stop strings apart from sampling, so it may have run on.
            ids.append(token)
            if stop := self._tokenizer.stop_reason(ids, sampling):
                break
        return self._tokenizer.reply(request, ids, logprobs[: len(ids)], stop or Stop.STRING)

    def _check_meaning(self, server: Server, sampling: Sampling) -> None:
        """rlplug's log-probs include the temperature and no filter. vLLM's include both, or neither."""
        filters = bool(sampling.temperature) and (sampling.top_p < 1 or sampling.top_k > 0)
        if 0 < sampling.temperature < 0.01:
            raise RlplugError("vLLM raises temperatures below 0.01 to that. Use 0, or at least 0.01.")
        if server.processed and filters:
            raise RlplugError(
                f"The log-probs of {server.url} include top-p and top-k. Turn those off, or use temperature 1 "
                "and start vLLM with --logprobs-mode raw_logprobs."
            )
        if not server.processed and sampling.logprob_temperature != 1:
            raise RlplugError(
                f"The log-probs of {server.url} leave the temperature out. Use temperature 1, "
                "or start vLLM with --logprobs-mode processed_logprobs."
            )

    def _verify(self, policy: str, runtime: Runtime, server: Server) -> None:
        prompt = runtime.encode([{"role": "user", "content": "say something."}])
        turns = [
            self._reply(server, Request(Task("probe", ""), prompt, Sampling(8), policy=policy, seed=n)) for n in (0, 1)
        ]
        scores = runtime.score(turns)["logprobs"]
        gap = np.abs(np.concatenate([scores[turn] - turn.sampler_logprobs for turn in turns])).mean()
        if not gap <= self.max_gap:
            raise RlplugError(
                f"The log-probs of {server.url} differ from the trainer's by {gap:.2g} on average. "
                "Start vLLM anew on the model of model.name, or raise sampler.max_gap."
            )
