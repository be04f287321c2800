"""`generator=openenv`. It uses the server's WebSocket, since the HTTP routes make an environment for each request."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from rlplug import Config, Episode, Prompt, RlplugError, Runtime
from rlplug.toolkit import CompletionReader, read_image, request_json
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.chains import ChainGenerator, Messages, add_rewards
from rlplug_envs.text.prompts import with_user_text

SECONDS_BETWEEN_TRIES = 0.1


@dataclass(kw_only=True)
class OpenEnv(ChainGenerator):
    """Conversations with an OpenEnv server: each completion is an action, and each observation a user's message.

    Each episode has a WebSocket of its own. If the server holds fewer sessions than there are episodes, they take
    turns. An invalid action goes back to the model as an error, and any other failure of the server ends the run.
    """

    gives_rewards = True  # It scores turns itself, so the tasks need no gold answers.
    # The checks that `rlplug check` skips for this class, and why.
    exempt = dict.fromkeys(("forest", "logprobs", "evaluation", "state"), "it needs a running server")
    may_change = ("url",)  # A resumed run may change this.

    url: str = "http://127.0.0.1:8000"
    """The server's address."""
    action_key: str | None = None
    """The action's field that takes the text. By default its only one, and else the completion must be JSON."""
    observation_key: str | None = None
    """The observation's field that the model reads. By default its only one, and else all of them as JSON."""
    reset_kwargs: dict[str, object] = field(default_factory=dict)
    """For each reset, beside the `seed`."""

    def check(self, config: Config) -> None:
        super().check(config)
        if not re.match(r"(http|ws)s?://", self.url):
            raise RlplugError("generator.url must be the server's address, such as http://127.0.0.1:8000.")

    def setup(self, runtime: Runtime) -> None:
        self._base_url = re.sub(r"^ws", "http", self.url).rstrip("/").removesuffix("/ws")
        try:
            action = request_json(f"{self._base_url}/schema", timeout=self.timeout)["action"]
        except (RlplugError, LookupError, TypeError) as error:
            raise RlplugError(
                f"No OpenEnv server gives its schema ({error}). Start it, or set generator.url."
            ) from error
        fields = {name: kind for name, kind in action.get("properties", {}).items() if name != "metadata"}
        if self.action_key and self.action_key not in fields:
            raise RlplugError(f"generator.action_key must be one of the action's fields: {', '.join(fields)}.")
        self._action_fields = fields
        self._text_field = self.action_key or _only_text_field(fields, action.get("required"))
        self._reader = CompletionReader(runtime.tokenizer)

    @asynccontextmanager
    async def around(self, runtime: Runtime) -> AsyncIterator[None]:
        """Keeps one HTTP client open for as long as a rollout's episodes play."""
        import aiohttp

        self._sockets: dict[Episode, Any] = {}
        self._connect_lock = asyncio.Lock()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            self._session = session
            yield

    async def play(self, episode: Episode, runtime: Runtime) -> None:
        import aiohttp

        try:
            await super().play(episode, runtime)
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            raise RlplugError(
                f"The OpenEnv server failed on task {episode.task.id} ({type(error).__name__}: {error}). "
                "Check its log, or raise generator.timeout."
            ) from error
        finally:
            socket = self._sockets.pop(episode, None)
            if socket is not None:
                with suppress(aiohttp.ClientError, ConnectionError):  # It is gone already.
                    await socket.send_json({"type": "close"})
                await socket.close()

    async def begin(self, episode: Episode, runtime: Runtime) -> Prompt:
        reset_data = {"seed": start_seed(episode.task, runtime), **self.reset_kwargs}
        await self._connect(episode)
        kind, data = await self._ask(self._sockets[episode], "reset", reset_data)
        _check_observation(kind, data, episode)
        text = self._observation_text(data)
        if self._text_field is None:
            text += f"\n\nReply with a JSON object that has these fields: {json.dumps(self._action_fields)}"
        return with_user_text(episode.task.prompt, text)

    async def respond(self, episode: Episode, runtime: Runtime) -> Messages | None:
        turn = episode.turns[-1]
        # Even an invalid action scores 0. An unscored episode gets the advantage 0, which outranks a bad episode's.
        add_rewards({"environment": 0.0}, turn)
        reply = (self._reader.after_reasoning(turn) or "").strip()
        action = {self._text_field: reply} if self._text_field else _json_object_in(reply)
        if action is None:
            return [{"role": "user", "content": "Error: reply with one JSON object."}]
        kind, data = await self._ask(self._sockets[episode], "step", action)
        if kind == "error" and data.get("code") == "VALIDATION_ERROR":
            details = json.dumps(data.get("errors") or data.get("message"))
            return [{"role": "user", "content": f"Error: {details:.500}"}]
        _check_observation(kind, data, episode)
        add_rewards({"environment": data.get("reward") or 0.0}, turn)
        if data.get("done"):
            return None
        return [{"role": "user", "content": self._observation_text(data)}]

    async def _connect(self, episode: Episode) -> None:
        """Waits until the server has a free session. One episode tries at a time, with its timeout paused."""
        with episode.paused():
            async with self._connect_lock:
                waited_for_other_clients = 0.0
                socket = await self._session.ws_connect(f"{self._base_url}/ws")
                while await self._is_refused(socket):
                    await socket.close()
                    if self._sockets:  # This run's own episodes hold sessions, which they will give back.
                        waited_for_other_clients = 0.0
                    else:
                        waited_for_other_clients += SECONDS_BETWEEN_TRIES
                    if waited_for_other_clients > self.timeout:
                        raise RlplugError("Other clients fill the OpenEnv server. Raise its max_concurrent_envs.")
                    await asyncio.sleep(SECONDS_BETWEEN_TRIES)
                    socket = await self._session.ws_connect(f"{self._base_url}/ws")
                self._sockets[episode] = socket

    async def _is_refused(self, socket: Any) -> bool:
        """Whether the server is full. It then says so and hangs up, perhaps before it has read anything."""
        with suppress(ConnectionError):
            await socket.send_json({"type": "state"})
        _, data = await self._receive(socket)
        return bool(data.get("code") == "CAPACITY_REACHED")

    async def _ask(self, socket: Any, kind: str, data: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        await socket.send_json({"type": kind, "data": data})
        return await self._receive(socket)

    async def _receive(self, socket: Any) -> tuple[str, dict[str, Any]]:
        message = await socket.receive(self.timeout)
        if not isinstance(message.data, str):
            raise ConnectionError("it closed the connection")
        answer = json.loads(message.data)
        return answer["type"], answer.get("data") or {}

    def _observation_text(self, data: dict[str, Any]) -> str:
        observation = {name: _as_tag_if_image(value) for name, value in (data.get("observation") or {}).items()}
        if self.observation_key:
            if self.observation_key not in observation:
                fields = ", ".join(observation)
                raise RlplugError(f"generator.observation_key must be one of the observation's fields: {fields}.")
            shown = observation[self.observation_key]
        elif len(observation) == 1:
            (shown,) = observation.values()
        else:
            shown = observation
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _as_tag_if_image(value: Any) -> Any:
    """A server sends a screenshot as a data URI, or as a PNG or JPEG file in base64."""
    is_image = isinstance(value, str) and value.startswith(("data:image/", "iVBORw0KGgo", "/9j/4"))
    return str(read_image(value)) if is_image else value


def _only_text_field(fields: dict[str, Any], required: list[str] | None) -> str | None:
    """The action's one required field, or its one field if none is required, provided that it takes text."""
    names = required or list(fields)
    candidates = [name for name in names if name in fields]
    if len(candidates) == 1 and fields[candidates[0]].get("type") == "string":
        return candidates[0]
    return None


def _check_observation(kind: str, data: dict[str, Any], episode: Episode) -> None:
    if kind != "observation":
        raise RlplugError(f"The OpenEnv server failed on task {episode.task.id}: {data.get('message', data)!s:.300}")


def _json_object_in(reply: str) -> dict[str, Any] | None:
    """The text from the reply's first brace to its last, as JSON. None if there is no such object."""
    with suppress(ValueError, RecursionError):
        start = reply.index("{")
        end = reply.rindex("}") + 1
        found: dict[str, Any] = json.loads(reply[start:end])
        return found
    return None
