"""Loads a run's training tasks and evaluation sets, and drops the prompts that do not fit."""

import copy
import hashlib
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlplug.interfaces.component import blame, options_of, title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Generator, TaskSource
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import HELD_OUT, Config, Eval
from rlplug.interfaces.types import Prompt, Task
from rlplug.runs.records import task_lines
from rlplug.training.progress import tracked
from rlplug.training.prompt_lengths import fitting

logger = logging.getLogger(__name__)


@dataclass
class Data:
    train: Sequence[Task]
    evaluation: dict[str, Sequence[Task]]
    dropped: dict[str, int] = field(default_factory=dict)
    """How many prompts of each set were too long."""
    notes: list[str] = field(default_factory=list)
    """How the data was read, to be shown."""
    shuffled: bool = False
    """Whether the one evaluation set is a held-out part in random order."""

    def summary(self) -> dict[str, Any]:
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
    for line in task_lines(tracked(tasks, "Hashing tasks")):
        digest.update(line.encode())
    return digest.hexdigest()[:16]


def load_data(config: Config) -> Data:
    asking = [key for key, part in config.parts().items() if part.needs().answers and not key.startswith("eval.")]
    return load_tasks(config.task, config.eval, asking)


def load_tasks(source: TaskSource, evaluation: Eval, needing_answers: Sequence[str] = ()) -> Data:
    """`needing_answers` has the keys of the components that cannot work without them."""
    with blame(source):
        split = source.load()
    data = Data(_distinct(split.train, source), {}, notes=list(split.notes))
    if needing_answers and all(task.answer is None for task in split.train):
        columns = ", ".join(split.train[0].data) or "none"
        raise RlplugError(
            f"{needing_answers[0]} needs answers, and the tasks have none (their columns: {columns:.300}). "
            "Set task.answer_key, or choose another reward."
        )
    for name, own in evaluation.tasks.items():
        if evaluation.inherit and (inherited := inherited_options(own, source)):
            data.notes.append(f"The evaluation set '{name}' takes {', '.join(f'task.{key}' for key in inherited)}.")
            vars(own := copy.copy(own)).update(inherited)
        with blame(own):
            data.evaluation[name] = _distinct(own.load_for_evaluation(), own)
    if not evaluation.tasks and split.held_out:
        data.evaluation[HELD_OUT], data.shuffled = _distinct(split.held_out, source), split.shuffled
    _report_overlap(data, dressed_alike=not evaluation.tasks)
    return data


def inherited_options(own: TaskSource, trained: TaskSource) -> dict[str, Any]:
    """How the training prompts are dressed, where an evaluation set does not say otherwise.

    A set that has a default of its own, such as a data set's system prompt, gives it up only for one that was chosen.
    """
    defaults, trained_defaults = ({f.name: f.default for f in options_of(each)} for each in (own, trained))
    inherited = {}
    for name in (name for name in own.inherits if name in defaults and name in trained_defaults):
        has, wanted = getattr(own, name), getattr(trained, name)
        if has == defaults[name] and has != wanted and (has is None or wanted != trained_defaults[name]):
            inherited[name] = wanted
    return inherited


def _report_overlap(data: Data, dressed_alike: bool) -> None:
    """A named set may have another system prompt or chat format, so only its questions are compared."""
    asked = {_question(task.prompt) for tasks in data.evaluation.values() for task in tasks if task.prompt}
    trained: dict[str, list[Prompt]] = defaultdict(list)
    for task in tracked(data.train if asked else (), "Looking for evaluation prompts in training"):
        if (question := _question(task.prompt)) in asked:
            trained[question].append(task.prompt)
    for name, tasks in data.evaluation.items() if trained else ():
        alike = ((task.prompt, trained.get(_question(task.prompt), [])) for task in tasks)
        if shared := sum(prompt in others if dressed_alike else bool(others) for prompt, others in alike):
            logger.warning("%d prompts of the evaluation set '%s' also occur in training.", shared, name)


def _question(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt.strip()
    return "\n".join([str(message.get("content")) for message in prompt if message.get("role") != "system"]).strip()


def prompt_limit(source: TaskSource, generator: Generator, tokenizer: Tokenizer) -> int | None:
    """The most tokens that one of the source's prompts may have."""
    room = tokenizer.context_length and tokenizer.context_length - generator.max_new_tokens
    return min((limit for limit in (source.max_prompt_tokens, room) if limit is not None), default=None)


def drop_long_prompts(
    data: Data, source: TaskSource, evaluation: Eval, generator: Generator, tokenizer: Tokenizer
) -> None:
    plain = type(generator).prompt_length is Generator.prompt_length

    def length(task: Task) -> int:
        return generator.prompt_length(task, tokenizer, **source.chat_template_kwargs)

    def keep(tasks: Sequence[Task], name: str, origin: TaskSource) -> Sequence[Task]:
        if not tasks or (limit := prompt_limit(origin, generator, tokenizer)) is None:
            return tasks
        with blame(generator):
            kept = fitting(tasks, limit, length, plain)
        if not kept:
            raise RlplugError(
                f"No prompt of {name} fits in {max(limit, 0)} tokens. Raise task.max_prompt_tokens, "
                "lower generator.max_new_tokens, or use a model with a longer context."
            )
        if dropped := len(tasks) - len(kept):
            data.dropped[name] = dropped
            logger.warning("Dropped %d of %d prompts of %s: over %d tokens.", dropped, len(tasks), name, limit)
        return kept

    data.train = keep(data.train, "train", source)
    for name, tasks in data.evaluation.items():
        data.evaluation[name] = keep(tasks, f"eval/{name}", evaluation.tasks.get(name, source))


def limit_evaluation(data: Data, source: TaskSource, evaluation: Eval) -> None:
    """Cuts each set to its limit. The choice follows its source's seed, so runs of all seeds share it."""
    for name, tasks in data.evaluation.items():
        order: Sequence[int] = range(len(tasks))
        if evaluation.subset == "random" and not data.shuffled:
            seed = derive(evaluation.tasks.get(name, source).seed, "eval.limit")
            order = np.random.default_rng(seed).permutation(len(tasks)).tolist()
        data.evaluation[name] = [tasks[index] for index in sorted(order[: evaluation.of(name).limit or None])]


def _distinct(tasks: Sequence[Task], source: TaskSource) -> Sequence[Task]:
    if not tasks:
        raise RlplugError(f"The {title(source)} has no tasks to give. Check its data.")
    if len({task.id for task in tasks}) < len(tasks):
        raise RlplugError(f"The {title(source)} gave two tasks the same id. Make the ids distinct.")
    return tasks
