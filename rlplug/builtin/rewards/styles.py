"""How other frameworks call a reward function, and what they expect back. For `reward=python` and `remote`."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rlplug import RlplugError, Runtime, Task, Turn
from rlplug.builtin.rewards.text import record_correct
from rlplug.builtin.tasks.cells import lookup
from rlplug.builtin.tasks.file import File
from rlplug.builtin.tasks.gold import read_answers
from rlplug.toolkit import Call, content_parts, images_in, name_tasks, with_pil_images

OWN_METRICS = ("mean", "errors", "gated", "nan", "retries", "timeouts", "too_long", "without_metas")
"""What rlplug itself logs under `reward/NAME/`. "without_metas" counts completions that `remote.py` sent again
without their rows' columns."""
GENERATORS_NOTES = (
    "prompt",
    "response",
    "preceded_by",
    "tools",
    "tool_calls",
    "tool_outcomes",
    "unanswered",
    "failure",
)
"""The keys of `Turn.info` from which a judge and the viewer read an episode."""


@dataclass(frozen=True)
class Style:
    """One framework's convention."""

    batched: bool
    """Whether a call scores many completions, or one."""
    build_call: Callable[[Sequence[Turn], Runtime], Call]
    """Builds the function's arguments from the turns."""
    read: Callable[[Any, Sequence[Turn], str, Runtime], list[Any]]
    """Makes a score for each turn from the function's result, the turns and the reward's name."""
    completion_parameters: tuple[str, ...]
    """The parameters by which a function of this style takes the completions. They reveal a wrongly chosen style."""


def _answer_column(task: Task, runtime: Runtime, usual: str) -> str | None:
    """The column with the task's answer: its source's `answer_key`, or else the `usual` one.

    None if the answer is from elsewhere, such as a last turn or `final_answer`, or is respelled as a choice's letter.

    The source may be an evaluation set, or part of a mix. A task does not name its evaluation set, so each set's
    options count only where they agree with the task's answer.
    """

    def gives_the_answer(key: str) -> bool:
        cell = lookup(task.data, key)
        return task.answers() in (read_answers(cell, text_lists=False), read_answers(cell, text_lists=True))

    sources = [runtime.config.task]
    if runtime.evaluating and runtime.config.eval.tasks:
        sources = list(runtime.config.eval.tasks.values())
    origins = [source.origin_of(task) for source in sources]
    files = [origin for origin in origins if isinstance(origin, File)]
    for file in files:
        if file.answer_key and gives_the_answer(file.answer_key):
            return file.answer_key
    if files and task.answer is not None and not gives_the_answer(usual):
        return None
    return usual


def _answer(turn: Turn, runtime: Runtime, usual: str = "answer") -> Any:
    """The raw value of the `usual` column if the answer is from there, and otherwise the task's parsed answer."""
    column = _answer_column(turn.task, runtime, usual)
    value = lookup(turn.task.data, column) if column and column.casefold() == usual else None
    return turn.task.answer if value is None else value


def _object_column(turn: Turn, column: str) -> dict[str, Any]:
    """A column that holds a JSON object, which in a table's cell is text."""
    value = turn.task.data.get(column) or {}
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):  # Reported below.
            value = json.loads(value)
    if not isinstance(value, dict):
        raise RlplugError(f"Task {turn.task.id} has {value!r:.60} as {column}. Give a JSON object.")
    return value


def _trl(turns: Sequence[Turn], runtime: Runtime) -> Call:
    # As in TRL, each completion has its own copy of the row, which a function may change: `nums.remove(n)`.
    rows = [deepcopy(turn.task.data | {"answer": _answer(turn, runtime)}) for turn in turns]
    columns = dict.fromkeys(name for row in rows for name in row)
    arguments: dict[str, Any] = {}
    for name in columns:
        if name not in ("prompt", "completion"):
            arguments[name] = [row.get(name) for row in rows]
    arguments["prompts"] = [_trl_prompt(turn.task) for turn in turns]
    arguments = with_pil_images(arguments)
    arguments["completions"] = [_trl_completion(turn) for turn in turns]
    arguments["completion_ids"] = [turn.ids for turn in turns]
    # Steps count from 1. Training scores within a step, and evaluation after it.
    finished_steps = runtime.step if runtime.evaluating else runtime.step - 1
    arguments["trainer_state"] = SimpleNamespace(global_step=finished_steps, max_steps=runtime.config.trainer.steps)
    if any("environment" in turn.info for turn in turns):
        # The environment objects are in another process, so the function gets copies of their attributes.
        arguments["environments"] = [SimpleNamespace(**turn.info.get("environment", {})) for turn in turns]
    return Call(kwargs=arguments, callbacks=("log_metric", "log_extra"))


def _trl_prompt(task: Task) -> Any:
    """As in TRL, each message of a chat with images has its content in parts."""
    prompt = deepcopy(task.prompt)
    if isinstance(prompt, str) or not images_in(prompt):
        return prompt
    return [message | {"content": content_parts(message["content"])} for message in prompt]


def _trl_completion(turn: Turn) -> str | list[dict[str, str]]:
    """Text after a text prompt, and a list of one message after a chat prompt."""
    if isinstance(turn.task.prompt, str):
        return turn.text
    return [{"role": "assistant", "content": turn.text}]


def _mlx_lm_lora(turns: Sequence[Turn], runtime: Runtime) -> Call:
    prompts = [turn.task.prompt for turn in turns]
    arguments = {
        "prompts": [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts],
        "completions": [turn.text for turn in turns],
        "answer": [_answer(turn, runtime) for turn in turns],
        "types": [turn.task.data.get("type") for turn in turns],
    }
    return Call(kwargs=arguments)


def _verl_sample(turn: Turn, runtime: Runtime) -> dict[str, Any]:
    data = turn.task.data
    _object_column(turn, "reward_model")  # It refuses a cell that `_answer` would take for a missing one.
    added = {"num_turns": 2 * len(turn.path()), "rollout_reward_scores": {}}  # verl counts the user's turns too.
    return {
        "data_source": data.get("data_source"),
        "solution_str": turn.text,
        "ground_truth": _answer(turn, runtime, "reward_model.ground_truth"),
        "extra_info": _object_column(turn, "extra_info") | added,
    }


def _verl(turns: Sequence[Turn], runtime: Runtime) -> Call:
    return Call(kwargs=with_pil_images(_verl_sample(turns[0], runtime)))


def _verl_batch(turns: Sequence[Turn], runtime: Runtime) -> Call:
    samples = with_pil_images([_verl_sample(turn, runtime) for turn in turns])
    return Call(kwargs={f"{name}s": [sample[name] for sample in samples] for name in samples[0]})


def openrlhf_call(turns: Sequence[Turn], runtime: Runtime) -> Call:
    """Queries, prompts and labels. The texts are as the model saw them, special tokens included."""
    queries = [runtime.decode(turn.prompt_ids + turn.ids, special=True) for turn in turns]
    prompts = [runtime.decode(turn.prompt_ids, special=True) for turn in turns]
    return Call((queries, prompts, [_label(turn.task, runtime) for turn in turns]))


def _label(task: Task, runtime: Runtime) -> Any:
    """OpenRLHF's gold answer: the raw value under `answer_key`, by default "label", or else the task's answer."""
    column = _answer_column(task, runtime, usual="label")
    value = lookup(task.data, column) if column else None
    if value is None:
        return task.answer or ""
    return value


def _read_list(value: Any, turns: Sequence[Turn], reward_name: str, runtime: Runtime) -> list[Any]:
    if not isinstance(value, list) or len(value) != len(turns):
        got = f"{len(value)} scores" if isinstance(value, list) else f"{value!r:.80}"
        raise RlplugError(
            f"The reward '{reward_name}' returned {got} for {len(turns)} completions ({name_tasks(turns)}). "
            "Return a list with one score for each."
        )
    return value


def _read_verl(value: Any, turns: Sequence[Turn], reward_name: str, runtime: Runtime) -> list[Any]:
    """Reads the result for one turn: a score, or a dictionary with "score" and extras such as "acc"."""
    if not isinstance(value, dict) or "score" not in value:
        return [value]
    extras = {name: item for name, item in value.items() if name != "score"}
    for name, item in extras.items():
        add_note(turns[0], reward_name, name, item)
    accuracy = extras.get("acc")
    if isinstance(accuracy, int | float) and not math.isnan(accuracy):
        record_correct(turns[0], accuracy >= 1 - 1e-6)
    _log_numbers(extras, reward_name, runtime)
    return [value["score"]]


def _read_verl_batch(value: Any, turns: Sequence[Turn], reward_name: str, runtime: Runtime) -> list[Any]:
    scores = []
    for item, turn in zip(_read_list(value, turns, reward_name, runtime), turns, strict=True):
        scores.extend(_read_verl(item, [turn], reward_name, runtime))
    return scores


def read_openrlhf(value: Any, turns: Sequence[Turn], reward_name: str, runtime: Runtime) -> list[Any]:
    """The rewards in `{"rewards": ..., "scores": ..., "extra_logs": ...}`. The other two are recorded."""

    def one_for_each_turn(item: Any) -> list[Any]:
        if isinstance(item, int | float):
            item = [item]
        return _read_list(item, turns, reward_name, runtime)

    reply = value if isinstance(value, dict) and "rewards" in value else {"rewards": value}
    rewards = one_for_each_turn(reply["rewards"])
    if reply.get("scores") is not None:
        for turn, score in zip(turns, one_for_each_turn(reply["scores"]), strict=True):
            turn.info[f"{reward_name}/score"] = as_json(score)
    logs = reply.get("extra_logs") or []
    for extras in _as_list(logs):  # A server may send one for each completion.
        if not isinstance(extras, dict | None):
            raise RlplugError(f"The reward '{reward_name}' gave {logs!r:.60} as extra_logs. Give numbers by name.")
        _log_numbers(extras or {}, reward_name, runtime)
    return rewards


def metric_name(reward_name: str, name: object) -> str:
    """The name under which a function's metric is logged, which never collides with one of rlplug's own."""
    return f"reward/{reward_name}/extra/{name}" if name in OWN_METRICS else f"reward/{reward_name}/{name}"


def add_note(turn: Turn, reward_name: str, name: object, value: Any) -> None:
    """Records a function's extra value in `Turn.info`, where it must not pass for a part of the conversation."""
    key = f"{reward_name}/{name}" if name in GENERATORS_NOTES else str(name)
    turn.info[key] = as_json(value)


def as_json(value: Any) -> Any:
    """A value from the function, in a form that JSON can hold. NaN and infinities become null."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def _log_numbers(extras: dict[str, Any], reward_name: str, runtime: Runtime) -> None:
    for name, item in extras.items():
        for number in _as_list(item):
            if isinstance(number, int | float) and math.isfinite(number):
                runtime.log(metric_name(reward_name, name), number)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


STYLES = {
    "trl": Style(
        batched=True, build_call=_trl, read=_read_list, completion_parameters=("completions", "completion_ids")
    ),
    "verl": Style(batched=False, build_call=_verl, read=_read_verl, completion_parameters=("solution_str",)),
    "verl_batch": Style(
        batched=True, build_call=_verl_batch, read=_read_verl_batch, completion_parameters=("solution_strs",)
    ),
    "openrlhf": Style(batched=False, build_call=openrlhf_call, read=read_openrlhf, completion_parameters=("queries",)),
    "mlx_lm_lora": Style(
        batched=True, build_call=_mlx_lm_lora, read=_read_list, completion_parameters=("completions",)
    ),
}
