"""A transformers model as a policy or a critic, on the fast path where that is exact."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlplug.backends import prefix_tree, scheduler
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.hf.unused_weights import add_unused_weights
from rlplug.backends.language_network import LanguageNetwork
from rlplug.backends.lora import Adapter
from rlplug.backends.torch import lora, plain
from rlplug.backends.torch.decoding.decoder import Decoder, Mode
from rlplug.backends.torch.decoding.trial import decoding_mode
from rlplug.backends.torch.distributed.sharding import is_shard, whole, writes
from rlplug.backends.torch.experts import fused_experts, recording_routes
from rlplug.backends.torch.kernels import attention, flex, recomputation, recurrence
from rlplug.backends.torch.kernels.distributions import Unembedding, answer
from rlplug.backends.torch.kernels.trunks import AfterTrunks, Trunk
from rlplug.backends.torch.loading import load_model, published_quantisation, shrink_frozen
from rlplug.backends.torch.mapped_weights import widened_in_turn
from rlplug.backends.torch.probe import Verdict, probe
from rlplug.backends.torch.rounding import rounded
from rlplug.backends.torch.towers import decoder_of, towers_of
from rlplug.backends.torch.transfers import upload
from rlplug.backends.torch.working_copy import WorkingCopy
from rlplug.interfaces.queries import queries_of
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions


class Transformer(LanguageNetwork):
    def __init__(
        self, spec: Pretrained, options: Framework, device: torch.device, dtype: torch.dtype, to_shard: bool
    ) -> None:
        self.tokenizer, self.options, self.dtype, self._base_folder = spec.text, options, dtype, spec.folder
        model = load_model(spec, options, device, dtype, to_shard)
        if not to_shard:
            shrink_frozen(model.base_model, dtype)
        if model.device != device:
            nn.Module.to(model, device)  # transformers' own method refuses some quantised models.
        self.module = self.model = model
        self.decoder, self._experts = decoder_of(model), list(fused_experts(model).values())
        mixers = recurrence.follow_layouts(self.decoder) if options.fast else []
        with widened_in_turn(model) if to_shard else nullcontext():
            verdict = probe(model, mixers, dtype) if options.fast else Verdict()
        self._recurrent, self._sharded = bool(mixers), to_shard
        self._routed: list[tuple[Sequence[Turn], Tensor]] = []
        self.head = verdict.head
        self.choose_path(options.fast, verdict.obstacle, verdict.only_in_training)
        if self.shares_prefixes:  # For good, since activation checkpointing comes back to it in the backward pass.
            self.decoder.config._attn_implementation = attention.NAME
        # Sharded weights are rounded in their shards, and need no copy.
        in_16_bits = self._experts if spec.layout_version > 1 else []
        self.working_copy = WorkingCopy(model, torch.float32 if to_shard else dtype, options.rounding, in_16_bits)
        if options.gradient_checkpointing:
            recomputation.recompute_layers(model, self.working_copy.active)
        elif self.shares_prefixes:
            recomputation.recompute_cheap_ops(self.decoder, dtype, self.working_copy.active)

    def constants(self) -> list[Any]:
        frozen = [weight for weight in self.module.parameters() if not weight.requires_grad]
        return frozen + [weight.quant_state for weight in frozen if hasattr(weight, "quant_state")]

    def adapter(self) -> Adapter | None:
        return lora.adapter_of(self.model)

    def trained_weights(self) -> dict[Tensor, Tensor]:
        return {weight: weight.detach().clone() for weight in self.module.parameters() if weight.requires_grad}

    @contextmanager
    def using(self, weights: dict[Tensor, Tensor]) -> Iterator[None]:
        current = self.trained_weights()
        try:
            _assign(weights)
            yield
        finally:
            _assign(current)

    def save_merged(self, folder: Path, dtype: str) -> None:
        lora.merge(self.model)
        # mlx-lm reads GPT-2 only as it was first published, without the prefix on its names.
        model = self.model.base_model if self.model.config.model_type == "gpt2" else self.model
        model.hf_quantizer = None
        weights, copies = model.state_dict(keep_vars=True), {}
        for name, weight in self.model.named_parameters():  # Tied weights come once, and stay one.
            values = whole(weight) if is_shard(weight) else weight
            copies[id(weight)] = rounded(name, values.float(), getattr(torch, dtype), self.options.rounding).cpu()
        if writes(next(model.parameters())):
            tensors = {name: copies.get(id(x), x).cpu().contiguous() for name, x in weights.items()}
            # To restore the original format of MXFP4 experts, some versions of transformers drop them.
            dequantised = published_quantisation(self._base_folder) is not None
            model.save_pretrained(folder, state_dict=tensors, save_original_format=not dequantised)
            absent = [name for name in towers_of(self._base_folder) if getattr(model.base_model, name, None) is None]
            add_unused_weights(self._base_folder, folder, [*absent, "mtp"])  # mtp predicts tokens further ahead.

    @abstractmethod
    def outputs(self, turns: Sequence[Turn], trunks: Sequence[Trunk]) -> dict[str, Tensor]:
        """`forward`, of turns that all begin with `trunks`."""

    def forward(self, turns: Sequence[Turn]) -> dict[str, Tensor]:
        (outputs,) = self.forward_each([turns])
        return outputs

    def forward_each(self, batches: Sequence[Sequence[Turn]]) -> Iterator[dict[str, Tensor]]:
        if torch.is_grad_enabled():
            self.drop_kv_cache()
        trunks: list[Trunk] = []
        self._routed = []
        for turns, walk in zip(batches, self.walks(batches), strict=True):
            for end in walk.new:
                trunks.append(self._read_trunk(turns[0].prompt_ids[:end], trunks))
            yield self.outputs(turns, trunks)
            while len(trunks) > walk.stay:
                trunks.pop().backward()
        self._compare_routes()

    def hidden(self, turns: Sequence[Turn], trunks: Sequence[Trunk]) -> tuple[Tensor, Tensor]:
        """The distinct states that predict sampled tokens, and which of them predicts each."""
        with self.autocast(), recording_routes(self._experts) as routes:
            if self.shares_prefixes:
                tree = prefix_tree.Tree.of([prefix_tree.inputs(turn) for turn in turns])
                hidden = self._read(tree, trunks)
                nodes = prefix_tree.predictors(turns, tree.paths) - (len(tree.tokens) - len(hidden))
            else:
                hidden, nodes = plain.forward(self.decoder, turns, "last_hidden_state")
        if self._experts and self.shares_prompts:
            self._routed.append((turns, routes()[self.tensor(nodes)]))
        distinct, rows = np.unique(nodes, return_inverse=True)
        return hidden.index_select(0, self.tensor(distinct)), self.tensor(rows)

    @property
    def compiles(self) -> bool:
        return self.model.device.type == "cuda" if self.options.compile is None else self.options.compile

    @property
    def _flex(self) -> bool:
        """FlexAttention has a backward pass only on CUDA."""
        return self.compiles and self.model.device.type == "cuda"

    def _read(self, tree: prefix_tree.Tree, trunks: Sequence[Trunk], into: Trunk | None = None) -> Tensor:
        """The hidden states of the nodes after the trunks."""
        layout = AfterTrunks(tree, trunks, self.model.device, self.dtype, self._flex, into)
        return attention.hidden_states(self.model, tree.tokens[layout.known :], tree.positions[layout.known :], layout)

    def _read_trunk(self, tokens: list[int], before: Sequence[Trunk]) -> Trunk:
        with self.rounded_weights(), self.autocast():
            self._read(prefix_tree.Tree.of([tokens]), before, trunk := Trunk(len(tokens)))
        return trunk

    def _compare_routes(self) -> None:
        """After the last micro-batch, so that the host waits once."""
        if routed := self._routed:
            routes = torch.cat([own for _, own in routed]).cpu().numpy()
            self.routes.compare([turn for turns, _ in routed for turn in turns], routes)
        self._routed = []

    @contextmanager
    def rounded_weights(self) -> Iterator[None]:
        self.working_copy.refresh()
        with self.working_copy.active():
            yield

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        # A CUDA graph would go on reading a cached cast, after the weights have changed and the cast is freed.
        cache = torch.is_grad_enabled() or not self.compiles or self._sharded
        return torch.autocast(self.model.device.type, self.dtype if half else None, half, cache)

    def tensor(self, values: prefix_tree.Ints) -> Tensor:
        return upload(values, self.model.device)


class PolicyNetwork(Transformer):
    _fast_sampler: Decoder | None

    def outputs(self, turns: Sequence[Turn], trunks: Sequence[Trunk]) -> dict[str, Tensor]:
        (temperature,) = {turn.sampling.logprob_temperature for turn in turns}
        targets = self.tensor(prefix_tree.targets(turns))
        chunk_bytes, answers = self.options.head_chunk_bytes(targets.is_cpu), {}
        with self.rounded_weights():
            if self.head:
                states, rows = self.hidden(turns, trunks)
                logprobs, entropy = self.head.score(states.to(self.dtype), rows, targets, temperature, chunk_bytes)
            else:
                with self.autocast():
                    states, nodes = plain.forward(self.model, turns, "logits")
                logprobs, entropy = plain.score(states[rows := self.tensor(nodes)], targets, temperature)
            if queries := queries_of(turns):
                head = self.head.unembedding(self.dtype) if self.head else Unembedding()
                if queries[0].states:
                    self._frozen_head = head.frozen(copy=self._sharded)  # FSDP frees what it has gathered.
                answers = answer(queries, states[rows], head, temperature, chunk_bytes)
        return {"logprobs": logprobs, "entropy": entropy} | answers

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        if self.shares_prompts:
            return super().sample(requests)
        completions = Completions(requests, self.tokenizer)
        with torch.no_grad(), self.rounded_weights(), self.autocast():
            plain.decode(self.model, requests, completions)
        return completions.turns()

    def decode(self, requests: Sequence[Request], completions: Completions, batch_size: int) -> list[list[int]] | None:
        interval = self.options.sync_interval(self.model.device.type == "cpu")
        with torch.no_grad(), self.rounded_weights(), self.autocast():
            decoder = self._fast_sampler = self._fast_sampler or self._new_decoder()
            schedule = scheduler.Schedule(batch_size, interval, merges=interval == 1 and not decoder.mode.static)
            rows, packs = min(batch_size, len(requests)), not self._sharded  # Packing copies all the weights.
            with decoder.decoding(completions.sampling, self.tokenizer.end_ids, rows, packs):
                routes = scheduler.decode(decoder, requests, completions, schedule)
        if self._sharded:  # Gathered weights have no version that tells of an update.
            decoder.drop()
        return routes if self._experts else None

    def refused_graphs(self) -> int | None:
        if not (self.compiles and self._fast_sampler):
            return None
        mode, on_cuda = self._fast_sampler.mode, self.model.device.type == "cuda"
        return (not mode.compiled) + (on_cuda and not mode.captured) + (self._flex and bool(flex.refusals))

    def _new_decoder(self) -> Decoder:
        assert self.head is not None
        device = self.model.device
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        build = partial(Decoder, self.model, self.head, self.dtype, self._recurrent, self.options.kept_kv_bytes(memory))
        if not self.compiles or self._sharded:  # Gathered weights have new addresses each time, and FSDP's hooks.
            return build(Mode(flex=self._flex))
        wanted = Mode(static=True, compiled=True, captured=device.type == "cuda", flex=self._flex)
        return build(decoding_mode(build, wanted, self.dtype))


class CriticNetwork(Transformer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self.model
        head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        for weight in head.parameters():
            torch.nn.init.zeros_(weight)
        self.module = torch.nn.ModuleDict({model.base_model_prefix: model.base_model, "value_head": head})

    def outputs(self, turns: Sequence[Turn], trunks: Sequence[Trunk]) -> dict[str, Tensor]:
        with self.rounded_weights():
            hidden, rows = self.hidden(turns, trunks)
        return {"values": self.module.value_head(hidden.float())[rows, 0]}


@torch.no_grad()
def _assign(weights: dict[Tensor, Tensor]) -> None:
    for weight, values in weights.items():
        weight.copy_(values)
