"""What dialogues and tool use share: chains of turns, sampled in one batch for each depth."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from rlplug import Config, Generator, Group, Prompt, Request, RlplugError, Runtime, Stop, Task, Tokenizer, Turn, option
from rlplug_envs.hosting import Hosted

Messages: TypeAlias = list[dict[str, Any]]


@dataclass(eq=False)
class Chain:
    task: Task
    number: int
    """Its place in the batch."""
    history: Prompt = ""
    """For the chat template to see what comes next. The model sees only the turns' own ids."""
    turns: list[Turn] = field(default_factory=list)


@dataclass(kw_only=True)
class Chains(Generator):
    may_change = ("timeout",)

    max_turns: int = option(4, at_least=1)
    """The model's replies in an episode. `max_new_tokens` bounds each."""
    grade: Literal["last", "every"] = "last"
    """Which turns the run's rewards score."""
    timeout: float = option(60.0, above=0)
    """Seconds for one call of the user's code."""
    _hosted: Hosted = field(init=False, repr=False, compare=False)

    @abstractmethod
    def begin(self, chain: Chain, runtime: Runtime) -> Prompt:
        """The episode's first prompt."""

    @abstractmethod
    def respond(self, chain: Chain, runtime: Runtime) -> Messages | None:
        """What the model is told after the chain's last turn, or None if the episode is over."""

    def end(self, chain: Chain, runtime: Runtime) -> None:
        """Called once for each episode, however it ends."""

    def check(self, config: Config) -> None:
        for key, part in config.parts().items():
            if getattr(part, "bootstrap", False):
                raise RlplugError(f"Here a reply that is cut off does not cut its episode off. Remove {key}.bootstrap.")

    def template_options(self, runtime: Runtime) -> dict[str, Any]:
        return dict(runtime.config.task.chat_template_kwargs)

    def close(self) -> None:
        if hasattr(self, "_hosted"):
            self._hosted.close()

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        size = self.group_size
        chains = [Chain(tasks[number // size], number) for number in range(len(tasks) * size)]
        requests = {chain: self._first(chain, runtime) for chain in chains}
        while requests:
            for chain, turn in zip(requests, runtime.sample(list(requests.values())), strict=True):
                chain.turns.append(turn)
            requests = {chain: request for chain in requests if (request := self._next(chain, runtime))}
        for chain in chains:
            self.end(chain, runtime)
            for turn in chain.turns:
                turn.graded = self.grade == "every" or turn is chain.turns[-1]
            runtime.log("episode/turns", len(chain.turns))
        return [
            Group(task, [turn for chain in chains[place * size : (place + 1) * size] for turn in chain.turns])
            for place, task in enumerate(tasks)
        ]

    def _first(self, chain: Chain, runtime: Runtime) -> Request:
        chain.history = self.begin(chain, runtime)
        ids = tokenizer_of(runtime).encode(chain.history, **self.template_options(runtime))
        return Request(chain.task, ids, self.sampling)

    def _next(self, chain: Chain, runtime: Runtime) -> Request | None:
        turn, tokenizer = chain.turns[-1], tokenizer_of(runtime)
        if turn.stop is Stop.FAILED or (messages := self.respond(chain, runtime)) is None:
            return None
        turn.info["response"] = messages
        if len(chain.turns) == self.max_turns:
            runtime.count("episode/out_of_turns")
            return None
        # Only ever appended to. Rendering the history again could split the replies otherwise, or drop their reasoning.
        between = tokenizer.encode_after(chain.history, turn.ids, messages, **self.template_options(runtime))
        ids = turn.prompt_ids + turn.ids + between
        if tokenizer.context_length and len(ids) + self.max_new_tokens > tokenizer.context_length:
            runtime.count("episode/out_of_context")
            return None
        if not isinstance(chain.history, str):
            earlier = chain.history[:-1] if chain.history[-1]["role"] == "assistant" else chain.history
            chain.history = [*earlier, {"role": "assistant", "content": turn.text}, *messages]
        return Request(chain.task, ids, self.sampling, parent=turn)


def tokenizer_of(runtime: Runtime) -> Tokenizer:
    if runtime.tokenizer is None:
        raise RlplugError("Dialogues and tools need a model that reads text, such as model=causal_lm.")
    return runtime.tokenizer
