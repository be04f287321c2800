import json
import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from rlplug import Config, Reward, RlplugError, Runtime, Turn, option
from rlplug.builtin.rewards.styles import openrlhf_call, read_openrlhf
from rlplug.toolkit import in_threads, name_tasks

logger = logging.getLogger(__name__)
MAX_REPLY_BYTES = 16_000_000


@dataclass(kw_only=True)
class Remote(Reward):
    """Asks servers that speak OpenRLHF's HTTP protocol. Several share a batch in equal, contiguous parts."""

    may_change = ("timeout", "retries", "wait", "key_variable")

    url: list[str]
    timeout: float = option(180.0, above=0)
    retries: int = option(4, at_least=0)
    wait: float = option(1.0, at_least=0)
    """Seconds between attempts."""
    key_variable: str | None = None
    """The name of an environment variable, whose value is sent as a bearer token."""
    _refuse_metas: set[str] = field(default_factory=set, init=False, repr=False)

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
        size = math.ceil(len(turns) / len(self.url))
        parts = [turns[start : start + size] for start in range(0, len(turns), size)]
        bodies = [
            dict(zip(("query", "prompts", "labels"), openrlhf_call(part, runtime).args, strict=True)) for part in parts
        ]
        replies = in_threads(lambda request: self._ask(*request), zip(self.url, bodies, parts, strict=False))
        scores = []
        for part, (reply, retries) in zip(parts, replies, strict=True):
            runtime.count(f"reward/{self.label}/retries", retries)
            scores += read_openrlhf(reply, part, self.label, runtime)
        return scores

    def _ask(self, url: str, body: dict[str, Any], turns: Sequence[Turn]) -> tuple[Any, int]:
        """The reply, and how many attempts failed before it."""
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        server, headers = urlsplit(url).netloc, {"Content-Type": "application/json"}
        if self.key_variable:
            headers["Authorization"] = f"Bearer {os.environ[self.key_variable]}"
        for attempt in range(1 + self.retries):
            time.sleep(self.wait if attempt else 0)
            data = json.dumps(
                body if url in self._refuse_metas else body | {"metas": [turn.task.data for turn in turns]}, default=str
            )
            try:
                with urlopen(Request(url, data.encode(), headers), timeout=self.timeout) as got:
                    if len(content := got.read(MAX_REPLY_BYTES + 1)) > MAX_REPLY_BYTES:
                        raise RlplugError(f"{server} answered with over {MAX_REPLY_BYTES:,} bytes. Check its address.")
                    reply = json.loads(content)
            except (OSError, HTTPException, ValueError) as error:
                failure = f"{type(error).__name__}: {error}"
                # An older server refuses "metas". One that fails in another way may need them.
                if isinstance(error, HTTPError) and error.code in (400, 422) and url not in self._refuse_metas:
                    self._refuse_metas.add(url)
                    logger.warning("%s refused a request, and gets no more metas.", server)
            else:
                return reply, attempt
        raise RlplugError(
            f"The reward '{self.label}' got no answer from {server} for {name_tasks(turns)} "
            f"in {1 + self.retries} attempts ({failure}). Check the server, then continue with resume=true."
        )
