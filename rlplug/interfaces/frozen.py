"""A model that does not train, and scores any tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.learners import Policy
from rlplug.interfaces.networks import Network
from rlplug.interfaces.queries import Distributions, Query
from rlplug.interfaces.types import Floats, Turn

Prompts: TypeAlias = Mapping[Turn, list[int]]
"""For some turns, the ids that a model reads in place of their `prompt_ids`."""


@dataclass(frozen=True)
class TopK:
    """The likeliest tokens at each position of a turn, [tokens, k], in falling order."""

    ids: NDArray[np.int64]
    logprobs: Floats
    """Over the whole vocabulary."""


@dataclass(frozen=True)
class Scores:
    """What a frozen model makes of one turn, at the turn's temperature."""

    logprobs: Floats
    """Of the turn's own tokens."""
    top_k: TopK | None = None
    distributions: Distributions | None = None
    """To be a `Query.target`."""


class FrozenModel(ABC):
    """What `runtime.teacher` gives. It has the policy's vocabulary."""

    own_prompt: Callable[[Turn], list[int]] | None = None
    """What it reads before a turn unless told otherwise, such as the prompt with a hint."""

    def score(
        self, turns: Sequence[Turn], top_k: int = 0, distributions: bool = False, prompts: Prompts | None = None
    ) -> dict[Turn, Scores]:
        """In one pass. The turns' ids stay as they are, so the arrays line up with them under any prompt."""
        prompts, own = prompts or {}, self.own_prompt or (lambda turn: turn.prompt_ids)
        copies = [replace(turn, prompt_ids=prompts[turn] if turn in prompts else own(turn)) for turn in turns]
        return dict(zip(turns, self.compute(copies, top_k, distributions) if turns else [], strict=True))

    def logprobs(self, turns: Sequence[Turn], prompts: Prompts | None = None) -> dict[Turn, Floats]:
        return {turn: scores.logprobs for turn, scores in self.score(turns, prompts=prompts).items()}

    @abstractmethod
    def compute(self, turns: Sequence[Turn], top_k: int, distributions: bool) -> list[Scores]:
        """For each turn, under its own `prompt_ids`."""


@dataclass
class FrozenNetwork(FrozenModel):
    """A network on the run's back end. It computes in the micro-batches of `policy`."""

    network: Network
    policy: Policy
    context_length: int | None = None

    def compute(self, turns: Sequence[Turn], top_k: int, distributions: bool) -> list[Scores]:
        for turn in turns:
            if self.context_length and (size := len(turn.prompt_ids) + len(turn.ids)) > self.context_length:
                raise RlplugError(
                    f"Task {turn.task.id} has {size} tokens for the teacher, which holds {self.context_length}. "
                    "Lower generator.max_new_tokens or task.max_prompt_tokens, or shorten the hint."
                )
            if (largest := max(turn.ids)) >= (self.network.vocabulary_size or largest + 1):
                raise RlplugError(
                    f"On task {turn.task.id} the policy sampled the id {largest}, which only pads its vocabulary, and "
                    "which the teacher lacks. Set generator.top_p=0.999, or choose a teacher of the policy's width."
                )
        query = Query(top_k=top_k, among=(among := self.policy.network.vocabulary_size), states=distributions)
        if among and top_k > among:
            raise RlplugError(f"The top {top_k} of {among} tokens are asked for. Lower top_k.")
        outputs = self.policy.query(self.network, turns, dict.fromkeys(turns, query) if query.outputs else None)
        return [self._scores({name: values[turn] for name, values in outputs.items()}) for turn in turns]

    def _scores(self, outputs: Mapping[str, Any]) -> Scores:
        top_k = TopK(outputs["top_ids"].astype(np.int64), outputs["top_logprobs"]) if "top_ids" in outputs else None
        whole = Distributions(outputs["states"], self.network) if "states" in outputs else None
        return Scores(outputs["logprobs"], top_k, whole)
