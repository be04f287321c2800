"""The critic of MAPPO and C3, which reads a text and gives one number."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import AdamW, Array, ArrayNamespace, Floats, Request, Runtime, Stop, Task, Turn, option
from rlplug.toolkit import fit_critic


@dataclass(kw_only=True)
class CriticOptions:
    """The options of an estimator that trains a `TextCritic`."""

    critic: AdamW = field(default_factory=lambda: AdamW(lr=5e-5))
    """The settings of the critic's optimiser."""
    critic_epochs: int = option(8, at_least=1)
    """Updates of the critic on each step's whole batch, after advantages are computed."""
    critic_max_tokens: int = option(2560, at_least=2)
    """A longer text loses its middle, and counts in `critic/shortened`."""


class TextCritic:
    """A copy of the model with a scalar head, which values whole texts."""

    def __init__(self, name: str, options: CriticOptions, runtime: Runtime) -> None:
        self._critic = runtime.critic(name, options.critic)
        self._options = options
        self._runtime = runtime

    def states(self, texts: Sequence[tuple[Task, str]]) -> list[Turn]:
        """Wraps each text as a turn, which is what `predict` and `fit` take.

        The core's critic values the state before each completion token. So the text is the prompt, and the completion
        is one dummy token.
        """
        limit = self._options.critic_max_tokens
        tokenizer = self._runtime.tokenizer
        if tokenizer and tokenizer.context_length:
            limit = min(limit, tokenizer.context_length)
        half = limit // 2
        states = []
        for task, text in texts:
            ids = self._runtime.encode(self._runtime.quote(text))  # `quote` keeps special tokens as text.
            if len(ids) > 2 * half:
                images = [token for token in ids[half:-half] if token < 0]  # An image can be read only whole.
                ids = ids[:half] + images + ids[-half:]
                self._runtime.count("critic/shortened")
            states.append(Request(task, ids).reply(ids=[0], logprobs=[0.0], text="", stop=Stop.END))
        return states

    def predict(self, states: Sequence[Turn]) -> Floats:
        values = self._critic.predict(states)
        return np.array([values[state][0] for state in states], np.float64)

    def fit(
        self,
        states: Sequence[Turn],
        loss: Callable[[Array, Mapping[str, Array], ArrayNamespace], Array],
        **columns: Floats,
    ) -> None:
        """Each of `columns` has one number for each state, and reaches `loss` in its constants."""
        constants = {name: dict(zip(states, column, strict=True)) for name, column in columns.items()}
        fit_critic(self._critic, [states] * self._options.critic_epochs, loss, self._runtime, **constants)
