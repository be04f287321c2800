"""The torch `Decoder`: runs the prefills and decode steps that `backends/scheduler.py` asks for.

`PolicyNetwork` makes one and keeps it, so that the KV cache and the CUDA graphs last from one call to the next. A
decode step is the model's own forward pass on one token of each row, with a layout from `step.py` for attention.

A *row* is one sequence of the batch, a *page* holds the keys and values of a few consecutive tokens, and a *layout*
computes attention for the model's blocks. A token's *route* is a hash of the experts that it went to. The scheduler
documents `copy`, `prefill` and `decode`.

A `Demand` is what one call of the sampler asks of the KV cache, and a `Footprint` the cache's bytes for each token and
sequence. The *host* is the CPU, and a *host synchronisation* is a wait for the device's results.
`backends/processors.py` explains a `Chain` of logits processors and its *progress*.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlplug.backends.pages import Demand, PagePool, power_of_two
from rlplug.backends.prefix_tree import Ints
from rlplug.backends.processors import Binder, Chain
from rlplug.backends.router_replay import ExpertTable
from rlplug.backends.scheduler import DecodeRow, Drawn, Prefill, make_writable, page_tables
from rlplug.backends.torch.decoding.cache import CacheShape, KVCache
from rlplug.backends.torch.decoding.graphs import Graphs, StepOutputs, compiled_blocks
from rlplug.backends.torch.decoding.memory import FEWEST_ROWS, CacheMemory
from rlplug.backends.torch.decoding.prefill import PrefillLayout
from rlplug.backends.torch.decoding.step import BagStep, FusedStep, StepLayout
from rlplug.backends.torch.experts import fused_experts, recording_choices, routes_of, side_by_side
from rlplug.backends.torch.kernels import paged
from rlplug.backends.torch.kernels.attention import hidden_states, tree_attention, tree_states
from rlplug.backends.torch.kernels.compiling import failure_reason
from rlplug.backends.torch.kernels.cpu import PackedWeights
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.sampling import draw, top_tokens
from rlplug.backends.torch.towers import decoder_of
from rlplug.backends.torch.transfers import upload
from rlplug.backends.torch.vision import Vision
from rlplug.interfaces.types import Floats, Sampling

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mode:
    """Which speed-ups a decode step uses. `trial.py` tests each one before it is turned on."""

    fused: bool = False
    """Paged attention in a CUDA kernel."""
    compiled: bool = False
    """Transformer blocks under `torch.compile`."""
    captured: bool = False
    """The whole step as a CUDA graph. It needs `fused`."""
    packed: bool = False
    """Weights that are laid out for a CPU's matmuls."""


@dataclass(frozen=True)
class StaticInputs:
    """The inputs of a fused step, on the device. They are written in place, since CUDA graphs hold their addresses."""

    tokens: Tensor
    """[rows]."""
    positions: Tensor
    """[rows]."""
    offsets: Tensor
    """[rows]: what each row's images add to its rotary position."""
    tables: Tensor
    """[rows, pages]: the page tables."""


@dataclass(frozen=True)
class CapturedProcessors:
    """CUDA graphs of a step that goes on through the head and the logits processors, and the tensors they write."""

    graphs: Graphs
    progress: Tensor
    """[1 + processors, rows]."""
    logits: Tensor
    """[rows, vocabulary]."""


class Decoder:
    def __init__(
        self, model: Any, head: Head, dtype: torch.dtype, flex: bool, mode: Mode, vision: Vision | None = None
    ) -> None:
        """`flex` is whether prefills may use FlexAttention. Only prompts with images need `vision`."""
        self._vision = vision
        self._model = model
        self._head = head
        self._dtype = dtype
        self._flex = flex
        self._device = model.device
        self.mode = mode
        self.vocabulary_size = head.linear.out_features
        self.shape = CacheShape.of(model, dtype, mode.fused)
        self.footprint = self.shape.footprint
        self._kernels: dict[int, paged.Kernel] = {}
        if mode.fused:
            for index, layer in self.shape.attention.items():
                self._kernels[index] = paged.kernel_for(layer, self._device, dtype)
        self._experts = list(fused_experts(model).values())
        self.expert_table: ExpertTable | None = None
        """If it is set before the first decoding, prefills fill it, and `Drawn` has the decode steps' experts."""
        self._memory = CacheMemory(self.shape, self._device, self.vocabulary_size)
        self._inputs: StaticInputs | None = None
        self._graphs: Graphs | None = None
        self._processing_graphs: dict[Chain, CapturedProcessors | None] = {}
        """None for processors that cannot be captured. They run after the graph of the model."""
        self._captured_with: list[int] = []
        """The sizes and addresses that `_inputs` and all the graphs depend on."""
        self._chain: Chain | None = None
        self._weight_versions: list[int] = []
        self._packed: PackedWeights | None = None
        self._packed_head: Head | None = None
        """Replaces `_head` within `decoding`, in the packed mode."""
        self.fewest_rows = FEWEST_ROWS
        """The smallest batch size to which a compiled or captured step is padded."""

    @property
    def pool(self) -> PagePool:
        return self._memory.pool

    @property
    def cache(self) -> KVCache:
        return self._memory.cache

    def drop(self) -> None:
        """Frees the KV cache and the packed weights. CUDA graphs stay, since they hold only addresses."""
        self._memory.release()
        self._packed = None

    @contextmanager
    def decoding(self, demand: Demand, sampling: Sampling, bind: Binder | None = None) -> Iterator[None]:
        """Prepares the model and the KV cache. `copy`, `prefill`, `decode` and `hidden` work only within it.

        `bind` gives the logits processors, if `sampling` has any.
        """
        self._sampling = sampling
        # Before inference mode begins, since training uses the processors' arrays too.
        self._chain = bind(self._head.linear.out_features) if bind else None
        self._drop_if_weights_changed()
        with ExitStack() as stack:
            stack.enter_context(tree_attention(self._model))
            stack.enter_context(torch.inference_mode(self._device.type == "cpu" and not self.mode.compiled))
            stack.enter_context(torch.no_grad())
            self._choices = stack.enter_context(recording_choices(self._experts))
            if self.mode.compiled:
                stack.enter_context(compiled_blocks(decoder_of(self._model)))
            if self.mode.packed:
                stack.enter_context(self._packed_weights(rows=min(demand.batch_size, demand.completions)))
            try:
                self._memory.hold(demand)
                if self.mode.fused:
                    self._prepare_graphs()
                if self._graphs and self._chain and self._chain not in self._processing_graphs:
                    self._processing_graphs[self._chain] = self._capture_processors(self._chain)
                yield
            except BaseException:  # The cache is dropped, since the pool may list pages that were never written.
                self.drop()
                raise

    def copy(self, sources: Ints, targets: Ints) -> None:
        self.cache.copy(sources, targets)

    def prefill(self, prefill: Prefill) -> list[Any]:
        if self._vision:
            prefill = replace(prefill, tree=replace(prefill.tree, bidirectional=self._vision.bidirectional))
        layout = PrefillLayout(prefill, self.cache, self._dtype, self._flex)
        tree_states(self._model, prefill.tree, prefill.nodes, layout, self._vision)
        if self.expert_table is not None:
            experts = side_by_side(self._choices).short().numpy(force=True)
            self.expert_table.add_nodes(prefill.tree, prefill.nodes, experts)
        return layout.states

    def decode(self, rows: Sequence[DecodeRow], uniforms: Floats) -> Drawn:
        """Takes all the steps with one host synchronisation, at the end.

        So a row that draws an end token goes on to the last step, and the host drops what follows that token.
        """
        head = self._packed_head or self._head
        tokens, step = self._start_steps(rows)
        chain = self._chain
        captured = self._captured_processors
        progress = self._start_processors(chain, rows) if chain else None
        row_of_completion: Tensor | slice = slice(len(rows))
        if uniforms.shape[1] > len(rows):  # Equal completions share a row, but only if steps are taken one at a time.
            counts = [len(row.completions) for row in rows]
            row_of_completion = upload(np.repeat(np.arange(len(rows)), counts), self._device)
        drawn_tokens: list[Tensor] = []
        logprob_bits: list[Tensor] = []  # As integers, so that one copy takes everything to the host.
        routes: list[Tensor] = []
        details: list[dict[str, Tensor]] = []
        for step_uniforms in upload(uniforms, self._device):
            if drawn_tokens:
                tokens[: len(rows)] = drawn_tokens[-1]
            hidden, step_routes = step()
            logits = captured.logits[: len(rows)] if captured else head.logits(hidden[: len(rows)])
            step_details = {}
            if chain and progress is not None:
                if not captured:
                    logits = _processed(chain, logits, tokens[: len(rows)], progress)
                logits = chain.floored(logits, self._sampling.logprob_temperature)
                step_details["processor_states"] = progress[1:].T[row_of_completion].clone()
            logits = logits[row_of_completion]
            drawn, logprobs = draw(logits, step_uniforms, self._sampling)
            details.append(step_details | top_tokens(logits, self._sampling))
            del logits  # Before the next step's are computed.
            drawn_tokens.append(drawn)
            logprob_bits.append(logprobs.view(torch.int32))
            if step_routes is not None:
                routes.append(step_routes[row_of_completion].clone())  # The next replay overwrites a graph's outputs.
        hashes = [step_routes[:, 0] for step_routes in routes]
        fields = [torch.stack(field).long() for field in (drawn_tokens, logprob_bits, hashes) if field]
        result = _read(torch.stack(fields, 1))
        if self.expert_table is not None:
            result = replace(result, experts=torch.stack(routes)[..., 1:].short().numpy(force=True))
        stacked = {name: torch.stack([step[name] for step in details]).numpy(force=True) for name in details[0]}
        return replace(result, details=stacked)

    def hidden(self, rows: Sequence[DecodeRow]) -> Tensor:
        """For `probe.py` and `trial.py`: takes one step, and returns its hidden states, [rows, width]."""
        make_writable(self, rows, steps=1)
        _, step = self._start_steps(rows)
        hidden, _ = step()
        return hidden[: len(rows)].clone()

    def _start_steps(self, rows: Sequence[DecodeRow]) -> tuple[Tensor, Callable[[], StepOutputs]]:
        """Returns the input tokens and a function that takes a step.

        Each step moves the rows on by one position. The caller writes the next tokens into the returned tensor.
        """
        size = self._padded_size(len(rows))
        tokens, positions, offsets = np.zeros((3, size), np.int64)
        tokens[: len(rows)] = [row.tokens[-1] for row in rows]
        positions[: len(rows)] = [row.position for row in rows]
        if self._vision and self._vision.has_multimodal_rope:
            for index, row in enumerate(rows):
                if row.rotary_offset is None:
                    row.rotary_offset = self._vision.rotary_offset(row.tokens)
                offsets[index] = row.rotary_offset
        self.cache.arrange_states(rows)
        inputs = self._inputs
        if inputs is None:
            return self._start_unfused_steps(rows, tokens, positions, offsets)
        tables = page_tables(rows, (size, inputs.tables.shape[1]), self.cache.scratch_page)
        inputs.tokens[:size] = upload(tokens, self._device)
        inputs.positions[:size] = upload(positions, self._device)
        inputs.offsets[:size] = upload(offsets, self._device)
        inputs.tables[:size] = upload(tables, self._device)
        captured = self._captured_processors
        step = captured.graphs if captured else self._graphs or self._fused_step
        return inputs.tokens, lambda: step(size)

    @property
    def _captured_processors(self) -> CapturedProcessors | None:
        return self._processing_graphs.get(self._chain) if self._chain else None

    def _start_processors(self, chain: Chain, rows: Sequence[DecodeRow]) -> Tensor:
        """Returns the rows' progress on the device. Each step updates it in place."""
        on_host = chain.progress([row.tokens for row in rows], [row.processor_states for row in rows])
        progress = upload(on_host, self._device)
        captured = self._captured_processors
        if captured is None:
            return progress
        captured.progress.zero_()
        return captured.progress[:, : len(rows)].copy_(progress)

    def _start_unfused_steps(
        self, rows: Sequence[DecodeRow], tokens: Ints, positions: Ints, offsets: Ints
    ) -> tuple[Tensor, Callable[[], StepOutputs]]:
        """Without CUDA's kernels, the positions and page tables stay on the host."""
        most_pages = max(len(row.pages) for row in rows)
        tables = page_tables(rows, (len(tokens), most_pages), self.cache.scratch_page)
        device_tokens = upload(tokens, self._device)
        steps_taken = count()

        def step() -> StepOutputs:
            current = positions + next(steps_taken)
            layout = BagStep(self.cache, self._dtype, tables, current)
            return self._forward(device_tokens, upload(current + offsets, self._device), layout)

        return device_tokens, step

    def _fused_step(self, size: int) -> StepOutputs:
        """One step of the first `size` rows, all on the device. This is what a CUDA graph captures."""
        assert self._inputs is not None
        tokens = self._inputs.tokens[:size]
        positions = self._inputs.positions[:size]
        tables = self._inputs.tables[:size]
        layout = FusedStep(self.cache, self._dtype, self._kernels, tables, positions)
        outputs = self._forward(tokens, positions + self._inputs.offsets[:size], layout)
        positions.add_(1)
        return outputs

    def _forward(self, tokens: Tensor, rotary_positions: Tensor, layout: StepLayout) -> StepOutputs:
        hidden = hidden_states(self._model, tokens, rotary_positions, layout)
        if not self._experts:
            return hidden, None
        routes = routes_of(self._choices)[:, None]
        if self.expert_table is not None:
            routes = torch.cat([routes, side_by_side(self._choices)], 1)
        return hidden, routes

    def _padded_size(self, rows: int) -> int:
        """The batch size for `rows` rows. A compiled or captured step is padded, so that it has only a few sizes."""
        if not (self.mode.compiled or self.mode.captured):
            return rows
        return min(max(power_of_two(rows), self.fewest_rows), self.pool.capacity.rows)

    def _prepare_graphs(self) -> None:
        """Makes the static inputs and captures a graph for each batch size, unless the last ones are still valid."""
        rows = self.pool.capacity.rows
        width = self._memory.table_width
        dependencies = [rows, width, self.cache.scratch_page, self._memory.address]
        dependencies += [weight.data_ptr() for weight in self._model.parameters()]
        if dependencies == self._captured_with:
            return
        self._graphs = None
        self._processing_graphs = {}
        self._captured_with = []
        tokens, positions, offsets = torch.zeros((3, rows), dtype=torch.int64, device=self._device)
        tables = torch.full((rows, width), self.cache.scratch_page, dtype=torch.int32, device=self._device)
        self._inputs = StaticInputs(tokens, positions, offsets, tables)
        if self.mode.captured:
            torch.cuda.empty_cache()  # The allocator frees nothing during a capture, not even the last graphs' pool.
            self._graphs = Graphs(self._fused_step, self._graph_sizes(), self._device)
        self._captured_with = dependencies

    def _graph_sizes(self) -> list[int]:
        return sorted({self._padded_size(size) for size in range(1, self.pool.capacity.rows + 1)})

    def _capture_processors(self, chain: Chain) -> CapturedProcessors | None:
        """Captures the step with these processors, and holds it to their eager results. None if either fails."""
        inputs = self._inputs
        assert inputs is not None
        # A capture takes real steps, which must not write to the pages of the last rows.
        inputs.tables.fill_(self.cache.scratch_page)
        inputs.positions.zero_()
        rows = len(inputs.tokens)
        progress = torch.zeros((1 + len(chain.processors), rows), dtype=torch.int64, device=self._device)
        logits = torch.empty((rows, self._head.linear.out_features), dtype=torch.float32, device=self._device)
        step = partial(self._processing_step, chain, progress, logits)
        try:
            captured = CapturedProcessors(Graphs(step, self._graph_sizes(), self._device), progress, logits)
        except RuntimeError as failure:  # Such as a host synchronisation. Any other error recurs in the eager step.
            reason = failure_reason(failure)
        else:
            if self._replays_as_eager(chain, captured):
                return captured
            reason = "a replay gives other results than their code"
        logger.warning("Decoding runs without its logits processors in CUDA graphs: %s.", reason)
        return None

    def _processing_step(self, chain: Chain, progress: Tensor, logits: Tensor, size: int) -> StepOutputs:
        """`_fused_step`, which also writes the processed `logits` and advances `progress`."""
        assert self._inputs is not None
        hidden, routes = self._fused_step(size)
        logits[:size] = _processed(chain, self._head.logits(hidden), self._inputs.tokens[:size], progress[:, :size])
        return hidden, routes

    def _replays_as_eager(self, chain: Chain, captured: CapturedProcessors) -> bool:
        """Whether two steps on arbitrary tokens give the same states and logits in a graph and outside it."""
        assert self._inputs is not None
        size = self._graph_sizes()[0]
        tokens = self._inputs.tokens[:size]
        progress = captured.progress.zero_()[:, :size].clone()
        for first_token in (3, 5):
            tokens.copy_(torch.arange(first_token, first_token + size) % captured.logits.shape[1])
            hidden, _ = captured.graphs(size)
            expected = _processed(chain, self._head.logits(hidden), tokens, progress)
            has_same_logits = torch.allclose(captured.logits[:size], expected, rtol=0.02, atol=0.02)
            if not (has_same_logits and torch.equal(captured.progress[:, :size], progress)):
                return False
        return True

    @contextmanager
    def _packed_weights(self, rows: int) -> Iterator[None]:
        if self._packed is None:
            windows = {index: layer.window for index, layer in self.shape.attention.items()}
            self._packed = PackedWeights(self._model, rows, self._dtype, windows)
        with self._packed.active() as substitutes:
            # The head is called directly, and not through the model.
            linear: Any = substitutes.get(self._head.linear, self._head.linear)
            self._packed_head = replace(self._head, linear=linear)
            try:
                yield
            finally:
                self._packed_head = None

    def _drop_if_weights_changed(self) -> None:
        weights = list(self._model.parameters())
        versions = [weight._version for weight in weights]
        was_updated = bool(self._weight_versions) and versions != self._weight_versions
        if was_updated:
            self.drop()
        # After the first update, or in a frozen model, no long-lived tensor will land in the KV cache's freed memory.
        if was_updated or not any(weight.requires_grad for weight in weights):
            self._memory.stays_cached = True
        self._weight_versions = versions


def _processed(chain: Chain, logits: Tensor, tokens: Tensor, progress: Tensor) -> Tensor:
    """Advances `progress` in place by the step's input tokens, and returns the processed logits."""
    states = chain.advance(progress, tokens)
    progress[1:] = torch.stack(states)
    progress[0].fill_(1)
    processed: Tensor = chain.process(logits, states)
    return processed


def _read(drawn: Tensor) -> Drawn:
    """The host synchronisation. `drawn` is [steps, fields, completions]: tokens, log-probs' bits, and maybe routes."""
    tokens, logprob_bits, *routes = drawn.cpu().numpy().swapaxes(0, 1)
    return Drawn(tokens, logprob_bits.astype(np.int32).view(np.float32), *routes)
