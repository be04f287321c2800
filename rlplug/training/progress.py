"""What a run shows while it trains: a bar in a terminal, and a line a step anywhere else."""

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlplug.interfaces.types import Group
from rlplug.toolkit.terminal import console, printable, say

SHOWN = {"reward/mean": "reward", "length/mean": "length", "grad_norm": "gradient"}


class Display:
    def __init__(self, first_step: int, steps: int, token_budget: int | None) -> None:
        self._token_budget = token_budget
        self._first, self._steps, self._start = first_step, steps, time.perf_counter()
        self._live = console.is_interactive or console.is_jupyter
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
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
        if step > self._first:
            remaining: float = self._steps - step
            if self._token_budget and (spent := row.get("tokens/total")):
                remaining = min(remaining, max(self._token_budget - spent, 0) * step / spent)
            left = (time.perf_counter() - self._start) / (step - self._first) * remaining
            parts = [f"{label} {row[key]:.2f}" for key, label in SHOWN.items() if key in row]
            text = "  ".join([*parts, *["skipped"] * ("skipped" in row), f"{timedelta(seconds=round(left))} left"])
            self._bar.update(self._task, completed=step, description=text, refresh=True)
            if not self._live:
                say(f"step {step}/{self._steps}  {text}")
        else:
            self._start = time.perf_counter()
        if "eval/reward" in row:
            passes = [f"{key[5:]} {value:.3f}" for key, value in row.items() if key.startswith("eval/pass@")]
            say("  ".join([f"step {step}: eval/reward {row['eval/reward']:.3f}", *passes]), "bold")


def show_samples(groups: Sequence[Group]) -> None:
    for group in groups[:3]:
        turn, prompt = group.turns[-1], group.task.prompt
        asked = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        reward = "no reward" if turn.reward is None else f"reward {turn.reward:.2f}"
        say(f"  {_short(asked)}  ->  {_short(turn.text)}  [{reward}]", "dim")


def _short(text: str) -> str:
    return printable(text if len(text) <= 100 else f"{text[:48]} … {text[-48:]}", keep="")
