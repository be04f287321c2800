"""One vLLM server, over its HTTP interface."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rlplug import RlplugError, Sampling
from rlplug.toolkit import HttpError, Unavailable, request_json
from rlplug_vllm.weights import Weights

FLAGS = {
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
    "/reset_prefix_cache": "VLLM_SERVER_DEV_MODE=1",
    "/v1/load_lora_adapter": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
}


class MissingEndpoint(RlplugError):
    """The server was started without what a request needs."""


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url.rstrip("/"), timeout
        self.held: dict[str, Weights] = {}
        """What it is known to have for each policy. A server that has failed may have started anew."""
        self._adapters: dict[str, str] = {}
        self._has_base = False

    @cached_property
    def processed(self) -> bool:
        """Whether its log-probs come after the temperature and the filters. If so, top-1 raises the best."""
        settings = Sampling(1, temperature=0), Sampling(1, top_k=1)
        greedy, filtered = (self.complete(self._base["id"], [5, 9, 7], each, 0, [])[1][0] for each in settings)
        return filtered > greedy / 2

    @cached_property
    def _base(self) -> dict[str, str]:
        return next(dict(model) for model in self._ask("/v1/models")["data"] if not model.get("parent"))

    def check_alive(self) -> None:
        """Quickly, since a frozen server would take the whole timeout of each retry."""
        self._ask("/health", timeout=10, parse=False)

    def name(self, policy: str) -> str:
        return self._adapters.get(policy, self._base["id"])

    def load(self, policy: str, weights: Weights, locate_base: Callable[[str], str]) -> None:
        if self.held.get(policy) is weights:
            return
        if weights.adapter:
            if not self._has_base:  # An earlier run may have left all its weights here.
                with suppress(MissingEndpoint):  # Then none can have.
                    self._replace_weights(locate_base(self._base["root"]))
                self._has_base = True
            # The prefix cache goes by an adapter's name, so a new name never meets an old entry.
            self.unload(policy)
            self._adapters[policy] = name = f"rlplug-{os.urandom(8).hex()}"
            self._ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(weights.folder)}, parse=False)
        else:
            self._replace_weights(str(weights.folder))
        self.held[policy] = weights

    def _replace_weights(self, path: str) -> None:
        self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}, parse=False)
        if not self._ask("/reset_prefix_cache", {})["success"]:
            raise Unavailable(f"{self.url}: other requests hold its prefix cache")

    def unload(self, policy: str) -> None:
        if name := self._adapters.pop(policy, None):
            with suppress(HttpError):  # A server that has started anew has lost it already.
                self._ask("/v1/unload_lora_adapter", {"lora_name": name}, timeout=10, parse=False)

    def complete(
        self, name: str, prompt: list[int], sampling: Sampling, seed: int, end_ids: Sequence[int]
    ) -> tuple[list[int], list[float]]:
        """The sampled ids, with the one that ended the completion, and their log-probs."""
        asked = {"model": name, "prompt": prompt, "seed": seed, "max_tokens": sampling.max_new_tokens}
        # What a request leaves out, the server fills in from the model's generation_config.
        shaping = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k, "min_p": 0}
        penalties = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "watermarking": False}
        stopping = {"stop": sampling.stop, "stop_token_ids": end_ids, "ignore_eos": True, "skip_special_tokens": False}
        wanted = {"logprobs": 0, "return_token_ids": True}
        (choice,) = self._ask("/v1/completions", asked | shaping | penalties | stopping | wanted)["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise Unavailable(f"{self.url}: a request ended with '{choice['finish_reason']}'")
        if choice["finish_reason"] == "length" and len(choice["token_ids"]) < sampling.max_new_tokens:
            raise RlplugError(f"{self.url} cuts replies short. Raise its --max-model-len, or lift its limit on tokens.")
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def _ask(self, path: str, body: dict[str, Any] | None = None, timeout: float = math.inf, parse: bool = True) -> Any:
        key = os.environ.get("VLLM_API_KEY")
        try:
            return request_json(self.url + path, body, timeout=min(timeout, self._timeout), key=key, parse=parse)
        except HttpError as error:
            if (error.status, path) == (404, "/v1/completions"):  # It names an adapter which the server has lost.
                raise Unavailable(str(error)) from error
            if error.status == 404 and path in FLAGS:
                fix = f"Start vLLM with {FLAGS[path]}, where it can read sampler.weights_dir."
                raise MissingEndpoint(f"{error} {fix}") from error
            raise HttpError(f"{error}" + " Set VLLM_API_KEY." * (error.status == 401), error.status) from error
