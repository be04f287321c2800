"""Computes each page's content from the query in its address. `server.py` renders it with the template of its name."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import yaml

from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.runs.changes import describe_change
from rlplug.runs.task_file import TaskFile
from rlplug.transcripts.colours import COLOURS, coloured_tokens
from rlplug.transcripts.episodes import Episode, Record, episodes_of
from rlplug.transcripts.images import as_png, own_image
from rlplug.viewer import curves
from rlplug.viewer.addresses import Query, url
from rlplug.viewer.index import Index
from rlplug.viewer.leads import leads
from rlplug.viewer.library import TRAINING, LeftOut, ViewedFolder, ViewedRun
from rlplug.viewer.methods import Grouping
from rlplug.viewer.rollouts import whole_group
from rlplug.viewer.search import ORDERS, PAGE_SIZE, Filters, search
from rlplug.viewer.steps import group_rows
from rlplug.viewer.tasks import Sampled, TaskFinder, mean_reward

MOST_OPEN_EPISODES = 2
IMAGE_PIXELS = 1024
"""The longer side of an image, at most."""
Content = dict[str, Any]
"""The variables of a template."""


@dataclass
class Pages:
    """Each public method computes one page."""

    folder: ViewedFolder
    index: Index = field(default_factory=Index)
    grouping: Grouping = field(default_factory=Grouping)

    def __post_init__(self) -> None:
        self._task_finder = TaskFinder(self.index)

    def overview(self, query: Query, _: Filters) -> Content:
        runs, left_out = self._chosen_runs(query)
        methods = self.grouping.of(runs)
        statuses = {viewed.name: viewed.status for viewed in runs}
        names = curves.metric_names(runs)
        content: Content = {
            "methods": methods,
            "statuses": statuses,
            "left_out": left_out,
            "changes": {viewed.name: list(map(describe_change, viewed.run.changes)) for viewed in runs},
            "names": names,
            "plotted": query.metric or curves.default_metrics(names),
        }
        if len(runs) == 1:
            content["viewed"] = runs[0]
            content["config"] = yaml.safe_dump(runs[0].run.sections, sort_keys=False, allow_unicode=True)
        return content

    def live(self, query: Query, filters: Filters) -> Content:
        """The overview with the data of its plots. The browser polls for it."""
        content = self.overview(query, filters)
        if query.again and "viewed" in content:  # The plots are drawn, so indexing no longer delays them.
            threading.Thread(target=self._index_in_advance, args=[content["viewed"]], daemon=True).start()
        panels = curves.panels(content["methods"], content["plotted"], content["statuses"])
        return content | {"panels": panels, "legend": curves.legend(content["methods"], panels)}

    def step(self, query: Query, _: Filters) -> Content:
        viewed = self._chosen_run(query)
        files = viewed.rollout_files(query.set)
        rows: list[Any] = []
        left_out = viewed.linked_files(query.set)
        if query.step in files:
            rows, problem = group_rows(files[query.step], TaskFile(viewed.run.path))
            left_out = {viewed.name_of(files[query.step]): problem} if problem else {}
        return {
            "viewed": viewed,
            "rows": rows,
            "left_out": left_out,
            "before": max((step for step in files if step < query.step), default=None),
            "after": min((step for step in files if step > query.step), default=None),
            "metrics": next((row for row in viewed.run.metrics if row["step"] == query.step), {}),
            "runs": self.folder.names(),
            "image_url": partial(_image_url, viewed),
        }

    def group(self, query: Query, _: Filters) -> Content:
        if query.colour not in (None, *COLOURS):
            raise unknown("colour", str(query.colour), COLOURS)
        viewed = self._chosen_run(query)
        records = _chosen_group(viewed, query)
        episodes = episodes_of(records, viewed.decoder)
        turns = query.turn[:MOST_OPEN_EPISODES] or [0]
        coloured = turns[0] if query.coloured is None else query.coloured
        for turn in (*turns, coloured):
            if turn not in range(len(records)):
                raise RlplugError(f"Group {query.group} of step {query.step} has no turn {turn}.")
        tokens = coloured_tokens(records[coloured], records, query.colour, viewed.decoder) if query.colour else []
        return {
            "viewed": viewed,
            "task": records[0]["task"],
            "episodes": episodes,
            "mean": mean_reward(episodes),
            "opened": [_episode_of(turn, episodes) for turn in turns] if query.turn else episodes[:1],
            "colours": COLOURS,
            "coloured": coloured,
            "tokens": tokens,
            "image_url": partial(_image_url, viewed),
        }

    def task(self, query: Query, _: Filters) -> Content:
        """The task of one group, wherever it was sampled in one run or two."""
        runs = [self._chosen_run(query)]
        if query.other:
            runs.append(self.folder.get(query.other))
        task = _chosen_group(runs[0], query)[0]["task"]
        left_out: LeftOut = {}
        # The page's table has a column for each run, and a row for each step's training and for its evaluation.
        rows: dict[tuple[int, bool], list[list[Sampled]]] = defaultdict(lambda: [[] for _ in runs])
        first_episodes = []
        for column, viewed in enumerate(runs):
            left_out |= self.index.update(viewed, viewed.splits)
            groups = self._task_finder.sampled(viewed, task)
            first_episodes.append(groups[0].episodes[0] if groups else None)
            for group in groups:
                rows[group.step, group.split != TRAINING][column].append(group)
        return {
            "viewed": runs[0],
            "runs": runs,
            "task": task,
            "first_episodes": first_episodes,
            "image_urls": [partial(_image_url, viewed) for viewed in runs],
            "rows": [(step, cells) for (step, _), cells in sorted(rows.items())],
            "others": [name for name in self.folder.names() if name != runs[0].name],
            "left_out": left_out,
        }

    def search(self, query: Query, filters: Filters) -> Content:
        if query.order not in ORDERS:
            raise unknown("order", query.order, ORDERS)
        runs, left_out = self._chosen_runs(query)
        found = search(self.index, runs, filters, query.order, max(query.start, 0))
        return {
            "viewed": runs[0] if len(runs) == 1 else None,
            "count": found.count,
            "hits": found.hits,
            "left_out": left_out | found.left_out,
            "filters": filters,
            "lacks_tokenizer": bool(filters.text) and any(viewed.decoder is None for viewed in runs),
            "sets": sorted({name for viewed in runs for name in viewed.sets}),
            "orders": ORDERS,
            "page_size": PAGE_SIZE,
        }

    def leads(self, query: Query, _: Filters) -> Content:
        runs, left_out = self._chosen_runs(query)
        leads_by_run = []
        for viewed in runs:
            left_out |= self.index.update(viewed, [TRAINING])
            try:
                leads_by_run.append((viewed, leads(viewed, self.index)))
            except RlplugError as error:
                left_out[viewed.title] = str(error)
        return {"viewed": runs[0] if len(runs) == 1 else None, "leads_by_run": leads_by_run, "left_out": left_out}

    def image(self, query: Query) -> bytes:
        """A stored image, as PNG."""
        file = own_image(self._chosen_run(query).run.path, query.hash)
        if file is None:
            raise RlplugError(f"The run's folder has no image {query.hash}.")
        return as_png(file, IMAGE_PIXELS)

    def _index_in_advance(self, viewed: ViewedRun) -> None:
        with suppress(RlplugError, OSError):  # A search meets the same error, and shows it.
            self.index.update(viewed, viewed.splits)

    def _chosen_runs(self, query: Query) -> tuple[list[ViewedRun], LeftOut]:
        """The run that the address names, or else all."""
        if query.run:
            return [self.folder.get(query.run)], {}
        return self.folder.all()

    def _chosen_run(self, query: Query) -> ViewedRun:
        return self.folder.get(query.run or ".")


def _chosen_group(viewed: ViewedRun, query: Query) -> list[Record]:
    file = viewed.rollout_files(query.set).get(query.step)
    records = whole_group(file, query.group, TaskFile(viewed.run.path)) if file else None
    if records is None:
        raise RlplugError(f"Step {query.step} has no group {query.group}.")
    return records


def _episode_of(turn: int, episodes: Sequence[Episode]) -> Episode:
    """Of several that share the turn, the one with the highest reward, which is the reward that a search shows."""
    holding = [episode for episode in episodes if episode.holds(turn)]
    return max(holding, key=lambda episode: -math.inf if episode.reward is None else episode.reward)


def _image_url(viewed: ViewedRun, digest: str) -> str | None:
    return url("image", run=viewed.name, hash=digest) if own_image(viewed.run.path, digest) else None
