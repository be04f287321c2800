from dataclasses import dataclass, field

from rlplug import Config, Prompt, RlplugError, Runtime, Turn
from rlplug.toolkit import check_target
from rlplug_envs.hosting import Hosted
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.chains import Chain, Chains, Messages


@dataclass(kw_only=True)
class Dialogue(Chains):
    """Conversations with a text environment, which answers each reply and may reward it."""

    env: str = "rlplug_envs.text.guessing:GuessingGame"
    """FILE.py:NAME or module:NAME of a class with `step`, and optionally `reset` and `finish`."""
    env_kwargs: dict[str, object] = field(default_factory=dict)

    def check(self, config: Config) -> None:
        super().check(config)
        check_target(self.env, "generator.env")

    def setup(self, runtime: Runtime) -> None:
        host = "rlplug_envs.text.dialogue_host:Host"
        self._hosted = Hosted(f"environment {self.env}", self.timeout, host, self.env, self.env_kwargs)

    def begin(self, chain: Chain, runtime: Runtime) -> Prompt:
        task = chain.task
        opening: Messages | None = self._hosted.call("reset", chain.number, task, start_seed(task, runtime), task=task)
        if not opening and not task.prompt:
            raise RlplugError(f"Task {task.id} has no prompt. Use other tasks, or return one from the class's reset.")
        return opening or task.prompt

    def respond(self, chain: Chain, runtime: Runtime) -> Messages | None:
        turn = chain.turns[-1]
        messages, rewards = self._hosted.call("step", chain.number, turn.text, turn.seed, task=chain.task)
        _add(rewards, turn)
        return None if messages is None else list(messages)

    def end(self, chain: Chain, runtime: Runtime) -> None:
        _add(self._hosted.call("finish", chain.number, task=chain.task), chain.turns[-1])


def _add(rewards: dict[str, float], turn: Turn) -> None:
    for name, value in rewards.items():
        earlier = turn.rewards.get(name)
        turn.rewards[name] = value if earlier is None else earlier + value
