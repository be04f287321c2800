"""Trunks: the prefixes that are held once, for several micro-batches or for several rows of a decode batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from rlplug.backends.prefix_tree.tree import common_length, depth_first
from rlplug.interfaces.types import Turn

SHORTEST_SHARED = 128
"""Micro-batches each read a shorter stretch for themselves, since every pass also adds up a whole gradient."""


@dataclass(frozen=True)
class Walk:
    """What one micro-batch does with the trunks."""

    new: list[int]
    """The depths at which those end that pass just before it."""
    stay: int
    """How many of its trunks, the first ones, the next micro-batch has too."""


def training_trunks(batches: Sequence[Sequence[Turn]]) -> list[Walk]:
    """Neighbours share the start of their prompts.

    So the tree is walked depth first, and only one path's activations exist beside a micro-batch's own. A trunk ends
    before any prompt's last token, and so predicts nothing.
    """
    stems = []
    for batch in batches:
        prompts = [turn.prompt_ids[:-1] for turn in batch]
        stems.append(prompts[0][: common_length(min(prompts), max(prompts))])
    shared = [common_length(*pair) for pair in pairwise([*stems, []])]
    walks, ends = [], [0]
    for place in range(len(batches)):
        held = len(ends)
        for end in sorted(set(accumulate(shared[place:], min))):
            if end - ends[-1] >= SHORTEST_SHARED:
                ends.append(end)
        new, ends = ends[held:], [end for end in ends if end <= shared[place]]
        walks.append(Walk(new, len(ends) - 1))
    return walks


@dataclass
class _Cluster:
    shared: int
    longest: int
    members: list[int] = field(default_factory=list)


def decoding_trunks(prompts: Sequence[list[int]]) -> list[tuple[int, list[int]]]:
    """The length of each trunk, and the prompts that begin with it, in depth-first order.

    The rest of a prompt is held for each of its rows. The choice is the one with the smallest padded KV cache: whole
    prompts for groups of completions, and the first prompt for episodes that have since diverged.
    """
    order = list(depth_first(prompts))

    def clusters(most_own: int) -> list[_Cluster]:
        found: list[_Cluster] = []
        for index, shared in order:
            length = len(prompts[index])
            if not found or max(found[-1].longest, length) - min(found[-1].shared, shared) > most_own:
                found.append(_Cluster(length, length))
            else:
                found[-1].shared, found[-1].longest = min(found[-1].shared, shared), max(found[-1].longest, length)
            found[-1].members.append(index)
        return found

    def size(found: list[_Cluster]) -> int:
        return len(found) * max(x.shared for x in found) + len(prompts) * max(x.longest - x.shared for x in found)

    limits = [0, *(2**power for power in range(4, max(map(len, prompts)).bit_length()))]
    return [(cluster.shared, cluster.members) for cluster in min(map(clusters, limits), key=size)]
