import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from rlplug import Config, Prompt, RlplugError, Runtime, Task, Tokenizer, Turn, option
from rlplug.toolkit import WorkerError, check_target
from rlplug_envs.hosting import Hosted
from rlplug_envs.text.chains import Chain, Chains, Messages, tokenizer_of
from rlplug_envs.text.schemas import objection
from rlplug_envs.text.tool_calls import Malformed, ToolCall, read_calls, with_instructions, without_tool_role

logger = logging.getLogger("rlplug.envs")


@dataclass(kw_only=True)
class Tools(Chains):
    """The model calls your Python functions and reads their results, until it replies without a call."""

    functions: list[str] = field(default_factory=lambda: ["rlplug_envs.text.products:multiply"])
    """FILE.py:NAME or module:NAME of each."""
    describe_in: Literal["auto", "template", "system"] = "auto"
    """Where the model learns of the tools. With auto, in the system message if the chat template will not do."""
    max_calls: int = option(4, at_least=1)
    """In one turn."""
    max_result_chars: int = option(1000, at_least=1)
    timeout: float = option(10.0, above=0)
    max_timeouts: int = option(3, at_least=0)
    """So many timeouts of one tool in a row go back to the model as errors. One more ends the run."""
    _schemas: dict[str, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)
    _in_template: bool = field(default=False, init=False, repr=False)
    _timeouts: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    def check(self, config: Config) -> None:
        super().check(config)
        for function in self.functions:
            check_target(function, "generator.functions")
        if not 0 < len({target.rpartition(":")[2] for target in self.functions}) == len(self.functions):
            raise RlplugError("generator.functions must list at least one function, and no two of the same name.")
        if self.max_turns < 2:
            raise RlplugError("A call and an answer take two turns. Set generator.max_turns to 2 or more.")
        if "tools" in config.task.chat_template_kwargs:
            raise RlplugError("The tools come from generator.functions. Remove task.chat_template_kwargs.tools.")

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        self._start(tokenizer, template_options)
        return len(tokenizer.encode(self._opening(task), **template_options, **self._for_template()))

    def setup(self, runtime: Runtime) -> None:
        self._start(tokenizer_of(runtime), runtime.config.task.chat_template_kwargs)

    def _start(self, tokenizer: Tokenizer, template_options: dict[str, Any]) -> None:
        if self._schemas:
            return
        title = f"tools {', '.join(self.functions)}"
        self._hosted = Hosted(title, self.timeout, "rlplug_envs.text.tool_host:Host", self.functions)
        self._schemas = self._hosted.call("schemas")
        obstacle = None if self.describe_in == "system" else self._template_obstacle(tokenizer, template_options)
        if obstacle and self.describe_in == "template":
            raise RlplugError(f"The model's chat template {obstacle}. Set generator.describe_in=system.")
        if obstacle:
            logger.warning("The model's chat template %s. The system message describes the tools instead.", obstacle)
        self._in_template = self.describe_in != "system" and not obstacle

    def template_options(self, runtime: Runtime) -> dict[str, Any]:
        return super().template_options(runtime) | self._for_template()

    def _for_template(self) -> dict[str, Any]:
        return {"tools": [*self._schemas.values()]} if self._in_template else {}

    def begin(self, chain: Chain, runtime: Runtime) -> Prompt:
        return self._opening(chain.task)

    def _opening(self, task: Task) -> Messages:
        if not (prompt := task.prompt):
            raise RlplugError(f"Task {task.id} has no prompt. Choose tasks that ask something, as task=products.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._in_template:
            return messages
        return with_instructions(without_tool_role(messages), [*self._schemas.values()])

    def respond(self, chain: Chain, runtime: Runtime) -> Messages | None:
        turn = chain.turns[-1]
        # The tags may be special tokens, and a template may open the reasoning itself.
        thinking = runtime.decode(turn.prompt_ids[-16:], special=True).rstrip().endswith("<think>")
        calls = read_calls("<think>" * thinking + runtime.decode(turn.ids, special=True))
        runtime.log("tools/calls", len(calls))
        if not calls:
            return None
        if len(chain.turns) == self.max_turns:
            return []  # The model could not read the results, so nothing is run.
        if len(calls) > self.max_calls:
            calls[self.max_calls :] = [Malformed(f"only {self.max_calls} calls are run in one turn")]
        messages = [{"role": "tool", "content": self._answer(*pair, turn, runtime)} for pair in enumerate(calls)]
        return messages if self._in_template else without_tool_role(messages)

    def end(self, chain: Chain, runtime: Runtime) -> None:
        turn = chain.turns[-1]
        if "response" in turn.info:  # It ends on a call, whose arguments a reward could take for the answer.
            turn.info["unanswered"], turn.text = turn.text, ""

    def _answer(self, place: int, call: ToolCall | Malformed, turn: Turn, runtime: Runtime) -> str:
        if isinstance(call, Malformed):
            text, outcome = call.problem, "malformed"
        elif call.name not in self._schemas:
            text, outcome = f"there is no tool '{call.name}'. The tools are: {', '.join(self._schemas)}", "malformed"
        elif problem := objection(call.arguments, self._schemas[call.name]):
            text, outcome = problem, "malformed"
        else:
            text, outcome = self._run(call, turn.seed + place, turn)
        turn.info.setdefault("tool_outcomes", []).append(outcome)
        for name in ("ok", "malformed", "error", "timeout"):
            runtime.log(f"tools/{name}", outcome == name)
        text = text if len(text) <= self.max_result_chars else f"{text[: self.max_result_chars]} [cut]"
        # JSON can spell half a character, which no tokenizer takes.
        return (text if outcome == "ok" else f"Error: {text}").encode(errors="replace").decode()

    def _run(self, call: ToolCall, seed: int, turn: Turn) -> tuple[str, str]:
        try:
            text, ok = self._hosted.worker.call("run", call, seed, self.max_result_chars + 1, timeout=self.timeout)
        except WorkerError as error:
            what = f"The tool {call.name} failed on task {turn.task.id}: {error}"
            if not error.timed_out:
                raise RlplugError(f"{what}. Its arguments were {call.arguments!r:.200}.") from error
            self._timeouts[call.name] += 1
            if self._timeouts[call.name] > self.max_timeouts:
                raise RlplugError(f"{what}. Mend it, or raise generator.timeout or max_timeouts.") from error
            logger.warning("%s. Its process is replaced.", what)
            self._hosted.restart()
            return f"the tool took over {self.timeout:g} s", "timeout"
        self._timeouts[call.name] = 0
        return text, "ok" if ok else "error"

    def _template_obstacle(self, tokenizer: Tokenizer, plain: dict[str, Any]) -> str | None:
        """Tries the template, since one that knows no tools ignores them without a word."""
        options: dict[str, Any] = plain | {"tools": [*self._schemas.values()]}
        asked: Messages = [{"role": "user", "content": "Hello."}]
        if tokenizer.encode(asked, **options) == tokenizer.encode(asked, **plain):
            return "ignores tools"
        call = ToolCall(next(iter(self._schemas)), {"x": 1})
        # Some templates insist on an id of nine characters.
        made = {"type": "function", "id": "call00001", "function": vars(call)}
        asked.append({"role": "assistant", "content": "", "tool_calls": [made]})
        asked.append({"role": "tool", "content": "1", "name": call.name, "tool_call_id": made["id"]})
        try:
            written = tokenizer.decode(tokenizer.encode(asked, **options), special=True)
        except RlplugError as error:
            return f"refuses a call of its tools ({error.__cause__})"
        if not any(call in read_calls(f"<tool_call>{piece}") for piece in written.split("<tool_call>")[1:]):
            return "does not call tools as JSON between <tool_call> tags"
        return None
