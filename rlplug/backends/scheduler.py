"""Continuous batching, as in vLLM: decides which completions are decoded, and on which pages of the KV cache.

`LanguageNetwork` runs one `Scheduler` for each call of the sampler. The scheduler works on the host and imports no
framework. It drives a back end's `Decoder`, which runs the model.

A completion is *admitted* when there are pages for its prompt, and takes more pages as it grows. When they run out, the
shortest completions are *preempted*: they give up their pages, and are prefilled again later. Each completion has its
own random numbers, so none of this changes what it samples.

A *row* is one sequence of the decode batch. `pages.py` explains pages, slots, the prefix cache and hybrid models, and
`prefix_tree/tree.py` explains trees and nodes. A token's *route* is a hash of the experts it went to (`routing.py`).
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlplug.backends.pages import Page, PagePool
from rlplug.backends.prefix_tree import Ints, Tree
from rlplug.backends.router_replay import Experts
from rlplug.interfaces.types import Floats, Request
from rlplug.toolkit.completions import Completions, Details

REFILL_SHARE = 1 / 4
"""Admission waits until this share of the rows and of the pages is free, since a prefill costs several decode steps."""
WATERMARK = 1 / 8
"""The share of the pages that admission leaves for running completions to grow into."""
PREFILL_TOKENS = 4096
"""The most tokens in one prefill, unless a single sequence is longer."""
CACHED_TOKEN_COST = 1 / 16
"""What a cached token counts towards `PREFILL_TOKENS`, for the cost of gathering its keys and values."""


@dataclass(eq=False)
class DecodeRow:
    """One sequence of the decode batch."""

    completions: list[int]
    """Indices of requests. Completions share a row for as long as their tokens are equal."""
    tokens: list[int]
    """The prompt and the sampled tokens. The last token is the next step's input, so it is not yet in the cache."""
    pages: list[Page]
    source: int | None = None
    """The row's index in the previous decode batch, or None if it has just been admitted."""
    state: Any = None
    """A hybrid model's recurrent state, from the prefill until the first decode step. None is the initial state."""
    processor_states: tuple[int, ...] = ()
    """The logits processors' states when the last token was drawn. Empty if that token is the prompt's."""
    rotary_offset: int | None = None
    """What its images add to a token's rotary position. A decoder works it out once, if its model needs it."""

    @property
    def position(self) -> int:
        """The position of the last token, which is also the number of tokens before it."""
        return len(self.tokens) - 1


class AdmittedRow(NamedTuple):
    """A row that has its pages and awaits its prefill."""

    row: DecodeRow
    cached: int
    """How many of its first tokens the prefix cache had."""


@dataclass(frozen=True)
class Prefill:
    """One forward pass that fills the KV cache for a tree of sequences, whose first tokens may be cached already."""

    tree: Tree
    cached: list[int]
    """For each sequence, how many of its first tokens are cached."""
    states: list[Any]
    """For each sequence, a hybrid model's recurrent state after the cached tokens."""
    nodes: Ints
    """The nodes of the tree that pass through the model."""
    slots: Ints
    """For every node of the tree, the slot that its keys and values are read from or written to."""


@dataclass(frozen=True)
class Drawn:
    """What some decode steps have sampled. Each array is [steps, completions]."""

    tokens: Ints
    logprobs: Floats
    routes: Ints | None = None
    """In a mixture of experts, the route of each step's input token."""
    details: Details = field(default_factory=dict)
    """What else the `Sampling` asks for. These arrays have a third axis."""
    experts: Experts | None = None
    """Under `model.router_replay`, the experts of each step's input token, along a third axis."""


class Decoder(Protocol):
    """What the scheduler needs of a back end."""

    @property
    def pool(self) -> PagePool: ...

    def copy(self, sources: Ints, targets: Ints) -> None:
        """Copies keys and values between slots. All sources are read before any target is written."""

    def prefill(self, prefill: Prefill) -> list[Any]:
        """Writes the new nodes' keys and values. Returns a hybrid model's recurrent state after each sequence."""

    def decode(self, rows: Sequence[DecodeRow], uniforms: Floats) -> Drawn:
        """Takes decode steps. `uniforms`, [steps, completions], has a random number in [0, 1) for drawing each token.

        The completions are in the order of their rows.
        """


class Scheduler:
    """Decodes `requests` to their ends, and adds the sampled tokens to `completions`."""

    def __init__(
        self, decoder: Decoder, requests: Sequence[Request], completions: Completions, batch_size: int, interval: int
    ) -> None:
        """`interval` is the most decode steps between host synchronisations."""
        self._decoder = decoder
        self._pool = decoder.pool
        self._requests = requests
        self._completions = completions
        self._interval = interval
        self._batch_size = min(batch_size, self._pool.capacity.rows)
        self._max_new_tokens = completions.sampling.max_new_tokens
        # Sorted, so that prompts which share a prefix start together.
        self._waiting = deque(sorted(range(len(requests)), key=lambda index: requests[index].prompt_ids))
        self._running: list[DecodeRow] = []
        self._uniforms: dict[int, Floats] = {}
        """The random numbers of each started completion, one for each token that it may sample."""
        self.routes: list[list[int]] = [[] for _ in requests]
        """In a mixture of experts, the route of the position that predicted each sampled token."""
        self.experts: list[list[Experts]] = [[] for _ in requests]
        """Under `model.router_replay`, that position's experts, in parts. The last may outrun the completion."""
        self.preempted = 0
        """How many times a completion has been preempted."""

    def run(self) -> None:
        while self._waiting or self._running:
            self._advance()

    def run_until(self, should_pause: Callable[[], bool]) -> None:
        """Decodes in the requests' order, and may stop early. The prefix cache then has the unfinished rows."""
        self._waiting = deque(self._completions.alive)
        while self._waiting or self._running:
            self._advance()
            if should_pause():
                break
        for row in self._running:
            self._release(row)

    def _advance(self) -> None:
        if self._has_room():
            self._admit()
        longest = max(self._stem_length(row) + self._sampled_count(row) for row in self._running)
        steps = min(self._interval, self._max_new_tokens - longest)
        self._preempt_for(steps)
        self._decode(steps)

    def _has_room(self) -> bool:
        has_rows = self._free_rows() >= REFILL_SHARE * self._batch_size
        has_pages = self._pool.free >= REFILL_SHARE * self._pool.capacity.pages
        return has_rows and has_pages

    def _admit(self) -> None:
        while self._waiting:
            admitted = self._take_for_one_prefill()
            if not admitted:
                return
            prefill(self._decoder, admitted)
            for row, _ in admitted:
                # Equal completions share a row only if the host sees every token, and so can split the row as soon as
                # they differ. Otherwise each completion gets a row now.
                if self._interval == 1:
                    self._running.append(row)
                else:
                    self._running += self._fork(row, [[index] for index in row.completions])

    def _take_for_one_prefill(self) -> list[AdmittedRow]:
        """Takes as many waiting completions as the free rows, the free pages and `PREFILL_TOKENS` allow."""
        pool = self._pool
        admitted: list[AdmittedRow] = []
        free_rows = self._free_rows()
        prefill_cost = 0.0
        # One page is reserved for each completion that is admitted but not yet decoded, for its first decode step.
        reserved_pages = sum(len(row.completions) for row in self._running if row.source is None)
        while self._waiting and free_rows:
            tokens = self._completions.tokens(self._waiting[0])
            pages, cached, state = pool.lookup(tokens[:-1])
            prefill_cost += len(tokens) - cached + CACHED_TOKEN_COST * cached
            # A cached page without users counts as free until it is shared again.
            revived_pages = sum(page.users == 0 for page in pages)
            new_pages = pool.needed(pages, cached, len(tokens) - 1)
            spare_pages = pool.free - revived_pages - new_pages - reserved_pages - int(WATERMARK * pool.capacity.pages)
            if not admitted and not self._running:
                spare_pages = max(spare_pages, 1)  # The pool is large enough for any one sequence.
            if spare_pages < 1:
                break
            if admitted and prefill_cost > PREFILL_TOKENS:
                break
            indices = self._take_equal(min(free_rows, spare_pages))
            row = DecodeRow(indices, tokens, pool.share(pages), state=state)
            _take_pages(self._decoder, row, cached)
            admitted.append(AdmittedRow(row, cached))
            free_rows -= len(indices)
            reserved_pages += len(indices)
        return admitted

    def _take_equal(self, most: int) -> list[int]:
        """Takes up to `most` completions from the front of the queue that have equal prompts and sampled tokens."""

        def content(index: int) -> tuple[list[int], int, list[int]]:
            request = self._requests[index]
            return request.prompt_ids, request.stem_length, self._completions.ids(index)

        first = content(self._waiting[0])
        taken: list[int] = []
        while self._waiting and len(taken) < most and content(self._waiting[0]) == first:
            index = self._waiting.popleft()
            taken.append(index)
            if index not in self._uniforms:  # A preempted completion keeps its numbers.
                self._uniforms[index] = self._completions.next_uniforms([index], self._max_new_tokens)[:, 0]
        return taken

    def _preempt_for(self, steps: int) -> None:
        """Preempts rows until the others have pages for so many steps.

        The shortest go first, since they cost the least to prefill again. So the longest always finishes.
        """
        while len(self._running) > 1 and self._pages_needed(steps) > self._pool.free:
            row = min(reversed(self._running), key=self._sampled_count)
            self._running.remove(row)
            self._release(row)
            self._waiting.extendleft(reversed(row.completions))
            self.preempted += len(row.completions)

    def _pages_needed(self, steps: int) -> int:
        return sum(self._pool.needed(row.pages, row.position, row.position + steps) for row in self._running)

    def _decode(self, steps: int) -> None:
        completions = self._completions
        rows = _in_batch_order(self._running)
        indices = [index for row in rows for index in row.completions]
        uniforms = []
        for index in indices:
            used = len(completions.ids(index))
            uniforms.append(self._uniforms[index][used : used + steps])
        if completions.sampling.processors:
            for row in rows:
                row.processor_states = completions.processor_states(row.completions[0])
        make_writable(self._decoder, rows, steps)
        drawn = self._decoder.decode(rows, np.stack(uniforms, 1))
        completions.add(indices, drawn.tokens.T.tolist(), drawn.logprobs.T.tolist(), drawn.details)
        if drawn.routes is not None:
            self._record_routes(indices, drawn.routes)
        if drawn.experts is not None:
            for column, index in enumerate(indices):
                self.experts[index].append(drawn.experts[:, column])
        alive = set(completions.alive)
        self._running = []
        for batch_index, row in enumerate(rows):
            row.source = batch_index
            row.state = None
            self._running += self._extend(row, alive)

    def _extend(self, row: DecodeRow, alive: set[int]) -> list[DecodeRow]:
        """Appends the newly drawn tokens, forking the row where its completions differ. Returns the unfinished rows."""
        known = self._sampled_count(row)
        by_new_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index in row.completions:
            by_new_tokens[tuple(self._completions.ids(index)[known:])].append(index)
        branches = self._fork(row, list(by_new_tokens.values()))
        unfinished = []
        for branch, new_tokens in zip(branches, by_new_tokens, strict=True):
            branch.tokens += new_tokens
            if branch.completions[0] in alive:
                unfinished.append(branch)
            else:
                self._release(branch)
                for index in branch.completions:
                    del self._uniforms[index]
        return unfinished

    def _fork(self, row: DecodeRow, parts: list[list[int]]) -> list[DecodeRow]:
        """Splits a row into one for each part of its completions. The rows share their pages until they write."""
        row.completions = parts[0]
        branches = [row]
        for part in parts[1:]:
            branches.append(replace(row, completions=part, tokens=list(row.tokens), pages=self._pool.share(row.pages)))
        return branches

    def _release(self, row: DecodeRow) -> None:
        # A hybrid model's sampled tokens are not cached, since its recurrent state is kept only where a prefill ends.
        if not self._pool.is_recurrent:
            self._pool.remember(row.pages, row.tokens[:-1])
        self._pool.release(row.pages)

    def _record_routes(self, indices: list[int], routes: Ints) -> None:
        for index, new_routes in zip(indices, routes.T.tolist(), strict=True):
            # Steps after a completion's end are dropped.
            missing = len(self._completions.ids(index)) - len(self.routes[index])
            self.routes[index] += new_routes[:missing]

    def _stem_length(self, row: DecodeRow) -> int:
        """How many of the prompt's last tokens count towards `max_new_tokens`: see `Turn.continuation`."""
        return self._requests[row.completions[0]].stem_length

    def _sampled_count(self, row: DecodeRow) -> int:
        return len(row.tokens) - len(self._requests[row.completions[0]].prompt_ids)

    def _free_rows(self) -> int:
        return self._batch_size - sum(len(row.completions) for row in self._running)


def prefill(decoder: Decoder, admitted: Sequence[AdmittedRow]) -> None:
    """Fills the KV cache for all tokens of these rows but the last, in one pass over their prefix tree."""
    pool = decoder.pool
    uncached = [each for each in admitted if each.cached < each.row.position]
    if not uncached:
        return
    rows = [each.row for each in uncached]
    cached = [each.cached for each in uncached]
    tree = Tree.of([row.tokens[:-1] for row in rows])
    new_nodes = np.unique(np.concatenate([path[count:] for path, count in zip(tree.paths, cached, strict=True)]))

    # The node and the slot of each token of each row. A node that rows share may have a slot in each of their pages.
    # The pass writes it to the earliest row's slot, and it is then copied to the others.
    token_nodes = np.concatenate(tree.paths)
    token_slots = np.concatenate([pool.slots(row.pages, row.position) for row in rows])
    _, first_token_of_node = np.unique(token_nodes, return_index=True)
    node_slots = token_slots[first_token_of_node]
    states = decoder.prefill(Prefill(tree, cached, [row.state for row in rows], new_nodes, node_slots))

    targets, first_token_of_slot = np.unique(token_slots, return_index=True)
    sources = node_slots[token_nodes[first_token_of_slot]]
    needs_copy = sources != targets
    if needs_copy.any():
        decoder.copy(sources[needs_copy], targets[needs_copy])
    if pool.is_recurrent:
        for row, state in zip(rows, states, strict=True):
            row.state = state
            pool.remember_state(row.tokens[:-1], state)


def make_writable(decoder: Decoder, rows: Sequence[DecodeRow], steps: int) -> None:
    """Gives each row unshared pages for the tokens of so many decode steps."""
    copies = []
    for row in rows:
        copies += decoder.pool.make_writable(row.pages, row.position, row.position + steps)
    _copy_pages(decoder, copies)


def rows_after(decoder: Decoder, sequences: Sequence[list[int]]) -> list[DecodeRow]:
    """Prefills the sequences without a scheduler, for self-checks. Returns rows ready to decode their last tokens."""
    admitted = []
    for index, tokens in enumerate(sequences):
        pages, cached, state = decoder.pool.lookup(tokens[:-1])
        row = DecodeRow([index], list(tokens), decoder.pool.share(pages), state=state)
        _take_pages(decoder, row, cached)
        admitted.append(AdmittedRow(row, cached))
    prefill(decoder, admitted)
    return [each.row for each in admitted]


def page_tables(rows: Sequence[DecodeRow], shape: tuple[int, int], padding: int) -> Ints:
    """The numbers of each row's pages, as an array of `shape`. Unused entries hold the page number `padding`."""
    tables = np.full(shape, padding, np.int64)
    for table, row in zip(tables, rows, strict=False):
        table[: len(row.pages)] = [page.number for page in row.pages]
    return tables


def _take_pages(decoder: Decoder, row: DecodeRow, cached: int) -> None:
    """Gives a row pages for its prefill. The pages are cached at once, so that other rows can share them."""
    if cached < row.position:
        _copy_pages(decoder, decoder.pool.make_writable(row.pages, cached, row.position))
        decoder.pool.remember(row.pages, row.tokens[:-1])


def _copy_pages(decoder: Decoder, copies: list[tuple[int, int]]) -> None:
    """`copies` has pairs of page numbers: the source and the target."""
    if not copies:
        return
    size = decoder.pool.page_size
    slots = np.array(copies).T[:, :, None] * size + np.arange(size)  # [2, copies, page size]
    sources, targets = slots.reshape(2, -1)
    decoder.copy(sources, targets)


def _in_batch_order(rows: list[DecodeRow]) -> list[DecodeRow]:
    """Orders the rows so that as many as possible keep their previous index, and few recurrent states move."""
    staying: dict[int, DecodeRow] = {}
    moving: deque[DecodeRow] = deque()
    for row in rows:
        if row.source is not None and row.source < len(rows) and row.source not in staying:
            staying[row.source] = row
        else:
            moving.append(row)
    return [staying[index] if index in staying else moving.popleft() for index in range(len(rows))]
