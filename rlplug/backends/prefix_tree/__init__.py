"""The prefix tree and its packing, free of any framework."""

from rlplug.backends.prefix_tree.packing import by_temperature, inputs, pack, pack_turns, predictors, targets
from rlplug.backends.prefix_tree.tree import Ints, Tree

__all__ = ["Ints", "Tree", "by_temperature", "inputs", "pack", "pack_turns", "predictors", "targets"]
