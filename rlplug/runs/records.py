"""Turns and tasks as lines of JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.shaping import OVERLONG
from rlplug.interfaces.types import Group, Sampling, Stop, Task, Turn
from rlplug.runs.format import read_config, read_info
from rlplug.runs.task_file import TaskFile


def rollout_file(run_dir: Path, step: int) -> Path:
    return run_dir / "rollouts" / f"step-{step:06d}.jsonl"


def recorded_files(run_dir: Path, evaluation: str | None = None) -> dict[int, Path]:
    """By step, of training or of an evaluation set."""
    folder = run_dir / "rollouts" if evaluation is None else run_dir / "eval" / evaluation
    if evaluation is not None and evaluation not in (known := evaluation_sets(run_dir)):
        raise unknown("evaluation set", evaluation, known)
    numbered = ((file.stem.removeprefix("step-"), file) for file in folder.glob("step-*.jsonl"))
    return dict(sorted((int(number), file) for number, file in numbered if number.isdecimal()))


def evaluation_sets(run_dir: Path) -> list[str]:
    return sorted(folder.name for folder in run_dir.glob("eval/*") if folder.is_dir())


def read_records(file: Path, tasks: TaskFile) -> Iterator[dict[str, Any]]:
    """Each line, with its whole task."""
    named, task = None, {}
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if (record := json.loads(line))["task"] != named:
                    named, task = record["task"], tasks.whole(record["task"])
            except (ValueError, LookupError, TypeError) as error:
                raise not_a_turn(file, number, error) from error
            yield record | {"task": task}


def not_a_turn(file: Path, line: int, error: Exception) -> RlplugError:
    return RlplugError(f"{file}, line {line} is not a recorded turn ({error!r}).")


def rollout_lines(groups: Sequence[Group], step: int, task_file: TaskFile) -> Iterator[str]:
    """A line for each turn, after its task has been added to the file. A turn's `context` is not recorded."""
    tasks = {id(turn.task): turn.task for group in groups for turn in group.turns}
    added = task_file.add(json.dumps(task_record(task), default=plain) for task in tasks.values())
    keys = dict(zip(tasks, added, strict=True))
    for number, group in enumerate(groups):
        index = {turn: place for place, turn in enumerate(group.turns)}
        for turn in group.turns:
            advantages = turn.advantages
            varies = advantages is not None and np.ptp(advantages) > 0
            record = {
                "step": step,
                "group": number,
                "turn": index[turn],
                "parent": index[turn.parent] if turn.parent else None,
                "text": turn.text,
                "reward": turn.reward,
                "rewards": turn.rewards,
                "advantage": advantages if advantages is None or varies else advantages[0],
                "weight": turn.weight,
                "task": {"id": turn.task.id, "key": keys[id(turn.task)]}
                | ({"source": turn.task.source} if turn.task.source else {}),
                "sampling": asdict(turn.sampling),
                **{
                    name: getattr(turn, name)
                    for name in (*_REPLAYED, "stop", "version", "lag", "correct", "reward_failed", "info")
                },
            }
            record |= {} if turn.sampled else {"sampled": False}
            record |= {} if turn.episode is None else {"episode": turn.episode}
            yield json.dumps(record, default=plain) + "\n"


def task_record(task: Task) -> dict[str, Any]:
    """Without the fields that most tasks leave empty."""
    return {name: value for name, value in vars(task).items() if value or name not in ("completions", "source")}


_REPLAYED = ("role", "policy", "graded", "prompt_ids", "ids", "sampler_logprobs")


def read_rollouts(run_dir: str | Path, step: int, as_generated: bool = False) -> list[Group]:
    """The groups that a run generated in one step, without their rewards or advantages.

    Their version is -1, so the sampler's log-probs count as "old". With `as_generated`, turns keep their `info`, and
    the rewards that the generator itself gave, such as an environment's.
    """
    read_info(Path(run_dir))
    added_later = {*_reward_labels(read_config(Path(run_dir))), OVERLONG} if as_generated else set()
    file = rollout_file(Path(run_dir), step)
    groups: dict[int, Group] = {}
    for number, record in enumerate(read_records(file, TaskFile(Path(run_dir))), 1):
        try:
            group = groups.setdefault(record["group"], Group(Task(**record["task"]), []))
            turn = recorded_turn(record, group)
            if as_generated:
                turn.info = record["info"]
                turn.rewards = {name: x for name, x in record["rewards"].items() if name not in added_later}
                turn.reward_failed = record["reward_failed"] and None in turn.rewards.values()
        except (ValueError, LookupError, TypeError) as error:
            raise not_a_turn(file, number, error) from error
        group.turns.append(turn)
    return list(groups.values())


def recorded_turn(record: dict[str, Any], group: Group) -> Turn:
    """As it was sampled. `group` holds the turns before it."""
    sampled = {name: record[name] for name in (*_REPLAYED, "text")}
    sampled["sampler_logprobs"] = np.array(record["sampler_logprobs"], np.float32)
    return Turn(
        task=group.task,
        sampling=read_sampling(record["sampling"]),
        parent=None if record["parent"] is None else group.turns[record["parent"]],
        stop=Stop(record["stop"]),
        version=-1,
        episode=record.get("episode"),
        sampled=record.get("sampled", True),
        **sampled,
    )


def _reward_labels(config: dict[str, Any]) -> list[str]:
    """The run's, and its task sources' own."""
    sources = config["task"].get("sources")
    sections = [config, config["task"], *(sources.values() if isinstance(sources, dict) else ())]
    return [
        label for x in sections if isinstance(x, dict) and isinstance(x.get("reward"), dict) for label in x["reward"]
    ]


def task_lines(tasks: Iterable[Task]) -> Iterator[str]:
    """Stored runs hold a hash of these, so the fields are named: a further one must not change it."""
    encode = json.JSONEncoder(default=plain, check_circular=False).encode  # json.dumps would make one for each.
    return (encode([x.id, x.prompt, x.answer, x.alternatives, x.data, *x.completions]) for x in tasks)


def read_sampling(saved: dict[str, Any]) -> Sampling:
    return replace(Sampling(**saved), stop=tuple(saved["stop"]))


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
