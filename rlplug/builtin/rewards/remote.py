"""`reward=remote`: scores from HTTP servers that were written for OpenRLHF."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from rlplug import Config, Reward, RlplugError, Runtime, Task, Turn, option
from rlplug.builtin.rewards.styles import openrlhf_call, read_openrlhf
from rlplug.toolkit import (
    HttpError,
    Unavailable,
    equal_parts,
    images_in,
    in_threads,
    name_tasks,
    request_json,
    with_data_uris,
    with_retries,
)

logger = logging.getLogger(__name__)
STATUSES_ABOUT_ONE_REQUEST = (400, 413, 422)
"""Refusals that a completion can cause, as through a content filter. Other refusals end the run."""


@dataclass
class _Exchange:
    """One request to a server, and what came of it."""

    url: str
    turns: Sequence[Turn]
    body: dict[str, Any]
    reply: Any = None
    error: Unavailable | HttpError | None = None
    """A failure that one of the completions may have caused."""
    retries: int = 0
    without_metas: bool = False
    """Whether the request was sent again without "metas", the field that holds each task's other columns."""

    @classmethod
    def of(cls, url: str, turns: Sequence[Turn], runtime: Runtime) -> "_Exchange":
        queries, prompts, labels = openrlhf_call(turns, runtime).args
        metas = with_data_uris([_meta(turn.task) for turn in turns])
        return cls(url, turns, {"query": queries, "prompts": prompts, "labels": labels, "metas": metas})


def _meta(task: Task) -> dict[str, Any]:
    """The task's columns. If none of them is its prompt's images, those are added as `images`."""
    images = images_in(task.prompt)
    if not images or any(images in (value, [value]) for value in task.data.values()):
        return task.data
    return {"images": images} | task.data


@dataclass(kw_only=True)
class Remote(Reward):
    """Asks servers that speak OpenRLHF's HTTP protocol. Several share a batch in equal, contiguous parts.

    It posts the lists `query`, `prompts`, `labels` and `metas` as JSON. It reads `rewards`, and `scores` and
    `extra_logs` if they are present. An answer may have 16 MB.

    - No answer, or the status 408, 429 or 5xx, is retried after `wait` or the server's Retry-After (10 minutes at
      most).
    - If a server that has never accepted `metas` answers 400 or 422 twice, the request is sent without them.
    - If a batch still fails, each completion is sent alone. One that fails while the others are scored ranks last.
    - If the server stays down or busy, or refuses the key, the run stops.
    """

    # A resumed run may change these options.
    may_change = ("timeout", "retries", "wait", "key_variable", "workers")

    url: list[str]
    """The address of each server."""
    timeout: float = option(180.0, above=0)
    """Seconds for one request, to the end of its answer."""
    retries: int = option(4, at_least=0)
    """Further attempts at a request that fails or times out."""
    wait: float = option(1.0, at_least=0, finite=True)
    """Seconds between attempts, unless the server asks for more with Retry-After."""
    key_variable: str | None = None
    """The name of an environment variable, whose value is sent as a bearer token."""
    workers: int = option(1, at_least=1, at_most=1024)
    """Requests at a time, to each server. They share its part of a batch."""
    _takes_metas: dict[str, bool] = field(default_factory=dict, init=False, repr=False)
    """For each server that has answered: whether that was to a request with "metas"."""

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
        exchanges = []
        for url, share in zip(self.url, equal_parts(turns, len(self.url)), strict=False):
            for part in equal_parts(share, self.workers):
                exchanges.append(_Exchange.of(url, part, runtime))
        in_threads(self._send, exchanges)
        runtime.count(f"reward/{self.label}/retries", sum(exchange.retries for exchange in exchanges))

        # A request that failed is sent again as one request for each completion, since one of them may be the cause.
        final = []
        singles: list[_Exchange] = []
        for exchange in exchanges:
            if exchange.error and len(exchange.turns) > 1:
                singles.extend(_Exchange.of(exchange.url, [turn], runtime) for turn in exchange.turns)
            else:
                final.append(exchange)
        in_threads(lambda exchange: self._send(exchange, once=True), singles)
        final.extend(singles)

        for exchange in exchanges:
            if exchange.error and all(other.error for other in final if other.url == exchange.url):
                raise self._stop(exchange, exchange.error)
        for url in self.url:
            self._rule_out_an_outage([exchange for exchange in final if exchange.url == url])
        scores: dict[Turn, Any] = {}
        for exchange in final:
            scores.update(zip(exchange.turns, self._read(exchange, runtime), strict=True))
        return [scores[turn] for turn in turns]

    def _rule_out_an_outage(self, exchanges: Sequence[_Exchange]) -> None:
        """Sends one server each failed request again, alone. It must be answering both before and after a failure."""
        failed = [exchange for exchange in exchanges if exchange.error]
        if not failed:
            return
        answered = [exchange for exchange in exchanges if not exchange.error]
        control = replace(min(answered, key=lambda exchange: len(exchange.turns)))

        def require_an_answer() -> None:
            self._send(control)
            if control.error:
                raise self._stop(control, control.error) from control.error

        require_an_answer()
        for exchange in failed:
            self._send(exchange, once=True)
            if exchange.error:
                require_an_answer()

    def _read(self, exchange: _Exchange, runtime: Runtime) -> list[Any]:
        if exchange.error:
            (turn,) = exchange.turns
            logger.warning(
                "The reward '%s' failed on a completion of %s: %s.", self.label, turn.task.id, exchange.error
            )
            timed_out = isinstance(exchange.error, Unavailable) and exchange.error.timed_out
            runtime.count(f"reward/{self.label}/{'timeouts' if timed_out else 'errors'}")
            turn.info[f"{self.label}/failure"] = str(exchange.error)
            turn.at_fault = True
            return [None]
        if exchange.without_metas:
            runtime.count(f"reward/{self.label}/without_metas", len(exchange.turns))
        return read_openrlhf(exchange.reply, exchange.turns, self.label, runtime)

    def _send(self, exchange: _Exchange, once: bool = False) -> None:
        """Sets the exchange's `reply` or `error`. A failure that no completion can cause ends the run.

        With `once`, the request is repeated only if the server says that it is busy.
        """

        def attempt(failures: int) -> None:
            exchange.retries = failures
            try:
                exchange.reply = self._post(exchange)
            except Unavailable as error:
                if error.busy or not once:
                    raise
                exchange.error = error

        exchange.error = None
        try:
            with_retries(attempt, self.retries, self.wait, backoff=1)
        except Unavailable as error:
            if error.busy:
                raise self._stop(exchange, error) from error
            exchange.error = error
        except HttpError as error:
            if error.status not in STATUSES_ABOUT_ONE_REQUEST:
                raise self._stop(exchange, error) from error
            exchange.error = error

    def _post(self, exchange: _Exchange) -> Any:
        """Sends the request. A server that has never accepted "metas" is asked without them after two refusals."""
        key = os.environ[self.key_variable] if self.key_variable else None
        exchange.without_metas = False
        for _ in range(2):
            try:
                reply = request_json(exchange.url, exchange.body, timeout=self.timeout, key=key)
            except HttpError as error:
                if error.status not in (400, 422):  # These two say that the server refuses the request's body.
                    raise
                refusal = error
            else:
                self._record_metas(exchange, taken=True)
                return reply
        if self._takes_metas.get(exchange.url):  # Its score may depend on them.
            raise refusal
        exchange.without_metas = True
        body = {name: value for name, value in exchange.body.items() if name != "metas"}
        try:
            reply = request_json(exchange.url, body, timeout=self.timeout, key=key)
        except HttpError:
            raise refusal from None  # The metas were not the cause, and the earlier answer says what is.
        self._record_metas(exchange, taken=False)
        return reply

    def _record_metas(self, exchange: _Exchange, taken: bool) -> None:
        """Stops the run if a server would score some tasks with their columns, and others without."""
        if self._takes_metas.setdefault(exchange.url, taken) != taken:
            raise RlplugError(
                f"The reward '{self.label}': {urlsplit(exchange.url).netloc} accepts some tasks' columns as metas, "
                "and refuses others'. Make it accept all of them, or mend the rows that it refuses."
            )

    def _stop(self, exchange: _Exchange, cause: Unavailable | HttpError) -> RlplugError:
        """The error that ends the run."""
        tasks = name_tasks(exchange.turns)
        if isinstance(cause, Unavailable):
            what = f"got no answer from {urlsplit(exchange.url).netloc} for {tasks} in {1 + exchange.retries} attempts"
            fix = "Check the server"
        elif cause.status in (401, 403):  # Unauthorised, or forbidden.
            what = f"failed on {tasks}"
            fix = f"Check the key that {self.config_key}.key_variable names"
        else:
            what = f"failed on {tasks}"
            fix = f"Check the server and {self.config_key}.url"
        return RlplugError(f"The reward '{self.label}' {what} ({cause}). {fix}, then continue with resume=true.")
