"""Reads the query in a page's address, and writes those of its links."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

import msgspec

from rlplug.interfaces.errors import RlplugError
from rlplug.viewer.library import TRAINING
from rlplug.viewer.search import Filters

_LISTS = ("metric", "turn")
_NUMBERS = ("step", "group", "start", "turn", "coloured")


@dataclass(frozen=True)
class Query:
    """The parameters of an address, apart from the filters of a search."""

    run: str | None = None
    set: str = TRAINING
    """Whose rollouts to show: an evaluation set's name, or empty for training. Other modules call this the split."""
    step: int = 1
    group: int = 0
    turn: list[int] = field(default_factory=list)
    """On the group page, a turn of each open episode."""
    find: str | None = None
    """The text to mark in them."""
    colour: str | None = None
    coloured: int | None = None
    """The turn whose tokens get the `colour`. By default, the first open one."""
    metric: list[str] = field(default_factory=list)
    other: str | None = None
    """On the task page, a second run to show beside the first."""
    order: str = "step"
    start: int = 0
    """How many search results to skip."""
    hash: str = ""
    """Of an image."""
    again: bool = False
    """Whether the browser has drawn the plots already, and is polling for updates."""


def parse_query(parameters: Mapping[str, Sequence[str]]) -> tuple[Query, Filters]:
    """An empty field of a form counts as left out."""
    values: dict[str, Any] = {}
    for name, given in parameters.items():
        is_number = name in _NUMBERS or name.startswith(("min_", "max_"))
        parsed = [_number(name, text) if is_number else text for text in given if text]
        if parsed:
            values[name] = parsed if name in _LISTS else parsed[-1]
    searched_in = values.get("in", "")  # "training", "eval/NAME", or empty for everything.
    split = TRAINING if searched_in == "training" else (searched_in.removeprefix("eval/") or None)
    try:
        query = msgspec.convert(values, Query, strict=False)
        filters = msgspec.convert(values | {"split": split}, Filters, strict=False)
    except msgspec.ValidationError as error:
        raise RlplugError(f"The address has a wrong value ({error}).") from error
    return query, filters


def _number(name: str, text: str) -> float:
    """A form's field takes more than JSON does, such as .5 and 007."""
    wrong = RlplugError(f"The address has a wrong value: {name} must be a number, and is '{text}'.")
    try:
        number = float(text)
    except ValueError as error:
        raise wrong from error
    if math.isnan(number):
        raise wrong
    return number


def url(page: str, /, **query: Any) -> str:
    """A page's address, without the parameters that are empty or at their default."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    if given.get("run") == ".":
        del given["run"]
    return f"/{page}?{urlencode(given, doseq=True, errors='replace')}".removesuffix("?")
