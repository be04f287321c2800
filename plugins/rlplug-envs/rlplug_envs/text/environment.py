from dataclasses import dataclass, field
from typing import Any

from rlplug import Config, Episode, Prompt, RlplugError, Runtime, Task, Tokenizer, option
from rlplug.toolkit import check_target, unknown
from rlplug_envs.hosting import HostedConcurrently
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.chains import add_rewards
from rlplug_envs.text.schemas import ONLY_TOOLSET
from rlplug_envs.text.tools import ToolUse

COLUMN = "environment"


@dataclass(kw_only=True)
class Environment(ToolUse):
    """A class written for TRL's `environment_factory`: `reset`, perhaps `get_reward`, and other methods as tools."""

    gives_rewards = True
    locations = ("env",)

    env: str | dict[str, str]
    """FILE.py:NAME or module:NAME of the class or its factory. Of several, a task's column `environment` names one."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    """For several, a section under each name."""
    max_turns: int = option(16, at_least=1)
    timeout: float = option(60.0, above=0)

    def check(self, config: Config) -> None:
        super().check(config)
        if not self.env:
            raise RlplugError("generator.env is empty. Give FILE.py:NAME of the environment's class.")
        for target, _ in self._factories().values():
            check_target(target, "generator.env")

    def _factories(self) -> dict[str, tuple[str, Any]]:
        """Each one's target and keyword arguments."""
        if isinstance(self.env, str):
            return {ONLY_TOOLSET: (self.env, self.env_kwargs)}
        for name in self.env_kwargs.keys() - self.env.keys():
            raise unknown("environment in generator.env_kwargs:", name, self.env)
        return {name: (target, self.env_kwargs.get(name, {})) for name, target in self.env.items()}

    def toolset_of(self, task: Task) -> str:
        if isinstance(self.env, str):
            return ONLY_TOOLSET
        if not isinstance(name := task.data.get(COLUMN), str) or name not in self.env:
            raise RlplugError(
                f"Task {task.id} has {name!r:.60} in the column {COLUMN}. Give one of: {', '.join(self.env)}."
            )
        return name

    def host(self) -> HostedConcurrently:
        recipe = "rlplug_envs.text.environment_host:Host", self._factories()
        title = f"environment {', '.join(target for target, _ in self._factories().values())}"
        return HostedConcurrently(title, self.timeout, *recipe, threads=self.thread_rule, restarts=False)

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: object) -> int:
        return super().prompt_length(task, tokenizer, **template_options) if task.prompt else 0

    async def begin(self, episode: Episode, runtime: Runtime) -> Prompt:
        task = episode.task
        row = {"prompt": task.prompt} | ({} if task.answer is None else {"answer": task.answer}) | task.data
        if not isinstance(self.env, str):
            row.pop(COLUMN, None)  # As in TRL, it only chooses the environment.
        name, seed = self.toolset_of(task), start_seed(task, runtime)
        added = await self._hosted.call("reset", episode.number, name, row, seed, task=task)
        if isinstance(task.prompt, str):
            return self.opening(task, task.prompt + added)
        *earlier, last = task.prompt
        said = last.get("content") or ""
        content = said + added if isinstance(said, str) else [*said, {"type": "text", "text": added}]
        return self.opening(task, [*earlier, last | {"content": content}])

    async def end(self, episode: Episode, runtime: Runtime) -> None:
        await super().end(episode, runtime)
        rewards, state = await self._hosted.call("finish", episode.number, episode.seed, task=episode.task)
        add_rewards(rewards, episode.turns[-1])
        episode.turns[-1].info["environment"] = state
