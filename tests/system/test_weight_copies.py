"""`runtime.frozen_copy`, `teacher.weights=ema` and `Policy.edit_weights`."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_resumes_exactly,
    flat_scores,
    quick_if,
    saved_weights,
    turns_of,
    update_with,
)
from safetensors.torch import load_file

import rlplug
from rlplug import Request, RlplugError, Sampling
from rlplug.training.loop import estimate_advantages

LORA = "model.lora.rank=2"
AVERAGE = "teacher=self", "teacher.hint=1", "teacher.weights=ema", "teacher.rate=0.25", "trainer.lr=0.01"


def weights_of(learner, folder):
    folder.mkdir(exist_ok=True)
    learner.optimizer.save(folder)
    return {name: np.array(values) for name, values in saved_weights(folder).items()}


def take_a_step(runtime):
    groups = runtime.rollout(runtime.draw())
    estimate_advantages(groups, runtime)
    update_with(runtime, groups, apply=True)
    return groups


@pytest.mark.parametrize(
    "options",
    [
        quick_if(True, "backend.precision=bf16 backend.gradient_checkpointing=true"),
        quick_if(True, f"backend=mlx {LORA}"),
        quick_if(False, "backend=mlx backend.precision=bf16"),
        quick_if(False, LORA),
    ],
)
def test_the_teacher_is_the_moving_average_of_the_policys_weights(start, options, tmp_path):
    runtime = start("algorithm=gkd", *AVERAGE, *options.split())
    policy = runtime.policy("default")
    initial = expected = weights_of(policy, tmp_path / "weights")
    for _ in range(3):
        groups = take_a_step(runtime)
        now = weights_of(policy, tmp_path / "weights")
        expected = {name: 0.75 * expected[name] + 0.25 * now[name] for name in now}
    found = weights_of(runtime._state.copies["copies/teacher"], tmp_path / "average")
    assert_close(*({name: each[name] - initial[name] for name in initial} for each in (found, expected)))

    # It computes with those weights, in its head too: as the unchanging teacher of a run that starts from them.
    other = start("algorithm=gkd", *AVERAGE, *options.split())
    other.policy("default").optimizer.load_weights(tmp_path / "average")
    other.teacher().move_towards_policy(1)
    turns = turns_of(groups)
    own = runtime.teacher().logprobs(turns, prompts={turn: turn.prompt_ids for turn in turns})
    np.testing.assert_allclose(np.concatenate(list(own.values())), flat_scores(other, turns), atol=1e-5)
    other.policy("default").optimizer.load_weights(tmp_path / "weights")
    assert_close(update_with(runtime, groups)[0], update_with(other, groups)[0])


@pytest.mark.slow
@pytest.mark.parametrize("options", ["backend=mlx", LORA])
def test_a_run_with_a_moving_average_resumes(train, options):
    result = assert_resumes_exactly(train, "algorithm=distill", *AVERAGE, options, "trainer.prompts_per_step=2")
    assert list(result.run_dir.glob("checkpoints/step-000004/copies/teacher/weights.safetensors"))


def test_a_frozen_copy_serves_as_a_reference_and_stays_until_it_is_moved(start):
    runtime = start("trainer.lr=0.01")
    copy = runtime.frozen_copy("reference")
    runtime.policy("default").reference = copy.network
    turns = turns_of(runtime.rollout(runtime.draw(1)))
    before = flat_scores(runtime, turns)
    take_a_step(runtime)
    np.testing.assert_array_equal(flat_scores(runtime, turns, reference=True), before)

    versions = runtime._state.versions()
    copy.move_towards_policy(1)
    assert runtime._state.versions() != versions, "or an error would save it as the last step's"
    np.testing.assert_array_equal(flat_scores(runtime, turns, reference=True), flat_scores(runtime, turns))
    assert np.abs(flat_scores(runtime, turns) - before).max() > 0.01
    with pytest.raises(RlplugError, match="from 0 to 1"):
        copy.move_towards_policy(2)
    runtime._state.step = 1
    with pytest.raises(RlplugError, match="in setup"):
        runtime.frozen_copy("late")


def test_a_rate_without_an_average_is_refused(toy):
    with pytest.raises(RlplugError, match=r"teacher\.weights=ema"):
        rlplug.configure(*toy, "algorithm=distill", "teacher=self", "teacher.rate=0.1")


def shift_unnoticed(module):
    """Edits in place, which changes neither torch's version counters nor the identity of MLX's arrays."""
    if isinstance(module, torch.nn.Module):
        for weight in module.parameters():
            if weight.requires_grad:
                weight.data += 0.03125 * torch.arange(weight.shape[-1], device=weight.device).remainder(3)
        return
    import mlx.core as mx
    from mlx.utils import tree_flatten

    for _, weight in tree_flatten(module.trainable_parameters()):
        weight += 0.03125 * (mx.arange(weight.shape[-1]) % 3)


@pytest.mark.parametrize("options", [quick_if(True, LORA), quick_if(False, "model.lora.rank=0")])
def test_edited_weights_sample_and_score_as_loaded_ones_do(start, backend, options, tmp_path):
    edited, loaded = (start(backend, "backend.precision=bf16", "loss.kl.coef=0.1", options) for _ in range(2))
    requests = [Request(task, edited.encode(task.prompt), Sampling(6)) for task in edited.tasks[:4]]
    turns = edited.sample(requests)  # This fills the working copy and the prefix cache.
    before = flat_scores(edited, turns)
    policy = edited.policy("default")
    with policy.edit_weights() as module:
        shift_unnoticed(module)
    assert policy.version == 1

    policy.optimizer.save(tmp_path)
    loaded.policy("default").optimizer.load_weights(tmp_path)
    edited._state.seeds_used.clear()
    for found, expected in zip(edited.sample(requests), loaded.sample(requests), strict=True):
        np.testing.assert_array_equal(found.sampler_logprobs, expected.sampler_logprobs)
    np.testing.assert_array_equal(flat_scores(edited, turns), flat_scores(loaded, turns))
    assert np.abs(flat_scores(edited, turns) - before).max() > 0.1
    np.testing.assert_array_equal(flat_scores(edited, turns, reference=True), before)


def test_an_edit_is_exported_for_vllm(start, tmp_path):
    from rlplug_vllm.weights import WeightExports

    runtime = start()
    exports = WeightExports(tmp_path / "exports", runtime.config)
    exports.update(runtime)
    with runtime.policy("default").edit_weights() as module:
        module.model.norm.weight.fill_(7)
    exports.update(runtime)
    assert (load_file(exports.latest["default"].folder / "model.safetensors")["model.norm.weight"] == 7).all()


def test_an_edit_that_fails_leaves_weights_that_are_not_saved(start):
    runtime = start()
    policy = runtime.policy("default")
    with pytest.raises(RlplugError, match="weight was replaced"), policy.edit_weights() as module:
        module.model.norm.weight = torch.nn.Parameter(module.model.norm.weight + 1)
    assert runtime._state.guard.torn


def test_an_edit_of_an_adapters_base_is_refused(start, backend):
    runtime = start(backend, LORA)
    refused = pytest.raises(RlplugError, match=r"frozen weight model\.norm\.weight was edited")
    with refused, runtime.policy("default").edit_weights() as module:
        weight = module.model.norm.weight
        values = weight.data if isinstance(weight, torch.Tensor) else weight
        values += 1e-3
