from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlplug import Config, Generator, Group, RlplugError, Runtime, Task
from rlplug.builtin.generators.sample import Sample
from rlplug.toolkit import existing_path, read_rollouts


@dataclass(kw_only=True)
class Replay(Generator):
    """Trains on another run's recorded tokens, step for step, rewarded afresh.

    The recorded sampler's log-probs are the "old" ones. Evaluation samples as usual.
    """

    exempt = {"logprobs": "another policy sampled its turns"}

    path: Path
    served: int = field(default=0, init=False)

    def check(self, config: Config) -> None:
        folder = existing_path(self.path, "generator.path")
        recorded = len(list(folder.glob("rollouts/step-*.jsonl")))
        if recorded < config.trainer.steps:
            fix = f"Set trainer.steps={recorded}." if recorded else "Give a run's folder."
            raise RlplugError(f"generator.path: {folder} has the rollouts of {recorded} steps. {fix}")

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if self.served == runtime.step:
            return []  # A selector asks for more, and the step's record is used up.
        self.served = runtime.step
        groups = read_rollouts(self.path.expanduser(), runtime.step)
        for turn in (turn for group in groups for turn in group.turns if runtime.tokenizer):
            # The text may lack the last token, which can be an end token or run past a stop string.
            if not turn.text.startswith(runtime.decode(turn.ids[:-1]).rstrip("\ufffd")):
                raise RlplugError(f"{self.path} was recorded with another tokenizer. Use a model of the same family.")
        limits = {turn.sampling.max_new_tokens for group in groups for turn in group.turns} - {self.max_new_tokens}
        if limits and runtime.config.loss.aggregation == "constant":
            raise RlplugError(f"The loss divides by the token limit. Set generator.max_new_tokens={max(limits)}.")
        return groups

    def variant(self, episodes: int, temperature: float) -> Generator:
        return Sample(
            group_size=episodes,
            temperature=temperature,
            max_new_tokens=self.max_new_tokens,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop,
        )
