"""Images on the torch back end, against transformers' own processor and forward pass."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import peft
import pytest
import torch
import vision_families
from helpers import (
    TASK,
    assert_close,
    assert_resumes_exactly,
    final_weights,
    flat_scores,
    make_turn,
    quick_if,
    update_with,
)
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification
from vision_families import FAMILIES, picture

from rlplug import AdamW, Group, Request, RlplugError, Sampling
from rlplug.backends import prefix_tree
from rlplug.backends.feature_cache import FeatureCache
from rlplug.backends.lora import is_in_tower
from rlplug.backends.prefix_tree import Tree, trunks
from rlplug.backends.torch import vision
from rlplug.backends.torch.kernels import attention, flex

WIDE, TWIN, TALL = picture(0, 40, 16), picture(1, 40, 16), picture(2, 16, 24)
"""`TWIN` has the size of `WIDE`, and so the same ids in transformers."""
PROMPTS = [f"look {WIDE}a{TALL} b", f"look {TWIN}a{TALL} b", f"look {WIDE}c{WIDE}", "look at nothing"]
LORA = ("model.lora.rank=2",)
TRAINED = ("model.train_vision=true",)
PLAIN = ("backend.fast=false",)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda family: vision_families.build(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def load(start, folders):
    return lambda family, *overrides, **settings: start(f"model.name={folders(family)}", *overrides, **settings)


@pytest.fixture
def tower_runs(monkeypatch):
    """The images that any tower has encoded."""
    runs, run_tower = [], vision.Vision._run_tower
    monkeypatch.setattr(vision.Vision, "_run_tower", lambda self, image: runs.append(image) or run_tower(self, image))
    return runs


@pytest.fixture
def rows_file(tmp_path):
    """Tasks with no, one and two images."""
    rows = [{"prompt": chat(f"{images}say a"), "answer": "a"} for images in (WIDE, f"{TWIN}{TALL}", "", TALL)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "rows.jsonl"


def chat(text):
    return [{"role": "user", "content": text}]


def network_of(runtime):
    return runtime.policy("default").network


def group(runtime):
    rng, turns = np.random.default_rng(0), []
    for text in PROMPTS:
        task = replace(TASK, prompt=chat(text))
        for ids in ([9, 10, 11], [9, 13]):
            prompt = runtime.tokenizer.encode(task.prompt)
            turns.append(make_turn(ids, prompt, task=task, advantages=rng.normal(size=len(ids))))
    return Group(TASK, turns)


def stock_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def stock_logprobs(model, folder, turns):
    """One forward pass for each turn, on the pixels of all its images together."""
    scores = []
    for turn in turns:
        inputs = vision_families.reference_inputs(folder, turn.task.prompt)
        start, ids = inputs["input_ids"].shape[1], torch.tensor([turn.ids])
        more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        more |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(ids))
        inputs |= {name: torch.cat([inputs[name], more[name]], 1) for name in more if name in inputs}
        logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
        scores.append(logits.log_softmax(-1)[range(len(turn.ids)), turn.ids])
    return scores


def stock_gradients(model, scores, turns):
    loss = -sum((x * torch.tensor(turn.advantages)).mean() for x, turn in zip(scores, turns, strict=True)) / len(turns)
    loss.backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters() if x.grad is not None}


def assert_scores_as(runtime, model, folder, turns):
    with torch.no_grad():
        expected = torch.cat(stock_logprobs(model, folder, turns))
    np.testing.assert_allclose(flat_scores(runtime, turns), expected, atol=1e-4)


def sampled(runtime, prompts=None, tokens=5):
    prompts = prompts or [runtime.tokenizer.encode(chat(text)) for text in PROMPTS] * 2
    return runtime.sample([Request(TASK, prompt, Sampling(tokens)) for prompt in prompts])


def gap(runtime, turns):
    return np.abs(np.concatenate([turn.sampler_logprobs for turn in turns]) - flat_scores(runtime, turns)).max()


def exported(runtime, folder, adapter=False):
    folder.mkdir()
    runtime.config.model.export(network_of(runtime), folder, adapter, "float32")
    return folder


QUICK = [("idefics3", "frozen"), ("gemma4", "frozen"), ("qwen3_vl", "trained"), ("gemma3", "plain")]
CASES = [
    quick_if((family, how) in QUICK, family, how)
    for family in FAMILIES
    for how in ("frozen", "trained", "plain", "plain_trained")
]


@pytest.mark.parametrize(("family", "how"), CASES)
def test_log_probs_gradients_and_samples_are_transformers_own(load, folders, family, how, tmp_path):
    """Rows have several images of different sizes, so pixels that were sliced on the wrong axis would show."""
    options = [*(TRAINED if "trained" in how else ()), *(PLAIN if "plain" in how else ())]
    runtime, folder = load(family, *options, "trainer.lr=3e-3"), folders(family)
    turns, stock = group(runtime).turns, stock_model(folder)
    scores = stock_logprobs(stock, folder, turns)
    np.testing.assert_allclose(flat_scores(runtime, turns), torch.cat(scores).detach(), atol=1e-4)
    assert gap(runtime, sampled(runtime)) < 1e-4
    assert network_of(runtime).shares_prefixes == ("plain" not in how)

    expected = stock_gradients(stock, scores, turns)
    assert any(is_in_tower(name) and x.any() for name, x in expected.items())
    if "trained" not in how:
        expected = {name: x for name, x in expected.items() if not is_in_tower(name)}
    gradients, _ = update_with(runtime, [group(runtime)], apply=True)
    assert_close(gradients, {name: np.zeros_like(x) for name, x in gradients.items()} | expected)

    assert gap(runtime, sampled(runtime)) < 1e-4  # Neither features nor pages outlive the weights that made them.
    out = exported(runtime, tmp_path / "out")
    assert_scores_as(runtime, stock_model(out), out, turns[::2])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        quick_if(family == "idefics3" and options == TRAINED, family, options)
        for family in FAMILIES
        for options in [(), TRAINED]
    ],
)
def test_peft_reads_the_adapter_and_agrees_on_its_gradient(load, folders, family, options, tmp_path):
    runtime, folder = load(family, *LORA, *options, "trainer.lr=3e-3"), folders(family)
    update_with(runtime, [group(runtime)], apply=True)  # It moves B from zero.
    runtime.policy("default").version = 0  # So that the next turns count as its own.
    adapter, turns = exported(runtime, tmp_path / "adapter", adapter=True), group(runtime).turns
    stock = peft.PeftModel.from_pretrained(stock_model(folder), adapter, is_trainable=True).eval()
    scores = stock_logprobs(stock, folder, turns)
    np.testing.assert_allclose(flat_scores(runtime, turns), torch.cat(scores).detach(), atol=1e-4)
    assert gap(runtime, sampled(runtime)) < 1e-4

    expected = stock_gradients(stock, scores, turns)
    expected = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): x for name, x in expected.items()
    }
    gradients, _ = update_with(runtime, [group(runtime)])
    assert any(map(is_in_tower, gradients)) == bool(options)
    assert_close(gradients, {name: np.zeros_like(x) for name, x in gradients.items()} | expected)

    again = load(family, f"model.adapter={adapter}", *options)
    np.testing.assert_allclose(flat_scores(again, turns), torch.cat(scores).detach(), atol=1e-4)
    if options:
        with pytest.raises(RlplugError, match="also adapts the vision tower"):
            sampled(load(family, f"model.adapter={adapter}"))
        merged = exported(runtime, tmp_path / "merged")
        assert_scores_as(again, stock_model(merged), merged, turns[::2])
    else:
        with pytest.raises(RlplugError, match="no layers in the vision tower"):
            load(family, f"model.adapter={adapter}", *TRAINED)


def test_the_tower_runs_once_for_each_image_and_never_for_text(train, folders, rows_file, tower_runs, monkeypatch):
    """For sampling, old and reference log-probs, a critic and two epochs together."""
    monkeypatch.setattr(FeatureCache, "end_step", FeatureCache.clear)
    model = f"model.name={folders('qwen3_vl')}"
    options = "loss.kl.coef=0.1", "advantage=gae", "trainer.epochs=2", "trainer.max_tokens=48", "generator.group_size=2"
    result = train(model, f"task.path={rows_file}", *options)
    assert set(Counter(tower_runs).values()) == {2} and TALL in tower_runs  # Once in each of the two steps.

    monkeypatch.setattr(vision, "load_tower", lambda *_: pytest.fail("a run on text has loaded the tower"))
    assert final_weights(train(model, "trainer.steps=1")).keys() == final_weights(result).keys()


def test_two_images_with_the_same_ids_never_share_a_prefix(load):
    runtime = load("idefics3")
    prompts = [runtime.tokenizer.encode(chat(text)) for text in PROMPTS[:2]]
    network = network_of(runtime)
    requests = [Request(TASK, prompt, Sampling(4)) for prompt in prompts]
    alone = [network.sample([request])[0] for request in requests]
    together = network.sample(requests)
    from_cached_pages = [network.sample_queue([request], 1)[0] for request in requests]

    assert [max(token, -1) for token in prompts[0]] == [max(token, -1) for token in prompts[1]]
    assert np.abs(alone[0].sampler_logprobs[0] - alone[1].sampler_logprobs[0]) > 1e-3
    for turn, expected in zip(together + from_cached_pages, alone * 2, strict=True):
        np.testing.assert_allclose(turn.sampler_logprobs, expected.sampler_logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [quick_if(family == "qwen3_vl" and not options, family, options) for family in FAMILIES for options in [(), PLAIN]],
)
def test_a_placeholder_that_the_policy_samples_is_an_ordinary_token(load, family, options):
    placeholder = load(family).tokenizer.images.token_id
    bias = f"generator.processors.bias.ids=[{placeholder}]", "generator.processors.bias.amount=5"
    runtime = load(family, *options, "generator.processors=[bias]", *bias)
    sampling = runtime.config.generator.sampling
    turns = runtime.sample([Request(TASK, runtime.tokenizer.encode(chat(text)), sampling) for text in PROMPTS * 2])
    assert sum(placeholder in turn.ids[:-1] for turn in turns) > 3
    assert gap(runtime, turns) < 1e-4
    for turn in turns:
        turn.advantages = np.ones(len(turn.ids))
    assert update_with(runtime, [Group(TASK, turns)])[1]["grad_norm"] > 0


def episodes(runtime, texts, new_tokens):
    """Two turns. The second brings another image, after a prefix whose pages are cached."""
    runtime.tokenizer.end_ids = frozenset()
    prompts, turns = [runtime.tokenizer.encode(chat(text)) for text in texts], []
    for _ in range(2):
        requests = [Request(TASK, ids, Sampling(new_tokens), seed=n) for n, ids in enumerate(prompts)]
        turns += (replies := network_of(runtime).sample_queue(requests, 6))
        more = [runtime.tokenizer.encode(chat(f"{image}?")) for image in (TALL, WIDE)]
        prompts = [turn.prompt_ids + turn.ids + more[n % 2] for n, turn in enumerate(replies)]
    return turns


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("qwen2_5_vl", "as_on_cuda"),
        *(quick_if(False, family, "eager") for family in ("qwen3_vl", "qwen3_5", "gemma3", "gemma4")),
        *(quick_if(False, family, "as_on_cuda") for family in ("qwen3_5", "gemma4")),
        quick_if(False, "qwen3_vl", "traced"),
    ],
)
def test_no_rotary_offset_or_page_goes_stale_over_turns_and_preemption(load, family, mode, request):
    if mode != "eager":
        request.getfixturevalue(mode)
    options = f"backend.compile={mode == 'traced'}", f"backend.sync_every={1 if mode == 'eager' else 8}"
    runtime = load(family, *options, "backend.kv_cache_mb=4")
    network, backend = network_of(runtime), runtime.config.backend
    # The quick case is smaller. In the others, it takes more growth to outrun the pages.
    size, room = ((PROMPTS[1:] + PROMPTS[2:3], 24), 0) if family == "qwen2_5_vl" else ((PROMPTS * 2, 40), 48)
    expected = episodes(runtime, *size)
    assert gap(runtime, expected) < 1e-4
    assert network._fast_sampler.mode.captured == (mode == "as_on_cuda")
    assert network._fast_sampler.mode.compiled == (mode == "traced")

    # So few pages also evict some from within an image.
    footprint, longest = network.cache_footprint(), max(len(turn.prompt_ids + turn.ids) for turn in expected)
    backend.kv_cache_mb = (
        footprint.pages_for(longest + room) * footprint.page_bytes + 9 * footprint.state_bytes
    ) / 2**20
    turns = episodes(runtime, *size)
    assert backend.metrics()["sampler/preempted"] > 0
    assert [turn.ids for turn in turns] == [turn.ids for turn in expected] and gap(runtime, turns) < 1e-4
    continued = runtime.sample([turn.continuation(3) for turn in turns[-3:]])
    assert gap(runtime, continued) < 1e-4


@pytest.mark.parametrize("family", ["qwen2_5_vl", quick_if(False, "qwen3_5")])
def test_generating_from_images_leaves_no_offset_for_later_text(load, folders, family):
    runtime = load(family, *PLAIN)
    sampled(runtime)
    assert gap(runtime, sampled(runtime, [[1, 9, 8, 7], [1, 5]])) < 1e-4


@pytest.mark.parametrize("family", ["gemma3", quick_if(False, "gemma4")])
@pytest.mark.parametrize("kernel", ["flex", quick_if(False, "recomputed")])
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_gemmas_mask_holds_under_each_kernel(load, folders, family, kernel, request, monkeypatch):
    """Runs and blocks are shorter than an image, so that their edges fall within it."""
    flex_calls = request.getfixturevalue("tracing")
    monkeypatch.setattr(flex, "BLOCK", 2 if family == "gemma3" else 16)
    monkeypatch.setattr(flex, "_works", lambda *_: True)
    monkeypatch.setitem(attention.QUERIES, "cpu", 3)
    monkeypatch.setattr(Tree, "is_deep", kernel == "recomputed")
    runtime = load(family, f"backend.sync_every={2 if kernel == 'flex' else 1}")
    turns = group(runtime).turns[:3]
    assert_scores_as(runtime, stock_model(folders(family)), folders(family), turns)
    assert gap(runtime, sampled(runtime, [turns[0].prompt_ids], tokens=2)) < 1e-4
    assert bool(flex_calls) == (kernel == "flex") and network_of(runtime).shares_prefixes


@pytest.mark.parametrize("family", ["qwen3_5", quick_if(False, "gemma4"), quick_if(False, "qwen3_vl")])
def test_trunks_and_checkpointing_change_no_gradient_of_a_tower(load, family, monkeypatch, tower_runs):
    whole = load(family, *TRAINED, "backend.gradient_checkpointing=false")
    expected, _ = update_with(whole, [group(whole)])
    monkeypatch.setattr(trunks, "SHORTEST_SHARED", 4)
    runtime = load(family, *TRAINED, "trainer.max_tokens=1", "backend.gradient_checkpointing=true")
    network_of(runtime).meet_images([group(runtime).turns[0].prompt_ids])
    tower_runs.clear()
    assert_close(update_with(runtime, [group(runtime)])[0], expected)
    assert network_of(runtime).why_plain is None
    assert Counter(tower_runs) == {WIDE: 2, TWIN: 1, TALL: 2}  # Once for each trunk, and not for each micro-batch.


def lose_token_types(monkeypatch):
    monkeypatch.setattr(prefix_tree, "rotary_positions", lambda tree, _: np.tile(tree.positions, (3, 1)))


def lose_offset(monkeypatch):
    monkeypatch.setattr(prefix_tree, "rotary_offset", lambda *_: 0)


def lose_mask(monkeypatch):
    monkeypatch.setattr(Tree, "reach", lambda tree, queries, window=None: queries)


@pytest.mark.parametrize(("family", "fault"), [("qwen3_vl", lose_offset), quick_if(False, "gemma3", lose_mask)])
def test_the_probe_sends_a_wrong_fast_path_to_the_plain_one(load, folders, family, fault, monkeypatch, caplog):
    fault(monkeypatch)
    runtime = load(family)
    assert gap(runtime, sampled(runtime)) < 1e-4
    assert f"takes the plain path, without prefix sharing: with an image, {family} is off by" in caplog.text
    assert_scores_as(runtime, stock_model(folders(family)), folders(family), group(runtime).turns[:1])


def test_an_asynchronous_runs_first_image_follows_the_probe_too(load, monkeypatch):
    lose_offset(monkeypatch)
    runtime = load("qwen3_vl", "trainer.max_lag=2")
    assert gap(runtime, sampled(runtime)) < 1e-4


def test_positions_that_ignore_which_tokens_are_an_images_are_refused(load, monkeypatch):
    """That is what transformers computes if `mm_token_type_ids` are lost."""
    lose_token_types(monkeypatch)
    with pytest.raises(RlplugError, match="cannot be given images: rlplug's pass is off by"):
        sampled(load("qwen2_5_vl"))


def test_what_cannot_be_read_rightly_is_refused(load, start):
    runtime = load("idefics3")
    prompt = runtime.tokenizer.encode(chat(PROMPTS[0]))
    last = max(index for index, token in enumerate(prompt) if token < 0)
    with pytest.raises(RlplugError, match="Keep or drop an image whole"):
        flat_scores(runtime, [make_turn([5], [*prompt[:last], 5])])
    with pytest.raises(RlplugError, match="Put some text after it"):
        sampled(runtime, [prompt[: last + 1]])
    with pytest.raises(RlplugError, match="holds an image, which a language model cannot learn"):
        flat_scores(runtime, [make_turn(prompt, [1])])
    with pytest.raises(RlplugError, match="has no vision tower"):
        flat_scores(start(), [make_turn([5], [1, WIDE.token, 5])])
    with pytest.raises(RlplugError, match="has no vision tower to train"):
        start(*TRAINED)


@pytest.mark.parametrize("options", [quick_if(not each, each) for each in [(), TRAINED, PLAIN]])
def test_a_critic_sees_the_images(load, folders, options):
    runtime, folder = load("qwen3_vl", *options), folders("qwen3_vl")
    critic, turn = runtime.critic("critic", AdamW()), group(runtime).turns[0]
    with critic.edit_weights() as module:
        module.value_head.weight.fill_(1.0)
    inputs = vision_families.reference_inputs(folder, turn.task.prompt)
    with torch.no_grad():
        expected = stock_model(folder).model(**inputs).last_hidden_state[0, -1].sum()
        assert critic.network.forward([turn])["values"][0].item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        quick_if(family == "idefics3" and options == TRAINED, family, options)
        for family in FAMILIES
        for options in [(), TRAINED, LORA + TRAINED]
    ],
)
def test_in_bfloat16_the_reference_starts_as_the_policy_and_stays(load, family, options, caplog):
    runtime = load(family, *options, "backend.precision=bf16", "loss.kl.coef=0.1")
    turns = group(runtime).turns
    before = flat_scores(runtime, turns)
    np.testing.assert_allclose(flat_scores(runtime, turns, reference=True), before, atol=1e-6)
    update_with(runtime, [group(runtime)], apply=True)
    assert np.abs(flat_scores(runtime, turns) - before).max() > 0.01
    np.testing.assert_allclose(flat_scores(runtime, turns, reference=True), before, atol=1e-6)
    assert gap(runtime, sampled(runtime)) < 0.1 and "plain path" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        (),
        TRAINED,
        (*LORA, *TRAINED, "backend.precision=bf16"),
        (*TRAINED, "sampler=coarse", "sampler.every=1"),
        (*LORA, *TRAINED, "model.quantize=4"),
    ],
)
def test_a_run_resumes_exactly(train, folders, rows_file, options):
    model = f"model.name={folders('qwen3_vl')}"
    result = assert_resumes_exactly(train, model, f"task.path={rows_file}", "loss.kl.coef=0.1", *options)
    assert any(map(is_in_tower, final_weights(result))) == bool(options)


@pytest.mark.slow
def test_a_reward_model_refuses_what_it_cannot_see(train, folders, rows_file, tmp_path):
    folder = shutil.copytree(folders("gemma3"), tmp_path / "classifier")
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    with pytest.raises(RlplugError, match="reads only text, and cannot see the images"):
        train(
            f"model.name={folders('gemma3')}", f"task.path={rows_file}", "reward=model", f"reward.model.name={folder}"
        )


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), LORA], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_mixture_of_experts_replays_its_routes_after_an_image(start, tmp_path, monkeypatch, options, precision):
    monkeypatch.setitem(FAMILIES, "qwen3_vl_moe", FAMILIES["qwen3_vl"])
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    folder = vision_families.build("qwen3_vl_moe", tmp_path / "model", **experts)
    runtime = start(f"model.name={folder}", f"backend.precision={precision}", "model.router_replay=true", *options)
    if precision == "fp32":
        assert_scores_as(runtime, stock_model(folder), folder, group(runtime).turns[::2])
    assert gap(runtime, sampled(runtime)) < (1e-4 if precision == "fp32" else 0.1)
    assert runtime.config.backend.metrics()["routing/mismatch"] == 0
