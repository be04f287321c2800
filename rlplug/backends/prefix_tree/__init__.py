"""The prefix tree and its packing, free of any framework."""

from rlplug.backends.prefix_tree.forks import SHORTEST_TRUNK, Pass, passes
from rlplug.backends.prefix_tree.kept import Kept, Reading
from rlplug.backends.prefix_tree.packing import by_temperature, inputs, pack, pack_turns, predictors, targets
from rlplug.backends.prefix_tree.tree import Ints, Tree
from rlplug.backends.prefix_tree.trunks import Walk, decoding_trunks, training_trunks

__all__ = [
    "SHORTEST_TRUNK",
    "Ints",
    "Kept",
    "Pass",
    "Reading",
    "Tree",
    "Walk",
    "by_temperature",
    "decoding_trunks",
    "inputs",
    "pack",
    "pack_turns",
    "passes",
    "predictors",
    "targets",
    "training_trunks",
]
