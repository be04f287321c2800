"""Each page's content, from its address's query."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import yaml

from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.viewer import curves
from rlplug.viewer.groups import COLOURS, forest, recorded_group, recorded_groups, returns
from rlplug.viewer.index import ORDERS, Filters, Hit, Index
from rlplug.viewer.leads import leads
from rlplug.viewer.library import TRAINING, Library, Shown
from rlplug.viewer.tokens import tokenizer_of

PAGE = 50
Content = dict[str, Any]


@dataclass(frozen=True)
class Query:
    """What an address may hold, beside the filters of a search."""

    run: str | None = None
    set: str = TRAINING
    step: int = 1
    group: int = 0
    colour: str | None = None
    metric: list[str] = field(default_factory=list)
    task: str | None = None
    other: str | None = None
    order: str = "step"
    start: int = 0
    again: bool = False
    """Whether the plots that ask for their curves have been drawn already."""


def parsed(given: Mapping[str, Sequence[str]]) -> tuple[Query, Filters]:
    """An empty field of a form counts as left out."""
    values: Content = {name: own if name == "metric" else own[-1] for name, own in given.items() if any(own)}
    split = {"training": TRAINING}.get(where := values.get("in", ""), where.removeprefix("eval/") or None)
    try:
        query = msgspec.convert(values, Query, strict=False)
        return query, msgspec.convert(values | {"split": split}, Filters, strict=False)
    except msgspec.ValidationError as error:
        raise RlplugError(f"The address has a wrong value ({error}).") from error


@dataclass
class Pages:
    library: Library
    tokenizer: str | None
    index: Index = field(default_factory=Index)

    def overview(self, query: Query, _: Filters) -> Content:
        runs, unreadable = self._chosen(query)
        content = {"methods": self.library.methods(runs), "unreadable": unreadable, "names": curves.metric_names(runs)}
        if len(runs) != 1:
            return content
        config = yaml.safe_dump(runs[0].run.sections, sort_keys=False, allow_unicode=True)
        return content | {"shown": runs[0], "config": config}

    def curves(self, query: Query, _: Filters) -> Content:
        """Not a page: the overview asks for it again and again."""
        runs, _unreadable = self._chosen(query)
        if query.again and len(runs) == 1:
            threading.Thread(target=self._prepare_search, args=runs, daemon=True).start()
        status = {shown.name: progress(shown) for shown in runs}
        return {"panels": curves.panels(self.library.methods(runs), query.metric), "status": status}

    def step(self, query: Query, _: Filters) -> Content:
        shown = self._one(query)
        groups = [(records, returns(records)) for records in recorded_groups(shown, query.set, query.step)]
        steps = list(shown.files(query.set))
        return {
            "shown": shown,
            "groups": groups,
            "before": max((step for step in steps if step < query.step), default=None),
            "after": min((step for step in steps if step > query.step), default=None),
            "row": next((row for row in shown.run.metrics if row["step"] == query.step), {}),
            "runs": self.library.names(),
        }

    def group(self, query: Query, _: Filters) -> Content:
        if query.colour not in (None, *COLOURS):
            raise unknown("colour", str(query.colour), COLOURS)
        records = recorded_group(shown := self._one(query), query.set, query.step, query.group)
        tokenizer = tokenizer_of(shown.run, self.tokenizer)
        roots = forest(records, tokenizer, query.colour)
        return {
            "shown": shown,
            "task": records[0]["task"],
            "roots": roots,
            "returns": returns(records),
            "decoded": bool(tokenizer),
        }

    def search(self, query: Query, filters: Filters) -> Content:
        if query.order not in ORDERS:
            raise unknown("order", query.order, ORDERS)
        runs, _unreadable = self._chosen(query)
        count, hits = self.index.search(runs, filters, query.order, max(query.start, 0), PAGE)
        return {
            "shown": runs[0] if len(runs) == 1 else None,
            "count": count,
            "hits": hits,
            "filters": filters,
            "sets": sorted({name for shown in runs for name in shown.sets}),
            "orders": ORDERS,
            "page": PAGE,
        }

    def question(self, query: Query, _: Filters) -> Content:
        """One task at each step at which it was sampled, in one run or two."""
        if query.task is None:
            raise RlplugError("The address names no task. Open one from a step's groups.")
        runs = [self._one(query), *([self.library.get(query.other)] if query.other else [])]
        steps: dict[int, list[list[Hit]]] = defaultdict(lambda: [[] for _ in runs])
        tasks: list[Content | None] = []
        for place, shown in enumerate(runs):
            _count, hits = self.index.search([shown], Filters(split=query.set, task=query.task))
            tasks.append(shown.tasks.whole(hits[0].record["task"]) if hits else None)
            for hit in hits:
                steps[hit.record["step"]][place].append(hit)
        others = [name for name in self.library.names() if name != runs[0].name]
        return {"shown": runs[0], "runs": runs, "tasks": tasks, "steps": sorted(steps.items()), "others": others}

    def leads(self, query: Query, _: Filters) -> Content:
        runs, _unreadable = self._chosen(query)
        return {"shown": runs[0] if len(runs) == 1 else None, "found": [(x, leads(x, self.index)) for x in runs]}

    def _prepare_search(self, shown: Shown) -> None:
        with suppress(RlplugError, OSError):  # A search meets the same error, and shows it.
            self.index.update(shown)

    def _chosen(self, query: Query) -> tuple[list[Shown], dict[str, str]]:
        return ([self.library.get(query.run)], {}) if query.run else self.library.all()

    def _one(self, query: Query) -> Shown:
        return self.library.get(query.run or ".")


def progress(shown: Shown) -> str:
    step = int(shown.run.metrics[-1]["step"]) if shown.run.metrics else 0
    return f"{shown.run.info['status']}, step {step} of {shown.run.config['trainer.steps']}"
