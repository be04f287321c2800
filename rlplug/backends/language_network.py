"""The base classes of a loaded language model, with the logic that does not depend on the framework.

`torch/networks.py` and `mlx/networks.py` subclass them. On the *fast path*, a micro-batch is a prefix tree, logits are
computed in chunks, and sampling uses a paged KV cache. The *plain path* is the model's own forward pass on padded rows.
At load, a *probe* compares the two on a few tokens, and a model that fails it takes the plain path.

A *prefix tree* packs sequences so that a shared prefix appears once (`prefix_tree/tree.py`). A *trunk* is a long prefix
that several micro-batches share, and that passes through the model once for all of them (`prefix_tree/trunks.py`).
"""

import copy
import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from rlplug.backends import prefix_tree
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.lora import Adapter
from rlplug.backends.pages import Demand, Footprint
from rlplug.backends.processors import Binder, Rescoring, rescoring, score_queries
from rlplug.backends.router_replay import Experts, ExpertTable, refuse
from rlplug.backends.routing import Routes
from rlplug.backends.scheduler import Scheduler
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image
from rlplug.interfaces.interrupts import polling
from rlplug.interfaces.networks import Network
from rlplug.interfaces.queries import Query, layer_output, queries_of
from rlplug.interfaces.types import Array, Request, Sampling, Turn
from rlplug.toolkit.completions import Completions

logger = logging.getLogger(__name__)
KEPT_SHARE = 1 / 8
"""The share of the KV budget that finished completions may keep, where the cache takes memory only as it fills."""
LEAST_KEPT_BYTES = 2**30
"""Finished completions may keep this much even where `KEPT_SHARE` comes to less."""


@dataclass(frozen=True)
class Scored:
    """The result of a policy's pass over some turns. Its sampled tokens are those of all the turns, end to end."""

    logprobs: Array
    entropy: Array
    states: Array
    """Hidden states if the head is chunked, and otherwise logits."""
    rows: Array
    """For each sampled token, the index in `states` of the state that predicts it."""
    slots: prefix_tree.Ints
    """For each sampled token, the index of the position that predicts it, among all that passed through the blocks."""


class LanguageNetwork(Network):
    """A policy or a critic on a built-in back end."""

    tokenizer: ChatTokenizer
    options: Framework
    shares_prefixes = False
    """Whether scoring and training take the fast path."""
    shares_prompts = False
    """Whether sampling takes the fast path."""
    why_plain: str | None = None
    """Why scoring and training take the plain path, if they do."""
    shortened_passes = 0
    """How many passes reused the sampler's output of the blocks below an adapter. See `mlx/frozen_blocks.py`."""
    expert_table: ExpertTable | None = None
    """Under `model.router_replay`, the experts that the sampler has chosen in this step."""
    why_no_images: str | None = None
    """The error for an image, if the network would read it otherwise than its owner means."""
    reads_images = False
    """Whether `prepare_images` has run."""
    _fast_sampler: Any = None
    """A policy's decoder, made when it first samples."""
    _frozen_head: Any = None

    def choose_path(self, fast: bool, reason: str | None, only_in_training: bool = False) -> None:
        """Takes the fast path if `fast`, unless the probe has found a `reason` against it.

        With `only_in_training`, that reason does not apply to sampling, which keeps the fast path.
        """
        self.shares_prefixes = fast and reason is None
        self.shares_prompts = fast and (reason is None or only_in_training)
        self.why_plain = reason if fast else "backend.fast is false"
        if fast and reason:
            what = "The training pass" if only_in_training else "The model"
            logger.warning("%s takes the plain path, without prefix sharing: %s.", what, reason)

    def meet_images(self, prompts: Iterable[list[int]]) -> None:
        """Called before any pass. It refuses an image that is not whole, and prepares the network for the first one."""
        for prompt in prompts:
            if min(prompt, default=0) >= 0:
                continue
            placements = self.tokenizer.images.placements(prompt)
            if prompt[-1] < 0:  # A prompt's last token is read by a decode step, which takes only text.
                raise RlplugError(f"A prompt ends with the tokens of {placements[-1].image}. Put some text after it.")
            if self.why_no_images:
                raise RlplugError(self.why_no_images)
            if not self.reads_images:
                self.prepare_images(placements[0].image)
                self.reads_images = True

    def meet_images_of(self, batches: Iterable[Sequence[Turn]]) -> None:
        """`meet_images` for the micro-batches of `forward_each`."""
        for turns in batches:
            self.meet_images(turn.prompt_ids for turn in turns)
            for turn in turns:
                if min(turn.ids, default=0) < 0:
                    raise RlplugError(
                        f"A completion of task {turn.task.id} holds an image, which a language model cannot learn to "
                        "write. Move it to a user's or a tool's message."
                    )

    def prepare_images(self, image: Image) -> None:
        """Loads the vision tower if need be, and probes the network with this image. It may choose the plain path."""
        raise RlplugError(f"backend={self.options.framework} cannot read images. Use backend=torch.")

    @cached_property
    def routes(self) -> Routes:
        """In a mixture of experts, the experts that each sampled token went to. See `routing.py`."""
        return Routes(self.options.routing)

    def start_router_replay(self) -> None:
        """Turns `model.router_replay` on, before the network first samples. See `router_replay.py`."""
        if not self.shares_prefixes:
            refuse(f"it needs the fast path, and {self.why_plain}")
        self._make_routers_follow()
        self.expert_table = ExpertTable()

    def _make_routers_follow(self) -> None:
        """Prepares the routers to take a given choice of experts, and probes that they do."""
        refuse(f"{type(self).__name__} does not support it")

    def experts_to_replay(self, tree: prefix_tree.Tree, nodes: prefix_tree.Ints) -> Experts | None:
        """The sampler's experts for these nodes. None without replay, and in a pass with other weights."""
        if self.expert_table is None or self.routes.is_paused:
            return None
        return self.expert_table.of_nodes(tree, nodes)

    def drop_activations(self) -> None:
        if self.expert_table is not None:
            self.expert_table.clear()

    def split(self, turns: Sequence[Turn], max_tokens: int) -> list[list[Turn]]:
        """Divides the turns into micro-batches, each with one temperature and one set of logits processors."""
        split = prefix_tree.pack_turns if self.shares_prefixes else super().split
        batches = []
        for alike in prefix_tree.by_distribution(turns):
            batches += split(alike, max_tokens)
        return batches

    def walks(self, batches: Sequence[Sequence[Turn]]) -> list[prefix_tree.Walk]:
        """For each micro-batch, which trunks to compute before it and how many to keep after it."""
        if self.shares_prefixes:
            return prefix_tree.training_trunks(batches)
        return [prefix_tree.Walk(new=[], stay=0)] * len(batches)

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        try:
            return self.sample_queue(requests, len(requests))
        finally:
            self.drop_kv_cache()
            if self.expert_table is None:  # Otherwise the step's other turns would lose their experts.
                self.drop_activations()

    def drop_kv_cache(self) -> None:
        if self._fast_sampler:
            self._fast_sampler.drop()

    def cache_footprint(self) -> Footprint:
        """The sizes of the KV cache's pages and states. The policy must have sampled on the fast path."""
        footprint: Footprint = self._fast_sampler.footprint
        return footprint

    def frozen_head(self) -> Any:
        """The LM head that turns the "states" of the last `forward` into logits. Distillation reads a teacher's."""
        return self._frozen_head

    def refused_graphs(self) -> int | None:
        """After sampling and training, how many parts of `backend.compile` failed their probes. None if it is off."""
        return None

    def clone(self) -> Self:
        """A copy that has its own trained weights and shares the frozen ones, so adapters cost one base model."""
        shared = [self.tokenizer, self.options, self.options.routing, *self.constants()]
        # `deepcopy` does not copy an object whose id is in `memo`, and takes the value there instead.
        memo = {id(value): value for value in shared}
        memo[id(self._fast_sampler)] = None  # The clone makes its own decoder.
        return copy.deepcopy(self, memo)

    @abstractmethod
    def constants(self) -> Iterable[Any]:
        """The frozen weights, and whatever else a clone need not copy."""

    @abstractmethod
    def adapter(self) -> Adapter | None:
        """A copy of the adapter's present weights, or None if all the weights train."""

    @abstractmethod
    def trained_weights(self) -> Any:
        """A copy of the trained weights, for `using`."""

    @abstractmethod
    def using(self, weights: Any) -> AbstractContextManager[None]:
        """Computes with `weights` in place of the trained ones, until the context exits."""


class LanguagePolicy(LanguageNetwork):
    """How a policy scores and samples. Each framework's `PolicyNetwork` supplies the abstract methods."""

    def outputs(self, turns: Sequence[Turn], trunks: Any) -> dict[str, Array]:
        """`forward`, for turns that all begin with `trunks`, the back end's record of the computed trunks."""
        if len(prefix_tree.by_distribution(turns)) > 1:
            raise RlplugError("Turns that differ in temperature or logits processors cannot share a micro-batch.")
        temperature = turns[0].sampling.logprob_temperature
        bind = self._binder(turns[0].sampling)
        rescore = rescoring(turns, bind, self.options.xp) if bind else None
        chunk_bytes = self.options.head_chunk_bytes(self.on_cpu)
        queries = queries_of(turns)  # Requests for further outputs, such as the top-k tokens.
        layers = queries[0].layers if queries else ()
        blocks = {layer_output(layer): self._block(layer) for layer in layers}
        with self._scoring():
            with self._recording_outputs(blocks) as recorded:
                scored = self._score(turns, trunks, temperature, chunk_bytes)
            outputs = {"logprobs": scored.logprobs, "entropy": scored.entropy}
            if rescore:  # A processor reads whole rows of logits, which the head's chunks of the vocabulary lack.
                own = self._answer(score_queries(turns), scored.states[scored.rows], temperature, chunk_bytes, rescore)
                outputs = {"logprobs": own["candidate_logprobs"][:, 0], "entropy": own["processed_entropy"]}
            if queries:
                outputs |= self._answer(queries, scored.states[scored.rows], temperature, chunk_bytes, rescore)
        for name in blocks:
            if name not in recorded or recorded[name].ndim != 3:
                raise RlplugError(f"This model's blocks do not give one vector for each token, so it has no '{name}'.")
            outputs[name] = self._states_at(recorded[name], scored.slots)
        return outputs

    def _binder(self, sampling: Sampling) -> Binder | None:
        """Gives the logits processors of `sampling`. None if it has none."""
        if not sampling.processors:
            return None
        return partial(self.options.processors.chain, sampling, self.tokenizer, self.options.xp)

    def _block(self, layer: int) -> Any:
        count = len(self._blocks)
        if not -count <= layer < count:
            raise RlplugError(f"A Query asks for layer {layer}, but the model has {count} blocks, counted from 0.")
        return self._blocks[layer]

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        self.meet_images(request.prompt_ids for request in requests)
        if self.shares_prompts:
            return super().sample(requests)
        with self._sampling():
            return self._sample_plain(requests)

    def sample_queue(self, requests: Sequence[Request], batch_size: int) -> list[Turn]:
        """Samples with continuous batching, `batch_size` at a time, and keeps the KV cache for later turns."""
        self.meet_images(request.prompt_ids for request in requests)
        if not self.shares_prompts:
            return super().sample_queue(requests, batch_size)
        completions = Completions(requests, self.tokenizer)
        with self._scheduling(completions, batch_size) as scheduler:
            scheduler.run()
        turns = completions.turns()
        if any(scheduler.routes):
            # The first route is dropped: it is the route of the prompt's last token, which was not sampled.
            self.routes.sampled(turns, [routes[1:] for routes in scheduler.routes])
        if self.expert_table is not None:
            for turn, parts in zip(turns, scheduler.experts, strict=True):
                self.expert_table.add_ending(prefix_tree.inputs(turn), np.concatenate(parts)[: len(turn.ids)])
        return turns

    @property
    def can_pause(self) -> bool:
        return self.shares_prompts

    def decode_until(self, completions: Completions, batch_size: int, should_pause: Callable[[], bool]) -> None:
        self.meet_images(request.prompt_ids for request in completions.requests)
        if not self.can_pause:  # The probe of its first image has turned the fast path off.
            return
        with self._scheduling(completions, batch_size) as scheduler:
            scheduler.run_until(should_pause)

    @contextmanager
    def _scheduling(self, completions: Completions, batch_size: int) -> Iterator[Scheduler]:
        demand = self._demand(completions.requests, batch_size)
        sync_interval = self.options.sync_interval(self.on_cpu)
        with self.options.using_kv_cache(self), self._sampling():
            if self._fast_sampler is None:
                self._fast_sampler = self._new_decoder(demand)
                self._fast_sampler.expert_table = self.expert_table
            with self._fast_sampler.decoding(demand, completions.sampling, self._binder(completions.sampling)):
                scheduler = Scheduler(self._fast_sampler, completions.requests, completions, batch_size, sync_interval)
                yield scheduler
        self.options.preempted = (self.options.preempted or 0) + scheduler.preempted

    def _demand(self, requests: Sequence[Request], batch_size: int) -> Demand:
        """What these requests ask of the KV cache."""
        options = self.options
        if options.kept_kv_mb is not None:
            kept_bytes = options.kept_kv_mb * 2**20
        elif self._cache_grows_with_use:
            kept_bytes = max(KEPT_SHARE * options.kv_cache_bytes(), LEAST_KEPT_BYTES)
        else:
            kept_bytes = math.inf
        # `max_new_tokens` counts a continuation's stem.
        longest_prompt = max(len(request.prompt_ids) - request.stem_length for request in requests)
        return Demand(
            budget=options.kv_cache_bytes(),
            batch_size=batch_size,
            completions=len(requests),
            longest=longest_prompt + requests[0].sampling.max_new_tokens,
            kept_bytes=kept_bytes,
            is_set=options.kv_cache_mb is not None,
        )

    @property
    def _cache_grows_with_use(self) -> bool:
        """Whether the KV cache takes memory only as it fills, and not all at once."""
        return True

    @property
    @abstractmethod
    def on_cpu(self) -> bool: ...

    @abstractmethod
    def _scoring(self) -> AbstractContextManager[None]:
        """The context in which `_score` and `_answer` run."""

    @abstractmethod
    def _score(self, turns: Sequence[Turn], trunks: Any, temperature: float, chunk_bytes: float) -> Scored:
        """Passes the turns through the model and its head."""

    @property
    @abstractmethod
    def _blocks(self) -> Sequence[Any]:
        """The model's transformer blocks, in order."""

    @abstractmethod
    def _recording_outputs(self, blocks: Mapping[str, Any]) -> AbstractContextManager[dict[str, Array]]:
        """Yields a dictionary, in which a pass leaves each block's hidden states under the block's name."""

    @abstractmethod
    def _states_at(self, hidden: Array, slots: prefix_tree.Ints) -> Array:
        """The float32 vectors at `slots` of `hidden`, which is [rows, tokens, width]."""

    @abstractmethod
    def _answer(
        self, queries: list[Query], states: Array, temperature: float, chunk_bytes: float, rescore: Rescoring | None
    ) -> dict[str, Array]:
        """What `queries` ask of whole distributions, from one state for each sampled token."""

    @abstractmethod
    def _sampling(self) -> AbstractContextManager[None]:
        """The context in which both paths sample."""

    @abstractmethod
    def _sample_plain(self, requests: Sequence[Request]) -> list[Turn]:
        """Samples with the model's own KV cache."""

    @abstractmethod
    def _new_decoder(self, demand: Demand) -> Any:
        """The framework's `Decoder`, which the scheduler drives on the fast path."""


class Snapshot(Network):
    """A network frozen at its present trained weights. For an adapter, this gives a reference without a second base."""

    def __init__(self, network: LanguageNetwork) -> None:
        self._network = network
        self._weights = network.trained_weights()

    def forward(self, turns: Sequence[Turn]) -> dict[str, Array]:
        with self._network.using(self._weights), self._network.routes.paused():
            return self._network.forward(turns)

    def forward_each(self, batches: Sequence[Sequence[Turn]]) -> Iterator[dict[str, Array]]:
        # All outputs are computed at once, so that the policy has its own weights back before the caller goes on.
        with self._network.using(self._weights), self._network.routes.paused():
            outputs = list(polling(self._network.forward_each(batches)))
        return iter(outputs)

    def split(self, turns: Sequence[Turn], max_tokens: int) -> list[list[Turn]]:
        return self._network.split(turns, max_tokens)

    def frozen_head(self) -> Any:
        return self._network.frozen_head()
