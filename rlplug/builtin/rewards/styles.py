"""How other frameworks call a reward function, and what they expect back."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rlplug import RlplugError, Runtime, Turn
from rlplug.builtin.rewards.text import record_correct
from rlplug.toolkit import Call, name_tasks

OWN_METRICS = ("mean", "errors", "gated", "nan", "retries", "timeouts", "too_long", "without_metas")
"""What rlplug itself logs under `reward/NAME/`."""


@dataclass(frozen=True)
class Style:
    batched: bool
    call: Callable[[Sequence[Turn], Runtime], Call]
    read: Callable[[Any, Sequence[Turn], str, Runtime], list[Any]]
    """From a call's value, its turns and the reward's label, to a score for each turn."""
    inputs: tuple[str, ...]
    """The parameters by which a function of this style takes the completions."""


def _answer(turn: Turn) -> Any:
    """The column of that name as the file has it, or else the task's."""
    return next((value for name, value in turn.task.data.items() if name.lower() == "answer"), turn.task.answer)


def _nested(turn: Turn, column: str) -> dict[str, Any]:
    value = turn.task.data.get(column) or {}
    with suppress(json.JSONDecodeError):
        value = json.loads(value) if isinstance(value, str) else value  # As in a table's cell.
    if not isinstance(value, dict):
        raise RlplugError(f"Task {turn.task.id} has {value!r:.60} as {column}. Give a JSON object.")
    return value


def _trl(turns: Sequence[Turn], runtime: Runtime) -> Call:
    # As in TRL, each completion has a row of its own, which a function may use up: `nums.remove(n)`.
    rows = [deepcopy({"answer": _answer(turn)} | turn.task.data) for turn in turns]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
    finished_steps = runtime.step - (not runtime.evaluating)
    arguments = {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [deepcopy(turn.task.prompt) for turn in turns],
        "completions": [
            turn.text if isinstance(turn.task.prompt, str) else [{"role": "assistant", "content": turn.text}]
            for turn in turns
        ],
        "completion_ids": [turn.ids for turn in turns],
        "trainer_state": SimpleNamespace(global_step=finished_steps, max_steps=runtime.config.trainer.steps),
    }
    if any("environment" in turn.info for turn in turns):  # The instances are in another process.
        arguments["environments"] = [SimpleNamespace(**turn.info.get("environment", {})) for turn in turns]
    return Call(kwargs=arguments, callbacks=("log_metric", "log_extra"))


def _mlx_lm_lora(turns: Sequence[Turn], runtime: Runtime) -> Call:
    prompts = [turn.task.prompt for turn in turns]
    arguments = {
        "prompts": [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts],
        "completions": [turn.text for turn in turns],
        "answer": [_answer(turn) for turn in turns],
        "types": [turn.task.data.get("type") for turn in turns],
    }
    return Call(kwargs=arguments)


def _verl_sample(turn: Turn) -> dict[str, Any]:
    data = turn.task.data
    added = {"num_turns": 2 * len(turn.path()), "rollout_reward_scores": {}}  # verl counts the user's turns too.
    return {
        "data_source": data.get("data_source"),
        "solution_str": turn.text,
        "ground_truth": _nested(turn, "reward_model").get("ground_truth", turn.task.answer),
        "extra_info": _nested(turn, "extra_info") | added,
    }


def _verl(turns: Sequence[Turn], runtime: Runtime) -> Call:
    return Call(kwargs=_verl_sample(turns[0]))


def _verl_batch(turns: Sequence[Turn], runtime: Runtime) -> Call:
    samples = [_verl_sample(turn) for turn in turns]
    return Call(kwargs={f"{name}s": [sample[name] for sample in samples] for name in samples[0]})


def openrlhf_call(turns: Sequence[Turn], runtime: Runtime) -> Call:
    """Queries, prompts and labels. The texts are as the model saw them, special tokens included."""
    queries = [runtime.decode(turn.prompt_ids + turn.ids, special=True) for turn in turns]
    prompts = [runtime.decode(turn.prompt_ids, special=True) for turn in turns]
    # A label reaches the function as the file has it, unless another column was chosen.
    key = getattr(runtime.config.task, "answer_key", None) or "label"
    return Call((queries, prompts, [turn.task.data.get(key, turn.task.answer or "") for turn in turns]))


def _read_list(value: Any, turns: Sequence[Turn], label: str, runtime: Runtime) -> list[Any]:
    if not isinstance(value, list) or len(value) != len(turns):
        got = f"{len(value)} scores" if isinstance(value, list) else f"{value!r:.80}"
        raise RlplugError(
            f"The reward '{label}' returned {got} for {len(turns)} completions ({name_tasks(turns)}). "
            "Return a list with one score for each."
        )
    return value


def _read_verl(value: Any, turns: Sequence[Turn], label: str, runtime: Runtime) -> list[Any]:
    if not isinstance(value, dict) or "score" not in value:
        return [value]
    extras = {name: item for name, item in value.items() if name != "score"}
    turns[0].info |= as_json(extras)
    if isinstance(accuracy := extras.get("acc"), int | float) and not math.isnan(accuracy):
        record_correct(turns[0], accuracy >= 1 - 1e-6)
    _log_numbers(extras, label, runtime)
    return [value["score"]]


def _read_verl_batch(value: Any, turns: Sequence[Turn], label: str, runtime: Runtime) -> list[Any]:
    pairs = zip(_read_list(value, turns, label, runtime), turns, strict=True)
    return [score for item, turn in pairs for score in _read_verl(item, [turn], label, runtime)]


def read_openrlhf(value: Any, turns: Sequence[Turn], label: str, runtime: Runtime) -> list[Any]:
    def listed(item: Any) -> list[Any]:
        return _read_list([item] if isinstance(item, int | float) else item, turns, label, runtime)

    reply = value if isinstance(value, dict) and "rewards" in value else {"rewards": value}
    rewards = listed(reply["rewards"])
    if reply.get("scores") is not None:
        for turn, score in zip(turns, listed(reply["scores"]), strict=True):
            turn.info[f"{label}/score"] = as_json(score)
    logs = reply.get("extra_logs") or []
    for extras in logs if isinstance(logs, list) else [logs]:  # A server may send one for each completion.
        if not isinstance(extras, dict | None):
            raise RlplugError(f"The reward '{label}' gave {logs!r:.60} as extra_logs. Give numbers by name.")
        _log_numbers(extras or {}, label, runtime)
    return rewards


def metric_name(label: str, name: object) -> str:
    """Where a function's metric is logged. It is never averaged into one of rlplug's own."""
    return f"reward/{label}/extra/{name}" if name in OWN_METRICS else f"reward/{label}/{name}"


def as_json(value: Any) -> Any:
    """A function's note on a turn, as JSON can hold it. NaN and infinities become null."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def _log_numbers(extras: dict[str, Any], label: str, runtime: Runtime) -> None:
    for name, item in extras.items():
        for number in item if isinstance(item, list) else [item]:
            if isinstance(number, int | float) and math.isfinite(number):
                runtime.log(metric_name(label, name), number)


STYLES = {
    "trl": Style(True, _trl, _read_list, ("completions", "completion_ids")),
    "verl": Style(False, _verl, _read_verl, ("solution_str",)),
    "verl_batch": Style(True, _verl_batch, _read_verl_batch, ("solution_strs",)),
    "openrlhf": Style(False, openrlhf_call, read_openrlhf, ("queries",)),
    "mlx_lm_lora": Style(True, _mlx_lm_lora, _read_list, ("completions",)),
}
