from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import Group, Reward, Runtime, Turn, hookimpl
from rlplug.builtin.tasks.countdown import AGAIN, attempts


@dataclass
class CountdownReward(Reward):
    """For `task=countdown`: 1 if the last attempt has right steps, uses each number once and reaches the target."""

    def extracted_answer(self, turn: Turn) -> str | None:
        """Several roles write one working between them."""
        return None if turn.truncated else "".join(each.text for each in turn.path()).rpartition(AGAIN)[2]

    def score(self, turn: Turn) -> float | None:
        if not {"numbers", "target"} <= (data := turn.task.data).keys():
            return None
        return float(self.extracted_answer(turn) in attempts(tuple(sorted(data["numbers"]))).get(data["target"], ()))

    @hookimpl
    def rlplug_evaluation(self, runtime: Runtime, groups: Sequence[Group]) -> None:
        """The mean of minus the sampled tokens' log-probs estimates the entropy of a token."""
        if not groups or not any(reward is self for reward in runtime.rewards_of(groups[0].task).values()):
            return
        for group in groups:
            right = [episode for episode in group.episodes() if self.score(episode[-1])]
            runtime.log("distinct_correct", len({self.extracted_answer(episode[-1]) for episode in right}))
            for episode in group.episodes():
                runtime.log(f"length/{'correct' if episode in right else 'wrong'}", sum(len(x.ids) for x in episode))
        turns = [turn for group in groups for turn in group.turns]
        runtime.log("entropy", -sum(float(x.sampler_logprobs.sum()) for x in turns) / sum(len(x.ids) for x in turns))
