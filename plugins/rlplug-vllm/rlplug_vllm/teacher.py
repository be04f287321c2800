"""A teacher on a vLLM server, which scores tokens as the log-probs of a prompt."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlplug import Config, FrozenModel, RlplugError, Runtime, Scores, Teacher, TopK, Turn, option
from rlplug.toolkit import HttpError, Unavailable, in_threads, request_json, with_retries

COMPARED_IDS = 64


@dataclass(kw_only=True)
class VLLMTeacher(Teacher):
    """A model that a vLLM server holds. It gives the log-probs of tokens and the top k, but no whole distribution."""

    exempt = dict.fromkeys(("scores", "state"), "it needs a server; see `make test-vllm`")
    may_change = ("url", "timeout", "retries", "concurrency")

    url: str = "http://127.0.0.1:8000"
    name: str | None = None
    """Among the server's models. By default its first."""
    timeout: float = option(600.0, above=0)
    retries: int = option(3, at_least=0)
    concurrency: int = option(32, at_least=1)

    def check(self, config: Config) -> None:
        if config.generator.sampling.logprob_temperature != 1:
            raise RlplugError("vLLM scores a prompt without temperature. Set generator.temperature=1.")

    def load(self, runtime: Runtime) -> FrozenModel:
        model = Served(self, self.name or self.ask("/v1/models")["data"][0]["id"])
        model.check_vocabulary(runtime)
        return model

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        def once(failures: int) -> Any:
            url = self.url.rstrip("/") + path
            return request_json(url, body, timeout=self.timeout, key=os.environ.get("VLLM_API_KEY"))

        try:
            return with_retries(once, self.retries, wait=1.0)[0]
        except (HttpError, Unavailable) as error:
            raise RlplugError(
                f"The teacher's server failed: {error}. Check {self.config_key}.url, VLLM_API_KEY, and the server's "
                "--max-logprobs and --max-model-len."
            ) from error


@dataclass
class Served(FrozenModel):
    options: VLLMTeacher
    name: str

    def compute(self, turns: Sequence[Turn], top_k: int, distributions: bool) -> list[Scores]:
        if distributions:
            raise RlplugError("A vLLM server gives no whole distributions. Set loss.top_k=20, or use a local teacher.")
        shares = [turns[start :: self.options.concurrency] for start in range(self.options.concurrency)]
        scored = in_threads(lambda share: {turn: self._scores(turn, top_k) for turn in share}, filter(None, shares))
        found = {turn: scores for share in scored for turn, scores in share.items()}
        return [found[turn] for turn in turns]

    def check_vocabulary(self, runtime: Runtime) -> None:
        """A server does not list its tokens, so the end tokens and ids from all over the vocabulary are decoded."""
        assert runtime.tokenizer is not None
        size = runtime.policy(runtime.config.generator.policies()[0]).network.vocabulary_size or 1
        spread = np.linspace(0, size - 1, COMPARED_IDS).astype(int).tolist()
        for index in dict.fromkeys([*sorted(runtime.tokenizer.end_ids), *spread]):
            if not (ours := runtime.decode([index], special=True)).strip():  # It may only pad the vocabulary.
                continue
            theirs = self.options.ask("/detokenize", {"model": self.name, "tokens": [index]})["prompt"]
            if theirs.strip() != ours.strip():
                raise RlplugError(
                    f"The teacher '{self.name}' has another vocabulary than the policy: the id {index} is {theirs!r} "
                    f"there and {ours!r} here. Serve a model of the policy's family, or train on its text with "
                    "algorithm=sft."
                )

    def _scores(self, turn: Turn, top_k: int) -> Scores:
        ids = turn.prompt_ids + turn.ids
        asked = {"model": self.name, "prompt": ids, "max_tokens": 1, "prompt_logprobs": top_k}
        answer = self.options.ask("/v1/completions", asked)
        try:
            if len(places := answer["choices"][0]["prompt_logprobs"]) != len(ids):
                raise ValueError(f"{len(places)} places for {len(ids)} tokens")
            rows = [{int(x): float(y["logprob"]) for x, y in place.items()} for place in places[-len(turn.ids) :]]
            if not all(math.isfinite(value) for row in rows for value in row.values()):
                raise ValueError("a log-prob that is not finite")
            own = np.array([row[token] for row, token in zip(rows, turn.ids, strict=True)], np.float32)
            best = np.array([sorted(row.items(), key=lambda pair: -pair[1])[:top_k] for row in rows])
            if top_k and best.shape[1] != top_k:
                raise ValueError(f"the top {best.shape[1]} in place of {top_k}")
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RlplugError(
                f"The teacher's server did not score task {turn.task.id} ({type(error).__name__}: {error}). "
                "It must be vLLM's, with prompt_logprobs."
            ) from error
        return Scores(own, TopK(best[..., 0].astype(np.int64), best[..., 1].astype(np.float32)) if top_k else None)
