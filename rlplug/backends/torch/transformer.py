"""The base class of a policy and a critic on torch: loading, the pass over a prefix tree, and the merged export.

`backends/language_network.py` defines the fast and the plain path, and `probe.py` chooses between them. A *trunk* is a
long prompt prefix that several micro-batches share (`kernels/trunks.py`). The *working copy* is the 16-bit copy of the
trained weights (`working_copy.py`). A token's *route* is a hash of the experts that it went to (`backends/routing.py`).
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlplug.backends import prefix_tree
from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.hf.unused_weights import add_unused_weights
from rlplug.backends.language_network import LanguageNetwork
from rlplug.backends.lora import Adapter
from rlplug.backends.router_replay import refuse
from rlplug.backends.torch import lora, plain
from rlplug.backends.torch.direct_calls import DirectCalls
from rlplug.backends.torch.distributed.sharding import gets_whole, whole
from rlplug.backends.torch.experts import fused_experts, recording_choices, routes_of
from rlplug.backends.torch.image_probe import probe_image
from rlplug.backends.torch.kernels import attention, recomputation, recurrence
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.kernels.trunks import AfterTrunks, Trunk
from rlplug.backends.torch.loading import load_model, published_quantisation
from rlplug.backends.torch.mapped_weights import streaming_blocks
from rlplug.backends.torch.memory import device_memory
from rlplug.backends.torch.probe import ProbeResult, probe
from rlplug.backends.torch.rounding import rounded
from rlplug.backends.torch.router_replay import Routers
from rlplug.backends.torch.towers import decoder_of, tower_modules, towers_of
from rlplug.backends.torch.transfers import upload
from rlplug.backends.torch.vision import Vision
from rlplug.backends.torch.working_copy import WorkingCopy
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image
from rlplug.interfaces.types import Turn


class Transformer(LanguageNetwork):
    """`model` is the transformers model, and `decoder` its body. `module` trains: `model`, except in a critic."""

    def __init__(
        self, spec: Pretrained, options: Framework, device: torch.device, dtype: torch.dtype, to_shard: bool
    ) -> None:
        self.tokenizer = spec.text
        self.options = options
        self.dtype = dtype
        self._base_folder = spec.folder
        self._sharded = to_shard
        # FSDP moves each block to the device as it shards it, so the whole model is never there.
        model = load_model(spec, options, torch.device("cpu") if to_shard else device, dtype, to_shard)
        self.module = self.model = model
        self.decoder = decoder_of(model)
        self.vision = Vision(model, spec, options, device, dtype)
        self.why_no_images = spec.why_no_images
        self._experts = list(fused_experts(model).values())
        self._pending_routes: list[tuple[Sequence[Turn], Tensor]] = []
        """Each micro-batch's turns and routes, until `_compare_routes` reads them."""
        self._routers = Routers()

        probed = ProbeResult()
        if options.fast:
            mixers = recurrence.follow_layouts(self.decoder)
            # The probe calls the first recurrent layer directly, and not through its block.
            resident = [recomputation.layers_of(self.decoder)[mixer.layer] for mixer in mixers[:1]]
            with streaming_blocks(model, device, resident) if to_shard else nullcontext():
                probed = probe(model, mixers, dtype)
        self.head = probed.head
        self.choose_path(options.fast, probed.reason, probed.only_in_training)

        copy_dtype = torch.float32 if to_shard else dtype  # Shards are rounded in place, and need no copy.
        self.working_copy = WorkingCopy(model, copy_dtype, options.rounding, self._experts)
        DirectCalls(self.working_copy, device, dtype, to_shard).watch({model, self.decoder})
        self._layers = recomputation.layers_of(self.decoder)
        if options.gradient_checkpointing and not self._layers:
            raise RlplugError(
                f"{type(model).__name__} has no layers to recompute. Set backend.gradient_checkpointing=false."
            )
        self._recomputes_layers = False
        self._follow_checkpointing()
        if self.shares_prefixes and not self._recomputes_layers:
            recomputation.recompute_cheap_ops(self.decoder, dtype, self.working_copy.active)
        # A tower reads several patches for each token that it makes, and the memory plan cannot know how many.
        if options.gradient_checkpointing is not False:
            for tower in tower_modules(model):
                recomputation.recompute_layers(recomputation.layers_of(tower), self.working_copy.active)

    def prepare_images(self, image: Image) -> None:
        images = self.tokenizer.images
        with self.rounded_weights():
            reason = probe_image(
                self.model, self.vision, images, image, self.dtype, self._decoding_head, self.shares_prefixes
            )
        if reason is None:
            return
        if self.expert_table is not None:
            refuse(f"it needs the fast path, and {reason}")
        self.choose_path(self.options.fast, reason)

    @property
    def _decoding_head(self) -> Head | None:
        """The head, if this network samples on the fast path."""
        return None

    def _follow_checkpointing(self) -> None:
        """Turns activation checkpointing on if the back end has, which it may do in mid-run when memory runs out."""
        if self.options.recomputes_layers and self._layers and not self._recomputes_layers:
            recomputation.recompute_layers(
                self._layers, partial(_as_in_this_pass, self.working_copy, self.decoder.config, self._routers)
            )
            self._recomputes_layers = True

    def _make_routers_follow(self) -> None:
        self._routers.attach(self.model)
        with self.rounded_weights(), self.autocast():
            self._routers.probe(self.model)

    def constants(self) -> list[Any]:
        """The frozen weights and their quantisation states, which a clone shares with this network."""
        frozen = [weight for weight in self.module.parameters() if not weight.requires_grad]
        return frozen + [weight.quant_state for weight in frozen if hasattr(weight, "quant_state")]

    def adapter(self) -> Adapter | None:
        return lora.adapter_of(self.model)

    def trained_weights(self) -> dict[Tensor, Tensor]:
        return {weight: weight.detach().clone() for weight in self.module.parameters() if weight.requires_grad}

    @contextmanager
    def using(self, weights: dict[Tensor, Tensor]) -> Iterator[None]:
        """Within it, the network computes with `weights`, an earlier result of `trained_weights`."""
        current = self.trained_weights()
        try:
            _assign(weights)
            yield
        finally:
            _assign(current)

    def save_merged(self, folder: Path, dtype: str) -> None:
        """Merges the adapter and saves the model in `dtype`. Weights are rounded as in the working copy."""
        lora.merge(self.model)
        # mlx-lm reads GPT-2 only as it was first published, without the prefix on its names.
        model = self.model.base_model if self.model.config.model_type == "gpt2" else self.model
        model.hf_quantizer = None
        state = model.state_dict(keep_vars=True)
        rounded_by_id = {}
        for name, weight in self.model.named_parameters():  # Tied weights come once, and so stay tied.
            values = rounded(name, weight.float(), getattr(torch, dtype), self.options.rounding)
            rounded_by_id[id(weight)] = whole(weight, rows=values)
        if not gets_whole(next(model.parameters())):  # The other ranks only help to gather.
            return
        tensors = {name: rounded_by_id.get(id(tensor), tensor).cpu().contiguous() for name, tensor in state.items()}
        # A dequantised model is not saved in its original format, in which some transformers versions drop its experts.
        dequantised = published_quantisation(self._base_folder) is not None
        model.save_pretrained(folder, state_dict=tensors, save_original_format=not dequantised)
        dropped = [name for name in towers_of(self._base_folder) if getattr(model.base_model, name, None) is None]
        add_unused_weights(self._base_folder, folder, [*dropped, "mtp"])  # mtp is multi-token prediction.

    @abstractmethod
    def outputs(self, turns: Sequence[Turn], trunks: Sequence[Trunk]) -> dict[str, Tensor]:
        """`forward`, for turns that all begin with `trunks`."""

    def forward(self, turns: Sequence[Turn]) -> dict[str, Tensor]:
        (outputs,) = self.forward_each([turns])
        return outputs

    def forward_each(self, batches: Sequence[Sequence[Turn]]) -> Iterator[dict[str, Tensor]]:
        """Yields each micro-batch's outputs. In training, backpropagate through them before asking for the next.

        A trunk passes forward before the first micro-batch that shares it, and backward after the last.
        """
        if torch.is_grad_enabled() or not self._has_room_to_score():
            self.options.drop_kv_caches()
        self.meet_images_of(batches)
        if torch.is_grad_enabled():
            self._follow_checkpointing()
        trunks: list[Trunk] = []
        self._pending_routes = []
        for turns, walk in zip(batches, self.walks(batches), strict=True):
            for end in walk.new:
                trunks.append(self._read_trunk(turns[0].prompt_ids[:end], trunks))
            yield self.outputs(turns, trunks)
            while len(trunks) > walk.stay:
                trunks.pop().backward()
        self._compare_routes()

    def _has_room_to_score(self) -> bool:
        """Whether scoring fits beside the KV caches. Then a plugin that scores between turns does not empty them."""
        device, plan = self.model.device, self.options.plan
        if device.type == "cpu":
            return True
        # `plan.update` is the estimated bytes of an update (`backends/memory/plan.py`), which bounds scoring too.
        return plan is not None and 0 < plan.update < device_memory(device).free

    def hidden(self, turns: Sequence[Turn], trunks: Sequence[Trunk]) -> tuple[Tensor, Tensor, prefix_tree.Ints]:
        """The distinct hidden states that predict sampled tokens, [states, width], and each token's index in them.

        The third result has each token's index among all the states of the pass.
        """
        with self.autocast(), recording_choices(self._experts) as choices:
            if self.shares_prefixes:
                tree = prefix_tree.Tree.of([prefix_tree.inputs(turn) for turn in turns])
                hidden = self._read(tree, trunks)
                in_trunks = len(tree.tokens) - len(hidden)
                nodes = prefix_tree.predictors(turns, tree.paths) - in_trunks
            else:
                hidden, nodes = plain.forward(self.model, self.vision, turns, "last_hidden_state")
        if self._experts and self.shares_prompts:  # Only the fast sampler records routes to compare with.
            self._pending_routes.append((turns, routes_of(choices)[self.tensor(nodes)]))
        distinct, rows = np.unique(nodes, return_inverse=True)
        return hidden.index_select(0, self.tensor(distinct)), self.tensor(rows), nodes

    @property
    def compiles(self) -> bool:
        if self.options.compile is None:
            return bool(self.model.device.type == "cuda")
        return self.options.compile

    @property
    def _flex(self) -> bool:
        """Whether attention uses FlexAttention, which has a backward pass only on CUDA."""
        return self.compiles and self.model.device.type == "cuda"

    def _read(self, tree: prefix_tree.Tree, trunks: Sequence[Trunk], into: Trunk | None = None) -> Tensor:
        """The hidden states of the tree's nodes after the trunks. `into` keeps their keys and values as a new trunk."""
        tree = replace(tree, bidirectional=self.vision.bidirectional)
        layout = AfterTrunks(tree, trunks, self.model.device, self.dtype, self._flex, into)
        new_nodes = np.arange(layout.known, len(tree.tokens))
        experts = self.experts_to_replay(tree, new_nodes)
        imposed = None if experts is None else self.tensor(experts.astype(np.int64))
        with attention.tree_attention(self.model), self._routers.following(imposed):
            return attention.tree_states(self.model, tree, new_nodes, layout, self.vision)

    def _read_trunk(self, tokens: list[int], before: Sequence[Trunk]) -> Trunk:
        trunk = Trunk(len(tokens))
        with self.rounded_weights(), self.autocast():
            self._read(prefix_tree.Tree.of([tokens]), before, into=trunk)
        return trunk

    def _compare_routes(self) -> None:
        """Compares all micro-batches' routes with the sampler's, for `routing/mismatch`, in one copy to the host."""
        if not self._pending_routes:
            return
        all_turns: list[Turn] = []
        all_routes = []
        for turns, routes in self._pending_routes:
            all_turns += turns
            all_routes.append(routes)
        self.routes.compare(all_turns, torch.cat(all_routes).cpu().numpy())
        self._pending_routes = []

    @contextmanager
    def rounded_weights(self) -> Iterator[None]:
        """Computes with the 16-bit working copy of the trained weights, if there is one."""
        self.working_copy.refresh()
        with self.working_copy.active():
            yield

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        # Compiled decoding turns autocast's cache off, or a CUDA graph would keep reading a stale, freed cast.
        may_cache = torch.is_grad_enabled() or not self.compiles
        dtype = self.dtype if enabled else None
        return torch.autocast(self.model.device.type, dtype, enabled=enabled, cache_enabled=may_cache)

    def tensor(self, values: prefix_tree.Ints) -> Tensor:
        return upload(values, self.model.device)


def _as_in_this_pass(working_copy: WorkingCopy, config: Any, routers: Routers) -> AbstractContextManager[None]:
    """The context in which the backward pass will compute a block again, with its present attention and experts."""
    attending = attention.attending_by(config, config._attn_implementation)
    return _entering(working_copy.active(), attending, routers.following(routers.imposed))


@contextmanager
def _entering(*contexts: AbstractContextManager[None]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


@torch.no_grad()
def _assign(weights: dict[Tensor, Tensor]) -> None:
    for weight, values in weights.items():
        weight.copy_(values)
