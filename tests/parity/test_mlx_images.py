"""Images on MLX, whose towers are mlx-vlm's, against transformers' own forward pass."""

import json
import shutil
import subprocess
import sys
from functools import cache

import families
import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
import vision_families
from helpers import assert_close, assert_resumes_exactly, quick_if
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForImageTextToText
from vision_families import FAMILIES, picture, reference_inputs

from rlplug import RlplugError, Sampling
from rlplug.backends.mlx import images, towers, trees
from rlplug.backends.mlx.arrays import flat
from rlplug.backends.mlx.lora import trained_names
from rlplug.backends.prefix_tree import trunks
from rlplug.doctor.lab import SCORING, gradients_of, logprob_gaps, logprobs_of, make_turn, network_of, requests_for

SPARE = 94
"""A token that stands for a sampled placeholder in transformers, which would take the real one for an image's."""
TRAINED = "model.train_vision=true"
PLAIN = "backend.fast=false"
LORA = "model.lora.rank=2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda family: vision_families.build(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def load(start):
    return lambda model, *options: start("backend=mlx", f"model.name={model}", *options)


def chats(opening=""):
    """Images of three sizes. Two prompts part after an image, two at images of one size, and one has none."""
    wide, twin, tall, square = picture(0), picture(1), picture(2, 16, 40), picture(3, 32, 32)
    texts = [f"{wide}ab{tall}c", f"{wide}ab{square}{wide}d", f"{twin}ab", "abc"]
    return [[{"role": "user", "content": opening + text}] for text in texts]


def prompts_of(runtime, conversations):
    return [runtime.tokenizer.encode(chat) for chat in conversations]


def turns_of(runtime, conversations):
    placeholder = runtime.tokenizer.images.token_id
    completions = [9, placeholder, 11, 12], [13, 9]
    return [make_turn(prompt, ids) for prompt in prompts_of(runtime, conversations) for ids in completions]


def stock_model(model):
    return AutoModelForImageTextToText.from_pretrained(model, attn_implementation="eager", dtype=torch.float32)


def in_transformers(stock, model, conversations, turns):
    """The turns' log-probs, and the gradient of the loss in `gradients_of`."""
    placeholder = stock.config.image_token_id
    for name, module in stock.named_modules():
        if name.rpartition(".")[2].startswith("embed_tokens"):
            module.register_forward_pre_hook(lambda _, ids: torch.where(ids[0] == SPARE, placeholder, ids[0]))
    prompts = [reference_inputs(model, chat) for chat in conversations]
    logprobs = []
    for index, turn in enumerate(turns):
        inputs = dict(prompts[index * len(prompts) // len(turns)])
        ids = torch.tensor(turn.ids)
        endings = {"input_ids": torch.where(ids == placeholder, SPARE, ids), "attention_mask": torch.ones_like(ids)}
        endings |= {name: torch.zeros_like(ids) for name in inputs if name.endswith("token_type_ids")}
        inputs |= {name: torch.cat([inputs[name], ending[None]], 1) for name, ending in endings.items()}
        logits = stock(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1]
        policy = torch.distributions.Categorical(logits=logits / SCORING.temperature)
        terms = ids.sin() * policy.log_prob(ids) + 0.1 * policy.entropy()
        (terms.sum() / sum(len(turn.ids) for turn in turns)).backward()
        logprobs += policy.log_prob(ids).tolist()
    gradients = {name: weight.grad.numpy() for name, weight in stock.named_parameters() if weight.grad is not None}
    return np.array(logprobs), gradients


def named_gradients(runtime, turns, max_tokens=4096):
    """MLX's gradient under transformers' names, and with its layout of convolutions."""
    network = network_of(runtime)
    names = trained_names(network.model, network.source.names)
    gradients = {names[name]: value for name, value in gradients_of(runtime, turns, max_tokens).items()}
    for name, value in gradients.items():
        if value.ndim >= 4 or "conv1d" in name:
            gradients[name] = np.moveaxis(value, -1, 1)
    return gradients


@cache
def reference(model, opening=""):
    """A function of the turns, which computes `in_transformers` only once."""
    known = []

    def of(turns):
        if not known:
            known.append(in_transformers(stock_model(model), model, chats(opening), turns))
        return known[0]

    return of


def assert_as_transformers(runtime, model, opening="", max_tokens=4096):
    turns = turns_of(runtime, chats(opening))
    logprobs, gradients = reference(model, opening)(turns)
    if not runtime.config.model.train_vision:
        language = ("model.language_model.", "model.text_model.", "lm_head.")
        gradients = {name: value for name, value in gradients.items() if name.startswith(language)}
    np.testing.assert_allclose(logprobs_of(runtime, turns), logprobs, atol=1e-4)
    assert_close(named_gradients(runtime, turns, max_tokens), gradients)


def assert_samples_as_it_scores(runtime):
    prompts = prompts_of(runtime, chats()) * 2
    turns = runtime.sample(requests_for(prompts, Sampling(max_new_tokens=5)))
    assert logprob_gaps(runtime, turns).max() < 1e-4
    return turns


def take_a_step(runtime, turns):
    optimizer = runtime.policy("default").optimizer
    optimizer.clear()
    gradients_of(runtime, turns)
    optimizer.step(lr=3e-3, gradient_scale=1.0)
    optimizer.clear()


def exported(runtime, out, adapter=False):
    out.mkdir()
    runtime.config.model.export(network_of(runtime), out, adapter, "float32")
    return out


def assert_export_scores_alike(runtime, out):
    turns = turns_of(runtime, chats()[:1])
    logprobs, _ = in_transformers(stock_model(out), out, chats()[:1], turns)
    np.testing.assert_allclose(logprobs_of(runtime, turns), logprobs, atol=1e-4)


WAYS = {"frozen": (), "trained": (TRAINED,), "plain": (PLAIN,), "plain_trained": (PLAIN, TRAINED)}
QUICK = [("qwen3_vl", "trained"), ("qwen3_vl", "plain"), ("gemma3", "frozen")]


@pytest.mark.parametrize(
    ("family", "way"), [quick_if((family, way) in QUICK, family, way) for family in FAMILIES for way in WAYS]
)
def test_log_probs_gradients_and_samples_are_those_of_transformers(load, folder, family, way, tmp_path):
    """Each completion also has a sampled placeholder."""
    runtime = load(folder(family), *WAYS[way])
    assert_as_transformers(runtime, folder(family))
    assert_samples_as_it_scores(runtime)
    assert network_of(runtime).shares_prefixes == ("plain" not in way)
    if "plain" not in way:
        take_a_step(runtime, turns_of(runtime, chats()[:1]))
        assert_samples_as_it_scores(runtime)  # Neither features nor pages outlive the weights that made them.
        assert_export_scores_alike(runtime, exported(runtime, tmp_path / "out"))


def changed(family, vision=(), text=(), **outer):
    """The family's entry in `FAMILIES`, with other settings in its config."""
    config = FAMILIES[family]["config"]
    parts = {"vision_config": config["vision_config"] | dict(vision), "text_config": config["text_config"] | dict(text)}
    return FAMILIES[family] | {"config": config | parts | outer}


EXPERTS = families.EXPERTS | {"num_experts": 4, "moe_intermediate_size": 48}
MINISTRAL_ROPE = families.YARN | {"original_max_position_embeddings": 16, "factor": 32.0, "llama_4_scaling_beta": 0.5}
OTHER_ROPE = {"rope_parameters": {"rope_type": "axial", "rope_theta": 50.0}}
VARIANTS = {
    # With 6 patches to a side, mlx-vlm rounds one into the wrong bucket.
    "idefics3": changed("idefics3", {"image_size": 24, "layer_norm_eps": 0.1, "hidden_act": "gelu"}, scale_factor=3)
    | {
        "pixels": FAMILIES["idefics3"]["pixels"]
        | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    },
    "qwen2_5_vl": changed("qwen2_5_vl", OTHER_ROPE | {"hidden_act": "gelu"}),
    "qwen3_vl": changed("qwen3_vl", OTHER_ROPE | {"hidden_act": "quick_gelu"}, tie_word_embeddings=True),
    "qwen3_vl_moe": changed("qwen3_vl", text=EXPERTS),
    "qwen3_5_moe": changed("qwen3_5", text=EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma3": changed("gemma3", {"layer_norm_eps": 0.1}, {"hidden_size": 96, "sliding_window": 3}),
    "gemma4": changed(
        "gemma4",
        {"standardize": True, "use_clipped_linears": True, "rms_norm_eps": 0.01, "hidden_activation": "silu"},
        {"use_bidirectional_attention": None},
    ),
    "mistral3": changed(
        "mistral3",
        OTHER_ROPE | {"hidden_act": "silu"},
        {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE | {"rope_theta": 1e4}},
        vision_feature_layer=-2,
        projector_hidden_act="silu",
    ),
}


@pytest.mark.parametrize("family", [quick_if(family == "idefics3", family) for family in VARIANTS])
def test_settings_that_mlx_vlm_ignores_are_followed(load, family, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, family, VARIANTS[family])
    model = vision_families.build(family, tmp_path / "model")
    if family == "qwen3_vl_moe":  # mlx-lm reads its experts only as they were published.
        tensors = load_file(model / "model.safetensors")
        tensors |= {name: value.swapaxes(1, 2).copy() for name, value in tensors.items() if ".experts." in name}
        save_file(tensors, model / "model.safetensors", {"format": "pt"})
    runtime = load(model, TRAINED)
    turns = turns_of(runtime, chats()[:1])
    logprobs, gradients = in_transformers(stock_model(model), model, chats()[:1], turns)
    np.testing.assert_allclose(logprobs_of(runtime, turns), logprobs, atol=1e-4)
    ours = named_gradients(runtime, turns)
    ours = {name: value for name, value in ours.items() if ".experts." not in name}  # mlx-lm splits those.
    assert_close(ours, {name: gradients.get(name, 0 * value) for name, value in ours.items()})
    assert_samples_as_it_scores(runtime)
    assert network_of(runtime).shares_prefixes


@pytest.mark.slow
def test_smolvlm2_is_an_idefics3_by_another_name(load, folder, tmp_path):
    """It takes Idefics3's processor here, since its own needs num2words."""
    model = shutil.copytree(folder("idefics3"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"model_type": "smolvlm"}
    config["vision_config"]["model_type"] = "smolvlm_vision"
    (model / "config.json").write_text(json.dumps(config))
    runtime = load(model, TRAINED)
    runtime.tokenizer.images = load(folder("idefics3")).tokenizer.images
    assert type(stock_model(model)).__name__.startswith("SmolVLM")
    assert_as_transformers(runtime, model)


@pytest.mark.slow
def test_qwen2_5_vl_loads_with_the_flat_config_that_it_was_published_with(load, folder, tmp_path):
    model = shutil.copytree(folder("qwen2_5_vl"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}}
    (model / "config.json").write_text(json.dumps(config))
    assert_as_transformers(load(model, TRAINED), model)


@pytest.mark.parametrize(
    "family", [quick_if(family == "qwen3_vl", family) for family in ("qwen3_vl", "qwen3_5", "gemma3", "gemma4")]
)
def test_images_in_trunks_and_in_a_deep_tree_under_checkpointing(load, folder, family, monkeypatch):
    monkeypatch.setattr(trunks, "SHORTEST_SHARED", 4)
    monkeypatch.setattr(trees, "DEEP_ON_A_CPU", 0)
    monkeypatch.setitem(trees.LONGEST_RUN, "cpu", 5)  # Runs end within images.
    monkeypatch.setitem(trees.attention.BLOCK, "cpu", 5)
    runtime = load(folder(family), TRAINED, "backend.gradient_checkpointing=true")
    assert_as_transformers(runtime, folder(family), max_tokens=8)
    network = network_of(runtime)
    walks = network.walks(network.split(turns_of(runtime, chats()), 8))
    assert any(walk.new for walk in walks) and network.reader.attends_in_runs and network.shares_prefixes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_vl", ()),
        quick_if(False, "qwen3_vl", ("backend.compile=true", "backend.sync_every=4")),
        quick_if(False, "qwen3_5", ()),
        quick_if(False, "gemma3", ()),
    ],
)
def test_preempted_rows_and_cached_prefixes_keep_their_images(load, folder, family, options):
    runtime = load(folder(family), *options)
    network = network_of(runtime)
    network.tokenizer.end_ids = frozenset()
    requests = requests_for(prompts_of(runtime, chats()), Sampling(34, top_k=4))
    ample = network.sample_queue(requests, 4)
    second_image = runtime.tokenizer.encode(chats()[2])
    later = requests_for([turn.prompt_ids + turn.ids + second_image for turn in ample], Sampling(2))
    assert logprob_gaps(runtime, ample + network.sample_queue(later, 4)).max() < 1e-4

    network.drop_kv_cache()
    footprint = network.cache_footprint()
    pages = footprint.pages_for(max(len(turn.prompt_ids + turn.ids) for turn in ample))
    network.options.kv_cache_mb = (pages * footprint.page_bytes + 6 * footprint.state_bytes) / 2**20
    tight = network.sample_queue(requests, 4)
    assert runtime.config.backend.metrics()["sampler/preempted"] > 0
    assert [turn.ids for turn in tight] == [turn.ids for turn in ample]
    assert logprob_gaps(runtime, tight).max() < 1e-4


def test_the_blocks_below_an_adapter_pass_once_with_their_images(load, folder):
    runtime = load(folder("qwen3_vl"), LORA, "model.lora.layers=2")  # Features are added below and above the cut.
    network = network_of(runtime)
    turns = network.sample_queue(requests_for(prompts_of(runtime, chats()), Sampling(3)), 4)
    reused = gradients_of(runtime, turns)
    assert network.shortened_passes
    runtime.policy("default").optimizer.clear()
    network.drop_activations()
    assert_close(reused, gradients_of(runtime, turns))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), [*((family, (TRAINED,)) for family in FAMILIES), ("gemma3", ())])
def test_peft_and_torch_read_the_adapter(load, folder, family, options, tmp_path):
    model = folder(family)
    runtime = load(model, LORA, *options)
    turns = turns_of(runtime, chats()[:1])
    take_a_step(runtime, turns)  # It moves B from zero.
    adapter = exported(runtime, tmp_path / "adapter", adapter=True)
    stock = peft.PeftModel.from_pretrained(stock_model(model), adapter, is_trainable=True).eval()
    logprobs, gradients = in_transformers(stock.base_model.model, model, chats()[:1], turns)
    np.testing.assert_allclose(logprobs_of(runtime, turns), logprobs, atol=1e-4)
    expected = {name.removesuffix(".default.weight"): value for name, value in gradients.items()}
    assert_close(named_gradients(runtime, turns), expected)
    assert_export_scores_alike(runtime, exported(runtime, tmp_path / "merged"))
    for backend in ("mlx", "torch"):
        again = load(model, f"backend={backend}", f"model.adapter={adapter}", *options)
        np.testing.assert_allclose(logprobs_of(again, turns), logprobs, atol=1e-4)
    on_torch = load(model, "backend=torch", LORA, *options)
    assert network_of(on_torch).adapter().layers.keys() == network_of(runtime).adapter().layers.keys()
    if options:
        with pytest.raises(RlplugError, match="also adapts the vision tower"):
            logprobs_of(load(model, f"model.adapter={adapter}"), turns)


@pytest.fixture
def tower_runs(monkeypatch):
    runs, compute = [], images.Vision._computed
    monkeypatch.setattr(images.Vision, "_computed", lambda self, image: runs.append(image) or compute(self, image))
    return runs


@pytest.fixture
def rows(tmp_path):
    file = tmp_path / "rows.jsonl"
    for seed in range(3):
        (tmp_path / f"{seed}.png").write_bytes(picture(seed, 16, 16 + 8 * seed).read())
    lists = [["0.png"], ["1.png", "2.png"], [], ["2.png"]]
    file.write_text("\n".join(json.dumps({"prompt": "say a", "images": names, "answer": "a"}) for names in lists))
    return f"task.path={file}"


def test_a_frozen_tower_runs_once_for_the_sampler_the_trainer_and_the_reference(train, folder, rows, tower_runs):
    train("backend=mlx", f"model.name={folder('qwen3_vl')}", rows, "loss.kl.coef=0.1", "trainer.steps=1")
    assert len(tower_runs) == len(set(tower_runs)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), (LORA,)])
def test_a_run_that_trains_the_tower_resumes_exactly(train, folder, rows, options):
    model = f"model.name={folder('qwen3_vl')}"
    assert_resumes_exactly(
        train, "backend=mlx", "backend.precision=bf16", model, rows, TRAINED, "loss.kl.coef=0.1", *options
    )


@pytest.mark.parametrize("options", [quick_if(False, ()), (TRAINED,), quick_if(False, (TRAINED, LORA))])
def test_the_reference_and_a_clone_keep_their_own_tower(load, folder, options):
    runtime = load(folder("qwen3_vl"), *options)
    turns = turns_of(runtime, chats()[:1])
    before = logprobs_of(runtime, turns)
    network = network_of(runtime)
    copies = network.clone(), runtime.config.model.load_reference(runtime.config.backend, network)
    take_a_step(runtime, turns)
    assert np.abs(logprobs_of(runtime, turns) - before).max() > 1e-2
    for copy in copies:
        np.testing.assert_allclose(copy.forward(turns)["logprobs"], before, atol=1e-5)


@pytest.mark.slow
def test_a_critic_sees_images_and_trains_its_tower(load, folder):
    runtime = load(folder("qwen3_vl"), TRAINED)
    critic = runtime.config.model.load_critic(runtime.config.backend)
    critic.module.value_head.apply(mx.ones_like)
    prompts = (runtime.tokenizer.encode(f"a{picture(seed)}b") for seed in (0, 1))
    values = critic.forward([make_turn(prompt, [6]) for prompt in prompts])["values"]
    assert abs(values[0] - values[1]) > 1e-3 and "tower" in critic.module.trainable_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0.2), ("fp16", 0.03)])
def test_16_bits_stay_close(load, folder, family, precision, limit):
    runtime = load(folder(family), f"backend.precision={precision}", TRAINED)
    turns = turns_of(runtime, chats()[:1])
    logprobs, _ = in_transformers(stock_model(folder(family)), folder(family), chats()[:1], turns)
    np.testing.assert_allclose(logprobs_of(runtime, turns), logprobs, atol=limit)
    assert all(np.isfinite(value).all() for value in gradients_of(runtime, turns).values())
    assert network_of(runtime).shares_prefixes


def test_a_fast_path_that_fails_with_an_image_is_left(load, folder, monkeypatch, caplog):
    monkeypatch.setattr(trees.TreeReader, "placed", lambda self, tree: (tree, None))  # It loses the positions.
    runtime = load(folder("qwen3_vl"))
    assert network_of(runtime).shares_prefixes
    assert_as_transformers(runtime, folder("qwen3_vl"))
    assert not network_of(runtime).shares_prompts and "with an image" in caplog.text


def test_text_needs_no_mlx_vlm_and_an_image_names_the_extra(load, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    runtime = load(folder("idefics3"))
    turns = turns_of(runtime, chats())
    logprobs_of(runtime, turns[-2:])
    with pytest.raises(RlplugError, match=r"needs mlx_vlm.*\[mlx-vlm\]"):
        logprobs_of(runtime, turns)


def test_a_tower_that_no_test_vouches_for_is_refused(load, folder, model, monkeypatch):
    monkeypatch.delitem(towers.TOWERS, "idefics3")
    with pytest.raises(RlplugError, match="not for idefics3"):
        load(folder("idefics3"), TRAINED)
    with pytest.raises(RlplugError, match="no vision tower to train"):
        load(model(), TRAINED)


ON_A_MAC = """import os, sys
sys.modules["cv2"] = None  # It needs libGL on Linux.
from transformers import AutoProcessor
from rlplug.backends.mlx import towers
before = dict(os.environ), vars(AutoProcessor)["from_pretrained"]
for folder in sys.argv[1:]:
    towers.load_tower(towers.Path(folder))
assert before == (dict(os.environ), vars(AutoProcessor)["from_pretrained"])
"""


@pytest.mark.slow
def test_towers_load_without_torch_or_opencv_and_leave_transformers_as_it_was(folder, without_torch):
    folders = [folder(family) for family in FAMILIES]
    subprocess.run([sys.executable, "-c", ON_A_MAC, *folders], env=without_torch(), check=True)


CONVERT = """import sys
from pathlib import Path
import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_vlm.utils import load_model
source, floats, quantised = map(Path, sys.argv[1:])
model = load_model(source)
mx.save_safetensors(str(floats / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
nn.quantize(model, 32, 8, class_predicate=lambda _, x: isinstance(x, nn.Linear) and x.weight.shape[1] % 32 == 0)
mx.save_safetensors(str(quantised / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma4"])
def test_files_that_mlx_vlm_has_converted_or_quantised_load(load, folder, family, tmp_path, without_torch):
    source = folder(family)
    floats, quantised = (shutil.copytree(source, tmp_path / name) for name in ("floats", "quantised"))
    subprocess.run([sys.executable, "-c", CONVERT, source, floats, quantised], env=without_torch(), check=True)
    config = json.loads((source / "config.json").read_text()) | {"quantization": {"group_size": 32, "bits": 8}}
    (quantised / "config.json").write_text(json.dumps(config))

    runtime = load(source)
    turns = turns_of(runtime, chats()[:1])
    np.testing.assert_allclose(logprobs_of(load(floats), turns), logprobs_of(runtime, turns), atol=1e-4)
    weights = [flat(towers.load_tower(model).parameters()) for model in (quantised, source)]
    assert_close(*({name: np.array(value) for name, value in each.items()} for each in weights), tolerance=0.02)
    runtime = load(quantised, LORA, TRAINED)
    take_a_step(runtime, turns)
    merged = load(exported(runtime, tmp_path / "merged"))
    np.testing.assert_allclose(logprobs_of(merged, turns), logprobs_of(runtime, turns), atol=1e-3)
