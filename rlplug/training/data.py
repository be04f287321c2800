"""Loads a run's training tasks and evaluation sets, and drops the prompts that do not fit."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlplug.interfaces.component import blame, title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import TaskSource
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.settings import Config
from rlplug.interfaces.types import Task
from rlplug.runs.records import task_lines

logger = logging.getLogger(__name__)
HELD_OUT = "held_out"


@dataclass
class Data:
    train: Sequence[Task]
    evaluation: dict[str, Sequence[Task]]
    dropped: dict[str, int] = field(default_factory=dict)
    """How many prompts of each set were too long."""

    def summary(self) -> dict[str, object]:
        sets = {"train": self.train} | {f"eval/{name}": tasks for name, tasks in self.evaluation.items()}
        sizes, hashes = ({name: of(tasks) for name, tasks in sets.items()} for of in (len, _hash))
        return {"tasks": sizes, "dropped_too_long": self.dropped, "hashes": hashes}


def what_changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Between two summaries."""
    changes = []
    for name in was["hashes"] | now["hashes"]:
        before, after = (summary["tasks"].get(name, 0) for summary in (was, now))
        if was["hashes"].get(name) != now["hashes"].get(name):
            changes.append(
                f"{name} had {before} tasks, and has {'as many but not the same' if after == before else after}"
            )
    return changes


def _hash(tasks: Sequence[Task]) -> str:
    digest = hashlib.sha256()
    for line in task_lines(tasks):
        digest.update(line.encode())
    return digest.hexdigest()[:16]


def load_data(config: Config) -> Data:
    with blame(config.task):
        split = config.task.load()
    data = Data(_distinct(split.train, config.task), {})
    asking = [key for key, part in config.parts().items() if part.needs().answers and not key.startswith("eval.")]
    if asking and all(task.answer is None for task in split.train):
        columns = ", ".join(split.train[0].data) or "none"
        raise RlplugError(
            f"{asking[0]} needs answers, and the tasks have none (their columns: {columns:.300}). "
            "Set task.answer_key, or choose another reward."
        )
    for name, source in config.eval.tasks.items():
        with blame(source):
            data.evaluation[name] = _distinct(source.load_for_evaluation(), source)
    if not config.eval.tasks and split.held_out:
        data.evaluation[HELD_OUT] = _distinct(split.held_out, config.task)

    trained = {json.dumps(task.prompt) for task in data.train if task.prompt}
    for name, tasks in data.evaluation.items():
        if shared := sum(json.dumps(task.prompt) in trained for task in tasks):
            logger.warning("%d prompts of the evaluation set '%s' also occur in training.", shared, name)
    return data


def drop_long_prompts(data: Data, config: Config, tokenizer: Tokenizer | None) -> None:
    """Also cuts each evaluation set to `eval.limit`."""
    if tokenizer is not None and data.train:
        data.train = _fitting(data.train, "train", config.task, data, config, tokenizer)
    for name, tasks in data.evaluation.items():
        if tokenizer is not None:
            tasks = _fitting(tasks, f"eval/{name}", config.eval.tasks.get(name, config.task), data, config, tokenizer)
        data.evaluation[name] = list(tasks)[: config.eval.limit or None]


def _fitting(
    tasks: Sequence[Task], name: str, source: TaskSource, data: Data, config: Config, tokenizer: Tokenizer
) -> Sequence[Task]:
    room = tokenizer.context_length and tokenizer.context_length - config.generator.max_new_tokens
    limits = [limit for limit in (source.max_prompt_tokens, room) if limit is not None]
    if not limits:
        return tasks
    limit, options = min(limits), config.task.chat_template_kwargs
    with blame(config.generator):
        kept = [task for task in tasks if config.generator.prompt_length(task, tokenizer, **options) <= limit]
    if not kept:
        raise RlplugError(
            f"No prompt of {name} fits in {max(limit, 0)} tokens. "
            "Raise task.max_prompt_tokens, lower generator.max_new_tokens, or use a model with a longer context."
        )
    if len(kept) < len(tasks):
        data.dropped[name] = len(tasks) - len(kept)
        logger.warning("Dropped %d of %d prompts of %s: over %d tokens.", data.dropped[name], len(tasks), name, limit)
    return kept


def _distinct(tasks: Sequence[Task], source: TaskSource) -> Sequence[Task]:
    if not tasks:
        raise RlplugError(f"The {title(source)} has no tasks to give. Check its data.")
    if len({task.id for task in tasks}) < len(tasks):
        raise RlplugError(f"The {title(source)} gave two tasks the same id. Make the ids distinct.")
    return tasks
