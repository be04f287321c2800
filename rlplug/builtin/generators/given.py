"""`generator=given` and `generator=pairs`: turns whose text is given by the data set, and is not sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlplug import (
    Config,
    Generator,
    Group,
    Prompt,
    Request,
    Reward,
    RlplugError,
    Runtime,
    Task,
    Tokenizer,
    Turn,
    option,
)
from rlplug.builtin.generators.sample import sampling_like


@dataclass(kw_only=True)
class Given(Generator):
    """For SFT: the data set's own completion, or else its answer. Each assistant message becomes a turn.

    While `on_policy` is 0, a teacher is compared with the policy at temperature 1.
    """

    # The defaults that this choice gives to other parts of the config.
    suggests = {"task": {"row_type": "completion"}}
    # The checks that `rlplug check` skips for this class, and why.
    exempt = {"logprobs": "its turns are not sampled"}
    _algorithm = "sft"
    """The preset that trains on these turns, for error messages."""

    group_size: int = option(1, at_least=1)
    """The completions for each task in the steps that `on_policy` samples."""
    on_policy: float = option(0.0, at_least=0, at_most=1)
    """The share of steps in which the policy samples instead, which GKD calls lambda."""

    def check(self, config: Config) -> None:
        if config.loss.vanishes:  # The loss is 0 without advantages.
            raise RlplugError(
                f"Given turns have no reward, so this loss learns nothing from them. Set algorithm={self._algorithm}."
            )

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if not runtime.evaluating and runtime.rng("on_policy").random() < self.on_policy:
            return self.variant(self.group_size, self.temperature).generate(tasks, runtime)
        if runtime.tokenizer is None:
            raise RlplugError("Given completions are text, which this model does not read. Use model=causal_lm.")
        options = runtime.config.task.chat_template_kwargs
        return [Group(task, self._turns(task, runtime.tokenizer, task.template_options(options))) for task in tasks]

    def variant(self, episodes: int, temperature: float) -> Generator:
        """The generator for evaluation and for `on_policy` steps: a plain `Sample` with these sampling options."""
        return sampling_like(self).variant(episodes, temperature)

    @property
    def reserved_tokens(self) -> int:
        """The context to keep free for the completion: none, since `prompt_length` includes the completion."""
        return 0

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        """The tokens of the prompt and the completion together.

        The run drops a task for which this is too long. It cuts none, since a cut completion has no end token to learn.
        """
        turns = self._turns(task, tokenizer, template_options)
        lengths = [len(turn.prompt_ids) + len(turn.ids) for turn in turns]
        if self.on_policy:
            lengths.append(len(turns[0].prompt_ids) + self.max_new_tokens)
        return max(lengths)

    def completions(self, task: Task) -> list[Prompt]:
        """The completions to train on. Each becomes an episode."""
        if task.completions:
            return task.completions[:1]
        if task.answer is None:
            raise RlplugError("It has no completion to train on. Set task.completion_key.")
        return [str(task.answer)]

    def _turns(self, task: Task, tokenizer: Tokenizer, template_options: dict[str, Any]) -> list[Turn]:
        sampling = self.sampling
        if not self.on_policy:
            # The loss's log-probs are taken at the turn's temperature, and the plain likelihood needs 1. Under
            # `on_policy` the option's value stays, so that sampled and given steps train the same distribution.
            sampling = replace(sampling, temperature=1.0)
        turns = []
        try:
            for completion in self.completions(task):
                parent = None
                # One item for each assistant message: all the tokens before it, and its tokens.
                for prompt_ids, ids in tokenizer.encode_given(task.prompt, completion, **template_options):
                    text = tokenizer.decode(ids[:-1])  # Without the end token.
                    turn = Request(task, prompt_ids, sampling, parent).given(ids, text)
                    turns.append(turn)
                    parent = turn
        except RlplugError as error:  # This names the task that `completions` calls "It".
            raise RlplugError(f"Task {task.id}: {error}") from error
        return turns


@dataclass(kw_only=True)
class Pairs(Given):
    """For DPO: the data set's chosen completion and then its rejected one, as a group of two episodes."""

    # The defaults that this choice gives to other parts of the config.
    suggests = {"task": {"row_type": "preference"}}
    _algorithm = "dpo"

    def check(self, config: Config) -> None:
        super().check(config)
        compares_episodes = config.loss.whole_groups
        if not (self.on_policy and compares_episodes):
            return
        has_reward = any(
            isinstance(part, Reward) and not key.startswith("eval.") for key, part in config.parts().items()
        )
        if self.group_size < 2 or not has_reward:
            raise RlplugError(
                "The steps that generator.on_policy samples have no pair unless a reward ranks several completions. "
                "Set generator.group_size=2 or more and a reward, or generator.on_policy=0."
            )

    def completions(self, task: Task) -> list[Prompt]:
        if len(task.completions) != 2:
            raise RlplugError("It has no pair of completions. Use task=file on rows with 'chosen' and 'rejected'.")
        return task.completions
