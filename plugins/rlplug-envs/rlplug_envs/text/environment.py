"""`generator=environment`. The instances are in a worker: see `EnvironmentHost` in `hosts.py`.

A *worker* is a subprocess that runs the user's code. Its *host* is the object there whose methods the generator calls.
A *target* names a class or function, as FILE.py:NAME or module:NAME.
"""

from dataclasses import dataclass, field
from typing import Any

from rlplug import Config, Episode, Prompt, RlplugError, Runtime, Task, Tokenizer, option
from rlplug.toolkit import check_target, unknown, with_pil_images
from rlplug_envs.hosting import EpisodeWorker, RebuildingEpisodeWorker
from rlplug_envs.seeds import start_seed
from rlplug_envs.text.chains import add_rewards
from rlplug_envs.text.schemas import ONLY_TOOLSET
from rlplug_envs.text.tools import ToolUse

COLUMN = "environment"


@dataclass(kw_only=True)
class Environment(ToolUse):
    """A class written for TRL's `environment_factory`: `reset`, perhaps `get_reward`, and other methods as tools.

    `reset(**row)` gets the task's columns, and any text that it returns is appended to the last message. An instance
    serves later episodes too. If its process is lost, it is rebuilt by repeating its episode's calls with the same
    seeds.

    Unlike in TRL, a reward function's `environments` are copies of the instances' attributes and properties, as plain
    data and without methods. A tool's result that is not text is shown as JSON, and its exception as `Error: ...`.
    """

    gives_rewards = True  # It scores turns itself, so the tasks need no gold answers.
    locations = ("env",)  # A run stores these paths as absolute, and notices when a file changes.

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
        """Each environment's target and keyword arguments, by its name."""
        if isinstance(self.env, str):
            return {ONLY_TOOLSET: (self.env, self.env_kwargs)}
        for name in self.env_kwargs:
            if name not in self.env:
                raise unknown("environment in generator.env_kwargs:", name, self.env)
        return {name: (target, self.env_kwargs.get(name, {})) for name, target in self.env.items()}

    def toolset_of(self, task: Task) -> str:
        if isinstance(self.env, str):
            return ONLY_TOOLSET
        name = task.data.get(COLUMN)
        if not isinstance(name, str) or name not in self.env:
            raise RlplugError(
                f"Task {task.id} has {name!r:.60} in the column {COLUMN}. Give one of: {', '.join(self.env)}."
            )
        return name

    def start_worker(self) -> EpisodeWorker:
        factories = self._factories()
        targets = ", ".join(target for target, _ in factories.values())
        host = "rlplug_envs.text.hosts:EnvironmentHost"
        return RebuildingEpisodeWorker(f"environment {targets}", self.timeout, host, factories, threads=self.threads)

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: object) -> int:
        """0 for a task without a prompt, whose text comes only from the environment's `reset`."""
        return super().prompt_length(task, tokenizer, **template_options) if task.prompt else 0

    async def begin(self, episode: Episode, runtime: Runtime) -> Prompt:
        task = episode.task
        row: dict[str, Any] = {"prompt": task.prompt}
        if task.answer is not None:
            row["answer"] = task.answer
        row |= with_pil_images(task.data)
        if not isinstance(self.env, str):
            row.pop(COLUMN, None)  # As in TRL, it only chooses the environment.
        added_text = await self.worker.call(episode, "reset", self.toolset_of(task), row, start_seed(task, runtime))
        return self.opening(task, _with_text_appended(task.prompt, added_text))

    async def end(self, episode: Episode, runtime: Runtime) -> None:
        await super().end(episode, runtime)
        rewards, attributes = await self.worker.call(episode, "finish", episode.seed)
        add_rewards(rewards, episode.turns[-1])
        episode.turns[-1].info["environment"] = attributes


def _with_text_appended(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + text
    *earlier, last = prompt
    content = last.get("content") or ""
    content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*earlier, last | {"content": content}]
