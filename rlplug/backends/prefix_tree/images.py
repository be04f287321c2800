"""Says where a prefix tree has images, and what they do to rotary positions. `tree.py` explains nodes and paths.

A vision tower turns an image into *features*, one vector for each of its tokens. All those tokens have the same
negative id (`interfaces/images.py`), so a node's *feature row* is found by counting along its path. Sequences hold
their images whole, so a tree never branches within one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlplug.backends.prefix_tree.tree import Ints, Tree
from rlplug.interfaces.images import Image


@dataclass(frozen=True)
class ImageNodes:
    """The nodes of a pass that belong to one image, which may occur several times."""

    image: Image
    indices: Ints
    """Where they are among the nodes of the pass."""
    rows: Ints
    """The feature row of each."""


def image_nodes(tree: Tree, nodes: Ints, count: Callable[[Image], int]) -> list[ImageNodes]:
    """Each distinct image among `nodes`, which may begin within one. `count` gives an image's number of features."""
    tokens = tree.tokens[nodes]
    found = []
    for token in np.unique(tokens[tokens < 0]).tolist():
        image = Image.with_token(token)
        indices = np.flatnonzero(tokens == token)
        found.append(ImageNodes(image, indices, _feature_rows(tree, token, count(image))[nodes[indices]]))
    return found


def rotary_positions(tree: Tree, grid: Callable[[Image], Ints]) -> Ints:
    """[3, nodes]: the positions in time, height and width of Qwen's multimodal RoPE.

    `grid` gives those of an image's tokens, [3, features], in a sequence that begins with it. The text after an image
    goes on from its highest position, so a position is no longer a depth.
    """
    positions = np.tile(tree.positions, (3, 1))
    for token in np.unique(tree.tokens[tree.tokens < 0]).tolist():
        own = grid(Image.with_token(token))
        count = own.shape[1]
        rows = _feature_rows(tree, token, count)
        nodes = np.flatnonzero(rows >= 0)
        positions[:, nodes] += own[:, rows[nodes]] - rows[nodes]
        for last in np.flatnonzero(rows == count - 1):
            positions[:, last + 1 : tree.ends[last]] += _offset(own)
    return positions


def rotary_offset(tokens: Sequence[int], grid: Callable[[Image], Ints]) -> int:
    """The rotary position of any text after these tokens, minus its depth. transformers calls it `rope_deltas`."""
    ids = np.asarray(tokens)
    offset = 0
    for token, occurring in zip(*np.unique(ids[ids < 0], return_counts=True), strict=True):
        own = grid(Image.with_token(token))
        offset += int(occurring) // own.shape[1] * _offset(own)
    return offset


def _offset(grid: Ints) -> int:
    return int(grid.max()) + 1 - int(grid.shape[1])


def _feature_rows(tree: Tree, token: int, count: int) -> Ints:
    """[nodes]: the feature row of each node that has this token, and -1 for the others."""
    has_token = tree.tokens == token
    # A node's ancestors are the nodes before it, less those whose descendants have ended.
    ended = np.bincount(tree.ends[has_token], minlength=len(has_token) + 1)[:-1]
    earlier = np.cumsum(has_token - ended) - 1
    return np.where(has_token, earlier % count, -1)
