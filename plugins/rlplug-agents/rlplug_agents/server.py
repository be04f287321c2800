"""OpenAI's chat completions on loopback. Each episode has an address of its own, which cannot be guessed."""

import asyncio
import json
import logging
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from rlplug import Sampling, Turn
from rlplug_agents.conversations import Conversations
from rlplug_agents.messages import BadRequest, ChatRequest, Message

logger = logging.getLogger("rlplug.agents")
MODEL = "policy"
LARGEST_BODY = 64 * 2**20


@dataclass
class Session:
    conversations: Conversations
    by_body: dict[bytes, asyncio.Task[Any]] = field(default_factory=dict)
    """The latest call with each body."""
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


@dataclass
class Server:
    sampling: Sampling
    warned: bool = False
    bug: BaseException | None = None
    """One of rlplug's own, which must end the run and not count against the agent."""
    _sessions: dict[str, Session] = field(default_factory=dict)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=LARGEST_BODY)
        app.router.add_route("*", "/{token}/v1/{route:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            self._port = runner.addresses[0][1]
            yield
        finally:
            await runner.cleanup()

    @contextmanager
    def serving(self, conversations: Conversations) -> Iterator[str]:
        """Gives the base URL. A call that is unanswered at the end is dropped, since the agent never saw its turn."""
        session = self._sessions[token := secrets.token_urlsafe(24)] = Session(conversations)
        try:
            yield f"http://127.0.0.1:{self._port}/{token}/v1"
        finally:
            del self._sessions[token]
            for call in session.calls:
                call.cancel()

    async def _handle(self, request: web.Request) -> web.Response:
        if (session := self._sessions.get(request.match_info["token"])) is None:
            return _error(404, "No episode has this address.", "not_found")
        if (route := (request.method, request.match_info["route"])) == ("GET", "models"):
            return web.json_response(
                {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "rlplug"}]}
            )
        if route != ("POST", "chat/completions"):
            return _error(
                404, "Only chat completions are served. In openai-agents, use OpenAIChatCompletionsModel.", "not_found"
            )
        raw = await request.read()
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError):
            return _error(400, "The body is not JSON.", "invalid_request")
        # A client that has lost an answer sends its request again. A second sample would train without being seen.
        if request.headers.get("x-stainless-retry-count", "0") == "0" or raw not in session.by_body:
            session.calls.add(call := asyncio.create_task(self._complete(session.conversations, body)))
            session.by_body[raw] = call
        try:
            completion = await asyncio.shield(session.by_body[raw])
        except BadRequest as error:
            return _error(400, str(error), error.code)
        except Exception as error:
            self.bug = error
            return _error(500, "rlplug has failed.", "server_error")
        if not body.get("stream"):
            return web.json_response(completion)
        chunks = _chunks(completion, bool((body.get("stream_options") or {}).get("include_usage")))
        events = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
        return web.Response(text=events, content_type="text/event-stream")

    async def _complete(self, conversations: Conversations, body: Any) -> dict[str, Any]:
        chat = ChatRequest.of(body, self.sampling, conversations.renderer.options)
        differs = (body.get(name) not in (None, getattr(self.sampling, name)) for name in ("temperature", "top_p"))
        if any(differs) and not self.warned:
            self.warned = True
            logger.warning("The agent asks for a temperature or top_p of its own. Those of the generator are used.")
        answers = await conversations.answer(chat)
        first, sampled = answers[0][0], sum(len(turn.ids) for turn, _ in answers)
        usage = {"prompt_tokens": len(first.prompt_ids), "completion_tokens": sampled}
        return {
            "id": f"chatcmpl-{first.seed:x}",
            "object": "chat.completion",
            "created": 0,
            "model": body.get("model") or MODEL,
            "choices": [_choice(index, *answer) for index, answer in enumerate(answers)],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }


def _choice(index: int, turn: Turn, message: Message) -> dict[str, Any]:
    reason = "length" if turn.truncated else "tool_calls" if "tool_calls" in message else "stop"
    return {"index": index, "message": message, "finish_reason": reason, "logprobs": None}


def _chunks(completion: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """A finished completion as a stream. Turns are sampled in batches, so none is ready sooner."""
    head = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        yield head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": completion["usage"]}


def _error(status: int, message: str, code: str) -> web.Response:
    content = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
    return web.json_response(content, status=status, headers={"x-should-retry": "false"})
