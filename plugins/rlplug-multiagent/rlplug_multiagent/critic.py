"""A critic that gives one number for a text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import AdamW, Array, ArrayNamespace, Floats, Request, Runtime, Stop, Task, Turn, option
from rlplug.toolkit import fit_critic


@dataclass(kw_only=True)
class CriticOptions:
    critic: AdamW = field(default_factory=lambda: AdamW(lr=5e-5))
    critic_epochs: int = option(8, at_least=1)
    """Updates of the critic on each step's whole batch, after advantages are computed."""
    critic_max_tokens: int = option(2560, at_least=2)
    """A longer text loses its middle, and is counted."""


class TextCritic:
    def __init__(self, name: str, options: CriticOptions, runtime: Runtime) -> None:
        self._critic, self._options, self._runtime = runtime.critic(name, options.critic), options, runtime

    def states(self, texts: Sequence[tuple[Task, str]]) -> list[Turn]:
        """A critic values the state before each token, so each text is the prompt of a turn with one unread token."""
        tokenizer, most = self._runtime.tokenizer, self._options.critic_max_tokens
        half = min(most, (tokenizer and tokenizer.context_length) or most) // 2
        states = []
        for task, text in texts:
            if len(ids := self._runtime.encode(self._runtime.quote(text))) > 2 * half:
                ids = ids[:half] + ids[-half:]
                self._runtime.count("critic/shortened")
            states.append(Request(task, ids).reply([0], [0.0], "", Stop.END))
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
        constants = {name: dict(zip(states, column, strict=True)) for name, column in columns.items()}
        fit_critic(self._critic, [states] * self._options.critic_epochs, loss, self._runtime, **constants)
