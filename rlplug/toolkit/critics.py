"""What methods with a critic share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.learners import Critic
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Array, Floats, PerTurn, Turn


def clipped_value_loss(values: Array, old: Array, targets: Array, clip: float | None, xp: ArrayNamespace) -> Array:
    """PPO's: half the squared error, or that of the value held within `clip` of the old one if that is larger."""
    near = values if clip is None else xp.clip(values, old - clip, old + clip)
    return 0.5 * xp.maximum((values - targets) ** 2, (near - targets) ** 2)


def minibatches(turns: Sequence[Turn], count: int, rng: np.random.Generator) -> list[list[Turn]]:
    """One shuffled pass in at most `count` parts, none of them empty."""
    parts = np.array_split(rng.permutation(len(turns)), min(count, len(turns))) if turns else []
    return [[turns[index] for index in sorted(part)] for part in parts]


def fit_critic(
    critic: Critic,
    batches: Iterable[Sequence[Turn]],
    loss: Callable[[Array, Mapping[str, Array], ArrayNamespace], Array],
    runtime: Runtime,
    **constants: PerTurn,
) -> None:
    """An update on each batch, as `Critic.fit` takes it. Logs `critic/loss` and `critic/grad_norm`."""
    for batch in filter(None, batches):
        for name, value in critic.fit(batch, loss, **constants).items():
            runtime.log(f"critic/{name}", value)


def generalised_advantages(
    rewards: Mapping[Turn, Floats],
    values: Mapping[Turn, Floats],
    gamma: float,
    lam: float,
    beyond: Mapping[Turn, float] | None = None,
    previous: Mapping[Turn, Turn | None] | None = None,
) -> dict[Turn, Floats]:
    """`rewards` lists parents first. An episode runs on through a turn's children, averaged, and ends at a leaf.

    A turn takes a step for each of its rewards: one for each token, or a single one. What lies beyond a leaf
    is worth 0, unless `beyond` says otherwise. `previous`, from `Group.previous`, takes the place of the parents.
    """
    advantages: dict[Turn, Floats] = {}
    ahead: dict[Turn | None, list[float]] = defaultdict(list, {t: [value] for t, value in (beyond or {}).items()})
    for turn in reversed(list(rewards)):
        # What follows a step is worth the next value, plus lambda times the next advantage.
        row, following = np.zeros(len(rewards[turn])), float(np.mean(ahead[turn] or 0.0))
        for t in reversed(range(len(row))):
            row[t] = rewards[turn][t] + gamma * following - values[turn][t]
            following = values[turn][t] + lam * row[t]
        advantages[turn] = row
        ahead[turn.parent if previous is None else previous[turn]].append(following)
    return advantages
