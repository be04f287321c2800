"""Makes sure, before any weights load, that whatever reads a task can see its images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rlplug.interfaces.component import Component, blame, components
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.settings import Config
from rlplug.interfaces.types import Prompt, Task
from rlplug.toolkit.conversation import read_messages
from rlplug.toolkit.image_tags import images_in
from rlplug.toolkit.image_values import is_image_part
from rlplug.training.prompt_lengths import has_images, naming


def with_image_tags(tasks: Sequence[Task]) -> Sequence[Task]:
    """The tasks with tags in place of image parts, which a plugin's messages may have.

    The tokenizer reads either. But a judge, the stored run and the comparison of questions know only tags.
    """
    if not any(_has_image_parts(prompt) for task in tasks for prompt in (task.prompt, *task.completions)):
        return tasks
    tagged = []
    for task in tasks:
        with naming(task):
            tagged.append(replace(task, prompt=_tagged(task.prompt), completions=list(map(_tagged, task.completions))))
    return tagged


def _tagged(prompt: Prompt) -> Prompt:
    return read_messages(prompt) if _has_image_parts(prompt) else prompt


def _has_image_parts(prompt: Prompt) -> bool:
    if not isinstance(prompt, list):
        return False
    contents: list[object] = [message.get("content") for message in prompt if isinstance(message, dict)]
    return any(isinstance(content, list) and any(map(is_image_part, content)) for content in contents)


def require_vision(tasks: Iterable[Task], set_name: str, tokenizer: Tokenizer) -> None:
    """Refuses images for a policy that cannot see them."""
    task = next(filter(has_images, tasks), None)
    if task is None:
        return
    with naming(task, f" of {set_name}"):
        if min(tokenizer.encode(str(_first_image(task))), default=0) >= 0:
            raise RlplugError(f"It has an image, and {type(tokenizer).__name__} reads only text. Use another model.")


def check_image_readers(config: Config, train: Sequence[Task], evaluation: Mapping[str, Sequence[Task]]) -> None:
    """Calls `check_images` of each component that will get a task with an image."""
    checked = set()
    for set_name, tasks in [(None, train), *evaluation.items()]:
        # In a mixture, each source may have its own rewards.
        example_by_source = {task.source: task for task in tasks if has_images(task)}
        for task in example_by_source.values():
            for reader in _readers(config, task, set_name):
                if id(reader) in checked:
                    continue
                checked.add(id(reader))
                with naming(task, f", for {reader.config_key}"), blame(reader):
                    reader.check_images(_first_image(task), config)


def _readers(config: Config, task: Task, set_name: str | None) -> list[Component]:
    """Without `teachers`, among which a plugin may choose by the task. Those refuse an image when they get one."""
    readers: list[Component] = [config.model, *components(config.rewards_of(task, set_name)).values()]
    if config.teacher is not None and (set_name is None or config.eval.loss):
        readers.append(config.teacher)
    return readers


def _first_image(task: Task) -> Image:
    return images_in([task.prompt, task.completions])[0]
