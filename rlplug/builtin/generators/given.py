from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlplug import Config, Generator, Group, Prompt, Request, RlplugError, Runtime, Task, Tokenizer, Turn, option
from rlplug.builtin.generators.sample import Sample


@dataclass(kw_only=True)
class Given(Generator):
    """The data's own completion, or else its answer: a turn for each of the assistant's messages."""

    suggests = {"task": {"row_type": "completion"}}
    exempt = {"logprobs": "its turns are not sampled"}

    group_size: int = option(1, at_least=1)
    """Of the groups that `on_policy` samples."""
    on_policy: float = option(0.0, at_least=0, at_most=1)
    """The share of steps in which the policy samples instead, which GKD calls lambda."""

    def check(self, config: Config) -> None:
        if config.loss.vanishes:
            raise RlplugError("Given turns have no reward, so this loss learns nothing from them. Set algorithm=sft.")

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if not runtime.evaluating and runtime.rng("on_policy").random() < self.on_policy:
            return self.variant(self.group_size, self.temperature).generate(tasks, runtime)
        if runtime.tokenizer is None:
            raise RlplugError("Given completions are text, which this model does not read. Use model=causal_lm.")
        options = runtime.config.task.chat_template_kwargs
        return [Group(task, self._turns(task, runtime.tokenizer, options)) for task in tasks]

    def variant(self, episodes: int, temperature: float) -> Generator:
        shaping: dict[str, Any] = {name: getattr(self, name) for name in ("max_new_tokens", "top_p", "top_k", "stop")}
        return Sample(group_size=episodes, temperature=temperature, **shaping)

    @property
    def reserved_tokens(self) -> int:
        return 0

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        """With the completion, since a row that is cut short would teach the model never to stop."""
        turns = self._turns(task, tokenizer, template_options)
        sampled = len(turns[0].prompt_ids) + self.max_new_tokens if self.on_policy else 0
        return max(sampled, *(len(turn.prompt_ids) + len(turn.ids) for turn in turns))

    def completions(self, task: Task) -> list[Prompt]:
        if not task.completions and task.answer is None:
            raise RlplugError("It has no completion to train on. Set task.completion_key.")
        return task.completions[:1] or [str(task.answer)]

    def _turns(self, task: Task, tokenizer: Tokenizer, options: dict[str, Any]) -> list[Turn]:
        tools = {"tools": task.data["tools"]} if isinstance(task.data.get("tools"), list) else {}
        # A likelihood is the model's own, whatever temperature evaluation samples at.
        sampling, turns = replace(self.sampling, temperature=self.temperature if self.on_policy else 1.0), []
        try:
            for completion in self.completions(task):
                parent = None
                for prompt_ids, ids in tokenizer.encode_given(task.prompt, completion, **tools | options):
                    parent = Request(task, prompt_ids, sampling, parent).given(ids, tokenizer.decode(ids[:-1]))
                    turns.append(parent)
        except RlplugError as error:
            raise RlplugError(f"Task {task.id}: {error}") from error
        return turns


@dataclass(kw_only=True)
class Pairs(Given):
    """The data's chosen completion and then its rejected one, as a group of two episodes."""

    suggests = {"task": {"row_type": "preference"}}

    def completions(self, task: Task) -> list[Prompt]:
        if len(task.completions) != 2:
            raise RlplugError("It has no pair of completions. Use task=file on rows with 'chosen' and 'rejected'.")
        return task.completions
