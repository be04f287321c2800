"""Rounding to 16 bits, and the loss scale."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from rlplug.backends import loss_scale
from rlplug.backends.loss_scale import LossScale
from rlplug.backends.mlx import rounding as on_mlx
from rlplug.backends.rounding import noise_terms, rounded_values
from rlplug.backends.torch import rounding as on_torch

dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def weights(*shape):
    return np.asarray(np.random.default_rng(0).normal(size=shape), np.float32)


def nearest(values, dtype):
    return torch.tensor(values).to(getattr(torch, dtype)).float().numpy()


@dtypes
@pytest.mark.parametrize("rounding", ["unbiased", "nearest"])
@pytest.mark.parametrize("shape", [(), (1,), (300,), (1, 70), (70, 1), (40, 50), (30, 1, 4), (3, 20, 10)])
def test_numpy_torch_and_mlx_round_alike(dtype, rounding, shape, monkeypatch):
    monkeypatch.setattr(on_torch, "CHUNK", {"cpu": 130})
    values = weights(*shape)
    expected = rounded_values("layer.weight", values, dtype, rounding).reshape(shape)
    by_torch = on_torch.rounded("layer.weight", torch.tensor(values), getattr(torch, dtype), rounding)
    by_mlx = on_mlx.rounded("layer.weight", mx.array(values), getattr(mx, dtype), rounding)
    assert (by_torch.dtype, by_mlx.dtype) == (getattr(torch, dtype), getattr(mx, dtype))
    np.testing.assert_array_equal(by_torch.float(), expected)
    np.testing.assert_array_equal(by_mlx.astype(mx.float32), expected)


@dtypes
@pytest.mark.parametrize("step", [1e-5, -1e-5])
def test_a_step_far_below_the_resolution_survives_on_average_and_changes_few_weights(dtype, step):
    start = nearest(np.sign(weights(1000, 1000)) * (0.3 + np.abs(weights(1000, 1000)) / 20), dtype)
    moved = start + np.float32(step)
    np.testing.assert_array_equal(rounded_values("w", start, dtype, "unbiased"), start)
    np.testing.assert_array_equal(rounded_values("w", moved, dtype, "nearest"), start)
    change = rounded_values("w", moved, dtype, "unbiased") - start
    assert change.mean() == pytest.approx(step, rel=0.05)
    assert 0 < np.mean(change != 0) < 0.05 and np.abs(change).max() <= 2**-8


def test_the_error_of_a_matmul_is_that_of_independent_noise():
    """Half way between two numbers, each weight's error is a fair coin. Sums of n of them have the variance n."""
    half_way = np.full((200, 200), 1 + 2**-8, np.float32)
    errors = [(rounded_values(f"w{n}", half_way, "bfloat16", "unbiased") - half_way) * 2**8 for n in range(200)]
    assert set(np.unique(errors)) == {-1, 1}
    for axis in (0, 1):
        assert np.mean([x.sum(axis) ** 2 for x in errors]) == pytest.approx(200, rel=0.25)


def test_the_noise_is_the_one_that_stored_runs_have():
    assert [term.tolist() for term in noise_terms("model.norm.weight", (2, 3))] == [
        [[32917], [5699]],
        [[53643, 37890, 17609]],
    ]
    assert noise_terms("other", (2, 3))[0].tolist() != noise_terms("model.norm.weight", (2, 3))[0].tolist()


def test_the_loss_scale_halves_grows_and_is_restored(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    scale, other = LossScale(True, 4.0), LossScale(True)
    assert [scale.lower() for _ in range(3)] == [True, True, False] and scale.factor == 1
    for _ in range(4):
        scale.count_step()
    other.restore(scale.metadata())
    assert other == scale == LossScale(True, 2.0, 1)
    assert LossScale(False).factor == 1 and not LossScale(False).lower()
