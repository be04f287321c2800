"""An ASGI middleware for vLLM's server: `--middleware rlplug_gateway.Gateway`, with this folder on PYTHONPATH.

It runs in vLLM's environment, so it imports only the standard library. It does two things:

- It asks for the key on every route. vLLM's own check leaves out those that replace the weights.
- It sends the replies to any number of requests over one connection, so that they need no socket each. A client holds
  `GET /rlplug/replies/SESSION` open. A request with the header `Rlplug-Ticket: SESSION/NUMBER` is answered with 202 at
  once, and its real reply follows on that stream, as the line `NUMBER STATUS LENGTH` and the body.
"""

import asyncio
import hmac
import os
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

KEY_VARIABLE = "RLPLUG_SERVER_KEY"
REPLIES = "/rlplug/replies/"
CANCEL = "/rlplug/cancel"
TICKET = "rlplug-ticket"
STREAM_TYPE = "application/x-rlplug-replies"


@dataclass
class Session:
    """One client's stream of replies."""

    send: Send
    unanswered: dict[str, asyncio.Event] = field(default_factory=dict)
    """For each request by its number, an event that tells vLLM that the client has gone, so that it aborts it."""


class Gateway:
    def __init__(self, app: App) -> None:
        self._app = app
        self._key = os.environ.get(KEY_VARIABLE) or os.environ.get("VLLM_API_KEY")
        self._sessions: dict[str, Session] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        if self._key and not hmac.compare_digest(headers.get(b"authorization", b""), f"Bearer {self._key}".encode()):
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close"})
            return await _answer(send, 401)
        if scope["path"].startswith(REPLIES):
            return await self._stream_replies(scope["path"].removeprefix(REPLIES), receive, send)
        if TICKET.encode() not in headers:
            return await self._app(scope, receive, send)

        name, _, number = headers[TICKET.encode()].decode().partition("/")
        body = await _read_body(receive)
        session = self._sessions.get(name)
        if session is None:
            return await _answer(send, 503)
        if scope["path"] != CANCEL:
            gone = session.unanswered[number] = asyncio.Event()
            task = asyncio.create_task(self._serve(scope, body, session, number, gone))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif number in session.unanswered:
            session.unanswered[number].set()
        await _answer(send, 202)

    async def _stream_replies(self, name: str, receive: Receive, send: Send) -> None:
        session = self._sessions[name] = Session(send)
        try:
            headers = [(b"content-type", STREAM_TYPE.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            del self._sessions[name]
            for gone in session.unanswered.values():
                gone.set()

    async def _serve(self, scope: Message, body: bytes, session: Session, number: str, gone: asyncio.Event) -> None:
        unread = [{"type": "http.request", "body": body}]
        sent: list[Message] = []

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await gone.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._app(dict(scope), receive, send)
            status = sent[0]["status"]
            content = b"".join(message.get("body", b"") for message in sent)
        except Exception as error:  # The web server would log it and answer 500, but its exchange has ended.
            traceback.print_exc()
            status = 500
            content = repr(error).encode()
        del session.unanswered[number]
        if not gone.is_set():
            frame = f"{number} {status} {len(content)}\n".encode() + content
            await session.send({"type": "http.response.body", "body": frame, "more_body": True})


async def _read_body(receive: Receive) -> bytes:
    parts = []
    while True:
        message = await receive()
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)


async def _answer(send: Send, status: int) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})
