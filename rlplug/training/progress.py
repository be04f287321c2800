"""Shows training's progress: a bar in a terminal or a notebook, and else a line for each step."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlplug.interfaces.images import TAG, images_in_ids
from rlplug.interfaces.secrets import mask_secrets
from rlplug.interfaces.types import Group, Task, Turn
from rlplug.toolkit.standard_errors import STDERR
from rlplug.toolkit.terminal import console, printable, say

LABELS = {"reward/mean": "reward", "teacher/kl": "teacher KL", "length/mean": "length", "grad_norm": "gradient"}
"""The metrics that are shown for each step."""


class Display:
    """`api/steps.py` enters it around the training loop, and calls `step` with each row of metrics."""

    def __init__(self, first_step: int, steps: int, token_budget: int | None, eval_sets: Iterable[str] = ()) -> None:
        self._first_step = first_step
        self._steps = steps
        self._token_budget = token_budget
        self._eval_sets = list(eval_sets)
        self._start = time.perf_counter()
        self._live = console.is_interactive or console.is_jupyter
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, disable=not self._live, auto_refresh=False)
        self._task = self._bar.add_task("starting", total=steps, completed=first_step)

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def step(self, row: Mapping[str, float]) -> None:
        step = int(row["step"])
        if step > self._first_step:
            summary = self._summary(row)
            self._bar.update(self._task, completed=step, description=summary, refresh=True)
            if not self._live:
                say(f"step {step}/{self._steps}  {summary}")
        else:
            self._start = time.perf_counter()  # The evaluation before the first step must not count in the estimate.

        scores = _evaluation_scores(row, "eval/")
        if scores:
            say(f"step {step}: {scores}", "bold")
        for name in self._eval_sets:
            scores = _evaluation_scores(row, f"eval/{name}/")
            if scores:
                say(f"  {scores}", "bold")

    def _summary(self, row: Mapping[str, float]) -> str:
        parts = []
        if "reward/mean" not in row and "loss" in row:
            parts.append(f"loss {row['loss']:.2f}")
        for key, label in LABELS.items():
            if key in row:
                parts.append(f"{label} {row[key]:.2f}")
        if "skipped" in row:
            parts.append("skipped")
        parts.append(f"{self._time_left(row)} left")
        return "  ".join(parts)

    def _time_left(self, row: Mapping[str, float]) -> timedelta:
        step = row["step"]
        steps_left = self._steps - step
        tokens = row.get("tokens/total")
        if self._token_budget and tokens:
            tokens_left = max(self._token_budget - tokens, 0)
            steps_left = min(steps_left, tokens_left * step / tokens)
        seconds_per_step = (time.perf_counter() - self._start) / (step - self._first_step)
        return timedelta(seconds=round(seconds_per_step * steps_left))


def _evaluation_scores(row: Mapping[str, float], prefix: str) -> str:
    """The loss, reward and pass@k under `prefix`, as one line. It is empty if the step had no such evaluation."""
    scores = {key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)}
    parts = []
    if "loss" in scores:
        parts.append(f"{prefix}loss {_with_stderr(scores, 'loss')}")
    if "reward" in scores:
        parts.append(f"{prefix}reward {_with_stderr(scores, 'reward')}")
        ks = [int(key.removeprefix("pass@")) for key in scores if re.fullmatch(r"pass@\d+", key)]
        for k in sorted(ks):
            parts.append(f"pass@{k} {_with_stderr(scores, f'pass@{k}')}")
        if scores.get("reward/unscored"):
            parts.append(f"{scores['reward/unscored']:.0%} unscored")
    if not parts and prefix != "eval/":  # A benchmark has scores of its own names.
        names = [name for name in scores if name + STDERR in scores and "/source/" not in name]
        parts = [f"{prefix}{name} {_with_stderr(scores, name)}" for name in names]
    return "  ".join(parts)


def _with_stderr(scores: Mapping[str, float], name: str) -> str:
    stderr = scores.get(name + STDERR)
    return f"{scores[name]:.3f}" if stderr is None else f"{scores[name]:.3f} ± {stderr:.3f}"


def show_samples(groups: Sequence[Group]) -> None:
    """Prints a line with the question, a completion and its reward for each of the first groups."""
    for group in groups[:3]:
        turn = group.turns[-1]
        reward = "no reward" if turn.reward is None else f"reward {turn.reward:.2f}"
        say(f"  {question_of(turn, group.task)}  ->  {_shortened(turn.text)}  [{reward}]", "dim")


def question_of(turn: Turn, task: Task) -> str:
    """The task's prompt, or its last message, shortened to fit in a line. The turn's images come before it."""
    if not task.prompt:
        return ""
    text = task.prompt if isinstance(task.prompt, str) else str(task.prompt[-1].get("content"))
    images = images_in_ids(turn.prompt_ids)
    if not images:
        return _shortened(text)
    what = f"image {images[0].width}x{images[0].height}" if len(images) == 1 else f"{len(images)} images"
    tokens = sum(token < 0 for token in turn.prompt_ids)
    return f"[{what}, {tokens} tokens] {_shortened(TAG.sub('', text).strip())}"


def _shortened(text: str) -> str:
    text = mask_secrets(text)  # Before a secret is cut.
    if len(text) > 100:
        text = f"{text[:48]} … {text[-48:]}"
    return printable(text, keep="")  # Line breaks are escaped too.
