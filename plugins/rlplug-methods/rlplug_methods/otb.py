"""`advantage=otb`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlplug import Advantage, Array, ArrayNamespace, Floats, Group, Needs, Query, Runtime, Turn
from rlplug_methods.tokens import concatenate, split_by_turn

LEAST_WEIGHT = 1e-8
"""Keeps the baseline defined where the policy was certain of every token so far."""


def squared_norm(logits: Array, logprobs: Array, xp: ArrayNamespace) -> Array:
    """The sum of the squared probabilities of the whole vocabulary."""
    return xp.sum(xp.exp(2 * logprobs), axis=-1)


@dataclass
class OTB(Advantage):
    """The optimal token baseline: a mean over the group, weighted by each episode's gradient so far (arXiv:2602.07078).

    A_t = G_t - sum(G_t * W_t) / sum(W_t), over the episodes that have a t-th token. G_t is the reward from that token
    on, and W_t the sum up to it of 1 - 2 p + |pi|^2, the squared norm of the gradient of log p by the logits.

    It costs one forward pass without gradients. Where the longest episode goes on alone, A is 0, as under verl's
    `handle_zero_tail=False`.
    """

    def needs(self) -> Needs:
        return Needs(group_size=2)

    def estimate(self, groups: Sequence[Group], runtime: Runtime) -> dict[Turn, Floats]:
        turns = [turn for group in groups for turn in group.turns]
        scores = runtime.score(turns, queries=dict.fromkeys(turns, Query(functions={"squared_norm": squared_norm})))
        energy = {}
        for turn in turns:
            probabilities = np.exp(scores["logprobs"][turn].astype(np.float64))
            energy[turn] = np.maximum(1 - 2 * probabilities + scores["squared_norm"][turn], 0)

        advantages: dict[Turn, Floats] = {turn: np.zeros(len(turn.ids)) for turn in turns}
        for group in groups:
            scored = [each for each, total in zip(group.episodes(), group.returns(), strict=True) if np.isfinite(total)]
            if scored:
                advantages |= _against_baseline(scored, energy)
        return advantages


def _against_baseline(episodes: Sequence[Sequence[Turn]], energy: Mapping[Turn, Floats]) -> dict[Turn, Floats]:
    """The advantages of one group. A turn that several episodes share gets their mean."""
    lengths = [sum(len(turn.ids) for turn in episode) for episode in episodes]
    to_go = np.zeros((len(episodes), max(lengths)))
    weights = np.zeros_like(to_go)  # 0 after an episode's end.
    for row, (episode, length) in enumerate(zip(episodes, lengths, strict=True)):
        rewards = concatenate(episode, {turn: _token_rewards(turn) for turn in episode})
        to_go[row, :length] = np.cumsum(rewards[::-1])[::-1]
        weights[row, :length] = np.cumsum(concatenate(episode, energy)) + LEAST_WEIGHT

    to_go -= to_go[np.argmax(lengths)].copy()  # So that equal returns give exact zeros.
    advantages = to_go - np.average(to_go, axis=0, weights=weights)

    of_turn = defaultdict(list)
    for episode, row_advantages, length in zip(episodes, advantages, lengths, strict=True):
        for turn, values in split_by_turn(episode, row_advantages[:length]).items():
            of_turn[turn].append(values)
    return {turn: np.mean(values, axis=0) for turn, values in of_turn.items()}


def _token_rewards(turn: Turn) -> Floats:
    return np.zeros(len(turn.ids)) if turn.token_rewards is None else turn.token_rewards
