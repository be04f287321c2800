"""Whole runs under `trainer.max_lag`, on the stand-in server."""

import multiprocessing
import random
import time
from collections import Counter

import psutil
import pytest
import stand_in
import tiny
from helpers import rollouts
from vllm_helpers import has_ended, servers_under, until

import rlplug

STEPS = 12
OPTIONS = (
    *(f"trainer.steps={STEPS}", "trainer.max_lag=4", "trainer.checkpoint_every=3", "trainer.prompts_per_step=2"),
    *("generator.max_new_tokens=60", "sampler.wait=0", "resume=true"),
)


def overrides(toy, folder):
    server = stand_in.overrides(folder, token_seconds=0.02, slots=8, mean_length=16, sigma=1.0, engine=1)
    return [*toy, *server, *OPTIONS]


def trained_tasks(result):
    return Counter(turn["task"]["id"] for turn in rollouts(result) if turn["turn"] == 0)


@pytest.fixture
def every_task_once(start):
    runtime = start()
    return Counter(task.id for task in runtime.draw(2 * STEPS))


def test_each_token_records_its_version_and_none_is_too_old(toy, tmp_path, every_task_once):
    """The server is slower than even a busy machine's trainer, so that updates meet running completions."""
    result = rlplug.train(*overrides(toy, tmp_path), run_dir=tmp_path / "run")
    for turn in rollouts(result):
        versions = turn.get("versions", [turn["version"]] * len(turn["ids"]))
        assert versions == stand_in.version_of(turn["sampler_logprobs"], len(tiny.VOCABULARY))
        assert turn["lag"] == turn["step"] - 1 - versions[0] <= 4
    assert any("versions" in turn for turn in rollouts(result))
    assert trained_tasks(result) == every_task_once


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["trainer", "server"])
@pytest.mark.parametrize("seed", range(5))
def test_after_a_kill_the_run_finishes_and_each_task_has_trained_once(toy, tmp_path, every_task_once, victim, seed):
    rng = random.Random(f"{victim}{seed}")
    run_dir = tmp_path / "run"
    options = [*overrides(toy, tmp_path), f"run_dir={run_dir}"]
    context = multiprocessing.get_context("forkserver")  # The ten trainers share one import of torch.
    context.set_forkserver_preload(["rlplug.backends.torch.engine", "transformers.models.llama.modeling_llama"])
    trainer = context.Process(target=rlplug.train, args=options)
    trainer.start()
    try:
        step = rng.randint(1, STEPS - 4)
        while trainer.is_alive() and not (run_dir / f"rollouts/step-{step:06d}.jsonl").exists():
            time.sleep(0.05)
        time.sleep(rng.uniform(0, 0.4))  # About a step.
        processes = servers_under(psutil.Process(trainer.pid))
        if victim == "trainer":
            trainer.kill()
            trainer.join()
            assert trainer.exitcode < 0
        else:
            (server,) = [each for each in processes if is_server(each)]
            server.kill()
            while trainer.is_alive():
                processes += later_servers(trainer)
                time.sleep(0.2)
            assert trainer.exitcode == 0
    finally:
        trainer.kill()

    result = rlplug.train(*options)
    assert [row["step"] for row in result.metrics] == list(range(1, STEPS + 1))
    assert trained_tasks(result) == every_task_once
    assert sum(result.series("sampler/restarts")) == (victim == "server")
    assert max(turn["lag"] for turn in rollouts(result)) <= 4
    until(lambda: all(map(has_ended, processes)))
    assert not servers_under(psutil.Process())


def is_server(process):
    return process.cmdline()[1:2] == [stand_in.__file__]


def later_servers(trainer):
    try:
        return servers_under(psutil.Process(trainer.pid))
    except psutil.NoSuchProcess:  # One has just ended.
        return []
