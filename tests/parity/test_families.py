"""Each current family of models, on both back ends, against transformers' own forward pass.

`docs/backends.md` must list each family.
"""

from functools import cache

import numpy as np
import peft
import pytest
import torch
from families import FAMILIES, WITH_EXPERTS, WITH_TOWER, auto_class, save_family
from helpers import ROOT, TASK, assert_close, flat_scores, make_turn, quick_if, update_with
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import rlplug
from rlplug import Group, Request, Sampling

LORA = "model.lora.rank=2", "model.lora.layers=0"
TOWERS = {"visual", "vision_tower", "multi_modal_projector", "embed_vision"}
COVERED_ELSEWHERE = ("qwen3_5_text", "gemma4_text", "qwen3", "smollm3", "phi3")
"""The first two are the language models of other families here, and `tiny.py` has the rest."""
HARD_TO_ADAPT = (*WITH_EXPERTS, "qwen3_5", "gemma4")
"""Experts, routers, latent attention, recurrent layers, shared keys and towers. The others have only linear layers."""


@pytest.fixture(scope="module")
def family_folder(tmp_path_factory):
    @cache
    def build(family, published=True):
        return save_family(tmp_path_factory.mktemp(family), family, published)

    return build


def group():
    """Two prompts with a common start, longer than the sliding windows, and completions that share tokens."""
    rng = np.random.default_rng(0)
    system, turns = rng.integers(4, 47, 18).tolist(), []
    for prompt in ([*system, 5, 6, 7], [*system, 8]):
        for ids in ([9, 10, 11, 12], [9, 13], [14, 15, 16]):
            turns.append(make_turn(ids, prompt, temperature=0.7, advantages=rng.normal(size=len(ids))))
    return Group(TASK, turns)


def stock_model(family, folder):
    return auto_class(family).from_pretrained(folder, attn_implementation="eager").float()


def stock_logprobs(model, turns):
    """A row for each turn, which is as good as unpadded since no token sees what follows it."""
    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(t.prompt_ids + t.ids) for t in turns], True, 4)
    scores = []
    for turn, logits in zip(turns, model(input_ids=rows, use_cache=False).logits, strict=True):
        predicting = logits[len(turn.prompt_ids) - 1 :][: len(turn.ids)] / turn.sampling.logprob_temperature
        scores.append(predicting.log_softmax(-1)[range(len(turn.ids)), turn.ids])
    return scores


def stock_gradients(model, turns):
    scores = stock_logprobs(model, turns)
    loss = -sum((x * torch.tensor(turn.advantages)).mean() for x, turn in zip(scores, turns, strict=True)) / len(turns)
    loss.backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters() if x.grad is not None}


def assert_scores_as(runtime, model, turns):
    with torch.no_grad():
        np.testing.assert_allclose(flat_scores(runtime, turns), torch.cat(stock_logprobs(model, turns)), atol=1e-4)


def assert_samples_as_it_scores(runtime):
    turns = runtime.sample([Request(TASK, turn.prompt_ids, Sampling(4, 0.7)) for turn in group().turns])
    sampled = np.concatenate([turn.sampler_logprobs for turn in turns])
    np.testing.assert_allclose(sampled, flat_scores(runtime, turns), atol=1e-4)


def exported(runtime, folder, adapter=False):
    folder.mkdir()
    runtime.config.model.export(runtime.policy("default").network, folder, adapter, "float32")
    return folder


def tensors_in(folder):
    files = [safe_open(file, "pt") for file in folder.glob("*.safetensors")]
    return {name: file.get_tensor(name) for file in files for name in list(file.keys())}


def total_norm(gradients):
    return np.sqrt(sum(np.square(x, dtype=float).sum() for x in gradients.values()))


def path_of(runtime):
    network = runtime.policy("default").network
    return "fast" if network.shares_prefixes else "sampling" if network.shares_prompts else "plain"


@pytest.mark.parametrize("family", [quick_if(name not in COVERED_ELSEWHERE, name) for name in FAMILIES])
def test_all_weights(start, family_folder, backend, family, tmp_path):
    folder, turns = family_folder(family), group().turns
    runtime, stock = start(backend, f"model.name={folder}", "trainer.lr=3e-3"), stock_model(family, folder)
    assert path_of(runtime) == "fast" and f"`{family}`" in (ROOT / "docs/backends.md").read_text()
    assert_scores_as(runtime, stock, turns)
    assert_samples_as_it_scores(runtime)

    before, expected = flat_scores(runtime, turns), stock_gradients(stock, turns)
    gradients, _ = update_with(runtime, [group()], apply=True)
    assert not any(TOWERS & set(name.split(".")) for name in gradients)
    if backend == "backend=mlx":  # mlx-lm arranges the same weights otherwise.
        assert total_norm(gradients) == pytest.approx(total_norm(expected), rel=1e-4)
        expected = update_with(start(backend, f"model.name={folder}", "backend.fast=false"), [group()])[0]
    assert_close(gradients, {name: np.zeros_like(x) for name, x in gradients.items()} | expected)

    assert np.abs(flat_scores(runtime, turns) - before).max() > 0.05
    out = exported(runtime, tmp_path / "out")
    assert_scores_as(runtime, stock_model(family, out), turns)
    if family in WITH_TOWER:
        base, written = tensors_in(folder), tensors_in(out)
        tower = [name for name in base if TOWERS & set(name.split("."))]
        assert tower and all(torch.equal(base[name], written[name]) for name in tower)
        assert (out / "preprocessor_config.json").is_file()


@pytest.mark.parametrize("family", [quick_if(name in HARD_TO_ADAPT, name) for name in FAMILIES])
def test_lora(start, family_folder, backend, family, tmp_path):
    """One update moves B from zero. PEFT then reads the adapter, and gives the gradient of the second."""
    folder, turns = family_folder(family), group().turns
    runtime = start(backend, f"model.name={folder}", *LORA, "model.router=trained", "trainer.lr=1e-3")
    before = flat_scores(runtime, turns)
    update_with(runtime, [group()], apply=True)
    assert np.abs(flat_scores(runtime, turns) - before).max() > 0.05
    assert_samples_as_it_scores(runtime)

    adapter = exported(runtime, tmp_path / "adapter", adapter=True)
    names = list(tensors_in(adapter))
    assert not any(TOWERS & set(name.split(".")) for name in names)
    assert any(".experts." in name for name in names) == (family in WITH_EXPERTS)
    with_peft = peft.PeftModel.from_pretrained(stock_model(family, folder), adapter, is_trainable=True)
    assert_scores_as(runtime, with_peft, turns)
    again = group()
    for turn in again.turns:
        turn.version = 1
    ours, theirs = update_with(runtime, [again])[0], stock_gradients(with_peft, turns)
    # PEFT flattens the experts' matrices in another order, so each array is compared by its sorted values.
    assert sorted(x.size for x in ours.values()) == sorted(x.size for x in theirs.values())
    pooled = [{"all": np.sort(np.concatenate([x.ravel() for x in each.values()]))} for each in (ours, theirs)]
    assert_close(*pooled)

    expected = flat_scores(runtime, turns)
    other = "backend=mlx" if backend == "backend=torch" else "backend=torch"
    np.testing.assert_allclose(
        flat_scores(start(other, f"model.name={folder}", f"model.adapter={adapter}"), turns), expected, atol=1e-4
    )
    with torch.no_grad():
        merged = stock_logprobs(stock_model(family, exported(runtime, tmp_path / "merged")), turns)
    np.testing.assert_allclose(torch.cat(merged), expected, atol=1e-4)


@pytest.mark.parametrize("family", [quick_if(name in ("gpt_oss", "qwen3_5"), name) for name in FAMILIES])
def test_a_run_in_bfloat16_resumes_and_exports(train, family_folder, backend, family, tmp_path):
    options = backend, f"model.name={family_folder(family, published=False)}", "backend.precision=bf16"
    options += "loss.kl.coef=0.1", "backend.gradient_checkpointing=true", "trainer.prompts_per_step=2"
    first = train(*options, "trainer.steps=1")
    result = train(*options, "resume=true", run_dir=first.run_dir)
    assert len(result.metrics) == 2 and max(result.series("logprob_gap")) < 0.1 and all(result.series("grad_norm"))
    assert ("routing/mismatch" in result.metrics[0]) == (family in WITH_EXPERTS)
    out = rlplug.export(result.run_dir, tmp_path / "out", dtype="bfloat16")
    _, report = auto_class(family).from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_adapter_that_peft_made_around_a_tower_starts_a_run(start, family_folder, backend, family, tmp_path, caplog):
    """Gemma 3's also adapts the tower. Qwen3.5's is of the language model alone, whose layers have other names."""
    caplog.set_level("INFO", "rlplug")
    folder = family_folder(family)
    base = stock_model(family, folder) if family == "gemma3" else AutoModelForCausalLM.from_pretrained(folder).float()
    torch.manual_seed(0)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter")
    runtime = start(backend, f"model.name={folder}", f"model.adapter={tmp_path}/adapter")
    assert_scores_as(runtime, theirs, group().turns)
    assert ("also adapts a tower" in caplog.text) == (family == "gemma3")
