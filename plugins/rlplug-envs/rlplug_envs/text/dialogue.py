"""`generator=dialogue`. The environment's instances are in a worker: see `DialogueHost` in `hosts.py`.

A *worker* is a subprocess that runs the user's code. Its *host* is the object there whose methods the generator calls.
"""

from dataclasses import dataclass, field

from rlplug import Config, Episode, Prompt, RlplugError, Runtime
from rlplug.toolkit import check_target
from rlplug_envs.hosting import EpisodeWorker
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.chains import ChainGenerator, Messages, add_rewards


@dataclass(kw_only=True)
class Dialogue(ChainGenerator):
    """Conversations with a text environment, which answers each completion and may reward it."""

    locations = ("env",)  # A run stores this path as absolute, and notices when the file changes.

    env: str = "rlplug_envs.text.guessing:GuessingGame"
    """FILE.py:NAME or module:NAME of a class with `step`, and optionally `reset` and `finish`."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    """Keyword arguments for the class. Each episode gets an instance of its own."""

    def check(self, config: Config) -> None:
        super().check(config)
        check_target(self.env, "generator.env")

    def setup(self, runtime: Runtime) -> None:
        title = f"environment {self.env}"
        class_and_arguments = ("rlplug_envs.text.hosts:DialogueHost", self.env, self.env_kwargs)
        self._worker = EpisodeWorker(title, self.timeout, *class_and_arguments, threads=self.threads, stateless=False)

    async def begin(self, episode: Episode, runtime: Runtime) -> Prompt:
        task = episode.task
        # A group's episodes share this seed, so that they start alike. Later calls have seeds of their own.
        opening: Messages | None = await self.worker.call(episode, "reset", task, start_seed(task, runtime))
        if not opening and not task.prompt:
            raise RlplugError(f"Task {task.id} has no prompt. Use other tasks, or return one from the class's reset.")
        return opening or task.prompt

    async def respond(self, episode: Episode, runtime: Runtime) -> Messages | None:
        turn = episode.turns[-1]
        messages, rewards = await self.worker.call(episode, "step", turn.text, turn.seed)
        add_rewards(rewards, turn)
        return None if messages is None else list(messages)

    async def end(self, episode: Episode, runtime: Runtime) -> None:
        rewards = await self.worker.call(episode, "finish", episode.seed)
        add_rewards(rewards, episode.turns[-1])
