"""Images in a prefix tree, held to a plain reading of each sequence."""

from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest

from rlplug.backends.feature_cache import FeatureCache
from rlplug.backends.prefix_tree import Tree, image_nodes, rotary_offset, rotary_positions
from rlplug.interfaces.images import Image

WIDE, TALL, OTHER = (Image.of(PIL.Image.new("RGB", size)) for size in [(3, 2), (1, 4), (2, 3)])


def count(image):
    return image.width * image.height


def grid(image):
    return np.indices((1, image.height, image.width)).reshape(3, -1)


def ids(*parts):
    return [token for part in parts for token in ([part.token] * count(part) if isinstance(part, Image) else [part])]


CHATS = [(1, WIDE, 2, TALL, 3, 4), (1, WIDE, 2, WIDE, 5), (1, OTHER, 2), (1, WIDE, 2, TALL, 3, 6), (7, TALL, 8), (1, 9)]
SEQUENCES = [ids(*chat) for chat in CHATS]


def test_each_node_has_its_row_and_its_rotary_positions():
    tree = Tree.of(SEQUENCES)
    nodes = np.arange(3, len(tree.tokens))  # As after a cached page that ends within an image.
    rows = np.full(len(tree.tokens), -1)
    for found in image_nodes(tree, nodes, count):
        assert (tree.tokens[nodes[found.indices]] == found.image.token).all()
        rows[nodes[found.indices]] = found.rows
    positions = rotary_positions(tree, grid)

    for chat, sequence, path in zip(CHATS, SEQUENCES, tree.paths, strict=True):
        expected_rows, expected_positions, start = [], [], 0
        for part in chat:
            is_image = isinstance(part, Image)
            expected_rows += range(count(part)) if is_image else [-1]
            expected_positions.append(start + (grid(part) if is_image else np.zeros((3, 1))))
            start = expected_positions[-1].max() + 1
        assert (rows[path] == expected_rows)[path >= 3].all()
        assert (positions[:, path] == np.hstack(expected_positions)).all()
        assert len(sequence) + rotary_offset(sequence, grid) == start


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("bidirectional", ["none", "all", "sliding"])
def test_an_image_is_seen_both_ways_only_in_the_layers_that_should(bidirectional, window):
    tree = Tree.of(SEQUENCES, bidirectional)
    nodes = np.arange(len(tree.tokens))
    expected = np.zeros((len(nodes), len(nodes)), bool)
    for sequence, path in zip(SEQUENCES, tree.paths, strict=True):
        spans = np.cumsum(np.diff(sequence, prepend=0) != 0)
        distance = np.subtract.outer(np.arange(len(path)), np.arange(len(path)))
        seen = distance >= 0
        if bidirectional == "all" or (bidirectional == "sliding" and window):
            seen |= np.equal.outer(spans, spans)
        expected[np.ix_(path, path)] = seen & (distance < (window or 99))

    assert (tree.mask(nodes, nodes, window) == expected).all()
    for run in tree.runs(2):
        assert set(np.flatnonzero(expected[run].any(0))) <= set(tree.keys(run, window)) <= set(tree.keys(run))


def test_the_cache_keeps_a_whole_step_and_then_its_latest_images():
    computed = []

    def tower(image):
        computed.append(image)
        return SimpleNamespace(nbytes=10)

    cache = FeatureCache(kept_bytes=10, step_bytes=30)
    for image in [WIDE, TALL, OTHER, OTHER, TALL, WIDE]:
        cache.get(image, tower)
    cache.end_step()
    for image in [WIDE, TALL]:
        cache.get(image, tower)
    assert computed == [WIDE, TALL, OTHER, TALL]

    small = FeatureCache(kept_bytes=10, step_bytes=20)
    for image in [WIDE, TALL, OTHER]:
        small.get(image, tower)
    assert small.nbytes == 20
