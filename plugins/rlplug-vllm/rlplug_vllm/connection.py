"""HTTP to one vLLM server, on an event loop. Failures that are worth a retry raise `Unavailable`.

A server with `inside/rlplug_gateway.py` needs a few sockets for any number of requests. Any other needs one for each.
"""

import asyncio
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from rlplug.toolkit import HttpError, Unavailable
from rlplug_vllm.inside.rlplug_gateway import CANCEL, REPLIES, STREAM_TYPE, TICKET

GATEWAY_SOCKETS = 4
"""How many requests are handed to a gateway at a time."""
IDLE_SECONDS = 2.0
"""An unused socket is closed after this time, which is before vLLM closes it."""
Reply = tuple[int, bytes]
"""A status and a body."""


class Connection:
    def __init__(self, url: str, key: str | None, use_proxy: bool) -> None:
        self.url = url.rstrip("/")
        self._key = key.strip() if key else None
        address = urlsplit(url)
        self._proxy = getproxies().get(address.scheme) if use_proxy and not proxy_bypass(address.netloc) else None
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(),  # No limit, since callers set their own.
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
        )
        self._gateway_sockets = asyncio.Semaphore(GATEWAY_SOCKETS)
        self._session = ""
        self._reader: asyncio.Task[None] | None = None
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Reply | None]] = {}

    @property
    def has_gateway(self) -> bool:
        return self._reader is not None

    @property
    def is_broken(self) -> bool:
        """Whether the gateway's stream of replies has ended."""
        return self._reader is not None and self._reader.done()

    async def open(self, timeout: float) -> None:
        """Opens the gateway's stream of replies, if the server has one and it is not open."""
        if self._reader and not self._reader.done():
            return
        self._session = os.urandom(16).hex()
        with self._explaining(REPLIES, timeout):
            async with asyncio.timeout(timeout):
                response = await self._http.get(self.url + REPLIES + self._session, proxy=self._proxy)
        if response.content_type == STREAM_TYPE:
            self._reader = asyncio.create_task(self._read_replies(response))
        else:
            self._reader = None
            response.close()

    async def close_stream(self) -> None:
        """The gateway aborts the requests that it has not answered."""
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])

    async def close(self) -> None:
        await self.close_stream()
        await self._http.close()

    async def ask(self, path: str, body: Any = None, *, timeout: float | None, parse: bool = True) -> Any:
        """Posts `body` as JSON, or without one gets `path`. Returns the JSON that comes back, if `parse`."""
        with self._explaining(path, timeout):
            async with asyncio.timeout(timeout):
                reply = await self._exchange(path, body)
        return self._content(path, reply, parse)

    async def ask_slow(self, path: str, body: Any) -> Any:
        """As `ask`, for one of many requests that take long. Cancelling it aborts the request."""
        if not self.has_gateway:
            return await self.ask(path, body, timeout=None)
        number = next(self._numbers)
        ticket = {TICKET: f"{self._session}/{number}"}
        awaited = self._awaited[number] = asyncio.get_running_loop().create_future()
        if self.is_broken:
            awaited.set_result(None)
        try:
            with self._explaining(path, None):
                async with self._gateway_sockets:
                    receipt = await self._exchange(path, body, ticket)
            self._content(path, receipt, parse=False)
            reply = await awaited
        except asyncio.CancelledError:
            if not self.is_broken:
                with suppress(aiohttp.ClientError, OSError):  # A server that does not answer samples nothing either.
                    async with asyncio.timeout(IDLE_SECONDS), self._gateway_sockets:
                        await self._exchange(CANCEL, {}, ticket)
            raise
        finally:
            del self._awaited[number]
        if reply is None:
            raise Unavailable(f"{self.url} closed the connection")
        return self._content(path, reply, parse=True)

    async def _exchange(self, path: str, body: Any, headers: dict[str, str] | None = None) -> Reply:
        method = "GET" if body is None else "POST"
        async with self._http.request(method, self.url + path, json=body, headers=headers, proxy=self._proxy) as reply:
            return reply.status, await reply.read()

    async def _read_replies(self, response: aiohttp.ClientResponse) -> None:
        try:
            # However the stream ends, each request that awaits its reply then fails, and is sent again.
            with suppress(aiohttp.ClientError, asyncio.IncompleteReadError):
                while line := await response.content.readline():
                    number, status, length = map(int, line.split())
                    content = await response.content.readexactly(length)
                    awaited = self._awaited.get(number)
                    if awaited and not awaited.done():
                        awaited.set_result((status, content))
        finally:
            response.close()
            for awaited in self._awaited.values():
                if not awaited.done():
                    awaited.set_result(None)

    @contextmanager
    def _explaining(self, path: str, timeout: float | None) -> Iterator[None]:
        name = self.url + path
        try:
            yield
        except TimeoutError as error:
            within = f" within {timeout:g} s" if timeout else ""
            raise Unavailable(f"{name} did not answer{within}", timed_out=True) from error
        except ValueError as error:  # The library's message is left out, since it may quote the key.
            raise HttpError(f"The address or key of {name} is not valid in HTTP ({type(error).__name__}).") from None
        except aiohttp.ClientConnectorError as error:
            cause = os.strerror(error.errno) if isinstance(error.os_error, ConnectionError) and error.errno else error
            raise Unavailable(f"{name}: {cause}") from error
        except aiohttp.ClientError as error:
            raise Unavailable(f"{name}: {type(error).__name__}: {error}") from error

    def _content(self, path: str, reply: Reply, parse: bool) -> Any:
        status, content = reply
        is_success = 200 <= status < 300
        if is_success:
            with suppress(ValueError):  # Reported below.
                return json.loads(content) if parse else None
        text = content.decode(errors="replace").strip()
        if self._key:
            text = text.replace(self._key, "***")
        message = f"{self.url}{path} answered {status}: {text:.300}"
        if is_success:
            raise Unavailable(f"{message}, which is not JSON")
        if status in (408, 429) or status >= 500:  # 408 is a timeout, and 429 a rate limit.
            raise Unavailable(message)
        if status == 401:
            message += " Set VLLM_API_KEY."
        raise HttpError(message, status)
