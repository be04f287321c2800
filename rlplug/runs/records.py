"""The rollout files: a line of JSON for each turn, written from groups and read back into them.

A turn is one completion, and a group holds those of one task (see `interfaces/types.py`).
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.shaping import OVERLONG
from rlplug.interfaces.types import Group, Sampling, Stop, Task, Turn
from rlplug.runs.format import read_config, read_info
from rlplug.runs.stored_images import hashes_in_ids, packed_ids, stored_task, unpacked_ids
from rlplug.runs.task_file import TaskFile

_REPLAYED = ("role", "policy", "graded", "prompt_ids", "ids", "sampler_logprobs")
"""Fields that a turn gets back just as they were recorded."""
_OUTCOME = ("correct", "correct_by_answer", "reward_failed", "at_fault")
"""Fields that either the generator or a reward may set."""


def rollout_file(run_dir: Path, step: int) -> Path:
    return run_dir / "rollouts" / f"step-{step:06d}.jsonl"


def recorded_files(run_dir: Path, evaluation: str | None = None) -> dict[int, Path]:
    """The rollout files by step: of training, or of the named evaluation set."""
    folder = run_dir / "rollouts"
    if evaluation is not None:
        known = evaluation_sets(run_dir)
        if evaluation not in known:
            raise unknown("evaluation set", evaluation, known)
        folder = run_dir / "eval" / evaluation
    return by_step(folder.glob("step-*.jsonl"), suffix=".jsonl")


def by_step(paths: Iterable[Path], suffix: str = "") -> dict[int, Path]:
    """The paths that are named step-NUMBER, in the order of their steps."""
    steps = {}
    for path in paths:
        number = path.name.removeprefix("step-").removesuffix(suffix)
        if number.isdecimal():
            steps[int(number)] = path
    return dict(sorted(steps.items()))


def evaluation_sets(run_dir: Path) -> list[str]:
    return sorted(folder.name for folder in run_dir.glob("eval/*") if folder.is_dir())


def read_records(file: Path, tasks: TaskFile) -> Iterator[dict[str, Any]]:
    """Each line, with its whole task."""
    named = None  # A group's lines name the same task, which is then looked up once.
    task: dict[str, Any] = {}
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                if record["task"] != named:
                    named = record["task"]
                    task = tasks.whole(named)
                if "images" in record:
                    record["prompt_ids"] = unpacked_ids(record["prompt_ids"])
            except (ValueError, LookupError, TypeError) as error:
                raise not_a_turn(file, number, error) from error
            yield record | {"task": task}


def not_a_turn(file: Path, line: int, error: Exception) -> RlplugError:
    return RlplugError(f"{file}, line {line} is not a recorded turn ({error!r}).")


def before_rewards(turn: Turn) -> dict[str, Any]:
    """What the generator has said of a turn, where rewards will write too. Of `info`, it has only the keys."""
    said: dict[str, Any] = {name: getattr(turn, name) for name in _OUTCOME if getattr(turn, name)}
    if turn.correct is not None:
        said["correct"] = turn.correct
    if turn.rewards:
        said["rewards"] = dict(turn.rewards)
    if turn.info:
        said["info"] = list(turn.info)
    return said


def rollout_lines(
    groups: Sequence[Group], step: int, task_file: TaskFile, generated: Mapping[Turn, Any] = {}
) -> Iterator[str]:
    """A line for each turn, after its task has been added to the file. `context` and `arrays` are not recorded.

    In evaluation, `generated` has each turn's `before_rewards`.
    """
    tasks = {id(turn.task): turn.task for group in groups for turn in group.turns}
    added = task_file.add(json.dumps(task_record(task), default=plain) for task in tasks.values())
    keys = dict(zip(tasks, added, strict=True))
    for number, group in enumerate(groups):
        index = {turn: place for place, turn in enumerate(group.turns)}
        for turn in group.turns:
            record: dict[str, Any] = {"step": step, "group": number, "turn": index[turn]}
            parent = index[turn.parent] if turn.parent else None
            record |= _turn_record(turn, parent, keys[id(turn.task)])
            if turn in generated:
                record["before_rewards"] = generated[turn]
            yield json.dumps(record, default=plain) + "\n"


def _turn_record(turn: Turn, parent: int | None, task_key: str) -> dict[str, Any]:
    advantage = turn.advantages
    if advantage is not None and not np.ptp(advantage) > 0:
        advantage = advantage[0]  # It is the same for every token.
    task = {"id": turn.task.id, "key": task_key}
    if turn.task.source:
        task["source"] = turn.task.source
    record: dict[str, Any] = {
        "parent": parent,
        "text": turn.text,
        "reward": turn.reward,
        "rewards": turn.rewards,
        "advantage": advantage,
        "weight": turn.weight,
        "task": task,
        "sampling": _sampling_record(turn.sampling),
    }
    for name in (*_REPLAYED, "stop", "version", "lag", "correct", "reward_failed", "at_fault", "info"):
        record[name] = getattr(turn, name)
    images = hashes_in_ids(turn.prompt_ids)
    if images:
        record["images"] = images
        record["prompt_ids"] = packed_ids(turn.prompt_ids)
    if not turn.sampled:
        record["sampled"] = False
    if turn.episode is not None:
        record["episode"] = turn.episode
    if turn.versions is not None:
        record["versions"] = turn.versions
    if turn.stem_length:
        record["stem_length"] = turn.stem_length
    if turn.processor_states is not None:
        record["processor_states"] = turn.processor_states
    return record


def _sampling_record(sampling: Sampling) -> dict[str, Any]:
    """The options that most runs lack are left out where they are unused."""
    optional = ("processors", "top_logprobs")
    return {name: value for name, value in asdict(sampling).items() if value or name not in optional}


def task_record(task: Task) -> dict[str, Any]:
    """The task's fields for `tasks.jsonl`. Those that most tasks lack are left out where they are empty."""
    optional = ("completions", "source", "tools", "chat_template_kwargs", "question")
    return {name: value for name, value in vars(task).items() if value or name not in optional}


def read_rollouts(run_dir: str | Path, step: int, as_generated: bool = False) -> list[Group]:
    """The groups that a run generated in one step, without their rewards or advantages.

    The turns' `version` is -1, which marks them as from another run. The sampler's log-probs then serve as the old ones
    in the importance ratio. With `as_generated`, turns keep their `info`, and the rewards that the generator itself
    gave, such as an environment's.
    """
    read_info(Path(run_dir))
    added_later = set()
    if as_generated:
        added_later = {*_reward_labels(read_config(Path(run_dir))), OVERLONG}
    file = rollout_file(Path(run_dir), step)
    groups: dict[int, Group] = {}
    for number, record in enumerate(read_records(file, TaskFile(Path(run_dir))), 1):
        try:
            if record["group"] not in groups:
                groups[record["group"]] = Group(stored_task(record["task"]), [])
            group = groups[record["group"]]
            turn = recorded_turn(record, group)
            if as_generated:
                turn.info = record["info"]
                turn.rewards = {name: x for name, x in record["rewards"].items() if name not in added_later}
                turn.reward_failed = record["reward_failed"] and None in turn.rewards.values()
        except (ValueError, LookupError, TypeError) as error:
            raise not_a_turn(file, number, error) from error
        group.turns.append(turn)
    return list(groups.values())


def read_ungraded(file: Path, tasks: TaskFile) -> list[Group]:
    """An evaluation's groups as its generator gave them, before any reward."""
    groups: dict[int, Group] = {}
    recorded_task = None
    for number, record in enumerate(read_records(file, tasks), 1):
        if "before_rewards" not in record:
            raise RlplugError(
                f"{file} does not tell its generator's scores from those of its rewards, so it cannot be graded "
                "again. Evaluate the run's checkpoint with --out, and regrade that."
            )
        try:
            if record["task"] is not recorded_task:
                recorded_task = record["task"]
                task = stored_task(recorded_task)
            group = groups.setdefault(record["group"], Group(task, []))
            said = record["before_rewards"]
            turn = replace(
                recorded_turn(record, group),
                task=task,
                version=record["version"],
                rewards=said.get("rewards", {}),
                info={key: record["info"][key] for key in said.get("info", ()) if key in record["info"]},
                **{name: said[name] for name in _OUTCOME if name in said},
            )
        except (ValueError, LookupError, TypeError) as error:
            raise not_a_turn(file, number, error) from error
        group.turns.append(turn)
    return list(groups.values())


def recorded_turn(record: dict[str, Any], group: Group) -> Turn:
    """The turn of one line, as it was sampled. `group` holds the turns before it."""
    sampled = {name: record[name] for name in (*_REPLAYED, "text")}
    sampled["sampler_logprobs"] = np.array(record["sampler_logprobs"], np.float32)
    if "processor_states" in record:
        sampled["processor_states"] = np.array(record["processor_states"], np.int64)
    return Turn(
        task=group.task,
        sampling=read_sampling(record["sampling"]),
        parent=None if record["parent"] is None else group.turns[record["parent"]],
        stop=Stop(record["stop"]),
        version=-1,  # Marks a turn from another run.
        episode=record.get("episode"),
        sampled=record.get("sampled", True),
        stem_length=record.get("stem_length", 0),
        **sampled,
    )


def _reward_labels(config: dict[str, Any]) -> list[str]:
    """The labels of the run's reward components, with those of its task sources."""
    sections = [config, config["task"]]
    sources = config["task"].get("sources")
    if isinstance(sources, dict):
        sections += sources.values()
    labels = []
    for section in sections:
        if isinstance(section, dict) and isinstance(section.get("reward"), dict):
            labels += section["reward"]
    return labels


def task_lines(tasks: Iterable[Task]) -> Iterator[str]:
    """What a run hashes to notice changed tasks. The fields are named, so that adding one to `Task` changes no hash."""
    encode = json.JSONEncoder(default=plain, check_circular=False).encode  # One encoder for all tasks is quicker.
    for task in tasks:
        values = [task.id, task.prompt, task.answer, task.alternatives, task.data, *task.completions]
        if task.tools or task.chat_template_kwargs:
            values.append({"tools": task.tools, "chat_template_kwargs": task.chat_template_kwargs})
        yield encode(values)


def read_sampling(saved: dict[str, Any]) -> Sampling:
    return replace(Sampling(**saved), stop=tuple(saved["stop"]), processors=tuple(saved.get("processors", ())))


def plain(value: Any) -> Any:
    """What JSON holds in place of a value that it does not know."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
