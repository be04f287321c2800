"""`trainer.max_lag` under torchrun, on the stand-in server."""

import subprocess

import pytest
import stand_in
from helpers import rollouts
from test_distributed import torchrun
from test_vllm_async import STEPS, overrides, trained_tasks
from test_vllm_started import SIZE

import rlplug
from rlplug.runs.folder import RunFolder


@pytest.mark.slow
def test_sharded_ranks_train_while_a_server_samples(toy, tmp_path):
    options = *overrides(toy, tmp_path, token_seconds=0.02), "backend.shard=true", "trainer.eval_every=5"
    program = torchrun("-m", "rlplug", "train", *options, "loss.kl.coef=0.1", f"run_dir={tmp_path}/run")
    done = subprocess.run(program, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]
    result = rlplug.Result(tmp_path / "run", RunFolder(tmp_path / "run").metrics())
    for turn in rollouts(result):
        versions = turn.get("versions", [turn["version"]] * len(turn["ids"]))
        assert versions == stand_in.version_of(turn["sampler_logprobs"], SIZE)
    assert 0 < max(turn["lag"] for turn in rollouts(result)) <= 4
    assert list(trained_tasks(result).values()) == [1] * 2 * STEPS
