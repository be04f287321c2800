from dataclasses import dataclass, field

from rlplug import Config, Episode, Prompt, Runtime, Task, Tokenizer, option
from rlplug.toolkit import check_target
from rlplug_envs.hosting import HostedConcurrently
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.chains import add_rewards
from rlplug_envs.text.tools import ToolUse


@dataclass(kw_only=True)
class Environment(ToolUse):
    """A class written for TRL's `environment_factory`: `reset`, perhaps `get_reward`, and other methods as tools."""

    gives_rewards = True
    locations = ("env",)

    env: str
    """FILE.py:NAME or module:NAME of the class, or of a function that makes an instance."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    max_turns: int = option(16, at_least=1)
    timeout: float = option(60.0, above=0)

    def check(self, config: Config) -> None:
        super().check(config)
        check_target(self.env, "generator.env")

    def host(self) -> HostedConcurrently:
        recipe = "rlplug_envs.text.environment_host:Host", self.env, self.env_kwargs
        title = f"environment {self.env}"
        return HostedConcurrently(title, self.timeout, *recipe, threads=self.thread_rule, restarts=False)

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: object) -> int:
        return super().prompt_length(task, tokenizer, **template_options) if task.prompt else 0

    async def begin(self, episode: Episode, runtime: Runtime) -> Prompt:
        task = episode.task
        row = {"prompt": task.prompt} | ({} if task.answer is None else {"answer": task.answer}) | task.data
        added = await self._hosted.call("reset", episode.number, row, start_seed(task, runtime), task=task)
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
