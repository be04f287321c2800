import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from rlplug import Config, Generator, Group, RlplugError, Runtime, Task, Tokenizer, Turn, component, configure
from rlplug.builtin.generators.sample import sampling_like
from rlplug.toolkit import existing_path, read_rollouts

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Replay(Generator):
    """Trains on another run's recorded tokens, step for step, rewarded afresh.

    The importance ratio's denominator (`Turn.old_logprobs`) is the recorded sampler's log-probs.
    """

    # The checks that `rlplug check` skips for this class, and why.
    exempt = {"logprobs": "another policy sampled its turns"}

    path: Path
    """The recorded run's folder."""
    keep_rewards: bool = True
    """Keeps the rewards that the recorded generator gave, such as an environment's, which cannot be computed again."""
    evaluation: Literal["recorded", "sample"] = "recorded"
    """Evaluate with the recorded run's generator, if the tasks are of the same kind, or sample single completions."""
    _replayed_step: int = field(default=0, init=False, repr=False)
    _evaluates: bool = field(default=True, init=False, repr=False)
    _task_class: type = field(default=object, init=False, repr=False)
    _evaluator: Generator | None = field(default=None, init=False, repr=False, compare=False)
    _evaluator_is_set_up: bool = field(default=False, init=False, repr=False)

    def check(self, config: Config) -> None:
        if config.trainer.max_lag:
            raise RlplugError(
                "generator=replay samples nothing, and follows its run step for step. Set trainer.max_lag=0."
            )
        self._evaluates = config.trainer.eval_every > 0
        self._task_class = type(config.task)
        folder = existing_path(self.path, "generator.path")
        recorded = len(list(folder.glob("rollouts/step-*.jsonl")))
        if recorded < config.trainer.steps:
            fix = f"Set trainer.steps={recorded}." if recorded else "Give a run's folder."
            raise RlplugError(f"generator.path: {folder} has the rollouts of {recorded} steps. {fix}")

    @property
    def _folder(self) -> Path:
        return self.path.expanduser().absolute()

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        """As evaluation would prompt the task. Training brings its own prompts."""
        if not self._evaluates:
            return 0
        return self._evaluation_generator().prompt_length(task, tokenizer, **template_options)

    def setup(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._replayed_step = 0

    def close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()
        self._evaluator = None
        self._evaluator_is_set_up = False

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if self._replayed_step == runtime.step:
            return []  # A selector has asked again within one step, whose recorded groups are used up.
        self._replayed_step = runtime.step
        groups = read_rollouts(self._folder, runtime.step, as_generated=self.keep_rewards)
        turns = [turn for group in groups for turn in group.turns]
        for turn in turns:
            self._check_tokenizer(turn, runtime)
            recomputed = runtime.rewards_of(turn.task)
            turn.rewards = {name: score for name, score in turn.rewards.items() if name not in recomputed}
        other_limits = {turn.sampling.max_new_tokens for turn in turns} - {self.max_new_tokens}
        if other_limits and runtime.config.loss.aggregation == "constant":
            raise RlplugError(f"The loss divides by the token limit. Set generator.max_new_tokens={max(other_limits)}.")
        return groups

    def variant(self, episodes: int, temperature: float) -> Generator:
        """The generator for evaluation, which has to sample, since only training steps are replayed."""
        evaluator = self._evaluation_generator()
        if not self._evaluator_is_set_up:  # That waits for its first use, since it may start an environment.
            evaluator.setup(self._runtime)
            self._evaluator_is_set_up = True
        return evaluator.variant(episodes, temperature)

    def with_sampling(self, options: Mapping[str, Any]) -> Generator:
        """A copy in which `prompt_length` follows the options too."""
        other = super().with_sampling(options)
        assert isinstance(other, Replay)
        if self._evaluates:
            other._evaluator = self._evaluation_generator().with_sampling(options)
        return other

    def _evaluation_generator(self) -> Generator:
        if self._evaluator is None:
            self._evaluator = self._recorded_generator() or sampling_like(self)
        return self._evaluator

    def _check_tokenizer(self, turn: Turn, runtime: Runtime) -> None:
        if runtime.tokenizer is None or not turn.text:  # A generator may empty the text, so that no reward reads it.
            return
        # The text may lack the last token, which can be an end token or run past a stop string. Without that token,
        # the ids may end within a character, which decodes as U+FFFD.
        decoded = runtime.decode(turn.ids[:-1]).rstrip("\ufffd")
        if not turn.text.startswith(decoded):
            raise RlplugError(f"{self.path} was recorded with another tokenizer. Use a model of the same family.")

    def _recorded_generator(self) -> Generator | None:
        """The recorded run's generator, such as a dialogue's. None if evaluation is to sample single completions."""
        recorded = yaml.safe_load((self._folder / "config.yaml").read_bytes())
        if self.evaluation == "sample" or recorded["generator"]["type"] in ("sample", "replay"):
            return None
        task_name = recorded["task"]["type"]
        try:
            recorded_source = component("task", task_name)
            if issubclass(self._task_class, type(recorded_source)):
                # `configure` checks a whole config, so it gets an advantage and rewards that suit every generator.
                return configure(generator=recorded["generator"], advantage="reinforce", reward=[]).generator
        except (RlplugError, TypeError) as error:  # A recorded part was a Python object, or is not available here.
            raise RlplugError(
                f"Cannot evaluate with the generator of {self.path} ({error}). "
                "Set generator.evaluation=sample for single completions, or trainer.eval_every=0."
            ) from error
        logger.info("The recorded generator is not for these tasks: it ran on task=%s.", task_name)
        return None
