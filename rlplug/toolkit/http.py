"""One request to a server that speaks JSON. `with_retries` repeats it."""

import json
import time
from concurrent.futures import wait
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import in_background, poll
from rlplug.toolkit.retries import Unavailable
from rlplug.toolkit.time_limit import LONGEST_SECONDS

MAX_BYTES = 16_000_000


class HttpError(RlplugError):
    """The server refused a request, and would again. The text is a clause for a longer message."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def request_json(url: str, body: Any = None, *, timeout: float, key: str | None = None, parse: bool = True) -> Any:
    """Posts `body` as JSON, or without one gets `url`. Returns the JSON that comes back, or its text unless `parse`.

    `timeout` limits the whole exchange, and `key` is sent as a bearer token. No answer, a garbled one, and the
    statuses 408, 429 and 5xx raise `Unavailable`. Any other failure raises `HttpError`.
    """
    timeout = min(timeout, LONGEST_SECONDS)
    address = urlsplit(url)
    name = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"  # The rest may hold a secret.
    late = Unavailable(f"{name} did not answer within {timeout:g} s", timed_out=True)
    deadline = time.monotonic() + timeout

    def exchange() -> tuple[Any, bytes]:
        import httpx

        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key.strip()}"} if key else {})
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body, default=str))
        content = bytearray()
        try:
            with httpx.stream(
                method, url, content=sent, headers=headers, timeout=timeout, verify=_tls(), follow_redirects=True
            ) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_BYTES:
                        raise HttpError(f"{name} answered with over {MAX_BYTES:,} bytes", response.status_code)
                    if time.monotonic() > deadline:
                        raise late
        except httpx.TimeoutException as error:
            raise late from error
        except (httpx.InvalidURL, httpx.LocalProtocolError, UnicodeEncodeError) as error:
            # The library's message would quote the key.
            raise HttpError(f"the address or the key of {name} is not valid in HTTP ({type(error).__name__})") from None
        except httpx.HTTPError as error:
            raise Unavailable(f"{name}: {type(error).__name__}: {error}") from error
        return response, bytes(content)

    # httpx limits each read, which an answer that drips never exceeds. So the request is waited for from outside.
    future = in_background(exchange)
    while wait([future], min(deadline - time.monotonic(), 0.1)).not_done:
        poll()
        if time.monotonic() >= deadline:
            raise late
    response, content = future.result()
    if response.is_success:
        with suppress(ValueError):
            return json.loads(content) if parse else content.decode(errors="replace")
    text = content.decode(errors="replace")
    said = f"{name} answered {response.status_code}: {(text.replace(key.strip(), '***') if key else text).strip():.300}"
    if response.is_success:
        raise Unavailable(f"{said}, which is not JSON")
    if response.status_code in (408, 429) or response.is_server_error:
        raise Unavailable(said, retry_after=_seconds_until(response.headers.get("Retry-After", "")))
    raise HttpError(said, response.status_code)


@cache
def _tls() -> Any:
    """The system's certificates, which take too long to load for each request."""
    import ssl

    return ssl.create_default_context()


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date. One that holds neither asks for nothing."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0
