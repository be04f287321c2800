"""One HTTP request with a deadline, for reward servers, samplers and images. `with_retries` repeats it."""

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
    """The server refused a request, and a retry would not help. The text is a clause for a longer message."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def request_json(url: str, body: Any = None, *, timeout: float, key: str | None = None, parse: bool = True) -> Any:
    """Posts `body` as JSON, or without one gets `url`. Returns the JSON that comes back, or its text unless `parse`.

    `timeout` limits the whole exchange, and `key` is sent as a bearer token. No answer, a garbled one, and the
    statuses 408, 429 and 5xx raise `Unavailable`. Any other failure raises `HttpError`.
    """
    response, content = _request(url, body, {"Content-Type": "application/json"}, timeout, key, MAX_BYTES)
    if response.is_success:
        if not parse:
            return content.decode(errors="replace")
        with suppress(ValueError):  # Reported below.
            return json.loads(content)
    raise _response_error(_name(url), response, content, key)


def request_bytes(url: str, timeout: float, max_bytes: int = MAX_BYTES) -> bytes:
    """Downloads a file. It raises what `request_json` does."""
    response, content = _request(url, None, {}, timeout, None, max_bytes)
    if response.is_success:
        return content
    raise _response_error(_name(url), response, b"", None)


def _name(url: str) -> str:
    """The address for messages, without a password or a query."""
    try:
        address = urlsplit(url)
    except ValueError as error:
        raise HttpError("the address is not valid") from error
    return f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"


def _request(
    url: str, body: Any, headers: dict[str, str], timeout: float, key: str | None, max_bytes: int
) -> tuple[Any, bytes]:
    timeout = min(timeout, LONGEST_SECONDS)
    name = _name(url)
    timeout_error = Unavailable(f"{name} did not answer within {timeout:g} s", timed_out=True)
    deadline = time.monotonic() + timeout

    def exchange() -> tuple[Any, bytes]:
        import httpx

        if key:
            headers["Authorization"] = f"Bearer {key.strip()}"
        method = "GET" if body is None else "POST"
        sent = None if body is None else json.dumps(body, default=str)
        content = bytearray()
        try:
            with httpx.stream(
                method, url, content=sent, headers=headers, timeout=timeout, verify=_tls(), follow_redirects=True
            ) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > max_bytes:
                        raise HttpError(f"{name} answered with over {max_bytes:,} bytes", response.status_code)
                    if time.monotonic() > deadline:
                        raise timeout_error
        except httpx.TimeoutException as error:
            raise timeout_error from error
        except (httpx.InvalidURL, httpx.LocalProtocolError, UnicodeEncodeError) as error:
            # The library's message is left out, since it may quote the key.
            raise HttpError(f"the address or the key of {name} is not valid in HTTP ({type(error).__name__})") from None
        except httpx.HTTPError as error:
            raise Unavailable(f"{name}: {type(error).__name__}: {error}") from error
        return response, bytes(content)

    # The deadline is enforced from outside, since httpx limits only each read, and a server may send byte by byte.
    future = in_background(exchange)
    while wait([future], min(deadline - time.monotonic(), 0.1)).not_done:
        poll()  # Raises if Ctrl-C or another stop signal has come.
        if time.monotonic() >= deadline:
            raise timeout_error
    return future.result()


def _response_error(name: str, response: Any, content: bytes, key: str | None) -> RlplugError:
    text = content.decode(errors="replace")
    if key:
        text = text.replace(key.strip(), "***")
    message = f"{name} answered {response.status_code}: {text.strip() or response.reason_phrase:.300}"
    if response.is_success:
        return Unavailable(f"{message}, which is not JSON")
    if response.status_code in (408, 429) or response.is_server_error:  # 408 is a timeout, and 429 a rate limit.
        retry_after = retry_after_seconds(response.headers.get("Retry-After", ""))
        busy = response.status_code not in (408, 500, 504)  # A request's content can cause a timeout or a crash.
        return Unavailable(message, retry_after=retry_after, busy=busy)
    return HttpError(message, response.status_code)


@cache
def _tls() -> Any:
    """The system's certificates, which take too long to load for each request."""
    import ssl

    return ssl.create_default_context()


def retry_after_seconds(retry_after: str) -> float:
    """The header Retry-After holds seconds or a date. Anything else counts as 0."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0
