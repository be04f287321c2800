"""The memory plan counts what a run holds, follows the device, keeps what the user set, and refuses early."""

import json
import logging
from dataclasses import replace

import families
import pytest
import torch
import yaml
from helpers import forest, update_with
from hollow import save_hollow_model, save_hollow_vision_model
from vision_families import picture

import rlplug
from rlplug import RlplugError
from rlplug.backends.memory import estimate
from rlplug.backends.memory.devices import DeviceMemory, cgroup_limit
from rlplug.backends.memory.model_size import read_size
from rlplug.backends.memory.plan import budget_of, make_plan, refuse_if_too_large
from rlplug.backends.memory.planning import job_of
from rlplug.backends.torch.engine import TorchEngine

LORA = "model.lora.rank=16"


@pytest.fixture(scope="module")
def real_job(tmp_path_factory):
    """A job on a GPU, for a model of a real shape whose file is one hole."""
    folders = {size: save_hollow_model(tmp_path_factory.mktemp("hollow"), size) for size in ("0.6B", "4B", "8B")}

    def build(size, *overrides):
        usual = "backend=torch", "backend.precision=bf16", "backend.head_chunk_mb=256", "generator.max_new_tokens=4096"
        config = rlplug.configure(*usual, f"model.name={folders[size]}", *overrides)
        return replace(job_of(config, training=True), on_cpu=False)

    return build


def test_the_graphs_of_logits_processors_count_on_a_gpu(real_job):
    free, processed = real_job("0.6B"), real_job("0.6B", "generator.processors=ban", "generator.processors.ban.ids=[5]")
    step_logits = 4 * free.rows * free.model.vocabulary
    assert estimate.at_rest(processed) - estimate.at_rest(free) >= 4 * step_logits
    assert estimate.at_rest(replace(processed, on_cpu=True)) == estimate.at_rest(replace(free, on_cpu=True))


def test_a_sharded_rank_plans_for_a_whole_batch_and_the_whole_model(real_job, monkeypatch):
    alone = real_job("8B")
    monkeypatch.setenv("WORLD_SIZE", "8")
    sharded = real_job("8B", "backend.shard=true")
    assert sharded.rows == alone.rows
    assert estimate.sampling(sharded) - estimate.sampling(alone) > 2 * alone.model.count


def card(gb):
    return DeviceMemory("cuda", gb * 1e9, gb * 1e9)


def plan_on(job, memory):
    return make_plan(job, memory.kind, budget_of(memory))


@pytest.mark.parametrize(
    ("gb", "size", "options", "recomputes"),
    [
        (84, "0.6B", ["loss.kl.coef=0.1"], False),
        (84, "4B", [], True),
        (84, "8B", [LORA], False),
        (25, "4B", [LORA, "model.lora.layers=8"], False),
        (25, "4B", [LORA], True),
        (15, "0.6B", [LORA], False),
    ],
)
def test_the_usual_jobs_fit_and_checkpoint_only_where_they_must(real_job, gb, size, options, recomputes):
    job = real_job(size, *options)
    refuse_if_too_large(job, card(gb))
    plan = plan_on(job, card(gb))
    assert plan.total <= plan.budget and plan.recomputes_layers == recomputes
    assert 0 <= plan.budget - plan.weights - estimate.sampling(job) - plan.kv_cache < 0.3e9, "the cache has the rest"


def test_a_gpu_with_room_gets_larger_micro_batches_and_a_cpu_does_not(real_job):
    job = real_job("0.6B", "generator.max_new_tokens=64")
    small, large = (plan_on(job, card(gb)).max_tokens for gb in (16, 84))
    assert small < large and plan_on(job, DeviceMemory("cpu", 1e12, 1e12)).max_tokens == 2048 < large


def test_a_mac_leaves_room_for_attentions_scores(real_job):
    on_torch = real_job("4B", "model.lora.rank=16")
    on_metal = replace(on_torch, framework="mlx")
    scores = 4096 * on_metal.lora_layers * 32 * 4096 * 4
    assert estimate.update(on_metal, 4096, False) > estimate.update(on_torch, 4096, False) + scores


def test_policies_divide_the_kv_budget(real_job):
    job = real_job("4B", LORA)
    one, two = (plan_on(replace(job, policies=count), card(84)).kv_cache for count in (1, 2))
    assert two == pytest.approx(one / 2, rel=0.02)


@pytest.mark.parametrize(
    ("gb", "options", "ranks", "fix"),
    [
        (25, [], 1, f"It fits with {LORA}."),
        (15, [], 1, f"It fits with {LORA} model.quantize=4."),
        (15, [LORA], 1, "It fits with model.quantize=4."),
        (84, [], 8, "It fits with backend.shard=true."),
        (4, [], 1, "Choose a smaller model, or a device with more memory."),
    ],
)
def test_a_refusal_names_the_smallest_change(real_job, gb, options, ranks, fix):
    with pytest.raises(RlplugError, match="needs at least") as refusal:
        refuse_if_too_large(replace(real_job("8B", *options), ranks=ranks), card(gb))
    assert str(refusal.value).endswith(fix)


def test_a_run_is_refused_before_its_weights_load(train, monkeypatch):
    monkeypatch.setattr(TorchEngine, "load", lambda *_: pytest.fail("it has loaded"))
    with pytest.raises(RlplugError, match="needs at least"):
        train("backend.memory_gb=1e-5")


def test_a_plugin_that_may_freeze_weights_is_refused_only_for_the_weights(train, start, monkeypatch):
    class Freezing(rlplug.Reward):
        def setup(self, runtime):
            pass

        def score(self, turn):
            return len(turn.ids)

    count = sum(weight.numel() for weight in start().policy("default").network.module.parameters())
    with pytest.raises(RlplugError, match="needs at least"):
        train(f"backend.memory_gb={8e-9 * count:.9f}")
    assert train(f"backend.memory_gb={8e-9 * count:.9f}", reward=Freezing()).metrics
    with pytest.raises(RlplugError, match="needs at least"):
        train(f"backend.memory_gb={2e-9 * count:.9f}", reward=Freezing())


def test_a_reward_model_is_counted_in_float32(model):
    options = f"model.name={model()}", "backend=torch", "backend.precision=bf16"
    alone = job_of(rlplug.configure(*options), training=True)
    rewarded = job_of(rlplug.configure(*options, "reward=model", f"reward.model.name={model()}"), training=True)
    assert estimate.at_rest(rewarded) - estimate.at_rest(alone) >= 4 * alone.model.in_blocks


def test_gemma_is_not_put_in_float16_by_default(start, model, monkeypatch):
    monkeypatch.setattr("rlplug.backends.torch.engine._fastest_precision", lambda _: "fp16")
    with pytest.raises(RlplugError, match=r"backend\.precision=fp32"):
        start(f"model.name={model('gemma2')}", "backend.precision=auto")


def held_bytes(runtime):
    """Of the tensors that the run's networks and optimisers keep between steps."""
    state, tensors = runtime._state, []
    networks = [learner.network for learner in state.learners().values()]
    networks += [policy.reference for policy in state.policies.values()]
    networks += [teacher.network for teacher in state.teachers.values()]
    for network in networks:
        if hasattr(network, "model"):
            network.working_copy.refresh()
            tensors += [*network.model.parameters(), *network.working_copy._copies.values()]
    for learner in state.learners().values():
        optimizer = learner.optimizer
        optimizer.step(0.0, 1.0)
        for own in [optimizer._adamw, *([optimizer._rule._optimizer] if optimizer._rule else [])]:
            tensors += [value for values in own.state.values() for value in values.values() if value.ndim]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


@pytest.mark.parametrize(
    "options",
    [
        "backend.precision=fp32",
        "loss.kl.coef=0.1",
        "trainer.optimizer=muon",
        "trainer.optimizer=sgd",
        "algorithm=ppo",
        "model.lora.rank=2",
        "model.lora.rank=2 model.lora.layers=1 algorithm=ppo",
        "teacher=self teacher.hint=1",
        "teacher=self teacher.hint=1 teacher.weights=ema",
    ],
)
def test_the_bounds_enclose_what_a_run_holds(start, model, options):
    assert_bounds_enclose(start, model, options, tied=False)


@pytest.mark.parametrize("options", ["loss.kl.coef=0.1", "algorithm=ppo", "model.lora.rank=2"])
def test_a_tied_head_is_counted_once(start, model, options):
    assert_bounds_enclose(start, model, options, tied=True)


def assert_bounds_enclose(start, model, options, tied):
    folder = model(vocab_size=2000, tie_word_embeddings=tied)
    runtime = start(f"model.name={folder}", "backend.precision=bf16", *options.split())
    if runtime.config.teacher:
        runtime.teacher()
    job, held = job_of(runtime.config, training=True), held_bytes(runtime)
    gradient = sum(x.nbytes for x in runtime.policy("default").network.module.parameters() if x.requires_grad)
    assert estimate.lower_bound(job) <= held + gradient
    assert 0.99 * held <= estimate.at_rest(job) <= 1.3 * held


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "qwen3_5", "deepseek_v3", "granitemoehybrid"])
def test_weights_are_counted_as_they_load(tmp_path, family):
    """Without a tower, and with packed experts at their full number."""
    folder = families.save_family(tmp_path, family)
    config = rlplug.configure("backend=torch", f"model.name={folder}")
    loaded = sum(weight.numel() for weight in config.model.load(config.backend).module.parameters())
    assert read_size(folder).count == pytest.approx(loaded, rel=1e-3)


def test_the_run_follows_its_plan_unless_the_user_has_chosen(start, backend, caplog):
    tight = backend, "backend.memory_gb=0.002"
    with caplog.at_level(logging.INFO):
        config = start(*tight).config
    assert config.backend.recomputes_layers and config.trainer.max_tokens < 2048
    assert "activation checkpointing on" in caplog.text
    own = "trainer.max_tokens=9999", "backend.gradient_checkpointing=false", "backend.kv_cache_mb=3"
    config = start(*tight, *own).config
    assert not config.backend.recomputes_layers and config.trainer.max_tokens == 9999
    assert config.backend.kv_cache_bytes() == 3 * 2**20


def test_a_plan_for_little_memory_keeps_the_gradient(start):
    tight, ample = (update_with(start(f"backend.memory_gb={gb}"), forest())[0] for gb in (0.002, 99))
    torch.testing.assert_close(tight, ample)


def test_the_plan_is_no_part_of_the_config_and_a_cpu_resumes_with_it(train):
    def plan_of(result):
        return json.loads((result.run_dir / "run.json").read_text())["memory_plan"]

    first = train("backend.device=cpu", "backend.memory_gb=4", "trainer.steps=1")
    stored, before = yaml.safe_load((first.run_dir / "config.yaml").read_text()), plan_of(first)
    assert stored["trainer"]["max_tokens"] is stored["backend"]["gradient_checkpointing"] is None
    again = "backend.device=cpu", "resume=true"
    assert plan_of(train(*again, "backend.memory_gb=3.4", "trainer.steps=2", run_dir=first.run_dir)) == before
    smaller = plan_of(train(*again, "backend.memory_gb=2", "trainer.steps=3", run_dir=first.run_dir))
    assert smaller["kv_cache"] < before["kv_cache"]


def test_a_network_without_a_plan_has_a_kv_budget_that_follows_the_memory(backend):
    for gb in (2, 64):
        budget = rlplug.configure(backend, f"backend.memory_gb={gb}").backend.kv_cache_bytes()
        assert gb * 1e9 / 4 <= budget <= gb * 1e9 / 2


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/job/task", "", "memory.max"), ("4:memory:/job/task", "memory", "memory.limit_in_bytes")],
)
def test_a_parent_cgroups_limit_binds(tmp_path, line, folder, name):
    (tmp_path / "membership").write_text(f"3:cpu:/other\n{line}\n")
    job = tmp_path / folder / "job"
    (job / "task").mkdir(parents=True)
    (job / "task" / name).write_text("max\n")
    assert cgroup_limit(tmp_path, tmp_path / "membership") == float("inf")
    (job / name).write_text("4096\n")
    assert cgroup_limit(tmp_path, tmp_path / "membership") == 4096


@pytest.mark.parametrize(("policy_bits", "judge_bits", "has_scales"), [(0, 4, True), (4, 0, False), (4, 32, False)])
def test_a_frozen_model_has_scales_only_if_it_is_quantised_itself(real_job, policy_bits, judge_bits, has_scales):
    job = replace(real_job("0.6B", LORA), bits=policy_bits)
    judged = replace(job, frozen=(estimate.FrozenSize(job.model, judge_bits),))
    in_blocks = job.model.in_blocks
    weights = in_blocks * (judge_bits or 16) / 8 + 2 * (job.model.count - in_blocks)
    beyond_weights = estimate.at_rest(judged) - estimate.at_rest(job) - weights
    assert beyond_weights == pytest.approx(has_scales * in_blocks / 16, abs=1e6)


def test_a_longer_evaluation_gets_its_kv_cache_and_costs_the_update_nothing(real_job):
    def plan(*overrides):
        return plan_on(real_job("0.6B", "sampler.batch_size=4", *overrides), card(84))

    usual, longer = plan(), plan("eval.sets.held_out.max_new_tokens=32768")
    assert longer.sampling == plan("generator.max_new_tokens=32768").sampling > 2 * usual.sampling
    assert replace(longer, sampling=0) == replace(usual, sampling=0)
    assert plan("eval.max_new_tokens=32768", "trainer.eval_every=0") == usual


def test_a_tower_and_its_images_count_only_if_the_tasks_have_some(tmp_path):
    folder = save_hollow_vision_model(tmp_path)

    def job_on(prompt, *overrides):
        config = rlplug.configure("backend=torch", "backend.precision=bf16", f"model.name={folder}", LORA, *overrides)
        config._task_sets = [[rlplug.Task("text", "a")], [rlplug.Task("other", [{"role": "user", "content": prompt}])]]
        return replace(job_of(config, training=True), on_cpu=False)

    photo = picture(0, 1024, 512)
    text, frozen, trained = job_on("b"), job_on(f"{photo}{photo}"), job_on(f"{photo}{photo}", "model.train_vision=true")
    assert text.model.count == pytest.approx(4.02e9, rel=0.01) and text.images is None
    assert frozen.prompt_tokens == text.prompt_tokens + 1024 and frozen.images.patches == 4096
    assert estimate.at_rest(frozen) - estimate.at_rest(text) == pytest.approx(2 * 0.415e9, rel=0.01)
    assert estimate.at_rest(trained) > estimate.at_rest(frozen)
    assert (
        estimate.update(trained, 4096, True) > estimate.update(frozen, 4096, True) > estimate.update(text, 4096, True)
    )
    assert plan_on(trained, card(84)).total <= budget_of(card(84))
