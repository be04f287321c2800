"""`trainer.optimizer` on both back ends, against formulas written out in NumPy."""

import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close, assert_resumes_exactly, flat_scores, forest, quick_if, turns_of
from safetensors.numpy import load_file

import rlplug
from rlplug import RlplugError, configure
from rlplug.testing import assert_conforms

LR, DECAY, EPS, MOMENTUM = 0.01, 0.3, 1e-3, 0.8
SETTINGS = f"trainer.lr={4 * LR}", f"trainer.weight_decay={DECAY}", f"trainer.eps={EPS}"
TURNS = [turn for turn in turns_of(forest()) if turn.parent is None]


def adamw(weight, gradient, state):
    state["steps"] = steps = state.get("steps", 0) + 1
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * gradient, 0.999 * state.get("v", 0) + 0.001 * gradient**2
    return -LR * (DECAY * weight + state["m"] / (1 - 0.9**steps) / (np.sqrt(state["v"] / (1 - 0.999**steps)) + EPS))


def sgd(weight, gradient, state):
    gradient = gradient + DECAY * weight
    state["v"] = MOMENTUM * state.get("v", 0) + gradient
    return -LR * (gradient + MOMENTUM * state["v"])


def muon(weight, gradient, state):
    """The Newton-Schulz polynomial acts on each singular value alone."""
    state["v"] = MOMENTUM * state.get("v", 0) + gradient
    left, values, right = np.linalg.svd(gradient + MOMENTUM * state["v"], full_matrices=False)
    values = values / (np.linalg.norm(values) or 1)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return -LR * (DECAY * weight + 0.2 * np.sqrt(max(weight.shape)) * (left * values) @ right)


def weights_of(optimizer, folder):
    optimizer.save(folder)
    return {name: x.astype(float) for name, x in load_file(folder / "weights.safetensors").items()}


def accumulate(optimizer, sign=1):
    optimizer.accumulate(TURNS[::sign][:12], lambda outputs: {"loss": outputs["logprobs"].sum() / 10})
    return optimizer.gradients()


@pytest.mark.parametrize(
    ("name", "more"), [("sgd", ""), ("muon", ""), quick_if(False, "muon", "model.lora.rank=4 model.lora.scale=1")]
)
def test_each_step_follows_the_formula(start, backend, tmp_path, name, more):
    """With clipping, at a quarter of the configured rate, and with weight decay."""
    choice = f"trainer.optimizer={name}", f"trainer.optimizer.momentum={MOMENTUM}", "trainer.optimizer.nesterov=true"
    optimizer, states = start(backend, *SETTINGS, *choice, *more.split()).policy("default").optimizer, {}
    for sign, scale in ((1, 1.0), (-1, 0.25), (1, 0.5)):
        before, gradients = weights_of(optimizer, tmp_path), accumulate(optimizer, sign)
        optimizer.step(LR, scale)
        optimizer.clear()
        for key, weight in weights_of(optimizer, tmp_path).items():
            formula = sgd if name == "sgd" else muon if "_proj" in key else adamw
            expected = formula(before[key], scale * gradients[key].astype(float), states.setdefault(key, {}))
            in_bfloat16 = formula is muon and backend == "backend=torch"
            # The iteration multiplies a small singular value, and so bfloat16's error in it, by up to 485.
            assert_close({key: weight - before[key]}, {key: expected}, 0.15 if in_bfloat16 else 1e-3)


@pytest.mark.parametrize("name", [quick_if(False, "sgd"), "muon"])  # The conformance kit resumes each too.
def test_a_run_resumes_exactly(train, backend, name):
    assert_resumes_exactly(train, backend, f"trainer.optimizer={name}", "trainer.optimizer.momentum=0.9")


def test_plain_sgd_keeps_nothing_for_a_weight(train, backend):
    result = train(backend, "trainer.optimizer=sgd", "trainer.steps=1")
    (file,) = result.run_dir.glob("checkpoints/*/policies/default/optimizer.safetensors")
    assert all(array.size == 1 for array in load_file(file).values())


def test_a_step_reaches_the_working_copy(start, backend, tmp_path):
    stepped, loaded = (start(backend, "backend.precision=bf16", "trainer.optimizer=muon") for _ in range(2))
    before, optimizer = flat_scores(stepped, TURNS), stepped.policy("default").optimizer
    accumulate(optimizer)
    optimizer.step(LR, 1.0)
    optimizer.save(tmp_path)
    loaded.policy("default").optimizer.load_weights(tmp_path)
    np.testing.assert_array_equal(after := flat_scores(stepped, TURNS), flat_scores(loaded, TURNS))
    assert after.sum() < before.sum() - 1


def test_a_critic_and_a_second_optimiser_stay_with_adamw(start, tmp_path):
    runtime = start("trainer.optimizer=sgd", "trainer.lr=0.1")
    for learner in (runtime.critic("value", rlplug.AdamW()), runtime.policy("default").with_optimizer(rlplug.AdamW())):
        learner.update(TURNS, lambda _: lambda outputs: {"loss": sum(x.sum() for x in outputs.values())}, "test")
        weights = weights_of(learner.optimizer, tmp_path)
        assert load_file(tmp_path / "optimizer.safetensors").keys() == {f"{x}.{y}" for x in weights for y in "mv"}


@pytest.mark.parametrize(
    ("name", "shape", "taken"),
    [
        ("model.layers.0.mlp.up_proj.weight", (8, 4), True),
        ("transformer.h.11.attn.c_attn.lora_A", (2, 4), True),
        ("model.embed_tokens.weight", (8, 4), False),
        ("lm_head.weight", (8, 4), False),
        ("model.layers.0.input_layernorm.weight", (4,), False),
        ("model.layers.0.mlp.experts.down_proj", (2, 8, 4), False),
        ("model.layers.0.mlp.experts.down_proj_bias", (2, 8), False),
        ("backbone.layers.0.mixer.A_log", (8, 4), False),
    ],
)
def test_muon_takes_only_the_blocks_matrices(name, shape, taken):
    assert rlplug.component("optimizer", "muon").takes(name, shape) == taken


@dataclass
class TwoRates(rlplug.UpdateRule):
    """Leaves the embedding to AdamW, and gives the norms three times the rate."""

    def takes(self, name, shape):
        return "embed" not in name

    def on_torch(self, weights, settings):
        norms, others = ([x for name, x in weights.items() if ("norm" in name) == is_norm] for is_norm in (True, False))
        return torch.optim.SGD([{"params": norms, "lr": 3 * settings.lr}, {"params": others}], settings.lr, 0.5)


class Forgetful(rlplug.UpdateRule):
    def on_mlx(self, settings):
        from mlx.optimizers import SGD

        class Counting(SGD):
            calls = 0

            def apply_single(self, gradient, parameter, state):
                self.calls += 1
                return parameter - self.learning_rate * gradient / self.calls

        return Counting(settings.lr)


class Idle(TwoRates):
    def takes(self, name, shape):
        return False


def test_a_plugins_groups_keep_their_rates_under_the_schedule(start, tmp_path):
    optimizer = start(*SETTINGS, trainer={"optimizer": TwoRates()}).policy("default").optimizer
    before, gradients = weights_of(optimizer, tmp_path), accumulate(optimizer)
    optimizer.step(LR, 1.0)
    expected = {name: -LR * (3 if "norm" in name else 1) * gradient for name, gradient in gradients.items()}
    expected["model.embed_tokens.weight"] = adamw(*(x["model.embed_tokens.weight"] for x in (before, gradients)), {})
    assert_close({name: x - before[name] for name, x in weights_of(optimizer, tmp_path).items()}, expected, 1e-3)


def test_the_kit_finds_state_that_a_checkpoint_misses():
    assert_conforms(TwoRates)
    with pytest.raises(AssertionError, match=r"fails state: With backend=mlx.*checksum.*optimiser's own state"):
        assert_conforms(Forgetful)


def test_a_run_evaluates_on_a_back_end_that_its_optimiser_lacks(train, tmp_path):
    (tmp_path / "rule.py").write_text(
        "import rlplug, torch\nclass Mine(rlplug.UpdateRule):\n"
        "    def on_torch(self, weights, settings): return torch.optim.Adagrad(weights.values(), settings.lr)\n"
    )
    result = train(f"trainer.optimizer={tmp_path}/rule.py:Mine", "trainer.steps=1", "reward=words")
    assert rlplug.evaluate(result.run_dir, "backend=mlx", "eval.limit=2")["step"] == 1


def test_what_cannot_work_is_refused(start):
    class OwnBackend(rlplug.Backend):
        framework, xp, seed, score, optimizer, hardware = "torch", None, None, None, None, None

    OwnBackend().check_optimizer(configure().trainer.optimizer)
    for settings, message in [
        ({"trainer.optimizer": "muon", "backend": OwnBackend()}, "has only AdamW"),
        ({"trainer.optimizer": "muon", "backend": "torch", "backend.shard": True}, "needs each weight whole"),
        ({"trainer.optimizer": TwoRates(), "backend": "mlx"}, "does not define on_mlx"),
        ({"trainer.optimizer": "sgd", "trainer.optimizer.nesterov": True}, "momentum above 0"),
        ({"optimizer": "muon"}, r"Did you mean trainer\.optimizer"),
    ]:
        with pytest.raises(RlplugError, match=message):
            configure(**settings)
    with pytest.raises(RlplugError, match="takes none of this model's"):
        start(trainer={"optimizer": Idle()})


def test_a_stored_run_keeps_adamw(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored"))
    with pytest.raises(RlplugError, match=r"trainer\.optimizer\.type: 'adamw' -> 'muon'"):
        rlplug.train("trainer.steps=3", "trainer.optimizer=muon", run_dir="torch-ppo", resume=True)


def test_a_users_own_optimizer_group_stays_their_own(tmp_path):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/adamw.yaml").write_text("eps: 0.5")
    (tmp_path / "mine.yaml").write_text("defaults: [{optimizer@trainer: adamw}]")
    assert configure(f"experiment={tmp_path}/mine.yaml").trainer.eps == 0.5
