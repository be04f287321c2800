"""`generator=tools`, and the tool-calling loop that it shares with `generator=environment`.

A *worker* is a subprocess that runs the user's code. Its *host* is the object there whose methods the generator calls.
A *target* names a function, as FILE.py:NAME or module:NAME.
"""

import logging
from abc import abstractmethod
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from rlplug import Config, Episode, Prompt, RlplugError, Runtime, Task, Tokenizer, Turn, option
from rlplug.toolkit import (
    MalformedCall,
    SharedWorkerLost,
    ToolCall,
    ToolChat,
    WorkerError,
    check_target,
    cut_text,
    mask_secrets,
)
from rlplug_envs.hosting import EpisodeWorker
from rlplug_envs.text.chains import ChainGenerator, Messages, template_options, tokenizer_of
from rlplug_envs.text.schemas import ONLY_TOOLSET, Schemas, argument_error

logger = logging.getLogger("rlplug.envs")


@dataclass(kw_only=True)
class ToolUse(ChainGenerator):
    """The model calls tools and reads their results, until it answers without a call."""

    describe_in: Literal["auto", "template", "system"] = "auto"
    """Where the model learns of the tools. With auto, in the system message if the chat template will not do."""
    max_calls: int = option(4, at_least=1)
    """The calls that are run in one turn."""
    max_result_chars: int = option(1000, at_least=1)
    """A longer result is cut, and marked so."""
    timeout: float = option(10.0, above=0)
    max_timeouts: int = option(3, at_least=0)
    """So many timeouts of one tool in a row go back to the model as errors. One more ends the run."""
    _toolsets: dict[str, Schemas] = field(default_factory=dict, init=False, repr=False)
    _timeouts_in_a_row: Counter[str] = field(default_factory=Counter, init=False, repr=False)
    _finished_calls: Counter[str] = field(default_factory=Counter, init=False, repr=False)
    _task_timeouts: Counter[tuple[str, str]] = field(default_factory=Counter, init=False, repr=False)
    """By the tool's name and the task's id."""

    @abstractmethod
    def start_worker(self) -> EpisodeWorker:
        """Starts the worker, whose host has the methods `toolsets` and `run`."""

    def toolset_of(self, task: Task) -> str:
        """The name of the set of tools that a task gets."""
        return ONLY_TOOLSET

    def _schemas(self, task: Task) -> Schemas:
        """The schemas of the functions that the model may call on a task."""
        functions = self._toolsets[self.toolset_of(task)]
        if not task.tools:
            return functions
        names = [tool["function"]["name"] for tool in task.tools]
        for name in names:
            if name not in functions:
                raise RlplugError(
                    f"Task {task.id} offers the tool {name}, but the generator can run only {', '.join(functions)}. "
                    "Give it a function of that name, or take the tool out of the row."
                )
        return {name: functions[name] for name in names}

    def _shown(self, task: Task) -> list[dict[str, Any]]:
        """The schemas in the prompt. A row's own come first, so that it has the same prompt here as in SFT."""
        schemas = self._schemas(task)
        return task.tools or list(schemas.values())

    def check(self, config: Config) -> None:
        super().check(config)
        if self.max_turns < 2:
            raise RlplugError("A call and an answer take two turns. Set generator.max_turns to 2 or more.")
        if "tools" in config.task.chat_template_kwargs:
            raise RlplugError("The generator supplies the tools. Remove task.chat_template_kwargs.tools.")

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        """Counts the tools' descriptions too. Only the worker knows them, so this starts it, before `setup`."""
        self._start(tokenizer)
        chat = replace(self._tool_chat, options=template_options)
        return len(chat.encode(self.opening(task, task.prompt), self._shown(task)))

    def setup(self, runtime: Runtime) -> None:
        self._start(tokenizer_of(runtime))

    def _start(self, tokenizer: Tokenizer) -> None:
        if self._toolsets:
            return
        self._tool_chat = ToolChat(tokenizer, {}, self.describe_in)
        self._worker = self.start_worker()
        self._toolsets = self._worker.call_now("toolsets")

    def _chat(self, task: Task, runtime: Runtime) -> ToolChat:
        return replace(self._tool_chat, options=template_options(task, runtime))

    def encode(self, task: Task, prompt: Prompt, runtime: Runtime) -> list[int]:
        return self._chat(task, runtime).encode(self.opening(task, prompt), self._shown(task))

    def encode_after(self, turn: Turn, history: Prompt, messages: Messages, runtime: Runtime) -> list[int]:
        task = turn.task
        return self._chat(task, runtime).encode_after(turn, self.opening(task, history), messages, self._shown(task))

    async def begin(self, episode: Episode, runtime: Runtime) -> Prompt:
        return self.opening(episode.task, episode.task.prompt)

    def opening(self, task: Task, prompt: Prompt) -> Messages:
        """The prompt as messages."""
        if not prompt:
            raise RlplugError(f"Task {task.id} has no prompt. Choose tasks that ask something, as task=products.")
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    async def respond(self, episode: Episode, runtime: Runtime) -> Messages | None:
        turn = episode.turns[-1]
        calls = self._chat(turn.task, runtime).parse(turn, self._shown(turn.task)).calls
        runtime.log("tools/calls", len(calls))
        if not calls:
            return None
        turn.info["tool_calls"] = [asdict(call) for call in calls]
        if len(episode.turns) == self.max_turns:
            return []  # The model could not read the results, so nothing is run.
        if len(calls) > self.max_calls:
            calls[self.max_calls :] = [MalformedCall(f"only {self.max_calls} calls are run in one turn")]
        messages: Messages = []
        for index, call in enumerate(calls):
            messages.append({"role": "tool", "content": await self._answer(call, index, episode, runtime)})
        return messages

    async def end(self, episode: Episode, runtime: Runtime) -> None:
        if not episode.task.tools:  # A judge is shown the task's own tools anyway.
            episode.turns[0].info["tools"] = self._shown(episode.task)
        turn = episode.turns[-1]
        # If the last turn is a call, its text is blanked, so that no reward takes an argument for the answer.
        if "response" in turn.info:
            turn.info["unanswered"] = turn.text
            turn.text = ""

    async def _answer(self, call: ToolCall | MalformedCall, index: int, episode: Episode, runtime: Runtime) -> str:
        """What the model is told about the call with this index in its last turn."""
        turn = episode.turns[-1]
        schemas = self._schemas(episode.task)
        outcome = "malformed"
        if isinstance(call, MalformedCall):
            text = call.problem
        elif call.name not in schemas:
            text = f"there is no tool '{call.name}'. The tools are: {', '.join(schemas)}"
        elif problem := argument_error(call.arguments, schemas[call.name]):
            text = problem
        else:
            text, outcome = await self._run(call, turn.seed + index, episode)
        turn.info.setdefault("tool_outcomes", []).append(outcome)
        for name in ("ok", "malformed", "error", "timeout"):
            runtime.log(f"tools/{name}", outcome == name)
        text = mask_secrets(text)  # What the model reads is recorded as token ids, which cannot be masked.
        kept = cut_text(text, self.max_result_chars)
        if kept != text:
            text = f"{kept} [cut]"
        if outcome != "ok":
            text = f"Error: {text}"
        return text.encode(errors="replace").decode()  # JSON can spell a lone surrogate, which no tokenizer takes.

    async def _run(self, call: ToolCall, seed: int, episode: Episode) -> tuple[str, str]:
        """The text of the result, and the outcome: "ok", "error" or "timeout"."""
        finished_before = self._finished_calls[call.name]
        tool_and_task = (call.name, episode.task.id)
        task_timeouts_before = self._task_timeouts[tool_and_task]
        max_chars = self.max_result_chars + 1  # The extra one shows that the result was longer.
        try:
            text, succeeded = await self.worker.try_call(episode, "run", call, seed, max_chars)
        except SharedWorkerLost:
            raise
        except WorkerError as error:
            what = f"The tool {call.name} failed on task {episode.task.id}: {error}"
            if not error.timed_out:
                raise RlplugError(f"{what}. Its arguments were {call.arguments!r:.200}.") from error
            # A sound tool can time out several times in a row: calls that hang end last, and a group's episodes often
            # make the same call. So a timeout counts towards `max_timeouts` only if, while this call ran, no other
            # call of the tool finished, and none timed out on the same task.
            none_finished = self._finished_calls[call.name] == finished_before
            is_first_of_its_group = self._task_timeouts[tool_and_task] == task_timeouts_before
            self._task_timeouts[tool_and_task] += 1
            if none_finished and is_first_of_its_group:
                self._timeouts_in_a_row[call.name] += 1
            if self._timeouts_in_a_row[call.name] > self.max_timeouts:
                raise RlplugError(f"{what}. Mend it, or raise generator.timeout or max_timeouts.") from error
            logger.warning("%s. The model is told so.", what)
            return f"the tool took over {self.timeout:g} s", "timeout"
        self._timeouts_in_a_row[call.name] = 0
        self._finished_calls[call.name] += 1
        return text, "ok" if succeeded else "error"


@dataclass(kw_only=True)
class Tools(ToolUse):
    """The model calls your Python functions and reads their results, until it answers without a call.

    A tool's type hints may be `str`, `int`, `float`, `bool`, `list`, `dict`, `Literal` and unions. All episodes share
    one process, so a tool should keep no state. A row with a `tools` column gets only those tools.

    Calls within reasoning or in the last allowed turn are not run. An episode that ends on a call has given no answer,
    so rewards see an empty text, and `info["unanswered"]` keeps its words.

    A plain tool that overruns `timeout` is ended with its process, and the other calls are made again in a new one. An
    `async` tool is cancelled. One in a thread runs on until the process is replaced after the rollout.

    It logs `tools/calls`, and the shares `tools/ok`, `tools/malformed`, `tools/error` and `tools/timeout`. A turn's
    `info` has the `response` to it and its `tool_outcomes`.
    """

    locations = ("functions",)  # A run stores these paths as absolute, and notices when a file changes.

    functions: list[str] = field(default_factory=lambda: ["rlplug_envs.text.products:multiply"])
    """The tools, each as FILE.py:NAME or module:NAME. The model reads each one's docstring and type hints."""

    def check(self, config: Config) -> None:
        super().check(config)
        for function in self.functions:
            check_target(function, "generator.functions")
        names = {target.rpartition(":")[2] for target in self.functions}
        if not names or len(names) < len(self.functions):
            raise RlplugError("generator.functions must list at least one function, and no two of the same name.")

    def start_worker(self) -> EpisodeWorker:
        title = f"tools {', '.join(self.functions)}"
        host = "rlplug_envs.text.hosts:ToolHost"
        return EpisodeWorker(title, self.timeout, host, self.functions, threads=self.threads, stateless=True)
