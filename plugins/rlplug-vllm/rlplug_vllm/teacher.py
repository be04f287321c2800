"""`teacher=vllm`: sends each prompt and completion to a vLLM server as one prompt, and reads its log-probs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlplug import Config, FrozenModel, RlplugError, Runtime, Scores, Teacher, Tokenizer, TopK, Turn, option
from rlplug.toolkit import HttpError, Unavailable, in_threads, request_json, with_retries
from rlplug_vllm import images

COMPARED_IDS = 64
"""How many ids are decoded to check that the teacher has the policy's vocabulary."""


@dataclass(kw_only=True)
class VLLMTeacher(Teacher):
    """A model that a vLLM server holds. It gives the log-probs of tokens and the top k, but no whole distribution."""

    # The checks that `rlplug check` skips for this class, and why.
    exempt = dict.fromkeys(("scores", "state"), "it needs a server; see `make test-vllm`")
    may_change = ("url", "timeout", "retries", "concurrency")  # A resumed run may change these.

    url: str = "http://127.0.0.1:8000"
    name: str | None = None
    """The name of one of the server's models. By default, the first that it lists."""
    timeout: float = option(600.0, above=0)
    retries: int = option(3, at_least=0)
    concurrency: int = option(32, at_least=1)
    """The most requests in flight."""

    def check(self, config: Config) -> None:
        if config.generator.sampling.logprob_temperature != 1:
            raise RlplugError("vLLM scores a prompt without temperature. Set generator.temperature=1.")
        if config.processors():
            raise RlplugError("vLLM cannot score through logits processors. Use teacher=local, or remove them.")

    def load(self, runtime: Runtime) -> FrozenModel:
        name = self.name or self.ask("/v1/models")["data"][0]["id"]
        assert runtime.tokenizer is not None
        model = ServedModel(self, name, runtime.tokenizer)
        model.check_vocabulary(runtime)
        return model

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The server's JSON reply to one request, with retries."""

        def once(failures: int) -> Any:
            url = self.url.rstrip("/") + path
            return request_json(url, body, timeout=self.timeout, key=os.environ.get("VLLM_API_KEY"))

        try:
            reply, _ = with_retries(once, self.retries, wait=1.0)
            return reply
        except (HttpError, Unavailable) as error:
            raise RlplugError(
                f"The teacher's server failed: {error}. Check {self.config_key}.url, VLLM_API_KEY, and the server's "
                "--max-logprobs and --max-model-len."
            ) from error


@dataclass
class ServedModel(FrozenModel):
    """The teacher's model, as losses and advantages use it."""

    options: VLLMTeacher
    name: str
    tokenizer: Tokenizer

    def compute(self, turns: Sequence[Turn], top_k: int, distributions: bool) -> list[Scores]:
        if distributions:
            raise RlplugError("A vLLM server gives no whole distributions. Set loss.top_k=20, or use a local teacher.")
        return in_threads(lambda turn: self._scores(turn, top_k), turns, threads=self.options.concurrency)

    def check_vocabulary(self, runtime: Runtime) -> None:
        """Refuses a teacher whose vocabulary differs from the policy's.

        A server does not list its vocabulary, so both sides decode the end tokens and some evenly spaced ids.
        """
        assert runtime.tokenizer is not None
        policy = runtime.policy(runtime.config.generator.policies()[0])
        size = policy.network.vocabulary_size or 1
        spaced = np.linspace(0, size - 1, COMPARED_IDS).astype(int).tolist()
        tokens = dict.fromkeys(sorted(runtime.tokenizer.end_ids) + spaced)
        for token in tokens:
            ours = runtime.decode([token], special=True)
            if not ours.strip():  # The id may only pad the vocabulary.
                continue
            theirs = self.options.ask("/detokenize", {"model": self.name, "tokens": [token]})["prompt"]
            if theirs.strip() != ours.strip():
                raise RlplugError(
                    f"The teacher '{self.name}' has another vocabulary than the policy: the id {token} is {theirs!r} "
                    f"there and {ours!r} here. Serve a model of the policy's family, or train on its text with "
                    "algorithm=sft."
                )

    def _scores(self, turn: Turn, top_k: int) -> Scores:
        ids = turn.prompt_ids + turn.ids
        parameters = {"max_tokens": 1, "prompt_logprobs": top_k}
        try:
            if images.has_images(ids):
                prompt = images.image_prompt(ids, self.tokenizer)
                reply = self.options.ask(images.ROUTE, prompt.body(self.name, parameters))
                prompt.check(reply, self.options.url)
            else:
                body = {"model": self.name, "prompt": ids, **parameters}
                reply = self.options.ask("/v1/completions", body)["choices"][0]
            return _parse_scores(reply["prompt_logprobs"], turn, top_k)
        except images.Unplaceable as error:
            raise RlplugError(f"The teacher cannot score task {turn.task.id}: {error}. Use teacher=local.") from error
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RlplugError(
                f"The teacher's server did not score task {turn.task.id} ({type(error).__name__}: {error}). "
                "It must be vLLM's, with prompt_logprobs."
            ) from error


def _parse_scores(positions: list[Any], turn: Turn, top_k: int) -> Scores:
    """`positions` is vLLM's `prompt_logprobs`: for each token, {id: {"logprob": ...}} of itself and the top k."""
    length = len(turn.prompt_ids) + len(turn.ids)
    if len(positions) != length:
        raise ValueError(f"{len(positions)} positions for {length} tokens")
    logprobs = []
    top_pairs = []
    for token, position in zip(turn.ids, positions[-len(turn.ids) :], strict=True):
        by_id = {int(candidate): float(entry["logprob"]) for candidate, entry in position.items()}
        if not all(math.isfinite(logprob) for logprob in by_id.values()):
            raise ValueError("a log-prob that is not finite")
        logprobs.append(by_id[token])
        top_pairs.append(sorted(by_id.items(), key=lambda pair: -pair[1])[:top_k])
    if not top_k:
        return Scores(np.array(logprobs, np.float32), None)
    top = np.array(top_pairs)  # [tokens, k, 2]: an id and its log-prob.
    if top.shape[1] != top_k:
        raise ValueError(f"the top {top.shape[1]} in place of {top_k}")
    return Scores(np.array(logprobs, np.float32), TopK(top[..., 0].astype(np.int64), top[..., 1].astype(np.float32)))
