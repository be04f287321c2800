"""A comparison as one page that needs no other file. The template escapes all text."""

import base64
from importlib.resources import files
from itertools import islice
from typing import Any

from jinja2 import Environment, StrictUndefined

from rlplug.comparison.runs import Run
from rlplug.comparison.table import LEGEND, table
from rlplug.comparison.verdict import Comparison
from rlplug.runs.records import read_records
from rlplug.runs.task_file import TaskFile

SAMPLES = 4


def page(comparison: Comparison, plot: bytes) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((files("rlplug.comparison") / "page.html").read_text(encoding="utf-8"))
    summary, methods = comparison.summary(), comparison.methods
    return template.render(
        summary=summary,
        table=table(summary),
        legend=LEGEND,
        plot=base64.b64encode(plot).decode(),
        methods=methods,
        samples={method.label: _samples(min(method.runs, key=lambda run: run.seed)) for method in methods},
    )


def _samples(run: Run) -> list[dict[str, Any]]:
    """The first episode of each of the first tasks, from the last evaluation, or else the last step."""
    recorded = list(run.path.glob("eval/*/step-*.jsonl")) or list(run.path.glob("rollouts/step-*.jsonl"))
    if not recorded:
        return []
    episodes: dict[int, list[dict[str, Any]]] = {}
    for turn in read_records(max(sorted(recorded), key=lambda file: file.name), TaskFile(run.path)):
        episode = episodes.setdefault(turn["group"], [])
        if turn["parent"] == (episode[-1]["turn"] if episode else None):
            episode.append(turn)
    return [{"prompt": _asked(turns[0]["task"]), "turns": turns} for turns in islice(episodes.values(), SAMPLES)]


def _asked(task: dict[str, Any]) -> str:
    prompt = task["prompt"]
    return str(prompt[-1].get("content") if isinstance(prompt, list) and prompt else prompt or task["id"])
