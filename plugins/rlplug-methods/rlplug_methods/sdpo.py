"""`advantage=sdpo`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import Advantage, Config, Floats, Group, Needs, RlplugError, Runtime, Turn
from rlplug.toolkit import hinted_prompt, log_teacher_kl


@dataclass
class SDPO(Advantage):
    """SDPO: distils from a teacher that has read a successful completion of the same task (arXiv:2601.20802).

    For each token, A = log p_teacher - log p_sampler. It is 0 for an episode whose group has no other success.
    """

    free_text = ("template",)  # `${...}` in this option is plain text, and is not interpolated.
    suggests = {"teacher": {"type": "self", "weights": "ema"}}  # The paper's: a moving average of the policy.
    # The checks that `rlplug check` skips for this class, and why.
    exempt = dict.fromkeys(("direction", "baseline", "missing_rewards"), "rewards only choose what the teacher reads")

    pass_reward: float = 1.0
    """The lowest return that counts as a success."""
    template: str = "A correct solution:\n\n{}\n\nNow solve the question yourself."
    """The teacher's hint. The successful completion replaces `{}`."""
    teacher: str = "teacher"
    """Which of the config's teachers to use."""

    def needs(self) -> Needs:
        # Groups of equal returns must not be dropped: where all succeed, the teacher still gives advantages.
        return Needs(group_size=2, tied_groups=True)

    def check(self, config: Config) -> None:
        config.teacher_named(self.teacher)
        if "{}" not in self.template:
            raise RlplugError(f"{self.config_key}.template needs {{}} where the successful completion goes.")

    def setup(self, runtime: Runtime) -> None:
        runtime.teacher(self.teacher)  # Loads it now, and not in the first step.

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, float | Floats]:
        prompts: dict[Turn, list[int]] = {}
        for group in groups:
            prompts |= self._teacher_prompts(group, runtime)
        teacher_logprobs = runtime.teacher(self.teacher).logprobs(list(prompts), prompts)
        log_teacher_kl(teacher_logprobs, runtime)

        advantages: dict[Turn, float | Floats] = {turn: 0.0 for group in groups for turn in group.turns}
        for turn, logprobs in teacher_logprobs.items():
            advantages[turn] = logprobs - turn.sampler_logprobs
        return advantages

    def _teacher_prompts(self, group: Group, runtime: Runtime) -> dict[Turn, list[int]]:
        """Each turn's prompt with the group's first other success as a hint, where there is one."""
        episodes = group.episodes()
        returns = group.returns()
        successes = [episode[-1] for episode, total in zip(episodes, returns, strict=True) if total >= self.pass_reward]
        prompts = {}
        for episode in episodes:
            others = [success for success in successes if success is not episode[-1]]
            if others:
                # `quote` escapes text that spells a special token.
                hint = self.template.replace("{}", runtime.quote(others[0].text), 1)
                for turn in episode:
                    prompts[turn] = hinted_prompt(turn, hint, runtime)
        return prompts
