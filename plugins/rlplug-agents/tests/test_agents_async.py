"""Episodes of several turns under `trainer.max_lag`, with real clients and worker processes."""

import threading

import agents_clients
import pytest
from agents_clients import SIGNATURES
from envs_helpers import SAMPLES, chat_model, template
from helpers import rollouts

from rlplug.training import loop
from rlplug.training.runtime import LiveRuntime

AGENT = f"generator=agent generator.function={agents_clients.__file__}"
GENERATORS = {
    "agents_sdk": f"{AGENT}:with_the_agents_sdk reward=[]",
    "anthropic": f"{AGENT}:with_anthropic reward=[]",
    "tools": f"generator=tools generator.functions=[{SAMPLES}:add] reward=length",
    "dialogue": f"generator=dialogue generator.env={SAMPLES}:Chat reward=length",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_episodes_are_sampled_ahead_and_each_task_trains_once(train, model, name, monkeypatch):
    """The first update waits for the second step's episodes, which a trainer this small would otherwise outrun."""
    rollouts_done = threading.Semaphore(0)
    generate, update = LiveRuntime.generate_for_training, loop.update

    def counted(runtime, tasks):
        groups = generate(runtime, tasks)
        rollouts_done.release()
        return groups

    def late_update(groups, runtime, metrics):
        if runtime.step == 1:
            assert rollouts_done.acquire(timeout=120) and rollouts_done.acquire(timeout=120)
        update(groups, runtime, metrics)

    monkeypatch.setattr(LiveRuntime, "generate_for_training", counted)
    monkeypatch.setattr(loop, "update", late_update)
    options = [*GENERATORS[name].split(), f"model.name={chat_model(model, template(SIGNATURES))}"]
    options += ["trainer.steps=5", "trainer.prompts_per_step=2", "generator.max_new_tokens=20", "trainer.lr=1e-5"]
    result = train(*options, "trainer.max_lag=2")
    turns = rollouts(result)
    assert any(turn["parent"] is not None for turn in turns)
    assert 0 < max(turn["lag"] for turn in turns) <= 2
    assert len({(turn["step"], turn["task"]["id"]) for turn in turns}) == 10
    assert len({turn["task"]["id"] for turn in turns}) == 10
    assert max(result.series("logprob_gap")) < 0.01
