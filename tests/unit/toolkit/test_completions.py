from collections import Counter

import numpy as np
import pytest

from rlplug import Sampling
from rlplug.toolkit.completions import draw_tokens


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [
        (0, 1, [0.1, 0.4, 0.2, 0.3]),
        (2, 1, [0, 4 / 7, 0, 3 / 7]),
        (0, 0.8, [0, 4 / 9, 2 / 9, 3 / 9]),
        (2, 0.5, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(top_k, top_p, expected):
    logprobs, uniforms = np.log([[0.1, 0.4, 0.2, 0.3]] * 1000), np.arange(1000) / 1000
    drawn = Counter(draw_tokens(logprobs, uniforms, Sampling(top_k=top_k, top_p=top_p)).tolist())
    assert set(drawn) == set(np.flatnonzero(expected))
    np.testing.assert_allclose([drawn[token] / 1000 for token in range(4)], expected, atol=2e-3)
