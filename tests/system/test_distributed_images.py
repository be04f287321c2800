"""Images on two processes. Half the tasks have none, and a micro-batch is so small that often only one rank has any."""

import json
import subprocess

import images_on_processes
import numpy as np
import pytest
import vision_families
from helpers import ROOT, assert_close, rollouts
from images_on_processes import CASES, IN_16_BITS
from test_distributed import as_one, assert_same_gradients, shards, torchrun

import rlplug
from rlplug.runs.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, toy):
    folder = tmp_path_factory.mktemp("images")
    for family in {family for family, _ in CASES.values()}:
        (folder / family).mkdir()
        vision_families.build(family, folder / family)
    program = torchrun(ROOT / "tests/images_on_processes.py", folder, *toy, "backend.device=cpu")
    done = subprocess.run(program, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "plain path" not in done.stderr and "runs without" not in done.stderr
    return folder


def result_of(run_dir):
    return rlplug.Result(run_dir, RunFolder(run_dir).metrics())


@pytest.mark.parametrize("case", CASES)
def test_two_processes_train_on_images_as_one_does(folder, toy, case):
    one = images_on_processes.train(folder, case, case, *toy, "backend.device=cpu")
    for shard in ("false", "true"):
        two = result_of(folder / f"{case}-{shard}")
        assert [turn["ids"] for turn in rollouts(two)] == [turn["ids"] for turn in rollouts(one)]
        assert_same_gradients(two, one, updates=2)
        assert max(two.series("logprob_gap")) < 1e-4


@pytest.mark.parametrize("case", IN_16_BITS)
def test_shards_read_images_in_16_bits(folder, toy, case):
    options = images_on_processes.replaying_in_16_bits(folder, case)
    one = images_on_processes.train(folder, case, f"{case}-one", *toy, "backend.device=cpu", *options)
    ours, theirs = (
        {name: values for name, values in np.load(run_dir / "gradients.npz").items() if "/0/" in name}
        for run_dir in (folder / f"{case}-replayed", one.run_dir)
    )
    assert_close(as_one(ours), as_one(theirs), 0.05)
    assert max(result_of(folder / f"{case}-bf16").series("logprob_gap")) < 0.02


@shards
def test_each_image_is_sent_once_and_passes_a_frozen_tower_once(folder, shard):
    first, second = (json.loads((folder / f"frozen-{shard}.seen-{rank}").read_text()) for rank in (0, 1))
    encoded = first["encoded"] + second["encoded"]
    assert len(encoded) == len(set(encoded)) == 3
    assert sorted(first["sent"]) == sorted(encoded) and not second["sent"]
