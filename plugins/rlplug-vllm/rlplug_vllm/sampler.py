"""`sampler=vllm`: samples from vLLM servers, which it can start, and keeps their weights up to date."""

import logging
import os
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlplug import Config, Request, RlplugError, Runtime, Sampler, Sampling, Task, Turn, hookimpl, option
from rlplug.toolkit import result_of
from rlplug_vllm import launch
from rlplug_vllm.pool import Pool
from rlplug_vllm.process import ServerProcess
from rlplug_vllm.server import Limits, Server
from rlplug_vllm.weights import ExportedWeights, WeightExports

logger = logging.getLogger("rlplug.vllm")
DEFAULT_URL = "http://127.0.0.1:8000"
START_OPTIONS = ("python", "servers", "gpus_per_server", "gpu_memory", "flags", "start_timeout")


@dataclass
class VLLM(Sampler):
    """Samples from vLLM servers, and gives them the policy's weights after each update."""

    # Its log-probs include the temperature. `_check_logprobs_mode` refuses a server on which they do not.
    logprobs_mode = "processed"
    own_weights = True  # The servers hold a copy of the weights, so sampling may overlap an update.
    concurrent = True
    # A default for the loss: importance weights correct for the gap between vLLM's log-probs and the trainer's.
    suggests = {"loss": {"mismatch": {"mode": "token_truncate"}}}
    # The checks that `rlplug check` skips for this class, and why.
    exempt = dict.fromkeys(("logprobs", "state"), "it needs a running server")

    # A resumed run may change these.
    may_change = ("url", "weights_dir", "max_requests", "timeout", "wait", "max_gap", "start", *START_OPTIONS)

    url: list[str] = field(default_factory=lambda: [DEFAULT_URL])
    """The address of each server that you have started. Their key is read from VLLM_API_KEY."""
    weights_dir: Path | None = None
    """A folder that the servers see under the same path. By default, the run's. /dev/shm is fastest."""
    max_requests: int = option(256, at_least=1)
    """The most requests in flight at each server."""
    timeout: float = option(600.0, above=0)
    """Seconds for which a server may finish none of its requests. Time in its queue does not count."""
    wait: float = option(1.0, at_least=0, finite=True)
    """Seconds before the first retry. It doubles for each further one."""
    max_gap: float = option(0.5, above=0)
    """The run stops if a server's log-probs differ from the trainer's by more than this on average."""
    start: bool = False
    """Starts the servers on the GPUs that the trainer leaves, replaces any that dies, and ends them with the run."""
    python: str | None = None
    """With `start`, the environment that has vLLM, or its Python. By default, the run's own."""
    servers: int | None = option(None, at_least=1)
    """With `start`, how many. By default, as many as the GPUs allow, or one on a CPU."""
    gpus_per_server: int = option(1, at_least=1)
    """With `start`, the size of each server's tensor parallelism."""
    gpu_memory: float | None = option(None, above=0, at_most=1)
    """With `start`, a server's share of its GPU. By default 0.85.

    On the trainer's GPU, the default is room for the weights plus 0.2.
    """
    flags: list[str] = field(default_factory=list)
    """With `start`, further arguments for vLLM, such as `[--enforce-eager]`. They override the run's."""
    start_timeout: float = option(1800.0, above=0)
    """With `start`, seconds to wait for a server to load and compile its model."""

    _exports: WeightExports | None = field(default=None, init=False, repr=False)
    _pool: Pool | None = field(default=None, init=False, repr=False)
    _processes: list[ServerProcess] = field(default_factory=list, init=False, repr=False)
    _planned_share: float | None = field(default=None, init=False, repr=False)

    def check(self, config: Config) -> None:
        if not self.url or not all(re.fullmatch(r"https?://[^@?]+(?<!/v1)(?<!/v1/)", url) for url in self.url):
            raise RlplugError(
                "sampler.url lists addresses like http://HOST:8000, without /v1. A key goes in VLLM_API_KEY."
            )
        if len(config.generator.policies()) > 1 and not config.model.has_adapter:
            raise RlplugError("A vLLM server holds one model. For several policies, set model.lora.rank.")
        if config.model.has_adapter and getattr(config.model, "train_vision", False):
            raise RlplugError("vLLM would skip the adapter in the vision tower. Turn model.train_vision or LoRA off.")
        if not self.start:
            return
        if self.url != [DEFAULT_URL]:
            raise RlplugError("With sampler.start=true, the run chooses its servers' addresses. Remove sampler.url.")
        for flag in self.flags:
            name = flag.partition("=")[0].replace("_", "-")
            if name in launch.OWN_FLAGS:
                raise RlplugError(f"The run sets vLLM's {name} itself. Remove it from sampler.flags.")
        launch.logprobs_mode(config)

    def device_share(self, config: Config, free_bytes: float) -> float:
        if not self.start:
            return 0.0
        launch.interpreter(self.python)  # So that a missing vLLM is refused before the weights load.
        if not launch.place(config, self.servers, self.gpus_per_server).shared:
            return 0.0
        self._planned_share = self.gpu_memory or launch.shared_gpu_share(config, self.gpus_per_server, free_bytes)
        return self._planned_share

    def setup(self, runtime: Runtime) -> None:
        if runtime.tokenizer is None:
            raise RlplugError("sampler=vllm serves only language models. Use sampler=local.")
        parent = (self.weights_dir or runtime.run_dir).expanduser().resolve()
        run_hash = zlib.crc32(bytes(runtime.run_dir.resolve()))  # Several runs may share `weights_dir`.
        self._exports = WeightExports(parent / f".weights-{run_hash:08x}", runtime.config)
        self._pool = None
        self._processes = []
        self._sending: Future[list[None]] | None = None
        self._outdated: list[ExportedWeights] = []

    def close(self) -> None:
        exports, self._exports = self._exports, None
        if exports is None:
            return
        try:
            if self._pool:
                self._pool.close()
        finally:
            for process in self._processes:
                process.terminate()
            for process in self._processes:
                process.wait()
            exports.clear()

    def refresh(self, runtime: Runtime) -> None:
        """Exports the policies that have changed. The servers load them in the background, before any new request.

        The first time, it starts the servers and checks them.
        """
        assert self._exports is not None
        if not self._exports.changed(runtime):
            return
        if self._sending:
            result_of(self._sending)
        for weights in self._outdated:
            shutil.rmtree(weights.folder)
        self._outdated = self._exports.update(runtime)
        if self._pool:
            self._sending = self._pool.update()
            return
        self._pool = self._new_pool(runtime, self._exports)
        result_of(self._pool.update())
        for server in self._pool.servers:
            self._check_length(server, runtime)
            for policy in self._exports.latest:
                self._compare_with_trainer(self._pool, server, policy, runtime)

    @hookimpl
    def rlplug_step_end(self, metrics: Mapping[str, float]) -> None:
        """Stops the run if the step's log-probs show that vLLM sampled from other weights.

        The check at the start cannot tell whether a server applies an adapter, since an untrained one changes nothing.
        """
        gap = metrics.get("logprob_gap", 0.0)
        if gap > self.max_gap:
            raise RlplugError(
                f"vLLM's log-probs differed from the trainer's by {gap:.2g} on average in this step, so it samples "
                "from other weights. It may skip layers that it cannot adapt: narrow model.lora.targets, or raise "
                "sampler.max_gap."
            )

    def sample(self, requests: Sequence[Request], runtime: Runtime) -> list[Turn | None]:
        assert self._pool is not None, "the core calls `refresh` first"
        sampling = requests[0].sampling
        if 0 < sampling.temperature < 0.01:
            raise RlplugError("vLLM raises temperatures below 0.01 to that. Use 0, or at least 0.01.")
        # Evaluation trains on no log-prob, so it may combine a temperature with top-p on any server.
        if not runtime.evaluating:
            for server in self._pool.servers:
                self._check_logprobs_mode(server, sampling)
        turns = self._pool.sample(requests)
        for name, count in self._pool.take_counts().items():
            if count:
                runtime.count(name, count)
        return turns

    def _new_pool(self, runtime: Runtime, exports: WeightExports) -> Pool:
        assert runtime.tokenizer is not None
        if self.start:
            self._processes = self._new_processes(runtime, exports)
        sources = self._processes or self.url
        limits = Limits(len(sources), self.max_requests, self.timeout, self.start_timeout, self.retries, self.wait)
        return Pool([Server(source, exports, limits) for source in sources], runtime.tokenizer)

    def _new_processes(self, runtime: Runtime, exports: WeightExports) -> list[ServerProcess]:
        config = runtime.config
        python = launch.interpreter(self.python)
        placement = launch.place(config, self.servers, self.gpus_per_server)
        # Whole weights start from the export, which may be laid out or quantised otherwise than the base model.
        model = exports.base_for_adapters() if config.model.has_adapter else exports.current_model
        command = [python, "-m", launch.ENTRY_POINT, *launch.flags(config, model, list(exports.latest.values()))]
        command += ["--tensor-parallel-size", str(self.gpus_per_server)]
        if not placement.gpus[0]:
            where = "the CPU"
            # vLLM 0.32's engine crashes there when it splits the prompt of a request that has a seed.
            command.append("--no-enable-chunked-prefill")
        else:
            share = self.gpu_memory or (self._planned_share if placement.shared else launch.OWN_GPU_SHARE)
            if share is None:
                raise RlplugError("vLLM must share the trainer's GPU. Set sampler.gpu_memory to its share of it.")
            command += ["--gpu-memory-utilization", str(share)]
            whose = "the trainer's" if placement.shared else "its own"
            where = f"{share:.0%} of {whose} GPU" + ("s" if self.gpus_per_server > 1 else "")
        logs = runtime.run_dir.absolute() / "vllm"
        count = len(placement.gpus)
        servers = "a vLLM server" if count == 1 else f"{count} vLLM servers, each"
        logger.info("Starting %s on %s. The logs are in %s.", servers, where, logs)
        processes = []
        for index, gpus in enumerate(placement.gpus):
            environment = launch.environment(os.environ, python, gpus)
            processes.append(ServerProcess([*command, *self.flags], environment, logs / f"server-{index}.log"))
        return processes

    def _check_length(self, server: Server, runtime: Runtime) -> None:
        """Refuses at once a server that would refuse a long prompt, or an evaluation, later."""
        config = runtime.config
        new_tokens = [config.generator.max_new_tokens]
        if config.trainer.eval_every:
            new_tokens += [config.eval.of(name).max_new_tokens or 0 for name in config.evaluation_sets()]
        needed = (config.task.max_prompt_tokens or 1) + max(new_tokens)
        assert runtime.tokenizer is not None
        needed = min(needed, runtime.tokenizer.context_length or needed)
        if server.max_model_len and server.max_model_len < needed:
            fix = "sampler.gpu_memory" if self.start else "its --max-model-len"
            raise RlplugError(
                f"{server.url} holds {server.max_model_len} tokens of a sequence, and the run needs {needed}. "
                f"Raise {fix}, or lower max_new_tokens or task.max_prompt_tokens."
            )

    def _check_logprobs_mode(self, server: Server, sampling: Sampling) -> None:
        """rlplug's log-probs include the temperature, and not top-p or top-k. vLLM's include all three, or none."""
        is_filtered = bool(sampling.temperature) and (sampling.top_p < 1 or sampling.top_k > 0)
        if server.processed_logprobs and is_filtered:
            raise RlplugError(
                f"The log-probs of {server.url} include top-p and top-k. Turn those off, or use temperature 1 "
                "and start vLLM with --logprobs-mode raw_logprobs."
            )
        if not server.processed_logprobs and sampling.logprob_temperature != 1:
            raise RlplugError(
                f"The log-probs of {server.url} leave the temperature out. Use temperature 1, "
                "or start vLLM with --logprobs-mode processed_logprobs."
            )

    def _compare_with_trainer(self, pool: Pool, server: Server, policy: str, runtime: Runtime) -> None:
        """Refuses a server whose log-probs for two short completions are far from the trainer's."""
        prompt = runtime.encode([{"role": "user", "content": "say something."}])
        sampling = Sampling(max_new_tokens=8)
        requests = [Request(Task("probe", ""), prompt, sampling, policy=policy, seed=seed) for seed in (0, 1)]
        turns = [turn for turn in pool.sample(requests, server) if turn]
        logprobs = runtime.score(turns)["logprobs"]
        gap = np.abs(np.concatenate([logprobs[turn] - turn.sampler_logprobs for turn in turns])).mean()
        if not gap <= self.max_gap:  # Also if it is NaN.
            raise RlplugError(
                f"The log-probs of {server.url} differ from the trainer's by {gap:.2g} on average. "
                "Start vLLM anew on the model of model.name, or raise sampler.max_gap."
            )
