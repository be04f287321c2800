"""The prefix tree and its packing, free of any framework."""

from rlplug.backends.prefix_tree.forks import SHORTEST_TRUNK, Pass, passes
from rlplug.backends.prefix_tree.packing import by_temperature, inputs, pack, pack_turns, predictors, targets
from rlplug.backends.prefix_tree.tree import Ints, Tree

__all__ = [
    "SHORTEST_TRUNK",
    "Ints",
    "Pass",
    "Tree",
    "by_temperature",
    "inputs",
    "pack",
    "pack_turns",
    "passes",
    "predictors",
    "targets",
]
