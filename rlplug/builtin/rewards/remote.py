import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from rlplug import Config, Reward, RlplugError, Runtime, Turn, option
from rlplug.builtin.rewards.styles import openrlhf_call, read_openrlhf
from rlplug.toolkit import HttpError, Unavailable, equal_parts, in_threads, name_tasks, request_json, with_retries

logger = logging.getLogger(__name__)


@dataclass
class _Part:
    """The completions of one request, and what came of it."""

    url: str
    turns: Sequence[Turn]
    body: dict[str, Any]
    reply: Any = None
    timeout: Unavailable | None = None
    retries: int = 0
    without_metas: bool = False

    @classmethod
    def of(cls, url: str, turns: Sequence[Turn], runtime: Runtime) -> "_Part":
        texts = dict(zip(("query", "prompts", "labels"), openrlhf_call(turns, runtime).args, strict=True))
        return cls(url, turns, texts | {"metas": [turn.task.data for turn in turns]})


@dataclass(kw_only=True)
class Remote(Reward):
    """Asks servers that speak OpenRLHF's HTTP protocol. Several share a batch in equal, contiguous parts."""

    may_change = ("timeout", "retries", "wait", "key_variable", "workers")

    url: list[str]
    timeout: float = option(180.0, above=0)
    """Seconds for one request, to the end of its answer."""
    retries: int = option(4, at_least=0)
    wait: float = option(1.0, at_least=0)
    """Seconds between attempts, unless the server asks for more with Retry-After."""
    key_variable: str | None = None
    """The name of an environment variable, whose value is sent as a bearer token."""
    workers: int = option(1, at_least=1, at_most=1024)
    """Requests at a time, to each server. They share its part of a batch."""
    _warned_of_metas: set[str] = field(default_factory=set, init=False, repr=False)

    def check(self, config: Config) -> None:
        if not self.url or not all(url.startswith(("http://", "https://")) for url in self.url):
            raise RlplugError(
                f"{self.config_key}.url must be one or more addresses that start with http:// or https://."
            )
        if self.key_variable and not os.environ.get(self.key_variable):
            raise RlplugError(
                f"{self.config_key}.key_variable must be the name of an environment variable that is set."
            )

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[Any]:
        shares = zip(self.url, equal_parts(turns, len(self.url)), strict=False)
        parts = [_Part.of(url, some, runtime) for url, share in shares for some in equal_parts(share, self.workers)]
        in_threads(lambda part: self._ask(part, self.retries), parts)
        runtime.count(f"reward/{self.label}/retries", sum(part.retries for part in parts))
        # One completion may be what the server hangs on, so those of a late request get one more each.
        late = [part for part in parts if part.timeout and len(part.turns) > 1]
        alone = [_Part.of(part.url, [turn], runtime) for part in late for turn in part.turns]
        in_threads(lambda part: self._ask(part, 0), alone)
        answering = {part.url for part in parts + alone if not part.timeout}
        for part in parts:
            if part.timeout and part.url not in answering:
                raise self._no_answer(part, part.timeout)
        scores: dict[Turn, Any] = {}
        for part in [part for part in parts if not part.timeout or len(part.turns) == 1] + alone:
            scores.update(zip(part.turns, self._read(part, runtime), strict=True))
        return [scores[turn] for turn in turns]

    def _read(self, part: _Part, runtime: Runtime) -> list[Any]:
        if part.timeout:
            # A busy server looks no different from a completion that makes it hang, so the completion is not blamed.
            logger.warning("The reward '%s' has no score for %s: %s.", self.label, name_tasks(part.turns), part.timeout)
            runtime.count(f"reward/{self.label}/timeouts")
            part.turns[0].reward_failed = True
            return [None]
        if part.without_metas:
            runtime.count(f"reward/{self.label}/without_metas", len(part.turns))
            if part.url not in self._warned_of_metas:
                self._warned_of_metas.add(part.url)
                logger.warning("%s refuses metas, so such requests are sent again without.", urlsplit(part.url).netloc)
        return read_openrlhf(part.reply, part.turns, self.label, runtime)

    def _ask(self, part: _Part, retries: int) -> None:
        def attempt(failures: int) -> Any:
            part.retries = failures
            return self._post(part)

        try:
            part.reply, _ = with_retries(attempt, retries, self.wait, backoff=1)
        except Unavailable as error:
            if not error.timed_out:
                raise self._no_answer(part, error) from error
            part.timeout = error
        except HttpError as error:
            fix = f"Check the key that {self.config_key}.key_variable names" if error.status in (401, 403) else None
            raise RlplugError(
                f"The reward '{self.label}' failed on {name_tasks(part.turns)} ({error}). "
                f"{fix or f'Check the server and {self.config_key}.url'}, then continue with resume=true."
            ) from error

    def _post(self, part: _Part) -> Any:
        """An older server refuses "metas". Another may need them, so they are left out only after a second refusal."""
        key = os.environ[self.key_variable] if self.key_variable else None
        part.without_metas = False
        for _ in range(2):
            try:
                return request_json(part.url, part.body, timeout=self.timeout, key=key)
            except HttpError as error:
                if error.status not in (400, 422):
                    raise
                refusal = error
        part.without_metas = True
        try:
            older = {name: value for name, value in part.body.items() if name != "metas"}
            return request_json(part.url, older, timeout=self.timeout, key=key)
        except HttpError:
            raise refusal from None  # The metas were not the cause, and the first answer says what is.

    def _no_answer(self, part: _Part, cause: Unavailable) -> RlplugError:
        return RlplugError(
            f"The reward '{self.label}' got no answer from {urlsplit(part.url).netloc} for {name_tasks(part.turns)} "
            f"in {1 + part.retries} attempts ({cause}). Check the server, then continue with resume=true."
        )
