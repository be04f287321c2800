"""What a server is sent for a completion, and how its reply is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlplug import RlplugError, Sampling, TopK
from rlplug.toolkit import Unavailable
from rlplug_vllm import images

ROUTE = "/v1/completions"


@dataclass(frozen=True)
class Piece:
    """The tokens that one version of the weights sampled of a completion."""

    ids: list[int]
    """The sampled ids, including the one that ended the completion."""
    logprobs: list[float]
    top_k: TopK | None
    """What `Sampling.top_logprobs` asks for, if there are any ids."""
    version: int
    aborted: bool
    """Whether the server stopped before the completion's end."""


@dataclass(frozen=True)
class Ask:
    """One request to a server, apart from the weights that answer it."""

    prompt: list[int] | images.ImagePrompt
    sampling: Sampling
    seed: int
    end_ids: Sequence[int]

    @property
    def route(self) -> str:
        return images.ROUTE if isinstance(self.prompt, images.ImagePrompt) else ROUTE

    def body(self, model: str) -> dict[str, Any]:
        sampling = self.sampling
        top = sampling.top_logprobs
        parameters = {
            "seed": self.seed,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            # These are set to neutral values, since the server takes missing ones from the model's generation_config.
            "min_p": 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "watermarking": False,
            "stop": sampling.stop,
            "stop_token_ids": self.end_ids,
            "ignore_eos": True,  # Only `stop_token_ids` end a completion, and not the server's own end token.
            "skip_special_tokens": False,
        }
        if isinstance(self.prompt, images.ImagePrompt):
            # On this route, the sampled token takes one of the places of the top k.
            return self.prompt.body(model, parameters | {"logprobs": top + 1 if top else 0})
        body = {"model": model, "prompt": self.prompt, **parameters, "logprobs": top, "return_token_ids": True}
        if top:
            body["return_tokens_as_token_ids"] = True
        return body

    def read(self, reply: Any, version: int, url: str) -> Piece:
        (choice,) = reply["choices"]
        reason = choice["finish_reason"]
        ids = choice["token_ids"]
        if reason not in ("stop", "length", "abort"):
            raise Unavailable(f"{url}: a request ended with '{reason}'")
        if reason == "length" and len(ids) < self.sampling.max_new_tokens:
            raise RlplugError(f"{url} cuts replies short. Raise its --max-model-len, or lift its limit on tokens.")
        if not ids:
            return Piece([], [], None, version, aborted=True)

        if isinstance(self.prompt, images.ImagePrompt):
            self.prompt.check(reply, url)
            positions = choice["logprobs"]["content"]
            logprobs = [position["logprob"] for position in positions]
            tops = [{each["token_id"]: each["logprob"] for each in position["top_logprobs"]} for position in positions]
        else:
            logprobs = choice["logprobs"]["token_logprobs"]
            tops = [_by_id(position or {}) for position in choice["logprobs"].get("top_logprobs") or []]
        count = self.sampling.top_logprobs
        top_k = _top_k(tops, count, len(ids), url) if count else None
        return Piece(ids, logprobs, top_k, version, aborted=reason == "abort")


def _by_id(position: dict[str, float]) -> dict[int, float]:
    """vLLM names each token "token_id:ID"."""
    named = {name: logprob for name, logprob in position.items() if name.startswith("token_id:")}
    return {int(name.removeprefix("token_id:")): logprob for name, logprob in named.items()}


def _top_k(positions: list[dict[int, float]], count: int, length: int, url: str) -> TopK:
    """Each position has the log-probs of the top k and of the sampled token, unsorted."""
    ranked = [sorted(position.items(), key=lambda item: -item[1])[:count] for position in positions]
    if [len(pairs) for pairs in ranked] != [count] * length or np.isnan(ranked).any():
        raise RlplugError(
            f"{url} did not give the ids and log-probs of its top {count} tokens at each position. "
            f"Start vLLM with --max-logprobs {count} or more, or use sampler=local."
        )
    pairs = np.array(ranked)  # [tokens, k, 2]: an id and its log-prob.
    return TopK(pairs[..., 0].astype(np.int64), pairs[..., 1].astype(np.float32))
