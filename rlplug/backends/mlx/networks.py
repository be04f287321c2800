"""An mlx-lm model as a policy or a critic. `MLXEngine` creates these.

`backends/language_network.py` describes the overridden methods. The terms, with the files that say more:

- The *fast path* computes a shared prefix once. A *probe* compares it with the model's own forward pass (`probe.py`).
- A *trunk* is a long prefix that several micro-batches share (`trunks.py`).
- A `TreeReader` runs the model on a prefix tree. A `Layout` arranges the tree's tokens as a batch, and a token's *slot*
  is its index there (`attention.py`).
- The *working copy* is the trained weights, rounded to the precision that the model computes in (`rounding.py`).
- The *frozen blocks* are the model's first blocks, below all that an adapter trains (`frozen_blocks.py`).
- A token's *route* is a hash of the experts that it went to (`experts.py`).
- A `Demand` is what one call of the sampler asks of the KV cache (`backends/pages.py`).
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_map

from rlplug.backends import prefix_tree
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.language_network import LanguageNetwork, LanguagePolicy, Scored
from rlplug.backends.lora import Adapter
from rlplug.backends.mlx import export, lora, plain, probe
from rlplug.backends.mlx.arrays import is_float
from rlplug.backends.mlx.attention import Layout
from rlplug.backends.mlx.decoding.decoder import Decoder
from rlplug.backends.mlx.distributions import Unembedding, answer
from rlplug.backends.mlx.experts import Choices, RouteLog, SampledRoutes, routes_of
from rlplug.backends.mlx.frozen_blocks import FrozenBlocks, count_frozen_blocks
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.images import Vision
from rlplug.backends.mlx.loading import frozen_tower
from rlplug.backends.mlx.modules import body_of, embedding_of, extend, extended, holding, set_training
from rlplug.backends.mlx.rounding import WorkingCopy
from rlplug.backends.mlx.router_replay import Routers
from rlplug.backends.mlx.source import Source
from rlplug.backends.mlx.trees import Stores, TreeReader
from rlplug.backends.mlx.trunks import NO_TRUNKS, Trunks, frozen_caches
from rlplug.backends.pages import Demand
from rlplug.backends.processors import Rescoring
from rlplug.backends.router_replay import refuse
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image
from rlplug.interfaces.queries import Query
from rlplug.interfaces.types import Request, Turn

logger = logging.getLogger(__name__)
FROZEN_OUTPUT_SHARE = 1 / 8
"""The frozen blocks' saved output may take this share of the KV budget, on top of it. It is small beside the keys."""


class Transformer(LanguageNetwork):
    """The base of a policy and a critic. `model` is mlx-lm's. `module` is what trains: a critic has its own."""

    reader: TreeReader
    vision: Vision | None = None
    """It is made for the first image."""
    _fast_sampler: Decoder | None

    def __init__(
        self, model: Any, source: Source, tokenizer: ChatTokenizer, options: Framework, dtype: mx.Dtype
    ) -> None:
        self.module = self.model = model
        self.source = source
        self.tokenizer = tokenizer
        self.options = options
        self.dtype = dtype
        self.working_copy = WorkingCopy(dtype, options.rounding, lora.trained_names(model, source.names), source.exempt)
        if tree_flatten(model.trainable_parameters()):
            probe.check_trainable(model)
        # A tower reads several patches for each token that it makes, and the memory plan cannot know how many.
        if "tower" in model and options.gradient_checkpointing is not False:
            for block in model.tower.blocks:
                extend(block, _Checkpointed)
        self.head = Head.of(model) if options.fast else None
        if options.fast:
            reason, only_in_training = self._run_probe()
            self.choose_path(fast=True, reason=reason, only_in_training=only_in_training)
        else:
            self.choose_path(fast=False, reason=None)

    def _run_probe(self) -> tuple[str | None, bool]:
        """Why the model cannot take the fast path, or None, and whether sampling may take it all the same."""
        if not self.head or embedding_of(body_of(self.model)) is None:
            return f"the head of {self.model.model_type} cannot be chunked", False
        config_failure = probe.unsupported_config(self.model, self.source.config)
        if config_failure:
            return config_failure, False
        self.reader = TreeReader(self.model)
        return self._failure_of(probe.Probe(self.model, self.reader, self.head))

    def _failure_of(self, checks: probe.Probe) -> tuple[str | None, bool]:
        training_failure = checks.training_failure()
        decoding_failure = checks.decoding_failure()
        if decoding_failure:
            return training_failure or decoding_failure, False
        deep_tree_failure = self.reader.attends_in_runs and checks.deep_tree_failure()
        if deep_tree_failure:
            self.reader.attends_in_runs = False
            logger.warning("Memory will grow with the square of a long sequence's length: %s.", deep_tree_failure)
        return training_failure, True

    def prepare_images(self, image: Image) -> None:
        processor = self.tokenizer.images
        tower = self.model.get("tower") or frozen_tower(self.source, processor, self.options, self.dtype)
        self.vision = Vision(self.model, processor, tower)
        if not self.shares_prompts:
            return
        assert self.head is not None
        self.reader.vision = thumbnail = self.vision.thumbnail(image)
        try:
            image_tokens = [image.token] * thumbnail.features.shape[1]
            reason, only_in_training = self._failure_of(probe.Probe(self.model, self.reader, self.head, image_tokens))
        finally:
            self.reader.vision = self.vision
        if reason and self.expert_table is not None:
            refuse(f"it needs the fast path, and with an image, {reason}")
        if reason:
            self.choose_path(fast=True, reason=f"with an image, {reason}", only_in_training=only_in_training)

    def constants(self) -> list[Any]:
        """What a clone shares with this network."""
        # Frozen weights need not be listed, since a copy of an MLX array shares its memory.
        return [self.dtype, self.tokenizer.images] if self.vision else [self.dtype]

    def adapter(self) -> Adapter | None:
        return lora.adapter_of(self.model)

    def trained_weights(self) -> Any:
        return self.model.trainable_parameters()  # An update makes new arrays, and leaves these as they are.

    def using(self, weights: Any) -> AbstractContextManager[None]:
        return holding(self.model, weights)

    def save_merged(self, folder: Path, dtype: str) -> None:
        export.save_merged(self.model, self.source, folder, getattr(mx, dtype), self.options.rounding)

    @contextmanager
    def computing(self, recompute: bool = False) -> Iterator[None]:
        """Computes with the working copy in place of the float32 weights. It may be nested.

        `recompute` turns activation checkpointing on meanwhile.
        """
        with ExitStack() as stack:
            stack.enter_context(self.using(self.working_copy.of(self.model)))
            if recompute:
                for layer in self.model.layers:
                    stack.enter_context(extended(layer, _Checkpointed))
            yield

    @abstractmethod
    def outputs(self, turns: Sequence[Turn], trunks: Trunks) -> dict[str, mx.array]:
        """`forward`, for turns that all begin with `trunks`."""

    def forward(self, turns: Sequence[Turn]) -> dict[str, mx.array]:
        self.meet_images_of([turns])
        return self.outputs(turns, NO_TRUNKS)

    def forward_each(self, batches: Sequence[Sequence[Turn]]) -> Iterator[dict[str, mx.array]]:
        """Scores each micro-batch, and computes each trunk once. Training goes through `MLXOptimizer` instead."""
        self.meet_images_of(batches)
        trunks = NO_TRUNKS
        for turns, walk in zip(batches, self.walks(batches), strict=True):
            for end in walk.new:
                trunks = self.with_trunk(turns[0].prompt_ids[:end], trunks)
            yield self.outputs(turns, trunks)
            trunks = trunks.first(walk.stay)

    def with_trunk(self, tokens: list[int], before: Trunks) -> Trunks:
        """Computes one more trunk, and returns `before` with it added. `tokens` runs from position 0 to its end."""
        stores = self.read_trunk(tokens, before)
        # The frozen blocks' keys and values stay lazy, since a pass may skip those blocks.
        mx.eval(stores[frozen_caches(self.model, len(stores)) :])
        return Trunks([*before.tokens, tokens], [*before.stores, stores])

    def read_trunk(self, tokens: list[int], before: Trunks) -> Stores:
        """Each layer's keys and values, or recurrent state, for the part of `tokens` that follows `before`."""
        layout = self.reader.layout(prefix_tree.Tree.of([tokens]), np.arange(before.end, len(tokens)))
        with self.computing(self.options.recomputes_layers):
            caches = self.reader.caches(layout, before.stores)
            self._read(layout, caches)
        return [cache.stores for cache in caches]

    def states(self, turns: Sequence[Turn], trunks: Trunks) -> tuple[mx.array, prefix_tree.Ints]:
        """The hidden state of every token of a pass, and which of them predicts each sampled token."""
        if not self.shares_prefixes:
            return plain.forward(self.model, body_of(self.model), turns, self.vision)
        tree = prefix_tree.Tree.of([prefix_tree.inputs(turn) for turn in turns])
        layout = self.reader.layout(tree, np.arange(trunks.end, len(tree.tokens)))
        caches = self.reader.caches(layout, trunks.stores) if trunks.end else None
        return self._read(layout, caches), layout.slots[prefix_tree.predictors(turns, tree.paths)]

    def drop_activations(self) -> None:
        super().drop_activations()
        if self._frozen_blocks:
            self._frozen_blocks.drop()

    @property
    def _frozen_blocks(self) -> FrozenBlocks | None:
        return self._fast_sampler.frozen if self._fast_sampler else None

    def _read(self, layout: Layout, caches: list[Any] | None) -> mx.array:
        """The hidden states of a prefix tree, from the sampler's output of the frozen blocks where that was kept."""
        if not self._frozen_blocks:
            return self.reader.hidden_states(layout, caches)
        with self._frozen_blocks.skipped(layout) as is_skipped:
            if is_skipped:
                self.shortened_passes += 1
            return self.reader.hidden_states(layout, caches)


class PolicyNetwork(LanguagePolicy, Transformer):
    _fast_sampler: Decoder | None

    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        if tree_flatten(model.trainable_parameters()):
            export.warn_if_not_exportable(model, self.source)
        self._route_log = RouteLog(model)
        self._routers: Routers | None = None
        self._is_computing = False
        self._pending_routes: list[tuple[Sequence[Turn], prefix_tree.Ints, Choices]] = []

    @property
    def on_cpu(self) -> bool:
        return mx.default_device() == mx.cpu

    @contextmanager
    def computing(self, recompute: bool = False) -> Iterator[None]:
        """`Transformer.computing`, which also compares the passes' routes with the sampler's.

        That waits until the outermost context ends, since evaluating within a gradient's trace keeps all activations.
        """
        is_outermost = not self._is_computing
        self._is_computing = True
        try:
            with super().computing(recompute):
                yield
            if is_outermost:
                for turns, slots, choices in self._pending_routes:
                    self.routes.compare(turns, np.array(routes_of(choices))[slots])
        finally:
            if is_outermost:
                self._is_computing = False
                self._pending_routes = []
                if self._routers:
                    self._routers.impose(None)

    def prepare_images(self, image: Image) -> None:
        super().prepare_images(image)
        self._route_log.take()  # Discards the experts' choices in the probe.

    def _make_routers_follow(self) -> None:
        self._routers = Routers(self.model, self._route_log)
        width = embedding_of(body_of(self.model))(mx.array([0])).shape[-1]
        self._routers.probe(self.model, self._route_log, width)

    def _read(self, layout: Layout, caches: list[Any] | None) -> mx.array:
        if self._routers:
            experts = self.experts_to_replay(layout.tree, layout.nodes.ravel())
            self._routers.impose(None if experts is None else mx.array(experts))
        return super()._read(layout, caches)

    def _scoring(self) -> AbstractContextManager[None]:
        return self.computing(self.options.recomputes_layers)

    def _score(self, turns: Sequence[Turn], trunks: Trunks, temperature: float, chunk_bytes: float) -> Scored:
        targets = mx.array(prefix_tree.targets(turns))
        if self.head:
            states, slots = self.states(turns, trunks)
            distinct, rows = _distinct(states, slots)
            logprobs, entropy = self.head.score(distinct, rows, targets, temperature, chunk_bytes)
        else:
            states, slots = plain.forward(self.model, self.model, turns, self.vision)
            logprobs, entropy = plain.score(states[mx.array(slots)], targets, temperature)
        choices = self._route_log.take()
        if choices:
            self._pending_routes.append((turns, slots, choices))
        return Scored(logprobs, entropy, states, mx.array(slots), slots)

    @property
    def _blocks(self) -> Sequence[Any]:
        return list(self.model.layers)

    @contextmanager
    def _recording_outputs(self, blocks: Mapping[str, Any]) -> Iterator[dict[str, mx.array]]:
        recorded: dict[str, mx.array] = {}
        with ExitStack() as stack:
            for block in blocks.values():
                stack.enter_context(extended(block, _KeepingOutput))
                stack.callback(vars(block).pop, "kept_output", None)
            yield recorded
            for name, block in blocks.items():
                if "kept_output" in vars(block):
                    recorded[name] = block.kept_output

    def _states_at(self, hidden: mx.array, slots: prefix_tree.Ints) -> mx.array:
        return hidden.flatten(0, 1)[mx.array(slots)].astype(mx.float32)

    def _answer(
        self, queries: list[Query], states: mx.array, temperature: float, chunk_bytes: float, rescore: Rescoring | None
    ) -> dict[str, mx.array]:
        head = self.head.unembedding() if self.head else Unembedding()
        if queries[0].states:
            self._frozen_head = head
        return answer(queries, states, head, temperature, chunk_bytes, rescore)

    def read_trunk(self, tokens: list[int], before: Trunks) -> Stores:
        stores = super().read_trunk(tokens, before)
        self._route_log.take()  # Discards the experts' choices, which hold the trunk's activations in memory.
        return stores

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        set_training(self.model, False)
        try:
            with self.computing():
                yield
        finally:
            set_training(self.model, True)

    def _sample_plain(self, requests: Sequence[Request]) -> list[Turn]:
        sampled = SampledRoutes(self._route_log, len(requests))
        bind = self._binder(requests[0].sampling)
        turns = plain.sample(self.model, requests, self.tokenizer, sampled, bind, self.vision)
        if self._route_log:
            self.routes.sampled(turns, sampled.routes)
        return turns

    def refused_graphs(self) -> int | None:
        """1 if the compiled decode step failed its probe, and 0 if it passed. None if it was not tried."""
        if not self._compiles or self._fast_sampler is None:
            return None
        return 0 if self._fast_sampler.compiled else 1

    @property
    def _compiles(self) -> bool:
        if self.options.compile is None:
            return not self.on_cpu
        return self.options.compile

    def _new_decoder(self, demand: Demand) -> Decoder:
        """A decoder that is compiled, and keeps the frozen blocks' output, as far as each passes its probe."""
        assert self.head is not None
        heads = self.source.config.get("num_attention_heads", 1)
        build = partial(Decoder, self.model, self.reader, self.head, self._route_log, query_heads=heads)
        compiled = self._compiles
        if compiled:
            reason = probe.compiled_decoding_failure(build, self.reader, self.dtype)
            if reason:
                logger.warning("Decoding runs without mx.compile: %s.", reason)
                compiled = False

        budget = min(demand.kept_bytes, FROZEN_OUTPUT_SHARE * demand.budget)
        # With experts, the trainer must choose its own routes in every block, to compare them with the sampler's.
        if not budget or not self.shares_prefixes or self._route_log:
            return build(compiled)
        frozen_blocks = count_frozen_blocks(self.model)
        if not frozen_blocks:
            return build(compiled)
        unlimited = FrozenBlocks(self.model, frozen_blocks, math.inf)
        reason = probe.frozen_blocks_failure(build(compiled, unlimited), self.reader, self.dtype)
        if reason:
            logger.warning("The blocks below the adapter pass again in training: %s.", reason)
            return build(compiled)
        return build(compiled, FrozenBlocks(self.model, frozen_blocks, budget))


class CriticNetwork(Transformer):
    """The model's body under a linear value head that starts at zero."""

    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        body = body_of(model)
        if body is None:
            raise RlplugError(f"MLX cannot put a value head on a {model.model_type} model. Use backend=torch.")
        self.module = nn.Module()
        self.module.model = body
        if "tower" in model:
            self.module.tower = model.tower
        width = body(mx.array([[0]]), cache=None).shape[-1]
        self.module.value_head = nn.Linear(width, 1).apply(mx.zeros_like)

    def outputs(self, turns: Sequence[Turn], trunks: Trunks) -> dict[str, mx.array]:
        with self.computing(self.options.recomputes_layers):
            states, slots = self.states(turns, trunks)
            hidden, rows = _distinct(states, slots)
        return {"values": self.module.value_head(hidden.astype(mx.float32))[rows, 0]}


def _distinct(hidden: mx.array, slots: prefix_tree.Ints) -> tuple[mx.array, mx.array]:
    """The states at `slots` without repeats, and `rows` such that `states[rows]` equals `hidden[slots]`."""
    distinct, rows = np.unique(slots, return_inverse=True)
    return hidden[mx.array(distinct)], mx.array(rows)


class _KeepingOutput(nn.Module):
    """A mixin for a block, which keeps the hidden states that it returns."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)
        # Plain assignment registers an array as a parameter.
        object.__setattr__(self, "kept_output", output[0] if isinstance(output, tuple | list) else output)
        return output


class _Checkpointed(nn.Module):
    """A mixin that gives a block activation checkpointing.

    `mx.checkpoint` treats what a function captures as constant. So the block's weights, its float inputs, and what its
    cache carries over from a trunk are all passed as arguments.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        leaves = [value for _, value in tree_flatten([args, kwargs])]
        floats = [value for value in leaves if is_float(value)]
        caches = [value for value in leaves if hasattr(value, "carried")]
        # The arguments with an Ellipsis in the place of each float array.
        template = tree_map(lambda value: ... if is_float(value) else value, [args, kwargs])

        def run(weights: Any, floats: list[mx.array], carried: Stores) -> Any:
            remaining = iter(floats)
            args, kwargs = tree_map(lambda value: next(remaining) if value is ... else value, template)
            for cache, arrays in zip(caches, carried, strict=True):
                cache.carried = arrays
            with holding(self, weights):
                output = call(*args, **kwargs)
            return output, [cache.stores for cache in caches]

        output, stores = mx.checkpoint(run)(self.trainable_parameters(), floats, [cache.carried for cache in caches])
        for cache, arrays in zip(caches, stores, strict=True):
            cache.stores = arrays
        return output
