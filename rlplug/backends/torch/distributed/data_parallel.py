"""Makes several ranks act as one network and one optimiser, so that nothing above the back end knows of them.

Only rank 0 runs the training loop and the loss. The classes here live there, and call methods of every rank's `Rank`.
The ranks send their log-probs to rank 0, and get back the loss's gradient with respect to them.

`group.call` returns a list of every rank's result, so `[0]` is rank 0's. `backends/language_network.py` and
`interfaces/networks.py` document the methods that are overridden here.
"""

import logging
import math
import pickle
import signal
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from rlplug.backends.frameworks import Framework
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.language_network import LanguageNetwork
from rlplug.backends.lora import Adapter
from rlplug.backends.memory.devices import DeviceMemory
from rlplug.backends.router_replay import refuse
from rlplug.backends.torch.distributed.process_group import ProcessGroup
from rlplug.backends.torch.distributed.rank import Rank
from rlplug.backends.torch.engine import TorchEngine
from rlplug.backends.torch.optimizer import checking_edits
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image, images_in_ids
from rlplug.interfaces.interrupts import handling
from rlplug.interfaces.networks import AdamW, Network, Objective, Optimizer
from rlplug.interfaces.queries import Queried, Query, with_query
from rlplug.interfaces.types import Floats, Request, Task, Turn

logger = logging.getLogger(__name__)
WITHOUT_GRADIENT = ("top_ids", "top_logprobs", "states")
"""The outputs of `Network.forward` that no loss can be differentiated through."""


@contextmanager
def join_process_group(options: Framework) -> Iterator[bool]:
    """`Backend.processes` under torchrun. Yields True on rank 0. Other ranks serve its calls, and then yield False."""
    group = ProcessGroup(options.device)
    # Another machine may have composed other options, since it lacks the config of the run that is resumed or forked.
    own = {option.name: getattr(options, option.name) for option in fields(options) if option.init}
    vars(options).update(group.first_ranks(own))
    rank = Rank(TorchEngine(options), group)
    group.rank = rank
    if not group.is_first:
        # On a signal, rank 0 saves a checkpoint with the help of the others, and then ends them.
        with handling(signal.SIG_IGN):
            group.serve()
        yield False
        return
    options.engine = DistributedEngine(options, group, rank)
    try:
        yield True
    finally:
        group.shut_down()


class DistributedEngine(TorchEngine):
    def __init__(self, options: Framework, group: ProcessGroup, rank: Rank) -> None:
        super().__init__(options)
        self.group = group
        self.rank = rank
        self._sent_images: list[set[Image]] = [set() for _ in range(group.size)]

    def load(self, model: Pretrained, critic: bool) -> Network:
        # `replace` copies only the options, so that the tokenizer is not pickled.
        options = self.options
        load_arguments = replace(model), critic, options.last_seed, options.plan, options.processors.by_signature
        index = self.group.call("load", *load_arguments)[0]
        return DistributedNetwork(self, index, load_arguments)

    def optimizer(self, network: Network, settings: AdamW) -> Optimizer:
        if isinstance(network, DistributedNetwork):
            return DistributedOptimizer(network, settings)
        logger.warning("Only model=causal_lm is spread over processes. This one trains in the first alone.")
        return super().optimizer(network, settings)

    def memory(self) -> DeviceMemory:
        """The memory of the rank with the least free, since all ranks use the same micro-batch size and KV budget."""
        each: list[DeviceMemory] = self.group.call("memory")
        return min(each, key=lambda memory: memory.free)

    def send_images(self, index: int, needs: list[list[Image]]) -> None:
        """Readies each rank to pass the images that it `needs` through the network at `index`. Each is sent once."""
        new: list[list[Image]] = [[]]  # Rank 0 has them all.
        for images, sent in zip(needs[1:], self._sent_images[1:], strict=True):
            new.append([image for image in images if image not in sent])
            sent.update(images)
        hashes = [[image.hash for image in images] for images in needs]
        self.group.call("receive_images", index, hashes, each=new)

    def metrics(self) -> dict[str, float]:
        """With the other ranks' preemptions added, and the highest of all ranks' peaks."""
        metrics = super().metrics()
        for others in self.group.call("end_step")[1:]:
            if "sampler/preempted" in others:
                self.options.preempted = (self.options.preempted or 0) + others["sampler/preempted"]
            for name in metrics:
                metrics[name] = max(metrics[name], others.get(name, 0))
        return metrics

    def hardware(self) -> dict[str, Any]:
        return super().hardware() | {"processes": self.group.size}


class Round(list[Turn]):
    """The turns of one pass on all ranks. `parts` has a micro-batch for each rank, or for the first few."""

    def __init__(self, parts: list[list[Turn]]) -> None:
        super().__init__()
        self.parts = parts
        for part in parts:
            self.extend(part)


class DistributedNetwork(LanguageNetwork):
    """Stands for the network that every rank holds at `index`."""

    def __init__(self, engine: DistributedEngine, index: int, load_arguments: tuple[Any, ...]) -> None:
        self.group = engine.group
        self.index = index
        self._engine = engine
        self._load_arguments = load_arguments
        self._local = engine.rank.networks[index]
        self.module = self._local.module
        self.options = self._local.options
        self.tokenizer = self._local.tokenizer
        self.why_no_images = self._local.why_no_images

    def split(self, turns: Sequence[Turn], max_tokens: int) -> list[list[Turn]]:
        return self._rounds(partial(self._local.split, turns), max_tokens)

    def split_groups(self, groups: Sequence[Sequence[Turn]], max_tokens: int) -> list[list[Turn]]:
        return self._rounds(partial(self._local.split_groups, groups), max_tokens)

    def start_router_replay(self) -> None:
        refuse("under torchrun a rank trains on turns that another has sampled")

    def prepare_images(self, image: Image) -> None:
        """All ranks probe with the first image, whether or not their turns have one, and so take the same path."""
        self._engine.send_images(self.index, [[image]] * self.group.size)
        self.group.call("prepare_images", self.index, image.hash)

    def _send_images(self, shares: Sequence[Sequence[Request]]) -> None:
        if not self.reads_images:
            return
        needs = [images_in_ids(chain.from_iterable(request.prompt_ids for request in share)) for share in shares]
        if any(needs):
            self._engine.send_images(self.index, needs)

    def frozen_head(self) -> int:
        """In place of a teacher's LM head, its network's index. Each rank looks up its local copy by that index."""
        return self.index

    def _rounds(self, split: Callable[[int], list[list[Turn]]], max_tokens: int) -> list[list[Turn]]:
        """As few rounds as the budget allows, with the tokens spread evenly. `split` takes a budget of tokens."""
        ranks = self.group.size
        rounds = math.ceil(len(split(max_tokens)) / ranks)

        def fits_in_rounds(budget: int) -> bool:
            return len(split(budget)) <= rounds * ranks

        smallest_budget = bisect_left(range(max_tokens), True, key=fits_in_rounds)
        parts = split(smallest_budget)
        return [Round(parts[start : start + ranks]) for start in range(0, len(parts), ranks)]

    def forward(self, turns: Sequence[Turn]) -> dict[str, torch.Tensor]:
        """The outputs are leaves of the autograd graph. `backward` passes their gradients on to the ranks."""
        parts: Sequence[Sequence[Turn]] = turns.parts if isinstance(turns, Round) else [turns]
        self.meet_images_of(parts)
        shares = []
        for part in parts:
            shares.append([_for_sending(turn) for turn in part])
        # FSDP needs every rank in every pass. One without turns scores a single token, which is then ignored.
        while len(shares) < self.group.size:
            shares.append([_first_token(shares[0][0])])
        self._send_images(shares)
        training = torch.is_grad_enabled()
        results = self.group.call("forward", self.index, training, each=shares)[: len(parts)]
        self._tokens_by_rank = [sum(len(turn.ids) for turn in share) for share in shares]

        outputs = {}
        for name in results[0]:
            values = self._engine.xp.asarray(np.concatenate([result[name] for result in results]))
            outputs[name] = values.requires_grad_(training and name not in WITHOUT_GRADIENT)
        return outputs

    def backward(self, optimizer: int, outputs: dict[str, torch.Tensor]) -> None:
        """Sends each rank its rows of the gradients of `outputs`, which the last `forward` returned."""
        ends = np.cumsum(self._tokens_by_rank)
        shares: list[dict[str, Floats]] = [{} for _ in ends]
        for name, values in outputs.items():
            if values.grad is not None:
                padded = np.zeros((ends[-1], *values.shape[1:]), np.float32)  # The ignored tokens get zero.
                padded[: len(values)] = values.grad.numpy(force=True)
                for share, part in zip(shares, np.split(padded, ends[:-1]), strict=True):
                    share[name] = part
        self.group.call("backward", optimizer, each=shares)

    def drop_kv_cache(self) -> None:
        if not self.group.broken:
            self.group.call("drop_kv_cache", self.index)

    def sample_queue(self, requests: Sequence[Request], batch_size: int) -> list[Turn]:
        """Samples a share of the requests on each rank. Each decodes up to `batch_size` of them at a time."""
        self.meet_images(request.prompt_ids for request in requests)
        shares = []
        # Each rank takes consecutive requests, since neighbours tend to share a prompt.
        for indices in np.array_split(np.arange(len(requests)), self.group.size):
            shares.append([_for_sending(requests[index]) for index in indices])
        self._send_images(shares)
        sampled: list[Turn] = []
        for turns in self.group.call("sample", self.index, batch_size, each=shares):
            sampled += turns
        replies = []
        for request, turn in zip(requests, sampled, strict=True):
            details: dict[str, Any] = turn.details()
            replies.append(replace(request.reply(turn.ids, turn.sampler_logprobs, turn.text, turn.stop), **details))
        return replies

    def clone(self) -> Self:
        if self.options.shards_weights:  # FSDP lets no two modules share a weight, so the clone needs its own base.
            index = self.group.call("load", *self._load_arguments)[0]
        else:
            index = self.group.call("clone", self.index)[0]
        clone = type(self)(self._engine, index, self._load_arguments)
        clone.vocabulary_size = self.vocabulary_size
        return clone

    def constants(self) -> list[Any]:
        return self._local.constants()

    def adapter(self) -> Adapter | None:
        adapter: Adapter | None = self.read("adapter", self.index)
        return adapter

    def trained_weights(self) -> Any:
        """Makes every rank snapshot its trained weights. Returns the snapshot's index, which `using` takes."""
        return self.group.call("snapshot", self.index)[0]

    @contextmanager
    def using(self, weights: Any) -> Iterator[None]:
        self.group.call("swap_in", self.index, weights)
        try:
            yield
        finally:
            if not self.group.broken:
                self.group.call("swap_out")

    def save_merged(self, folder: Path, dtype: str) -> None:
        self.read("save_merged", self.index, folder, dtype)

    def read(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Rank` that reads all the weights, gradients or moments, and returns rank 0's result.

        Without sharding, rank 0 needs no other for that. So it can still save a checkpoint once the others are lost.
        """
        if self.options.shards_weights:
            return self.group.call(method, *arguments)[0]
        return getattr(self._engine.rank, method)(*arguments)


class DistributedOptimizer(Optimizer):
    """Stands for an optimiser on every rank. The ranks' gradients are summed when they are first read."""

    def __init__(self, network: DistributedNetwork, settings: AdamW) -> None:
        self._network = network
        self._summed = False
        self._index: int = network.group.call("make_optimizer", network.index, settings)[0]

    def allocate_state(self) -> None:
        self._call("allocate_state")

    def accumulate(self, turns: Sequence[Turn], objective: Objective) -> dict[str, float]:
        assert not self._summed, "a gradient that has been read takes no more micro-batches"
        with torch.enable_grad():
            outputs = self._network.forward(turns)
            scalars = objective(outputs)
            scalars["loss"].backward()
        self._network.backward(self._index, outputs)
        return {name: value.item() for name, value in scalars.items()}

    def gradient_norm(self) -> float:
        self._sum_gradients()
        return float(self._read("gradient_norm"))

    def lower_loss_scale(self) -> bool:
        return bool(self._call("lower_loss_scale"))

    def gradients(self) -> dict[str, Floats]:
        self._sum_gradients()
        return dict(self._read("gradients"))

    def project_gradient(self, size: int, seed: int) -> Floats:
        self._sum_gradients()
        return np.asarray(self._read("project_gradient", size, seed))

    def step(self, lr: float, gradient_scale: float) -> None:
        self._sum_gradients()
        self._call("step", lr, gradient_scale)

    def clear(self) -> None:
        self._summed = False
        if not self._network.group.broken:
            self._call("clear")

    @contextmanager
    def editing_weights(self) -> Iterator[None]:
        """The block edits rank 0's weights, which then go to the others."""
        if self._network.options.shards_weights:
            raise RlplugError("A component edits the weights, of which no rank holds all. Set backend.shard=false.")
        with torch.no_grad(), checking_edits(self._network.module):
            yield
        self._call("broadcast_weights")

    def trained_weights(self) -> dict[str, torch.Tensor]:
        return {name: weight for name, weight in self._network.module.named_parameters() if weight.requires_grad}

    def move_towards(self, other: Optimizer, rate: float) -> None:
        assert isinstance(other, DistributedOptimizer)
        own = self._network.index, self._index
        self._network.group.call("move_towards", *own, other._network.index, other._index, rate)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self._call("shapes"))

    def saved_bytes(self) -> tuple[int, int]:
        weights, moments = self._call("saved_bytes")
        return weights, moments

    def save(self, folder: Path) -> None:
        self._read("save", folder.resolve())

    def load_weights(self, folder: Path) -> None:
        self._call("load_weights", folder.resolve())

    def load_moments(self, folder: Path) -> None:
        self._call("load_moments", folder.resolve())

    def _sum_gradients(self) -> None:
        if not self._summed:
            self._network.group.call("sum_gradients", self._index)
            self._summed = True

    def _read(self, method: str, *arguments: Any) -> Any:
        return self._network.read("optimize", self._network.index, self._index, method, *arguments)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._network.group.call("optimize", self._network.index, self._index, method, *arguments)[0]


def _for_sending(request: Request) -> Any:
    """A copy of a request or turn with only what a language model reads. The rest may be large, or not pickle."""
    copy = Request(Task(id="", prompt=""), request.prompt_ids, request.sampling, seed=request.seed)
    if not isinstance(request, Turn):
        return replace(copy, stem_length=request.stem_length, stem_states=request.stem_states)
    turn = copy.reply(request.ids, logprobs=[], text="", stop=request.stop)
    turn.processor_states = request.processor_states
    if not isinstance(request, Queried):  # A `Queried` turn asks for more outputs: see `interfaces/queries.py`.
        return turn
    _check_functions_pickle(request.query)
    target = request.query.target
    if target:
        target = replace(target, network=target.network.frozen_head())  # The teacher is sent as its index.
    return with_query(turn, replace(request.query, target=target))


def _check_functions_pickle(query: Query) -> None:
    for name, function in query.functions.items():
        try:
            pickle.dumps(function)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise RlplugError(
                f"The Query's function '{name}' cannot be sent to the other ranks ({error}). "
                "Define it at the top level of a module, and bind its options with functools.partial."
            ) from error


def _first_token(turn: Turn) -> Turn:
    """A turn like this one, cut to one token of prompt and one sampled token."""
    short = replace(turn, prompt_ids=[max(turn.prompt_ids[0], 0)], ids=turn.ids[:1])  # An image cannot be cut.
    if turn.processor_states is not None:
        short.processor_states = turn.processor_states[:1]
    if isinstance(short, Queried):
        candidates, target = short.query.candidates, short.query.target
        if candidates is not None:
            candidates = candidates[:1]
        if target:
            target = replace(target, states=target.states[:1])
        short.query = replace(short.query, candidates=candidates, target=target)
    return short
