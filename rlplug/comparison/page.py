"""The page of `rlplug compare --html`, which needs no other file. The template escapes all text."""

import base64
from dataclasses import dataclass
from itertools import groupby, islice

from jinja2 import PackageLoader

from rlplug.comparison.runs import Run
from rlplug.comparison.table import LEGEND, table
from rlplug.comparison.verdict import Comparison
from rlplug.runs.records import read_records
from rlplug.runs.task_file import TaskFile
from rlplug.transcripts.episodes import Episode, episodes_of
from rlplug.transcripts.images import as_png, own_image
from rlplug.transcripts.rendering import environment, stylesheet
from rlplug.transcripts.tokens import find_decoder

SAMPLES = 4
IMAGE_PIXELS = 448
"""The longer side of an embedded image."""


@dataclass(frozen=True)
class _Sample:
    run: Run
    episodes: list[Episode]

    def image_url(self, digest: str) -> str | None:
        file = own_image(self.run.path, digest)
        return _data_url(as_png(file, IMAGE_PIXELS)) if file else None


def page(comparison: Comparison, plot: bytes) -> str:
    """The HTML, with the PNG `plot` embedded."""
    samples = {}
    for method in comparison.methods:
        lowest_seed = min(method.runs, key=lambda run: run.seed)
        samples[method.label] = _Sample(lowest_seed, _first_episodes(lowest_seed))
    summary = comparison.summary()
    template = environment(PackageLoader("rlplug.comparison", ".")).get_template("page.html")
    return template.render(
        summary=summary,
        table=table(summary),
        legend=LEGEND,
        plot=_data_url(plot),
        methods=comparison.methods,
        samples=samples,
        stylesheet=stylesheet(),
    )


def _first_episodes(run: Run) -> list[Episode]:
    """The first episode of each of the first tasks, from the last evaluation, or else the last step."""
    recorded = list(run.path.glob("eval/*/step-*.jsonl")) or list(run.path.glob("rollouts/step-*.jsonl"))
    if not recorded:
        return []
    latest = max(sorted(recorded), key=lambda file: file.name)
    decoder = find_decoder(run.path, run.info, run.sections, [latest]).decoder
    groups = groupby(read_records(latest, TaskFile(run.path)), key=lambda turn: turn["group"])
    return [episodes_of(list(turns), decoder)[0] for _, turns in islice(groups, SAMPLES)]


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
