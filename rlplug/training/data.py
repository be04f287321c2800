"""Loads a run's training tasks and evaluation sets.

`api/assembly.py` calls `load_data`, and then `prepare_data` once it has a tokenizer.

A source is a `TaskSource`, which is one data set. A mixture is a source made of others, and each of its tasks names its
part in `Task.source`.
"""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from rlplug.interfaces.component import Component, blame, components, options_of, title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.methods import Generator, Split, TaskSource
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import HELD_OUT, Config, Eval
from rlplug.interfaces.types import Task
from rlplug.runs.folder import RunFolder
from rlplug.runs.migrations import earlier_splitter
from rlplug.toolkit.questions import partition_by_question
from rlplug.toolkit.row_source import RowSource, splitting_by
from rlplug.training.ancestors import unseen_sets
from rlplug.training.prompt_lengths import fitting
from rlplug.training.reward_checks import check_rewards
from rlplug.training.run_history import History, hash_tasks
from rlplug.training.task_images import require_vision, with_image_tags

logger = logging.getLogger(__name__)
EvaluatedTasks: TypeAlias = Literal["own", "held_out", "all"]
"""What is evaluated on, unless `eval.tasks` names sets.

"held_out" is what `task` holds out. "own" is the same for a new run, and for an earlier one the tasks that it was
evaluated on. "all" keeps nothing for training: `task` is then read like one of `eval.tasks`.
"""
HOW_TO_EVALUATE = "Name what to evaluate on with eval.tasks, or raise task.eval_fraction for a small file."


@dataclass
class Data:
    """A run's training tasks, and its evaluation sets by name."""

    train: Sequence[Task]
    evaluation: dict[str, Sequence[Task]]
    dropped: dict[str, int] = field(default_factory=dict)
    """How many prompts of each set were too long."""
    notes: list[str] = field(default_factory=list)
    """Lines that say how the data was read. The run shows them when it starts."""
    shuffled: bool = False
    """Whether the evaluation sets are already in random order, so that a limit takes their first tasks."""
    in_evaluation: int = 0
    """How many tasks have left training, because an evaluation set has their question."""

    def summary(self) -> dict[str, Any]:
        """The size and hash of each set. A run stores this, to notice on resuming that its data has changed."""
        sets = {"train": self.train}
        for name, tasks in self.evaluation.items():
            sets[f"eval/{name}"] = tasks
        return {
            "tasks": {name: len(tasks) for name, tasks in sets.items()},
            "dropped_too_long": self.dropped,
            "dropped_in_evaluation": self.in_evaluation,
            "hashes": {name: hash_tasks(tasks) for name, tasks in sets.items()},
        }


def what_changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describes each set that differs between two results of `Data.summary`."""
    changes = []
    for name in was["hashes"] | now["hashes"]:
        if was["hashes"].get(name) != now["hashes"].get(name):
            before = was["tasks"].get(name, 0)
            after = now["tasks"].get(name, 0)
            size = "as many but not the same" if after == before else after
            changes.append(f"{name} had {before} tasks, and has {size}")
    return changes


def load_data(
    config: Config, evaluates: EvaluatedTasks = "own", training: bool = True, earlier: RunFolder | None = None
) -> Data:
    """Loads the tasks, and checks that they have the gold answers that the components need."""
    splitter = earlier_splitter(earlier.info()) if earlier else None
    with splitting_by(splitter, config.task):
        data = load_tasks(config.task, config.eval, whole=evaluates == "all")
    _check_answers(config, data)
    data.notes += check_rewards(config, data.train if training else (), data.evaluation)
    return data


def reward_labels(config: Config, tasks: Sequence[Task]) -> list[str]:
    """The labels of the rewards that score any of the training tasks."""
    example_by_source = {task.source: task for task in tasks}
    labels: list[str] = []
    for task in example_by_source.values():
        labels += [label for label in config.rewards_of(task) if label not in labels]
    return labels


def _check_answers(config: Config, data: Data) -> None:
    """Refuses a component that needs gold answers if none of its tasks has one.

    If the run can train without its rewards, as in distillation, such a reward is removed from the config instead.
    """
    example_by_source: dict[str | None, Task] = {}  # A task with an answer, if the source has any.
    own_tasks = list(data.train)
    if not own_tasks and not config.eval.tasks:
        own_tasks = [task for tasks in data.evaluation.values() for task in tasks]
    for task in own_tasks:
        if task.answer is not None or task.source not in example_by_source:
            example_by_source[task.source] = task

    for key, part in config.parts().items():
        if key.startswith("eval.") or not part.needs().answers:
            continue
        examples = list(example_by_source.values())
        if part.kind == "reward" and key.startswith(("reward.", "task.")):
            examples = [task for task in examples if _is_among(part, config.rewards_of(task))]
        if not examples or any(task.answer is not None for task in examples):
            continue

        rewards_are_optional = config.generator.gives_rewards or not config.advantage.uses_rewards
        is_top_level_reward = key.rpartition(".")[0] == "reward"
        if rewards_are_optional and is_top_level_reward:
            data.notes.append(f"The tasks have no answers, so {key} is not measured.")
            config.reward = {label: reward for label, reward in config.reward.items() if reward is not part}
            continue
        source_key = config.task.origin_of(examples[0]).config_key or "task"
        columns = ", ".join(examples[0].data) or "none"
        raise RlplugError(
            f"{key} needs answers, and the tasks have none (their columns: {columns:.300}). "
            f"Set {source_key}.answer_key, or choose another reward."
        )


def _is_among(reward: Component, rewards: Mapping[str, Component]) -> bool:
    """Whether `reward` is one of `rewards`, or nested in one, as in `Reward.verifiers`."""
    return any(part is reward for part in components(rewards).values())


def load_tasks(source: TaskSource, evaluation: Eval, whole: bool = False) -> Data:
    """The evaluation sets are those of `eval.tasks`, or else the training source's held-out tasks."""
    with blame(source):
        split = _whole_split(source, evaluation) if whole else source.load()
    data = Data([] if whole else _checked(split.train, source), {}, notes=list(split.notes))
    if evaluation.tasks:
        for name, eval_source in evaluation.tasks.items():
            inherited = _inherited_options(eval_source, source) if evaluation.inherit else {}
            if inherited:
                keys = ", ".join(f"task.{option}" for option in inherited)
                data.notes.append(f"The evaluation set '{name}' takes {keys}.")
                eval_source = copy.copy(eval_source)  # The config must stay as the user gave it.
                for option, value in inherited.items():
                    setattr(eval_source, option, value)
            with blame(eval_source):
                data.evaluation[name] = _checked(eval_source.load_for_evaluation(), eval_source)
    elif split.by_source:
        held_out_by_source = defaultdict(list)
        for task in split.held_out:
            held_out_by_source[task.source or HELD_OUT].append(task)
        for name, tasks in held_out_by_source.items():
            data.evaluation[name] = _checked(tasks, source)
    elif split.held_out:
        data.evaluation[HELD_OUT] = _checked(split.held_out, source)
        data.shuffled = split.shuffled
    return data


def _whole_split(source: TaskSource, evaluation: Eval) -> Split:
    if evaluation.tasks:
        return Split([])
    if isinstance(source, RowSource) or source.held_out_sets():
        return Split([], source.load_for_evaluation(), by_source=bool(source.held_out_sets()))
    return replace(source.load(), train=[])  # Generated tasks, of which the held-out ones are those to evaluate on.


def _checked(tasks: Sequence[Task], source: TaskSource) -> Sequence[Task]:
    """Returns `tasks` with their images as tags, after refusing an empty set or repeated ids."""
    if not tasks:
        raise RlplugError(f"The {title(source)} has no tasks to give. Check its data.")
    if len({task.id for task in tasks}) < len(tasks):
        raise RlplugError(f"The {title(source)} gave two tasks the same id. Make the ids distinct.")
    return with_image_tags(tasks)


def _inherited_options(eval_source: TaskSource, train_source: TaskSource) -> dict[str, Any]:
    """The options, such as the system prompt, that an evaluation set copies from the training source.

    It keeps any that the user has set on it. It also keeps a default of its own, such as a benchmark's system prompt,
    unless the user has set that option on the training source.
    """
    eval_defaults = {option.name: option.default for option in options_of(eval_source)}
    train_defaults = {option.name: option.default for option in options_of(train_source)}
    inherited = {}
    for name in eval_source.inherits:
        if name not in eval_defaults or name not in train_defaults:
            continue
        eval_value = getattr(eval_source, name)
        train_value = getattr(train_source, name)
        is_set_for_eval = eval_value != eval_defaults[name]
        is_set_for_training = train_value != train_defaults[name]
        if is_set_for_eval or eval_value == train_value:
            continue
        if eval_value is None or is_set_for_training:
            inherited[name] = train_value
    return inherited


def prepare_data(
    data: Data,
    config: Config,
    tokenizer: Tokenizer | None,
    training: bool = True,
    earlier: RunFolder | None = None,
    evaluates: EvaluatedTasks = "own",
) -> Data:
    """Applies the limits on length and number, and keeps each question on one side.

    `earlier` is the run that is resumed or evaluated. Without `training`, no training task is returned.
    """
    if tokenizer is not None:
        require_vision(data.train if training else (), "the training set", tokenizer)
        for name, tasks in data.evaluation.items():
            require_vision(tasks, f"the evaluation set '{name}'", tokenizer)
        loaded = data
        data = _without_long_rows(loaded, config, tokenizer, training)
        if data.dropped and earlier is not None and not training and evaluates == "own":
            # A longer completion must not cost the run some of the tasks that it was scored on.
            for name, tasks in _evaluated_by(History(earlier), loaded).evaluation.items():
                _refuse_long_prompts(name, tasks, config, {}, "generator.max_new_tokens", tokenizer)

    def is_as_before(candidate: Data) -> bool:
        return earlier is not None and not what_changed(earlier.info()["data"], candidate.summary())

    def unseen(candidate: Data) -> Data:
        sets, notes = unseen_sets(candidate.evaluation, config, bool(config.trainer.eval_every) or not training)
        return _limited(replace(candidate, evaluation=sets, notes=[*candidate.notes, *notes]), config)

    separated = _without_evaluation_questions(data)
    prepared = _limited(separated, config)
    scores_a_model_on_all = earlier is None and evaluates == "all"
    # Reading long runs' records takes a while, and is needless if this one has just the tasks that it had.
    if not scores_a_model_on_all and not is_as_before(prepared):
        prepared = unseen(separated)
        if earlier is not None and not is_as_before(prepared):
            sided = _with_sides_of(History(earlier), data, config, training, own_tasks=evaluates == "own")
            prepared = unseen(_without_evaluation_questions(sided))

    if training and config.trainer.steps:
        _refuse_emptied_sources(data, prepared, config.task)
    if tokenizer is not None and (config.trainer.eval_every or not training):
        # Evaluation's own length drops no row, since scores at two lengths would then be of different tasks.
        for name, tasks in prepared.evaluation.items():
            key = config.eval.key_of(name, "max_new_tokens")
            _refuse_long_prompts(name, tasks, config, config.eval.sampling_of(name), key, tokenizer)
    if config.trainer.eval_every or not training:
        _check_benchmarks(prepared, config, tokenizer)
    return prepared if training else replace(prepared, train=())


def _check_benchmarks(data: Data, config: Config, tokenizer: Tokenizer | None) -> None:
    for name, tasks in data.evaluation.items():
        benchmark = config.eval.benchmark(name)
        if benchmark:
            with blame(benchmark):
                benchmark.check_prompts(tasks, tokenizer, config)


def _evaluated_by(history: History, data: Data) -> Data:
    """Those of the evaluation tasks that were in the run's last evaluation."""
    names = [name for name in history.evaluation_sets() if name in data.evaluation]
    return Data([], {name: history.own_set(name, data.evaluation[name], held_out=[]) for name in names})


def _without_evaluation_questions(data: Data) -> Data:
    """Removes the training tasks that ask a question of an evaluation set, even of one that a limit leaves out."""
    evaluated = [task for tasks in data.evaluation.values() for task in tasks]
    if not evaluated:
        return data
    leaving, train = partition_by_question(data.train, evaluated)
    if not leaving:
        return data
    note = f"{len(leaving):,} of {len(data.train):,} tasks leave training, since an evaluation set has their question."
    return replace(data, train=train, in_evaluation=len(leaving), notes=[*data.notes, note])


def _refuse_emptied_sources(before: Data, after: Data, source: TaskSource) -> None:
    def keys_of(tasks: Sequence[Task]) -> set[str]:
        example_by_source = {task.source: task for task in tasks}
        return {source.origin_of(task).config_key or "task" for task in example_by_source.values()}

    for key in sorted(keys_of(before.train) - keys_of(after.train)):
        raise RlplugError(
            f"Every question of {key} is also in an evaluation set, so none is left to train on. "
            "Evaluate on other rows, or name none, so that some are held out."
        )


def _with_sides_of(history: History, data: Data, config: Config, training: bool, own_tasks: bool) -> Data:
    """Keeps an earlier run from being evaluated on what it has trained on, and from training on what evaluated it."""
    held_out = [] if config.eval.tasks else [task for tasks in data.evaluation.values() for task in tasks]
    rows = [*data.train, *held_out]
    trained = history.trained(rows)
    evaluation = dict(data.evaluation)
    shuffled = data.shuffled
    if own_tasks and not config.eval.tasks:
        for name in history.evaluation_sets():
            own = history.own_set(name, rows, evaluation.get(name, []))
            if own:
                evaluation[name] = own
                shuffled = True

    notes = list(data.notes)
    for name, tasks in list(evaluation.items()):
        seen, evaluation[name] = partition_by_question(tasks, trained)
        if seen:
            notes.append(f"The run has trained on {len(seen):,} of the {len(tasks):,} tasks of '{name}': left out.")
        if evaluation[name]:
            continue
        if not training:
            raise RlplugError(
                f"{history.run.path} has trained on every task of '{name}'. Name other tasks with eval.tasks, "
                f"or use model.name={history.run.path} in place of the run to score it on these."
            )
        del evaluation[name]

    train = data.train
    if training:
        train = history.training_tasks(data.train, held_out, trained)
    return replace(data, train=train, evaluation=evaluation, notes=notes, shuffled=shuffled)


def prompt_limit(source: TaskSource, generator: Generator, tokenizer: Tokenizer) -> int | None:
    """The most tokens that one of the source's prompts may have. None if nothing limits them."""
    if tokenizer.context_length is None:
        return source.max_prompt_tokens
    return _tighter(source.max_prompt_tokens, tokenizer.context_length - generator.reserved_tokens)


def _tighter(first: int | None, second: int | None) -> int | None:
    return min((limit for limit in (first, second) if limit is not None), default=None)


def _without_long_rows(data: Data, config: Config, tokenizer: Tokenizer, training: bool) -> Data:
    """Drops and counts the rows that are too long to train on, on both sides of a split.

    A data set that is only evaluated on keeps its rows, since its score is of them all, unless it has its own limit.
    """
    generator = config.generator
    length = _length_function(config, generator, tokenizer)
    dropped = {}

    def kept(
        tasks: Sequence[Task], name: str, limit_of: Callable[[Task], int | None], may_be_empty: bool = False
    ) -> list[Task]:
        result = []
        for limit, part in _by_limit(tasks, limit_of).items():
            if limit is None:
                result += part
            else:
                result += _within_limit(part, name, limit, length, generator, tokenizer, may_be_empty)
        if len(result) < len(tasks):
            dropped[name] = len(tasks) - len(result)
        return result

    def training_limit(task: Task) -> int | None:
        return _tighter(prompt_limit(config.task, generator, tokenizer), config.task.origin_of(task).max_prompt_tokens)

    def held_out_limit(task: Task) -> int | None:
        origin = config.task.origin_of(task)
        has_evaluation_rows = isinstance(origin, RowSource) and origin.row_origins()[1] is not None
        return None if has_evaluation_rows else training_limit(task)

    train = kept(data.train, "train", training_limit) if training else data.train
    evaluation: dict[str, Sequence[Task]] = {}
    for name, tasks in data.evaluation.items():
        if name in config.eval.tasks or not data.train:
            own_limit = partial(_own_limit, config.eval.tasks.get(name, config.task))
            evaluation[name] = kept(tasks, f"eval/{name}", own_limit)
        else:
            # A small file may hold out a single row, whose length is no reason to refuse the others.
            held_out = kept(tasks, f"eval/{name}", held_out_limit, may_be_empty=True)
            if held_out:
                evaluation[name] = held_out
    return replace(data, train=train, evaluation=evaluation, dropped=dropped)


def _own_limit(source: TaskSource, task: Task) -> int | None:
    return _tighter(source.max_prompt_tokens, source.origin_of(task).max_prompt_tokens)


def _length_function(config: Config, generator: Generator, tokenizer: Tokenizer) -> Callable[[Task], int]:
    def length(task: Task) -> int:
        options = task.template_options(config.task.chat_template_kwargs)
        return generator.prompt_length(task, tokenizer, **options)

    return length


def _refuse_long_prompts(
    name: str, tasks: Sequence[Task], config: Config, sampling: Mapping[str, Any], length_key: str, tokenizer: Tokenizer
) -> None:
    """`sampling` replaces options of the generator. `length_key` is the config key that then decides the length."""
    if tokenizer.context_length is None or not tasks or config.eval.benchmark(name):  # That checks its own prompts.
        return
    with blame(config.generator):
        # A generator may start a worker to measure a prompt, and only the original is closed. So that starts it.
        _length_function(config, config.generator, tokenizer)(tasks[0])
    generator = config.generator.with_sampling(sampling)
    room = tokenizer.context_length - generator.reserved_tokens
    length = _length_function(config, generator, tokenizer)
    fitting_ids = {task.id for task in _fitting(tasks, room, length, generator, tokenizer)}
    too_long = [task for task in tasks if task.id not in fitting_ids]
    if too_long:
        longest = max(too_long, key=length)
        raise RlplugError(
            f"{len(too_long)} of the {len(tasks)} prompts of the evaluation set '{name}' do not fit in the model's "
            f"context of {tokenizer.context_length}: {longest.id} has {length(longest)} tokens, and there is room for "
            f"{max(room, 0)}. Lower {length_key}, or remove those rows. A set in eval.tasks leaves them out if it has "
            "its own max_prompt_tokens."
        )


def _by_limit(tasks: Sequence[Task], limit_of: Callable[[Task], int | None]) -> dict[int | None, list[Task]]:
    """Groups the tasks by their limit on prompt tokens, which is the same for all the tasks of one source."""
    limit_by_source: dict[str | None, int | None] = {}
    by_limit = defaultdict(list)
    for task in tasks:
        if task.source not in limit_by_source:
            limit_by_source[task.source] = limit_of(task)
        by_limit[limit_by_source[task.source]].append(task)
    return by_limit


def _fitting(
    tasks: Sequence[Task], limit: int, length: Callable[[Task], int], generator: Generator, tokenizer: Tokenizer
) -> list[Task]:
    # A generator that overrides `prompt_length` may count more, such as an SFT completion.
    counts_only_the_prompt = type(generator).prompt_length is Generator.prompt_length
    with blame(generator):
        return fitting(tasks, limit, length, counts_only_the_prompt, tokenizer)


def _within_limit(
    tasks: Sequence[Task],
    name: str,
    limit: int,
    length: Callable[[Task], int],
    generator: Generator,
    tokenizer: Tokenizer,
    may_be_empty: bool,
) -> list[Task]:
    """The tasks whose `length` is at most `limit`. It warns of the others."""
    kept = _fitting(tasks, limit, length, generator, tokenizer)
    if not kept and not may_be_empty:
        raise RlplugError(
            f"No prompt of {name} fits in {max(limit, 0)} tokens: {tasks[0].id} has {length(tasks[0])}. "
            "Raise task.max_prompt_tokens, lower generator.max_new_tokens, or use a model with a longer context."
        )
    if len(kept) < len(tasks):
        kept_ids = {task.id for task in kept}
        dropped = [task.id for task in tasks if task.id not in kept_ids]
        shown = ", ".join(dropped[:5])
        if len(dropped) > 5:
            shown += ", …"
        logger.warning(
            "Dropped %d of %d prompts of %s: over %d tokens (%s).", len(dropped), len(tasks), name, limit, shown
        )
    return kept


def _limited(data: Data, config: Config) -> Data:
    """Cuts each evaluation set to `eval.limit`. The choice follows the set's own seed, so all runs get the same."""
    settings = config.eval
    evaluation: dict[str, Sequence[Task]] = {}
    for name, tasks in data.evaluation.items():
        order = list(range(len(tasks)))
        if settings.subset == "random" and not data.shuffled:
            seed = derive(settings.tasks.get(name, config.task).seed, "eval.limit")
            order = np.random.default_rng(seed).permutation(len(tasks)).tolist()
        limit = settings.of(name).limit or len(tasks)
        evaluation[name] = [tasks[index] for index in sorted(order[:limit])]
    return replace(data, evaluation=evaluation)
