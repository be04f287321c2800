"""What a model and a back end give the core to compute with: tokenizers, networks and optimisers.

A turn is one completion with its prompt (see `types.py`).
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from rlplug.interfaces.bounds import option
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image
from rlplug.interfaces.interrupts import polling
from rlplug.interfaces.replies import ParsedReply
from rlplug.interfaces.types import Array, Floats, Message, Prompt, Request, Sampling, Stop, Turn

Objective: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
"""From a network's outputs to named scalars, of which "loss" is differentiated."""


class Tokenizer(ABC):
    """Turns prompts into token ids, and sampled ids into text."""

    context_length: int | None = None
    """The most tokens that the model reads, if that is known."""
    end_ids: frozenset[int] = frozenset()
    """The tokens that end a completion."""
    start_id: int | None = None
    """The token that stands before a text with no context: BOS, or else EOS."""

    @abstractmethod
    def encode(self, prompt: Prompt, **template_options: Any) -> list[int]:
        """The ids of a whole prompt, ready for the completion."""

    @abstractmethod
    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """The text of `ids`. Special tokens are left out unless `special`."""

    def render(self, messages: list[Message], **template_options: Any) -> str:
        """A chat as its template writes it, ready for the completion. It is text for `encode`, and may be extended."""
        raise RlplugError(f"{type(self).__name__} has no chat template. Give the prompts as plain text.")

    def stop_reason(self, ids: Sequence[int], sampling: Sampling) -> Stop | None:
        """Why a completion ends at the last of these tokens, if it does."""
        if ids[-1] in self.end_ids:
            return Stop.END
        if sampling.stop:
            # A token holds at least one byte, so this many tokens cover any stop string. The extra token protects a
            # leading space, which decoding strips from the start of a text.
            window = max(len(stop.encode()) for stop in sampling.stop) + 1
            tail = self.decode(ids[-window:], special=True)
            if any(stop in tail for stop in sampling.stop):
                return Stop.STRING
        return Stop.LENGTH if len(ids) >= sampling.max_new_tokens else None

    def reply(self, request: Request, ids: list[int], logprobs: Sequence[float], stop: Stop) -> Turn:
        """The turn for a sampled completion. Its text lacks the end token, and ends with the first stop string."""
        text = self.decode(ids[:-1] if stop is Stop.END else ids)
        ends = [text.index(string) + len(string) for string in request.sampling.stop if string in text]
        if ends:
            text = text[: min(ends)]
        return request.reply(ids, logprobs, text, stop)

    def stand_in(self, image: Image) -> tuple[Image, int]:
        """An image that is quick to encode, and about how many more tokens this one has. For estimates of length."""
        return image, 0

    def quote(self, text: str) -> str:
        """Escapes a model's output for use in a prompt, so that `encode` finds no special token in it."""
        return text

    def encode_after(
        self, history: Prompt, reply: Sequence[int], messages: list[Message], **template_options: Any
    ) -> list[int]:
        """The ids that close the sampled `reply` to `history`, add `messages` and open the next completion."""
        raise NotImplementedError(f"{type(self).__name__} cannot continue a conversation.")

    def encode_given(
        self, prompt: Prompt, completion: Prompt, **template_options: Any
    ) -> list[tuple[list[int], list[int]]]:
        """Tokenises a data set's completion, as for SFT. Returns `(prompt_ids, ids)` for each assistant message in it.

        `prompt_ids` are all the ids before the message, and `ids` are the message's, with its end token.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot encode given completions.")

    def parse_reply(self, turn: Turn, tools: Sequence[dict[str, Any]] = (), hermes: bool = False) -> ParsedReply:
        """A turn's reasoning, text and tool calls. The schemas in `tools` give the types of the calls' arguments.

        Calls are read in the form of the model's family, and in Hermes' if it has none or with `hermes`.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot read tool calls.")

    def call_example(self) -> str | None:
        """A tool call in the form of the model's family, or None if it has none. Empty if only a parser is known."""
        return None


class Network(ABC):
    """A loaded model, written in one back end's framework."""

    module: Any
    """A `torch.nn.Module` or an `mlx.nn.Module`. The back end trains and saves its unfrozen parameters.

    A language model can be called as usual, except under `backend.shard`. On torch it computes in the run's precision,
    and on MLX with the unrounded weights. A `backward()` of your own adds to the next update's gradient, unless you
    call the policy's `optimizer.clear()`.
    """
    vocabulary_size: int | None = None
    """How many tokens a policy chooses among, if it has a vocabulary."""

    @abstractmethod
    def forward(self, turns: Sequence[Turn]) -> dict[str, Array]:
        """Float32 vectors with a value for each sampled token of the turns, concatenated.

        A policy gives "logprobs" and "entropy". A critic gives "values", each of the state before its token.
        For `Queried` turns, a language model also gives the further outputs that `queries.py` describes.
        """

    def forward_each(self, batches: Sequence[Sequence[Turn]]) -> Iterator[dict[str, Array]]:
        """`forward` of each micro-batch, which may share work with its neighbours.

        Finish a micro-batch's backward pass before taking the next. The gradient is whole once this is exhausted.
        """
        return map(self.forward, batches)

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        """A completion to each request. They share their sampling settings."""
        raise NotImplementedError(f"{type(self).__name__} does not sample.")

    def sample_queue(self, requests: Sequence[Request], batch_size: int) -> list[Turn]:
        """`sample`, of at most `batch_size` at a time. It may keep its KV cache for later turns."""
        turns = []
        for start in range(0, len(requests), batch_size):
            turns += self.sample(requests[start : start + batch_size])
        return turns

    @property
    def can_pause(self) -> bool:
        """Whether it has `decode_until`, with which `trainer.max_lag` changes its weights in mid-completion."""
        return False

    def decode_until(self, completions: Any, batch_size: int, should_pause: Callable[[], bool]) -> None:
        """Goes on with a `toolkit.Completions`, in its order, until all have ended or `should_pause` is true.

        It calls `should_pause` each time that it has added tokens, the last time too. It may also return at once, if
        `can_pause` has become false.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot pause.")

    def drop_kv_cache(self) -> None:  # noqa: B027
        """Frees the KV cache that `sample_queue` has kept. The core calls it before and after each rollout."""

    def drop_activations(self) -> None:  # noqa: B027
        """Frees activations that `sample_queue` has kept for training. Called before each step and evaluation."""

    def save_merged(self, folder: Path, dtype: str) -> None:
        """For `rlplug export` of `model=causal_lm`: writes `model*.safetensors` in `dtype`, under transformers' names.

        The weights are dequantised, and an adapter is added into them. A network with an adapter may be unusable after.
        """
        raise RlplugError(f"{type(self).__name__} cannot be exported. Add save_merged(folder, dtype) to it.")

    def split(self, turns: Sequence[Turn], max_tokens: int) -> list[list[Turn]]:
        """Micro-batches of at most `max_tokens` with their padding, in any order. A longer turn goes alone."""

        def length(turn: Turn) -> int:
            return len(turn.prompt_ids) + len(turn.ids)

        batches: list[list[Turn]] = []
        padded_length = 0
        for turn in sorted(turns, key=length, reverse=True):
            if not batches or padded_length * (len(batches[-1]) + 1) > max_tokens:
                batches.append([])
                padded_length = length(turn)
            batches[-1].append(turn)
        return batches

    def split_groups(self, groups: Sequence[Sequence[Turn]], max_tokens: int) -> list[list[Turn]]:
        """Like `split`, but each of `groups` stays whole. One that exceeds the budget goes alone."""
        batches: list[list[Turn]] = []
        for group in sorted(groups, key=lambda group: group[0].prompt_ids):  # Puts common prefixes side by side.
            if not batches or len(self.split([*batches[-1], *group], max_tokens)) > 1:
                batches.append([])
            batches[-1] += group
        return batches


@dataclass(kw_only=True)
class AdamW:
    """The settings of an AdamW optimiser, and not the optimiser itself. `Backend.optimizer` builds that from them."""

    lr: float = option(1e-5, at_least=0, finite=True)
    """The learning rate. The default suits a small model, and larger ones usually need about 1e-6. With LoRA, the
    default of `trainer.lr` is ten times as high.
    """
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's decay rates for the two moments."""
    eps: float = option(1e-8, above=0, finite=True)
    weight_decay: float = option(0.0, at_least=0, finite=True)
    """It applies to all trained weights."""
    max_grad_norm: float = option(1.0, at_least=0)
    """The gradient is clipped to this norm. 0 turns clipping off."""


class Optimizer(ABC):
    """Updates one network's float32 weights: by AdamW with bias correction, or as `trainer.optimizer` says."""

    def allocate_state(self) -> None:  # noqa: B027
        """Called before a run's first rollout. It may take the memory that `step` will keep."""

    @abstractmethod
    def accumulate(self, turns: Sequence[Turn], objective: Objective) -> dict[str, float]:
        """Adds one micro-batch's gradient, and returns the objective's scalars."""

    @abstractmethod
    def gradient_norm(self) -> float:
        """The L2 norm of the accumulated gradient, over all the weights."""

    def accumulate_all(
        self, batches: Sequence[Sequence[Turn]], objective: Callable[[Sequence[Turn]], Objective]
    ) -> tuple[Counter[str], float]:
        """Adds each micro-batch's gradient. Returns the sums of their scalars, and `gradient_norm`."""
        sums: Counter[str] = Counter()
        for batch in polling(batches):
            sums.update(self.accumulate(batch, objective(batch)))
        return sums, self.gradient_norm()

    def lower_loss_scale(self) -> bool:
        """Called after a non-finite gradient. Lowers float16's loss scale, and returns whether to try again."""
        return False

    @abstractmethod
    def gradients(self) -> dict[str, Floats]:
        """A copy of the accumulated gradient, by parameter name."""

    def project_gradient(self, size: int, seed: int) -> Floats:
        """The accumulated gradient under a random linear map to `size` numbers, which keeps inner products on average.

        The map depends only on `size`, `seed`, and the weights' names and shapes.
        """
        raise RlplugError(f"{type(self).__name__} cannot project a gradient. Add project_gradient(size, seed) to it.")

    @abstractmethod
    def step(self, lr: float, gradient_scale: float) -> None:
        """Applies the accumulated gradient, times `gradient_scale`."""

    @abstractmethod
    def clear(self) -> None:
        """Drops the accumulated gradient."""

    def editing_weights(self) -> AbstractContextManager[None]:
        """The context of `Policy.edit_weights`. As it ends, whatever was derived from the old weights is outdated."""
        return nullcontext()

    def trained_weights(self) -> dict[str, Array]:
        """For `Policy.map_weights`: the arrays that train, by name. Within `editing_weights` they change in place."""
        raise RlplugError(f"{type(self).__name__} cannot map its weights. Add trained_weights() to it.")

    def move_towards(self, other: "Optimizer", rate: float) -> None:
        """For a frozen copy: moves each weight `rate` of the way to that of `other`, which is of this class."""
        raise RlplugError(f"{type(self).__name__} cannot keep a frozen copy. Add move_towards(other, rate) to it.")

    def shapes(self) -> dict[str, tuple[int, ...]] | None:
        """The shape of each weight that `save` writes, by name. None if that is unknown."""
        return None

    def saved_bytes(self) -> tuple[int, int] | None:
        """About how much `save` writes for the weights, and for the optimiser's state. None if that is unknown."""
        return None

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes `weights.safetensors` and `optimizer.safetensors`, and perhaps folders of shards beside them."""

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Restores the weights that `save` wrote. Raises `RlplugError` if their names or shapes differ."""

    @abstractmethod
    def load_moments(self, folder: Path) -> None:
        """Restores the optimiser's state that `save` wrote."""
