"""How a recurrent layer reads a prefix tree: a shared prefix passes once, and its final state starts each branch."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from rlplug.backends.prefix_tree.tree import Ints, Tree

SHORTEST_TRUNK = 16
"""A shared prefix with fewer tokens is read again for each branch, which is quicker than a pass of its own."""


@dataclass(frozen=True)
class Pass:
    parent: int | None
    """The earlier pass, of one row, whose final state starts each row of this one."""
    rows: Ints
    """Nodes, [rows, tokens]. A short row repeats its last node, which spoils only its own final state."""


def passes(tree: Tree, known: int = 0) -> list[Pass]:
    """Each node is in at least one, after its ancestors, except the `known` ones that begin every path."""
    to_leaves = {path[-1]: path for path in tree.paths if tree.ends[path[-1]] == path[-1] + 1}
    trunks: list[Pass] = []
    leaves: dict[int | None, list[Ints]] = defaultdict(list)
    roots = [to_leaves[leaf][known:] for leaf in sorted(to_leaves)]
    pending: list[tuple[list[Ints], int, int | None]] = [(roots, 0, None)]
    while pending:
        paths, start, parent = pending.pop()
        if len(paths) == 1:
            leaves[parent].append(paths[0][start:])
            continue
        # In depth-first order, the first and the last part before any others do.
        length = min(len(paths[0]), len(paths[-1]))
        fork = int(np.argmax(paths[0][:length] != paths[-1][:length]))
        if fork - start >= SHORTEST_TRUNK:
            trunks.append(Pass(parent, paths[0][None, start:fork]))
            start, parent = fork, len(trunks) - 1
        pending += [(list(branch), start, parent) for _, branch in groupby(paths, itemgetter(fork))]
    return trunks + [Pass(parent, _padded(rows)) for parent, rows in leaves.items()]


def _padded(rows: list[Ints]) -> Ints:
    width = max(2, *map(len, rows))  # For a single token, models take a decoding kernel that has no gradient.
    return np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])
