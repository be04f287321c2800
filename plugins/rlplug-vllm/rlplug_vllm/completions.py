"""What vLLM's route for completions is sent, and how its reply is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlplug import RlplugError, Sampling, TopK
from rlplug.toolkit import Unavailable

ROUTE = "/v1/completions"


@dataclass(frozen=True)
class Ask:
    """One request to a server, apart from the weights that answer it."""

    prompt: list[int]
    sampling: Sampling
    seed: int
    end_ids: Sequence[int]

    def body(self, model: str) -> dict[str, Any]:
        sampling = self.sampling
        body = {
            "model": model,
            "prompt": self.prompt,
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
            "logprobs": sampling.top_logprobs,  # The sampled token's always comes too.
            "return_token_ids": True,
        }
        if sampling.top_logprobs:
            body["return_tokens_as_token_ids"] = True
        return body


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


def read_piece(reply: Any, ask: Ask, version: int, url: str) -> Piece:
    (choice,) = reply["choices"]
    reason = choice["finish_reason"]
    ids = choice["token_ids"]
    if reason not in ("stop", "length", "abort"):
        raise Unavailable(f"{url}: a request ended with '{reason}'")
    if reason == "length" and len(ids) < ask.sampling.max_new_tokens:
        raise RlplugError(f"{url} cuts replies short. Raise its --max-model-len, or lift its limit on tokens.")
    if not ids:
        return Piece([], [], None, version, aborted=True)
    top_k = _top_k(choice, ask.sampling.top_logprobs, url) if ask.sampling.top_logprobs else None
    return Piece(ids, choice["logprobs"]["token_logprobs"], top_k, version, reason == "abort")


def _top_k(choice: dict[str, Any], count: int, url: str) -> TopK:
    """At each position, vLLM maps "token_id:ID" to a log-prob, for the top k and the sampled token, unsorted."""
    positions = choice["logprobs"].get("top_logprobs") or []
    ids = []
    logprobs = []
    for position in positions:
        ranked = sorted((position or {}).items(), key=lambda item: -item[1])[:count]
        if len(ranked) == count and all(name.startswith("token_id:") for name, _ in ranked):
            ids.append([int(name.removeprefix("token_id:")) for name, _ in ranked])
            logprobs.append([logprob for _, logprob in ranked])
    if not len(ids) == len(positions) == len(choice["token_ids"]) or np.isnan(logprobs).any():
        raise RlplugError(
            f"{url} did not give the ids and log-probs of its top {count} tokens at each position. "
            f"Start vLLM with --max-logprobs {count} or more, or use sampler=local."
        )
    return TopK(np.array(ids, np.int64), np.array(logprobs, np.float32))
