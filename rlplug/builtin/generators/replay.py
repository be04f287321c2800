import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import yaml

from rlplug import Config, Generator, Group, RlplugError, Runtime, Task, component, configure
from rlplug.builtin.generators.sample import Sample
from rlplug.toolkit import existing_path, read_rollouts

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Replay(Generator):
    """Trains on another run's recorded tokens, step for step, rewarded afresh.

    The recorded sampler's log-probs are the "old" ones.
    """

    exempt = {"logprobs": "another policy sampled its turns"}
    stored_defaults = {"keep_rewards": False, "evaluation": "sample"}

    path: Path
    keep_rewards: bool = True
    """Keeps the rewards that the recorded generator gave, such as an environment's, which cannot be had afresh."""
    evaluation: Literal["recorded", "sample"] = "recorded"
    """Evaluates with the recorded run's generator, if the tasks are of that run's kind, or with single completions."""
    served: int = field(default=0, init=False)

    def check(self, config: Config) -> None:
        folder = existing_path(self.path, "generator.path")
        recorded = len(list(folder.glob("rollouts/step-*.jsonl")))
        if recorded < config.trainer.steps:
            fix = f"Set trainer.steps={recorded}." if recorded else "Give a run's folder."
            raise RlplugError(f"generator.path: {folder} has the rollouts of {recorded} steps. {fix}")

    def setup(self, runtime: Runtime) -> None:
        self._runtime, self._folder, self.served = runtime, self.path.expanduser().absolute(), 0
        self._evaluator: Generator | None = None

    def close(self) -> None:
        if evaluator := getattr(self, "_evaluator", None):
            evaluator.close()

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if self.served == runtime.step:
            return []  # A selector asks for more, and the step's record is used up.
        self.served = runtime.step
        groups = read_rollouts(self._folder, runtime.step, as_generated=self.keep_rewards)
        turns = [turn for group in groups for turn in group.turns]
        for turn in turns:
            turn.rewards = {name: x for name, x in turn.rewards.items() if name not in runtime.rewards_of(turn.task)}
        # The text may lack the last token, which can be an end token or run past a stop string. A generator may
        # have emptied it, so that no reward reads it.
        for turn in (turn for turn in turns if runtime.tokenizer and turn.text):
            if not turn.text.startswith(runtime.decode(turn.ids[:-1]).rstrip("\ufffd")):
                raise RlplugError(f"{self.path} was recorded with another tokenizer. Use a model of the same family.")
        limits = {turn.sampling.max_new_tokens for turn in turns} - {self.max_new_tokens}
        if limits and runtime.config.loss.aggregation == "constant":
            raise RlplugError(f"The loss divides by the token limit. Set generator.max_new_tokens={max(limits)}.")
        return groups

    def variant(self, episodes: int, temperature: float) -> Generator:
        if self._evaluator is None:  # Made late, since it may start an environment that training does not need.
            self._evaluator = self._recorded_generator() or Sample(
                max_new_tokens=self.max_new_tokens, top_p=self.top_p, top_k=self.top_k, stop=self.stop
            )
            self._evaluator.setup(self._runtime)
        return self._evaluator.variant(episodes, temperature)

    def _recorded_generator(self) -> Generator | None:
        """That of a dialogue or of tool use, say, whose episodes single completions would not measure."""
        recorded = yaml.safe_load((self._folder / "config.yaml").read_bytes())
        if self.evaluation == "sample" or recorded["generator"]["type"] in ("sample", "replay"):
            return None
        try:
            if isinstance(self._runtime.config.task, type(component("task", recorded["task"]["type"]))):
                return configure(generator=recorded["generator"], advantage="reinforce", reward=[]).generator
            why = f"it ran on task={recorded['task']['type']}"
        except (RlplugError, TypeError) as error:  # It was given as an object, or needs parts that this run lacks.
            why = str(error)
        logger.warning("Evaluation samples single completions, and not as the recorded generator did (%s).", why)
        return None
