"""Images on the torch back end, against transformers' own processor and forward pass."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import peft
import pytest
import torch
import vision_families
from helpers import TASK, assert_close, flat_scores, make_turn, quick_if, update_with
from transformers import AutoModelForImageTextToText
from vision_families import FAMILIES, picture

from rlplug import Group, Request, RlplugError, Sampling
from rlplug.backends.lora import is_in_tower
from rlplug.backends.torch import vision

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
    for name, image in {"wide": WIDE, "twin": TWIN, "tall": TALL}.items():
        (tmp_path / f"{name}.png").write_bytes(image.read())
    lists = [["wide.png"], ["twin.png", "tall.png"], [], ["tall.png"]]
    rows = [{"prompt": chat("say a"), "images": images, "answer": "a"} for images in lists]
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


CASES = [
    quick_if(how == "frozen" or (family, how) in [("qwen3_vl", "trained"), ("gemma3", "plain")], family, how)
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
