"""`model.router_replay`: the trainer sends each token to the experts that the sampler chose for it.

The sampler records its choices in an `ExpertTable`, and each framework's `router_replay.py` imposes them on the
routers. The gates' weights are still computed, and keep their gradient.

The table is keyed by a token together with all those before it, and not by turn. So a node of a prefix tree has one
entry however many turns share it, and the gradient does not depend on the micro-batches.
"""

from collections.abc import Sequence
from typing import NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rlplug.backends.prefix_tree import Ints, Tree
from rlplug.interfaces.errors import RlplugError

Experts: TypeAlias = NDArray[np.int16]
"""[tokens, layers * experts per token]: the chosen experts of each layer that has any, layer after layer."""
FREE = -1
"""Fills the row of a token that the sampler has not read. Its routers choose for themselves."""
PROBE_TOKENS = 16


class ExpertTable:
    """The experts of each token that the sampler has read in this step.

    A decode step's reading gave a sampled token its log-prob, so it stands if a later turn prefills the token again.
    """

    def __init__(self) -> None:
        self._decoded: dict[int, bytes] = {}
        self._prefilled: dict[int, bytes] = {}

    def clear(self) -> None:
        self._decoded = {}
        self._prefilled = {}

    def add_ending(self, tokens: Sequence[int], experts: Experts) -> None:
        """Records the experts of the last `len(experts)` of a sequence's tokens, which decode steps have read."""
        self._decoded |= _rows(_prefix_keys(np.array(tokens))[len(tokens) - len(experts) :], experts)

    def add_nodes(self, tree: Tree, nodes: Ints, experts: Experts) -> None:
        """Records the experts of a prefill."""
        self._prefilled |= _rows(_node_keys(tree)[nodes], experts)

    def of_nodes(self, tree: Tree, nodes: Ints) -> Experts | None:
        """The experts of these nodes, or None if the table is empty."""
        if not self._decoded:
            return None
        any_row = next(iter(self._decoded.values()))
        free = np.full_like(np.frombuffer(any_row, np.int16), FREE).tobytes()
        keys = _node_keys(tree)[nodes].tolist()
        rows = [self._decoded.get(key) or self._prefilled.get(key, free) for key in keys]
        return np.frombuffer(b"".join(rows), np.int16).reshape(len(rows), -1)


def refuse(reason: str) -> NoReturn:
    raise RlplugError(f"model.router_replay cannot work, since {reason}. Set it to false.")


def _rows(keys: NDArray[np.uint64], experts: Experts) -> dict[int, bytes]:
    return {key: row.tobytes() for key, row in zip(keys.tolist(), experts.astype(np.int16), strict=True)}


def _node_keys(tree: Tree) -> NDArray[np.uint64]:
    keys = np.empty(len(tree.tokens), np.uint64)
    for path in tree.paths:
        keys[path] = _prefix_keys(tree.tokens[path])
    return keys


def _prefix_keys(tokens: Ints) -> NDArray[np.uint64]:
    """A 64-bit hash of each prefix: the running sum of a hash of each token with its position."""
    mixed = np.arange(1, len(tokens) + 1, dtype=np.uint64) << np.uint64(32) ^ tokens.astype(np.uint64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's.
        mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(multiplier)
    return np.cumsum(mixed ^ mixed >> np.uint64(31), dtype=np.uint64)
