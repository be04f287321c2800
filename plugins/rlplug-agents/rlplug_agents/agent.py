"""`generator=agent`: runs the user's agent in a worker, and records its calls to the policy as turns.

A *worker* is a subprocess that holds one object, here an `AgentHost`, and runs calls to that object's methods.

An agent blocks while it waits for a completion, and a batch needs many episodes waiting at once. So each episode has a
thread in the worker (`host.py`), which calls this process's server (`server.py`).
"""

import os
import socket
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rlplug import Config, Episode, Group, RlplugError, Runtime, Task, option
from rlplug.toolkit import (
    AsyncWorker,
    EpisodeGenerator,
    SharedWorkerLost,
    ToolChat,
    Unavailable,
    WorkerError,
    check_target,
    with_its_images,
)
from rlplug_agents.episodes import EpisodeConversations
from rlplug_agents.host import AgentResult

PROVIDERS_KEYS = {
    "OPENAI_BASE_URL": ("OPENAI_API_KEY",),
    "ANTHROPIC_BASE_URL": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
}
"""The variables from which a client takes its address, and those from which it takes its key."""


@dataclass(kw_only=True)
class Agent(EpisodeGenerator):
    """Your own agent: `function(task, base_url)` points its client at that URL, and returns a reward or None.

    Requests may use function tools, streaming and a token limit. Chat completions also serves `n`, `stop` and
    `logprobs`. Responses serves `instructions`, `previous_response_id`, item references and `input_tokens`. Messages
    serves `stop_sequences`, `thinking` blocks and `count_tokens`.

    - A malformed tool call comes back as text. So do all of a completion's calls if it has more than
      `tool_choice="none"` or `parallel_tool_calls=False` allow. `strict` is not enforced.
    - If the last message is the assistant's, the completion continues it, unless the model itself has ended it.
    - Reasoning comes back as `reasoning_content`, a reasoning item or a thinking block. It stays in the text if a
      system or user message names a tag such as `<think>`.
    - A stream comes all at once. Until then the connection is kept alive, so that a client's timeout does not expire.
    - A request that exceeds the context or `max_turns`, or that the chat template cannot write, gets the status 400.
      That fails only its episode.

    An outage is a failed connection, an unknown host, or the status 401, 402, 407, 429, 502, 503, 521 to 523 or 529.
    The episode is then played again, and a second outage stops the run. The run also stops if the function returns
    without calling the model, or raises before its first call on 32 tasks in a row or on an evaluation task.

    The tracing of `openai-agents` is off, unless you set `OPENAI_AGENTS_DISABLE_TRACING` yourself.
    """

    gives_rewards = True  # It scores turns itself, so the tasks need no gold answers.
    locations = ("function",)  # A run stores this path as absolute, and notices when the file changes.
    may_change = (*EpisodeGenerator.may_change, "key_variables")

    function: str
    """FILE.py:NAME or module:NAME. It may be `async`, and may take the episode's `seed`."""
    kwargs: dict[str, object] = field(default_factory=dict)
    """Further keyword arguments for `function`."""
    max_turns: int = option(32, at_least=1)
    """The completions that an episode may ask for. `max_new_tokens` bounds each."""
    key_variables: list[str] = field(default_factory=list)
    """The variables of OpenAI's and Anthropic's keys that the agent may read. By default it gets dummy keys."""
    _worker: AsyncWorker | None = field(default=None, init=False, repr=False, compare=False)
    _listener: socket.socket | None = field(default=None, init=False, repr=False, compare=False)

    def check(self, config: Config) -> None:
        check_target(self.function, "generator.function")
        if "tools" in config.task.chat_template_kwargs:
            raise RlplugError("The agent supplies the tools. Remove task.chat_template_kwargs.tools.")
        for name in self.key_variables:
            if not os.environ.get(name):
                raise RlplugError("generator.key_variables must be the names of environment variables that are set.")

    def setup(self, runtime: Runtime) -> None:
        from rlplug_agents.server import NO_EPISODE, ChatServer  # aiohttp is slow to import.

        if runtime.tokenizer is None:
            raise RlplugError("An agent needs a model that reads text, such as model=causal_lm.")
        self._tool_chat = ToolChat(runtime.tokenizer, dict(runtime.config.task.chat_template_kwargs))
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._server = ChatServer(self._listener)
        variables = _environment_variables(self._server.url(NO_EPISODE), self.key_variables)
        host = ("rlplug_agents.host:AgentHost", self.function, self.kwargs)
        try:
            self._worker = AsyncWorker(*host, threads=True, env=variables)
        except WorkerError as error:
            raise RlplugError(f"Cannot load the agent {self.function} as NAME(task, base_url): {error}") from error

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        if self._listener is not None:
            self._listener.close()

    @asynccontextmanager
    async def around(self, runtime: Runtime) -> AsyncIterator[None]:
        """Runs the server for as long as a rollout's episodes play."""
        assert self._worker is not None
        try:
            async with self._server.running():
                yield
        finally:
            self._worker.tidy()  # Kills the worker if an abandoned call may still be running there.

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        groups = super().generate(tasks, runtime)
        _refuse_missing_rewards(groups, runtime)
        return groups

    async def play(self, episode: Episode, runtime: Runtime) -> None:
        assert self._worker is not None
        result = AgentResult()
        conversations = EpisodeConversations(episode, self._tool_chat, self.sampling, self.max_turns)
        try:
            with self._server.serving(conversations) as session:
                # `clock_stopped` is a context manager, which pauses the episode's timeout until the call starts.
                result = await self._worker.call(
                    "play",
                    with_its_images(episode.task),
                    session.base_url,
                    episode.seed,
                    while_queued=episode.clock_stopped,
                )
        except SharedWorkerLost:
            raise  # The base class plays this episode again with no others running, to see if it caused the crash.
        except WorkerError as error:
            result = AgentResult(error=str(error))
        finally:
            if self._server.error:  # Also if the agent has caught the refusal, or has run out of time over it.
                raise self._server.error
            conversations.end()
            for turn in episode.turns:
                turn.episode = episode.number
                # The run's rewards score the last turn, unless the agent returned rewards itself.
                turn.graded = result.rewards is None and turn is episode.turns[-1]
        self._check(result, episode, has_called=bool(session.latest_call), was_waiting=bool(session.undelivered))
        if result.error is not None:
            episode.failure = f"the agent failed: {result.error}"
        elif not episode.turns:
            episode.failure = "the agent got no completion, as when its first prompt exceeds the model's context"
        elif result.rewards:
            episode.turns[-1].rewards = dict(result.rewards)

    def _check(self, result: AgentResult, episode: Episode, has_called: bool, was_waiting: bool) -> None:
        """Raises for an outcome that says nothing about the model's completions, and so must not be scored."""
        task = episode.task.id
        if result.global_with_url is not None and self.concurrency > 1:
            raise RlplugError(
                f"The agent keeps its base_url in {result.global_with_url}, which all episodes share. Make a client "
                "in each call, in openai-agents by RunConfig(model_provider=OpenAIProvider(base_url=base_url)), or "
                "set generator.concurrency=1."
            )
        if result.invalid_value is not None:
            raise RlplugError(
                f"The agent returned {result.invalid_value} on task {task}. "
                "Return the episode's reward, or None to have the run's rewards score its last completion."
            )
        if result.is_outage:
            raise Unavailable(
                f"{result.error}. If it needs OpenAI's or Anthropic's key, name that in generator.key_variables. "
                "If the model chose the address, catch the error in the agent and tell the model"
            )
        if result.is_timeout and was_waiting:
            raise RlplugError(
                f"The agent stopped waiting for the model on task {task}: {result.error}. "
                "Completions come in batches, which may take minutes, so remove the agent's time limit."
            )
        if result.error is None and not has_called:
            raise RlplugError(
                f"The agent never called the model at its base_url on task {task}. Give each episode its own client, "
                "and switch off any cache of completions."
            )


def _refuse_missing_rewards(groups: Sequence[Group], runtime: Runtime) -> None:
    """An episode that nothing scores would escape the 0 of a wrong answer, as when the agent returns only its 1."""
    turns = [turn for group in groups if not runtime.rewards_of(group.task) for turn in group.turns]
    unscored = [turn for turn in turns if turn.graded]
    if unscored and any(turn.rewards for turn in turns):
        raise RlplugError(
            f"The agent returned None on task {unscored[0].task.id}, and the run has no reward to score that episode. "
            "Return a reward on every path, also for a wrong answer."
        )


def _environment_variables(default_url: str, key_variables: Collection[str]) -> dict[str, str]:
    """The worker's variables. A client that was given no address reaches `default_url`, and not a paid service."""
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if not no_proxy:
        no_proxy = "127.0.0.1"
    elif no_proxy != "*":  # The wildcard covers loopback already, and urllib honours it only as the whole value.
        no_proxy += ",127.0.0.1"
    variables = {
        "OPENAI_AGENTS_DISABLE_TRACING": os.environ.get("OPENAI_AGENTS_DISABLE_TRACING") or "1",
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
    }
    for address, keys in PROVIDERS_KEYS.items():
        if not any(key in key_variables for key in keys):
            variables[address] = default_url
            variables.update(dict.fromkeys(keys, "unused"))
    return variables
