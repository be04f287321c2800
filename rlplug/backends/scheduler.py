"""The host's part of decoding, on either back end: which completion has which row, and when a waiting one starts.

The device decodes several tokens by itself. Then the host looks: it finds stop strings, takes the finished rows out,
and fills their places. A completion's random numbers are its own, so none of this changes what it samples.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rlplug.backends.prefix_tree import Ints, decoding_trunks
from rlplug.interfaces.types import Floats, Request
from rlplug.toolkit.completions import Completions

REFILL_SHARE = 1 / 4
"""Of the batch, that must be free before waiting requests start. A prefill costs as much as several tokens."""


@dataclass(frozen=True, eq=False)
class Trunk:
    """A prefix whose keys and values are held once for all the rows that begin with it."""

    tokens: list[int]


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: list[int]
    trunk: Trunk

    @property
    def own(self) -> int:
        """The tokens after the trunk."""
        return len(self.tokens) - len(self.trunk.tokens)


@dataclass(frozen=True)
class Row:
    """One or more completions that are equal so far."""

    prompt: Prompt
    completions: list[int]
    ids: list[int]
    """The model has yet to read the last."""
    source: int | None
    """The row of the last batch that it continues, or None if it has just been prefilled."""

    @property
    def length(self) -> int:
        """The tokens after the trunk that the model has read."""
        return self.prompt.own + len(self.ids) - 1


@dataclass(frozen=True)
class Drawn:
    """[steps, completions] of each."""

    tokens: Ints
    logprobs: Floats
    routes: Ints | None = None
    """Of the token that each step read, in a mixture of experts."""


class Decoder(Protocol):
    """The device's part."""

    def prefill(self, prompts: list[Prompt], owners: Ints, uniforms: Floats, unfinished: list[Prompt]) -> Drawn:
        """Each new completion's first token. `owners` has its prompt's place."""

    def advance(self, rows: list[Row], uniforms: Floats) -> Drawn:
        """A step for each row of `uniforms`, whose columns are the rows' completions in order."""

    def keep(self, finished: list[Row]) -> None:
        """Offers the keys and values of completions that the last `advance` finished, for later turns."""


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    interval: int
    """The most steps between two looks."""
    merges: bool
    """Whether equal completions share a row. That takes a look after every step, and shapes that are not static."""


def decode(
    decoder: Decoder, requests: Sequence[Request], completions: Completions, schedule: Schedule
) -> list[list[int]]:
    """Runs all the completions to their ends. Returns each one's routes, if the model has experts."""
    prompts = _prompts_of(requests)
    waiting, routes = deque(prompts), [list[int]() for _ in requests]
    sources: dict[int, int | None] = {}
    """The row of each completion under way."""
    while waiting or sources:
        if waiting and (free := schedule.batch_size - len(sources)) >= REFILL_SHARE * schedule.batch_size:
            unfinished = list(dict.fromkeys(prompts[index] for index in (*sources, *waiting)))
            new = [waiting.popleft() for _ in range(min(free, len(waiting)))]
            places: dict[Prompt, int] = {}
            owners = np.array([places.setdefault(prompts[index], len(places)) for index in new])
            drawn = decoder.prefill(list(places), owners, completions.next_uniforms(new, 1)[0], unfinished)
            completions.add(new, drawn.tokens.T.tolist(), drawn.logprobs.T.tolist())
            alive = set(completions.alive)
            sources |= {index: None for index in new if index in alive}
            continue
        rows = _arrange(sources, prompts, completions, schedule.merges)
        places_now = {index: place for place, row in enumerate(rows) for index in row.completions}
        steps = min(schedule.interval, completions.sampling.max_new_tokens - min(len(row.ids) for row in rows))
        drawn = decoder.advance(rows, completions.next_uniforms(indices := list(places_now), steps))
        completions.add(indices, drawn.tokens.T.tolist(), drawn.logprobs.T.tolist())
        for index, taken in () if drawn.routes is None else zip(indices, drawn.routes.T.tolist(), strict=True):
            routes[index] += taken[: len(completions.ids(index)) - 1 - len(routes[index])]
        alive = set(completions.alive)
        sources = {index: place for index, place in places_now.items() if index in alive}
        ended = {place: index for index, place in places_now.items() if index not in alive}
        if ended:
            decoder.keep([Row(prompts[i], [i], completions.ids(i), place) for place, i in ended.items()])
    return routes


def _prompts_of(requests: Sequence[Request]) -> dict[int, Prompt]:
    """By request, in an order in which those that share a prefix start together."""
    prompts: dict[int, Prompt] = {}
    for length, members in decoding_trunks([request.prompt_ids for request in requests]):
        trunk, last = Trunk(requests[members[0]].prompt_ids[:length]), None
        for index in members:
            if last is None or last.tokens != requests[index].prompt_ids:
                last = Prompt(requests[index].prompt_ids, trunk)
            prompts[index] = last
    return prompts


def _arrange(
    sources: dict[int, int | None], prompts: dict[int, Prompt], completions: Completions, merges: bool
) -> list[Row]:
    """A row stays in its source's place where it can, so that few keys and values move."""
    equal = defaultdict(list)
    for index, source in sources.items():
        equal[source, prompts[index], completions.ids(index)[-1] if merges else index].append(index)
    placed: dict[int, Row] = {}
    others = deque[Row]()
    for (source, prompt, _), indices in equal.items():
        row = Row(prompt, indices, completions.ids(indices[0]), source)
        if source is not None and source < len(equal) and source not in placed:
            placed[source] = row
        else:
            others.append(row)
    return [placed.get(place) or others.popleft() for place in range(len(equal))]


def bucket(size: int, smallest: int, fine: bool = False) -> int:
    """The next power of two, or with `fine` also one and a half times one. So static shapes are few."""
    upper = max(1 << (size - 1).bit_length(), smallest)
    return upper * 3 // 4 if fine and upper > smallest and size <= upper * 3 // 4 else upper
