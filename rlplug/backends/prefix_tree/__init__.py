"""The prefix tree, and how turns are packed into micro-batches of such trees. Both back ends use it.

Start with `tree.py`. Nothing here imports a framework.
"""

from rlplug.backends.prefix_tree.forks import SHORTEST_FORKED_PREFIX, Pass, passes
from rlplug.backends.prefix_tree.images import ImageNodes, image_nodes, rotary_offset, rotary_positions
from rlplug.backends.prefix_tree.packing import by_distribution, inputs, pack, pack_turns, predictors, targets
from rlplug.backends.prefix_tree.tree import Bidirectional, Ints, Tree, common_length
from rlplug.backends.prefix_tree.trunks import Walk, training_trunks

__all__ = [
    "SHORTEST_FORKED_PREFIX",
    "Bidirectional",
    "ImageNodes",
    "Ints",
    "Pass",
    "Tree",
    "Walk",
    "by_distribution",
    "common_length",
    "image_nodes",
    "inputs",
    "pack",
    "pack_turns",
    "passes",
    "predictors",
    "rotary_offset",
    "rotary_positions",
    "targets",
    "training_trunks",
]
