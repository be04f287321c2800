"""A rank of a sharded run decodes in CUDA graphs, which stay valid although each update frees its gathered weights."""

import pytest
from jobs import train
from null_gpu import H100, RTX_4090

pytestmark = [pytest.mark.cuda, pytest.mark.cuda_full]
SHARDED = "backend=null_rank:FirstOfEight"


def test_a_small_job_settles(hollow, tmp_path):
    run = train(
        tmp_path, RTX_4090, hollow("2 layers"), SHARDED, "loss.kl.coef=0.01", steps=4, prompts=4, limit=512, mean=200
    )
    run.check(steps=4)
    run.check_steady("allocated")


def test_8b_trains_in_full_with_a_whole_batch_and_a_full_cache(hollow, tmp_path):
    few_groups = "selector=null_train:Spread", "selector.groups=1"
    run = train(tmp_path, H100, hollow("8B"), SHARDED, *few_groups, steps=3, prompts=32, mean=1500)
    run.check(steps=3)
    assert run.steps[2]["captures"] == run.steps[1]["captures"]
    assert run.steps[2]["out_of_memory"] == 0
