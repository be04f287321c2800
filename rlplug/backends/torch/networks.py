"""A transformers model as a policy or a critic. `TorchEngine` creates these.

`backends/language_network.py` documents the methods that are overridden here, and defines the fast and the plain path.
A *trunk* is a long prompt prefix that several micro-batches share (`kernels/trunks.py`).
A `Demand` is what one call of the sampler asks of the KV cache (`backends/pages.py`).
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlplug.backends import prefix_tree
from rlplug.backends.language_network import LanguagePolicy, Scored
from rlplug.backends.pages import Demand
from rlplug.backends.processors import Rescoring
from rlplug.backends.torch import plain
from rlplug.backends.torch.decoding.decoder import Decoder, Mode
from rlplug.backends.torch.decoding.trial import decoding_mode
from rlplug.backends.torch.kernels import flex
from rlplug.backends.torch.kernels.distributions import Unembedding, answer
from rlplug.backends.torch.kernels.head import Head
from rlplug.backends.torch.kernels.trunks import Trunk
from rlplug.backends.torch.transformer import Transformer
from rlplug.interfaces.queries import Query
from rlplug.interfaces.types import Request, Turn
from rlplug.toolkit.completions import Completions


class PolicyNetwork(LanguagePolicy, Transformer):
    _fast_sampler: Decoder | None

    @property
    def on_cpu(self) -> bool:
        return bool(self.model.device.type == "cpu")

    @property
    def _cache_grows_with_use(self) -> bool:
        """On a CPU, the KV cache takes memory only as it is written. On a GPU, it takes it all at once."""
        return self.on_cpu

    def _scoring(self) -> AbstractContextManager[None]:
        return self.rounded_weights()

    def _score(self, turns: Sequence[Turn], trunks: Sequence[Trunk], temperature: float, chunk_bytes: float) -> Scored:
        targets = self.tensor(prefix_tree.targets(turns))
        if self.head:  # The head computes logits in chunks. Without it, the model computes them all at once.
            states, rows, slots = self.hidden(turns, trunks)
            logprobs, entropy = self.head.score(states.to(self.dtype), rows, targets, temperature, chunk_bytes)
        else:
            with self.autocast():
                states, slots = plain.forward(self.model, self.vision, turns, "logits")
            rows = self.tensor(slots)
            logprobs, entropy = plain.score(states[rows], targets, temperature)
        return Scored(logprobs, entropy, states, rows, slots)

    @property
    def _decoding_head(self) -> Head | None:
        return self.head if self.shares_prompts else None

    @property
    def _blocks(self) -> Sequence[Any]:
        return self._layers

    @contextmanager
    def _recording_outputs(self, blocks: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
        recorded: dict[str, Tensor] = {}

        def record(name: str, block: Any, arguments: Any, output: Any) -> None:
            recorded[name] = output[0] if isinstance(output, tuple | list) else output

        with ExitStack() as hooks:
            for name, block in blocks.items():
                hooks.enter_context(block.register_forward_hook(partial(record, name)))
            yield recorded

    def _states_at(self, hidden: Tensor, slots: prefix_tree.Ints) -> Tensor:
        return hidden.flatten(0, 1).index_select(0, self.tensor(slots)).float()

    def _answer(
        self, queries: list[Query], states: Tensor, temperature: float, chunk_bytes: float, rescore: Rescoring | None
    ) -> dict[str, Tensor]:
        """Computes what `queries` ask of whole next-token distributions, such as the top k tokens."""
        head = self.head.unembedding(self.dtype) if self.head else Unembedding()
        if queries[0].states:  # This is a teacher, whose head the student will need to turn the states into logits.
            self._frozen_head = head.frozen(copy=self._sharded)  # FSDP frees the weights that it has gathered.
        return answer(queries, states, head, temperature, chunk_bytes, rescore)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        with torch.no_grad(), self.rounded_weights(), self.autocast():
            yield

    def _sample_plain(self, requests: Sequence[Request]) -> list[Turn]:
        completions = Completions(requests, self.tokenizer)
        plain.decode(self.model, self.vision, requests, completions, self._binder(completions.sampling))
        return completions.turns()

    def _new_decoder(self, demand: Demand) -> Decoder:
        assert self.head is not None
        build = partial(Decoder, self.model, self.head, self.dtype, self._flex, vision=self.vision)
        rows = min(demand.batch_size, demand.completions)
        return build(decoding_mode(build, self._wanted_mode, self.dtype, rows))

    @property
    def _wanted_mode(self) -> Mode:
        """The fastest decode step for this device and these options, before `decoding/trial.py` has tested it."""
        on_cuda = self.model.device.type == "cuda"
        return Mode(
            fused=on_cuda,
            compiled=self.compiles,
            captured=self.compiles and on_cuda,
            packed=self.on_cpu and not self.compiles,
        )

    def refused_graphs(self) -> int | None:
        """How many wanted speed-ups failed their self-checks. None if nothing is compiled, or before sampling."""
        if not self.compiles or self._fast_sampler is None:
            return None
        refused = 0
        for wanted, used in zip(astuple(self._wanted_mode), astuple(self._fast_sampler.mode), strict=True):
            if wanted and not used:
                refused += 1
        if self._flex and flex.refusals:
            refused += 1
        return refused


class CriticNetwork(Transformer):
    """The model's body under a linear value head that starts at zero."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model = self.model
        head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        for weight in head.parameters():
            torch.nn.init.zeros_(weight)
        self.module = torch.nn.ModuleDict({model.base_model_prefix: model.base_model, "value_head": head})

    def outputs(self, turns: Sequence[Turn], trunks: Sequence[Trunk]) -> dict[str, Tensor]:
        with self.rounded_weights():
            hidden, rows, _ = self.hidden(turns, trunks)
        return {"values": self.module.value_head(hidden.float())[rows, 0]}
