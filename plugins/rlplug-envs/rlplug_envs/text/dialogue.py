from dataclasses import dataclass, field

from rlplug import Config, Episode, Prompt, RlplugError, Runtime
from rlplug.toolkit import check_target
from rlplug_envs.hosting import HostedConcurrently
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.chains import Chains, Messages, add_rewards


@dataclass(kw_only=True)
class Dialogue(Chains):
    """Conversations with a text environment, which answers each completion and may reward it."""

    env: str = "rlplug_envs.text.guessing:GuessingGame"
    """FILE.py:NAME or module:NAME of a class with `step`, and optionally `reset` and `finish`."""
    env_kwargs: dict[str, object] = field(default_factory=dict)

    def check(self, config: Config) -> None:
        super().check(config)
        check_target(self.env, "generator.env")

    def setup(self, runtime: Runtime) -> None:
        recipe = "rlplug_envs.text.dialogue_host:Host", self.env, self.env_kwargs
        title = f"environment {self.env}"
        self._hosted = HostedConcurrently(title, self.timeout, *recipe, threads=self.thread_rule, restarts=False)

    async def begin(self, episode: Episode, runtime: Runtime) -> Prompt:
        task, seed = episode.task, start_seed(episode.task, runtime)
        opening: Messages | None = await self._hosted.call("reset", episode.number, task, seed, task=task)
        if not opening and not task.prompt:
            raise RlplugError(f"Task {task.id} has no prompt. Use other tasks, or return one from the class's reset.")
        return opening or task.prompt

    async def respond(self, episode: Episode, runtime: Runtime) -> Messages | None:
        turn = episode.turns[-1]
        messages, rewards = await self._hosted.call("step", episode.number, turn.text, turn.seed, task=episode.task)
        add_rewards(rewards, turn)
        return None if messages is None else list(messages)

    async def end(self, episode: Episode, runtime: Runtime) -> None:
        add_rewards(
            await self._hosted.call("finish", episode.number, episode.seed, task=episode.task), episode.turns[-1]
        )
