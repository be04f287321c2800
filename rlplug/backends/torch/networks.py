"""A transformers model as a policy or a critic, on the fast path where that is exact."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlplug.backends import prefix_tree
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.hf.unused_weights import add_unused_weights
from rlplug.backends.language_network import LanguageNetwork
from rlplug.backends.lora import Adapter
from rlplug.backends.torch import decoding, lora, plain
from rlplug.backends.torch.distributed.sharding import is_shard, whole, writes
from rlplug.backends.torch.experts import fused_experts, recording_routes
from rlplug.backends.torch.kernels import attention, recomputation, recurrence
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.loading import load_model, published_quantisation, shrink_frozen
from rlplug.backends.torch.probe import Verdict, probe
from rlplug.backends.torch.rounding import rounded
from rlplug.backends.torch.towers import decoder_of, towers_of
from rlplug.backends.torch.working_copy import WorkingCopy
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions


class Transformer(LanguageNetwork):
    def __init__(
        self, spec: Pretrained, options: Framework, device: torch.device, dtype: torch.dtype, to_shard: bool
    ) -> None:
        self.tokenizer, self.options, self.dtype, self._base_folder = spec.text, options, dtype, spec.folder
        model = load_model(spec, options, device, dtype)
        shrink_frozen(model, dtype)
        if model.device != device:
            nn.Module.to(model, device)  # transformers' own method refuses some quantised models.
        self.module = self.model = model
        self.decoder, self._experts = decoder_of(model), list(fused_experts(model).values())
        verdict = probe(model, recurrence.follow_layouts(self.decoder), dtype) if options.fast else Verdict()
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

    def hidden(self, turns: Sequence[Turn]) -> tuple[Tensor, Tensor]:
        """The distinct states that predict sampled tokens, and which of them predicts each."""
        with self.autocast(), recording_routes(self._experts) as routes:
            if self.shares_prefixes:
                packed = prefix_tree.Tree.of([prefix_tree.inputs(turn) for turn in turns])
                layout = attention.TreeLayout(packed, self.model.device, self.dtype)
                hidden = attention.hidden_states(self.model, packed.tokens, packed.positions, layout)
                nodes = prefix_tree.predictors(turns, packed.paths)
            else:
                hidden, nodes = plain.forward(self.decoder, turns, "last_hidden_state")
        if self._experts and self.shares_prompts:
            self.routes.compare(turns, routes()[nodes])
        distinct, rows = np.unique(nodes, return_inverse=True)
        return hidden.index_select(0, self.tensor(distinct)), self.tensor(rows)

    @contextmanager
    def rounded_weights(self) -> Iterator[None]:
        self.working_copy.refresh()
        with self.working_copy.active():
            yield

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.model.device.type, self.dtype if half else None, enabled=half)

    def tensor(self, values: prefix_tree.Ints) -> Tensor:
        return torch.as_tensor(values, device=self.model.device)


class PolicyNetwork(Transformer):
    def forward(self, turns: Sequence[Turn]) -> dict[str, Tensor]:
        (temperature,) = {turn.sampling.logprob_temperature for turn in turns}
        targets = self.tensor(prefix_tree.targets(turns))
        with self.rounded_weights():
            if self.head:
                hidden, rows = self.hidden(turns)
                chunk_bytes = self.options.head_chunk_bytes(hidden.is_cpu)
                logprobs, entropy = self.head.score(hidden.to(self.dtype), rows, targets, temperature, chunk_bytes)
            else:
                with self.autocast():
                    logits, nodes = plain.forward(self.model, turns, "logits")
                logprobs, entropy = plain.score(logits[self.tensor(nodes)], targets, temperature)
        return {"logprobs": logprobs, "entropy": entropy}

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        completions = Completions(requests, self.tokenizer)
        with torch.no_grad(), self.rounded_weights(), self.autocast():
            if self.head and self.shares_prompts:
                return self._decode(self.head, requests, completions)
            plain.decode(self.model, requests, completions)
        return completions.turns()

    def _decode(self, head: Head, requests: Sequence[Request], completions: Completions) -> list[Turn]:
        taken: list[list[int]] = [[] for _ in requests]

        def note_routes(rows: prefix_tree.Ints) -> None:
            for index, route in zip(completions.alive, routes()[rows], strict=True) if self._experts else ():
                taken[index].append(route)

        with attention.tree_attention(self.model), recording_routes(self._experts) as routes:
            decoding.decode(self.model, head, requests, completions, self.dtype, note_routes)
        turns = completions.turns()
        if self._experts:
            self.routes.sampled(turns, taken)
        return turns


class CriticNetwork(Transformer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self.model
        head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        for weight in head.parameters():
            torch.nn.init.zeros_(weight)
        self.module = torch.nn.ModuleDict({model.base_model_prefix: model.base_model, "value_head": head})

    def forward(self, turns: Sequence[Turn]) -> dict[str, Tensor]:
        with self.rounded_weights():
            hidden, rows = self.hidden(turns)
        return {"values": self.module.value_head(hidden.float())[rows, 0]}


@torch.no_grad()
def _assign(weights: dict[Tensor, Tensor]) -> None:
    for weight, values in weights.items():
        weight.copy_(values)
