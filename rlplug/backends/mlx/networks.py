"""An mlx-lm model as a policy or a critic, on the fast path where that is exact."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_map

from rlplug.backends import prefix_tree
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.language_network import LanguageNetwork
from rlplug.backends.lora import Adapter
from rlplug.backends.mlx import decoding, export, lora, plain, probe
from rlplug.backends.mlx.arrays import is_float
from rlplug.backends.mlx.experts import Choices, RouteLog, SampledRoutes, routes_of
from rlplug.backends.mlx.head import Head
from rlplug.backends.mlx.modules import body_of, embedding_of, extended, holding, set_training
from rlplug.backends.mlx.rounding import WorkingCopy
from rlplug.backends.mlx.source import Source
from rlplug.backends.mlx.trees import TreeReader
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions

logger = logging.getLogger(__name__)


class Transformer(LanguageNetwork):
    reader: TreeReader

    def __init__(
        self, model: Any, source: Source, tokenizer: ChatTokenizer, options: Framework, dtype: mx.Dtype
    ) -> None:
        self.module = self.model = model
        self.source, self.tokenizer, self.options, self.dtype = source, tokenizer, options, dtype
        self.working_copy = WorkingCopy(dtype, options.rounding, lora.trained_names(model, source.names), source.exempt)
        probe.check_trainable(model)
        self.head = Head.of(model) if options.fast else None
        self.choose_path(options.fast, *(self._obstacle() if options.fast else (None, False)))

    def _obstacle(self) -> tuple[str | None, bool]:
        """Why the model cannot take the fast path, and whether that holds only for training."""
        if not self.head or embedding_of(body_of(self.model)) is None:
            return f"the head of {self.model.model_type} cannot be chunked", False
        if obstacle := probe.obstacle_in_config(self.model, self.source.config):
            return obstacle, False
        self.reader = TreeReader(self.model)
        trial = probe.Probe(self.model, self.reader)
        in_training = trial.training()
        if in_decoding := trial.decoding():
            return in_training or in_decoding, False
        if obstacle := trial.deep_trees():
            self.reader.attends_in_runs = False
            logger.warning("Memory will grow with the square of a long sequence's length: %s.", obstacle)
        return in_training, True

    def constants(self) -> list[Any]:
        return [self.dtype]  # A copy of an array shares its memory as it is.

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
        """Puts the working copy in the place of the float32 masters. Entered again, it finds nothing left to round."""
        with ExitStack() as stack:
            stack.enter_context(self.using(self.working_copy.of(self.model)))
            for layer in self.model.layers if recompute else ():
                stack.enter_context(extended(layer, _Recomputed))
            yield

    def states(self, turns: Sequence[Turn]) -> tuple[mx.array, prefix_tree.Ints]:
        """The hidden state of every token of a pass, and which of them predicts each sampled token."""
        if not self.shares_prefixes:
            return plain.forward(body_of(self.model), turns)
        layout = self.reader.layout(prefix_tree.Tree.of([prefix_tree.inputs(turn) for turn in turns]))
        return self.reader.hidden_states(layout), layout.slots[prefix_tree.predictors(turns, layout.tree.paths)]


class PolicyNetwork(Transformer):
    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        export.warn_if_not_exportable(model, self.source)
        self._route_log, self._is_computing = RouteLog(model), False
        self._routed: list[tuple[Sequence[Turn], prefix_tree.Ints, Choices]] = []

    @contextmanager
    def computing(self, recompute: bool = False) -> Iterator[None]:
        """Routes are read on leaving the outermost. While a gradient is traced, that would keep every activation."""
        was_computing, self._is_computing = self._is_computing, True
        try:
            with super().computing(recompute):
                yield
            for turns, slots, choices in () if was_computing else self._routed:
                self.routes.compare(turns, routes_of(choices)[slots])
        finally:
            self._is_computing = was_computing
            if not was_computing:
                self._routed = []

    def forward(self, turns: Sequence[Turn]) -> dict[str, mx.array]:
        (temperature,) = {turn.sampling.logprob_temperature for turn in turns}
        targets = mx.array(prefix_tree.targets(turns))
        with self.computing(self.options.gradient_checkpointing):
            if self.head:
                hidden, slots = self.states(turns)
                chunk_bytes = self.options.head_chunk_bytes(mx.default_device() == mx.cpu)
                logprobs, entropy = self.head.score(*_distinct(hidden, slots), targets, temperature, chunk_bytes)
            else:
                logits, slots = plain.forward(self.model, turns)
                logprobs, entropy = plain.score(logits[mx.array(slots)], targets, temperature)
            if choices := self._route_log.take():
                self._routed.append((turns, slots, choices))
        return {"logprobs": logprobs, "entropy": entropy}

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        sampled = SampledRoutes(self._route_log, len(requests))
        set_training(self.model, False)
        try:
            with self.computing():
                if self.head and self.shares_prompts:
                    completions = Completions(requests, self.tokenizer)
                    decoding.decode(self.reader, self.head, requests, completions, sampled)
                    turns = completions.turns()
                else:
                    turns = plain.sample(self.model, requests, self.tokenizer, sampled)
        finally:
            set_training(self.model, True)
        if self._route_log:
            self.routes.sampled(turns, sampled.routes)
        return turns


class CriticNetwork(Transformer):
    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        if (body := body_of(model)) is None:
            raise RlplugError(f"MLX cannot put a value head on a {model.model_type} model. Use backend=torch.")
        self.module = nn.Module()
        self.module.model = body
        self.module.value_head = nn.Linear(body(mx.array([[0]]), cache=None).shape[-1], 1).apply(mx.zeros_like)

    def forward(self, turns: Sequence[Turn]) -> dict[str, mx.array]:
        with self.computing(self.options.gradient_checkpointing):
            hidden, rows = _distinct(*self.states(turns))
        return {"values": self.module.value_head(hidden.astype(mx.float32))[rows, 0]}


def _distinct(hidden: mx.array, slots: prefix_tree.Ints) -> tuple[mx.array, mx.array]:
    """The states at `slots`, each once, and which of them each slot has."""
    distinct, rows = np.unique(slots, return_inverse=True)
    return hidden[mx.array(distinct)], mx.array(rows)


class _Recomputed(nn.Module):
    """A block with gradient checkpointing. What it captures counts as constant, so all floats must be arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        floats = [value for _, value in tree_flatten([args, kwargs]) if is_float(value)]
        others = tree_map(lambda value: ... if is_float(value) else value, [args, kwargs])

        def run(weights: Any, floats: list[mx.array]) -> Any:
            remaining = iter(floats)
            args, kwargs = tree_map(lambda value: next(remaining) if value is ... else value, others)
            with holding(self, weights):
                return call(*args, **kwargs)

        return mx.checkpoint(run)(self.trainable_parameters(), floats)
