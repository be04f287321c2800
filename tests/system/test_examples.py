"""The papers' methods under `docs/examples/`: each passes `rlplug check`, trains, and follows its formula."""

import re
import shlex

import numpy as np
import pytest
import torch
from helpers import ROOT, Echo, assert_resumes_exactly, quick_if, turns_of
from safetensors.numpy import load_file
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM

import rlplug
from rlplug import Request, Sampling
from rlplug.testing import assert_conforms

FILES = sorted((ROOT / "docs/examples").glob("*.py"))
NAMES = [file.stem for file in FILES]
SMALLER = {"evolution": ["selector.population=3"]}


def overrides_of(name):
    """Those of the command in the file's docstring."""
    (command,) = re.findall(r"rlplug train (.*)", (ROOT / "docs/examples" / f"{name}.py").read_text())
    return [word.replace("=docs/", f"={ROOT}/docs/") for word in shlex.split(command)] + SMALLER.get(name, [])


def starting_outputs(folder, turns):
    """transformers' own logits and last hidden states, at the positions that predict each turn's tokens."""
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    outputs = {}
    for turn in turns:
        with torch.no_grad():
            output = plain(torch.tensor([turn.prompt_ids + turn.ids]), output_hidden_states=True)
        positions = slice(len(turn.prompt_ids) - 1, -1)
        outputs[turn] = output.logits[0, positions].numpy(), output.hidden_states[-1][0, positions].numpy()
    return outputs


@pytest.mark.parametrize("name", NAMES)
def test_it_is_short_public_and_in_the_manual(name):
    source = (ROOT / "docs/examples" / f"{name}.py").read_text()
    assert len(source.splitlines()) < 60
    assert not re.search(r"\._|(from|import) (rlplug\.(?!toolkit )|torch|mlx)", source)
    assert f"(examples/{name}.py)" in (ROOT / "docs/plugin-recipes.md").read_text()


@pytest.mark.parametrize("name", [quick_if(name != "evolution", name) for name in NAMES])
def test_it_conforms(name):
    choice = overrides_of(name)[0].replace("generator.processors=", "processor=")
    assert_conforms(choice, **({"selector.population": 3} if name == "evolution" else {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_exactly(name, train, backend):
    assert_resumes_exactly(train, backend, *overrides_of(name), "model.lora.rank=2")


def test_top_n_sigma_samples_from_the_tokens_near_the_largest_logit(start, backend, model):
    banned = 7
    choice = overrides_of("top_n_sigma")[0].partition("=")[2]
    processors = f"generator.processors=[ban,'{choice}']", f"generator.processors.ban.ids=[{banned}]"
    runtime = start(backend, *processors, "generator.temperature=1.5")
    turns = turns_of(runtime.rollout(runtime.draw(1)))
    scored = runtime.score(turns)["logprobs"]
    for turn, (all_logits, _) in starting_outputs(model(), turns).items():
        expected = []
        for token, logits in zip(turn.ids, all_logits, strict=True):
            others = np.delete(logits, banned)
            kept = [index for index, x in enumerate(logits) if index != banned and x >= others.max() - others.std()]
            assert len(kept) < len(others)
            expected.append(log_softmax(logits[kept] / 1.5)[kept.index(token)])
        np.testing.assert_allclose(turn.sampler_logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(scored[turn], expected, atol=1e-4)


@pytest.mark.slow
def test_top_n_sigma_trains_while_its_threshold_moves(train, backend):
    result = train(backend, *overrides_of("top_n_sigma"), "trainer.epochs=2", "loss.kl.coef=0.01", "trainer.lr=0.01")
    assert all(0 < kl < 10 for kl in result.series("kl"))


def test_rep_exp_adds_the_leverage_of_the_starting_models_states(start, backend, model):
    runtime = start(backend, *overrides_of("rep_exp"), "advantage.base=reinforce", "advantage.ridge=2")
    solved, unsolved = runtime.rollout(runtime.draw(2))
    for turn, reward in zip(turns_of([solved, unsolved]), [1, 0, 0, None, 0, 0, 0, 0], strict=True):
        turn.reward = reward
    runtime.policy("default").map_weights(lambda name, weight, xp: weight * 2)  # The bonus must not follow the policy.
    estimator = runtime.config.advantage
    advantages = estimator.estimate([solved, unsolved], runtime)

    means = np.stack([states.mean(axis=0) for _, states in starting_outputs(model(), solved.turns[:3]).values()])
    projected = means @ estimator.projection(means.shape[1], runtime)
    u, s, _ = np.linalg.svd(projected - projected.mean(axis=0), full_matrices=False)
    leverage = u**2 @ (s**2 / (s**2 + 2))
    assert leverage.min() > 0.01
    found = [advantages[turn] for turn in turns_of([solved, unsolved])]
    np.testing.assert_allclose(found, [*([1, 0, 0] + 0.01 * leverage), 0, 0, 0, 0, 0], atol=1e-6)

    wide = np.ones(4096)
    lengths = []
    for runtime._state.step in range(40):
        lengths.append(np.sum((wide @ estimator.projection(len(wide), runtime)) ** 2))
    assert len(set(lengths)) > 1 and np.mean(lengths) == pytest.approx(len(wide), rel=0.25)


def test_evolution_moves_along_the_noise_that_it_tried_by_z_scores(train, backend, model, tmp_path):
    sigma, alpha = 0.01, 0.003
    fitness = np.array([0.0, 1.0, 5.0])
    tried = []

    def weights_of(policy):
        policy.optimizer.save(tmp_path)
        return np.concatenate([x.ravel() for _, x in sorted(load_file(tmp_path / "weights.safetensors").items())])

    class Recorder(Echo):
        """Notes the weights that each member has when it is rewarded, and those before and after the step."""

        def setup(self, runtime):
            tried.append(weights_of(runtime.policy("default")))

        def score_batch(self, turns, runtime):
            tried.append(weights_of(runtime.policy("default")))
            return [fitness[len(tried) - 2]] * len(turns)

        @rlplug.hookimpl
        def rlplug_step_end(self, runtime):
            tried.append(weights_of(runtime.policy("default")))

    options = f"selector.sigma={sigma}", f"selector.alpha={alpha}", "trainer.steps=1"
    result = train(backend, *overrides_of("evolution"), *options, reward=Recorder())
    before, *members, after = tried
    noise = (np.stack(members) - before) / sigma
    np.testing.assert_allclose(noise @ noise.T / len(before), np.eye(3), atol=0.05)  # Independent, and of variance 1.
    z_scores = (fitness - 2) / np.sqrt(14 / 3)
    np.testing.assert_allclose(after - before, alpha / 3 * z_scores @ noise, atol=2e-6)
    assert result.series("skipped") == []


def test_mapped_weights_can_be_put_back_and_leave_frozen_ones_alone(start, backend):
    runtime = start(backend, "model.lora.rank=2", "loss.kl.coef=0.1")
    policy = runtime.policy("default")
    turns = runtime.sample([Request(task, runtime.encode(task.prompt), Sampling(3)) for task in runtime.tasks[:2]])

    def scores(**options):
        return np.concatenate(list(runtime.score(turns, **options)["logprobs"].values()))

    before = scores()
    kept = {}
    policy.map_weights(lambda name, weight, xp: kept.setdefault(name, weight) + xp.normal(weight.shape, len(kept)))
    assert np.abs(scores() - before).max() > 0.1
    np.testing.assert_allclose(scores(reference=True), before, atol=1e-5)
    policy.map_weights(lambda name, weight, xp: kept[name])
    np.testing.assert_array_equal(scores(), before)
    for wrong in (lambda name, weight, xp: None, lambda name, weight, xp: xp.sum(weight)):
        with pytest.raises(rlplug.RlplugError, match="must return an array of the shape"):
            policy.map_weights(wrong)
