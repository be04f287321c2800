"""`model.router_replay`. The weights move between sampling and training here, so that many choices would change."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from families import WITH_EXPERTS, save_family
from helpers import TASK, assert_close, assert_resumes_exactly, flat_scores, forest, quick_if, update_with
from transformers import AutoModelForCausalLM

import rlplug
from rlplug import Group, Request, RlplugError, Sampling
from rlplug.backends.prefix_tree.trunks import SHORTEST_SHARED

REPLAY = "model.router_replay=true"
REQUESTS = [Request(TASK, [1, 9, 8, 5 + n % 2, 7], Sampling(10)) for n in range(6)]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return cache(lambda family="qwen3_moe", **changes: save_family(tmp_path_factory.mktemp(family), family, **changes))


def sampled_and_moved(runtime, requests=REQUESTS):
    """Two turns of each episode, sampled before an update. The second turn's prompt comes from the KV cache."""
    turns = runtime.sample(requests)
    turns += runtime.sample([Request(TASK, [*x.prompt_ids, *x.ids, 4], Sampling(4), parent=x) for x in turns[:2]])
    update_with(runtime, forest()[3:], apply=True)
    for turn in turns:
        turn.advantages, turn.version = np.sin(turn.ids), 1
    return turns


def mismatch(runtime):
    return runtime.config.backend.metrics()["routing/mismatch"]


def with_experts_of(sampler, trainer, turn):
    """The turn's log-probs under `trainer`, with the experts that `sampler` chooses, by Qwen3 MoE's formula."""
    tokens, chosen = torch.tensor([turn.prompt_ids + turn.ids[:-1]]), {}

    def record(layer, module, inputs, output):
        chosen[layer] = output[2]

    def impose(layer, module, inputs, output):
        weights = output[0].softmax(-1).gather(1, chosen[layer])
        return output[0], weights / weights.sum(-1, keepdim=True), chosen[layer]

    for model, hook in ((sampler, record), (trainer, impose)):
        hooks = [x.mlp.gate.register_forward_hook(partial(hook, n)) for n, x in enumerate(model.model.layers)]
        logits = model(tokens, use_cache=False).logits[0, -len(turn.ids) :]
        for each in hooks:
            each.remove()
    return logits.log_softmax(-1)[range(len(turn.ids)), turn.ids]


@pytest.mark.parametrize(
    "options",
    [
        quick_if(True, "backend.gradient_checkpointing=true trainer.max_tokens=20 backend.sync_every=3"),
        quick_if(False, "sampler.batch_size=2"),
        quick_if(False, "backend.compile=true backend.sync_every=4"),
        quick_if(False, "trainer.max_tokens=1 backend.gradient_checkpointing=true"),
    ],
)
def test_it_gives_the_gradient_of_the_samplers_experts(start, mixture, backend, options, tmp_path):
    runtime = start(
        backend, f"model.name={mixture()}", REPLAY, "trainer.lr=0.02", "loss.aggregation=token_mean", *options.split()
    )
    requests = REQUESTS
    if "max_tokens=1 " in options:  # A prompt so long that it passes once for all micro-batches.
        prompt = np.random.default_rng(0).integers(4, 48, SHORTEST_SHARED + 5).tolist()
        requests = [Request(TASK, prompt, Sampling(6)) for _ in range(3)]
    turns = sampled_and_moved(runtime, requests)
    logprobs = flat_scores(runtime, turns)
    gradients, _ = update_with(runtime, [Group(TASK, turns)])
    assert mismatch(runtime) == 0

    sampler = AutoModelForCausalLM.from_pretrained(mixture())
    (tmp_path / "moved").mkdir()
    runtime.policy("default").network.save_merged(tmp_path / "moved", "float32")
    sampler.config.save_pretrained(tmp_path / "moved")
    trainer = AutoModelForCausalLM.from_pretrained(tmp_path / "moved")
    trainer.get_input_embeddings().padding_idx = None
    expected = torch.cat([with_experts_of(sampler, trainer, turn) for turn in turns])
    np.testing.assert_allclose(logprobs, expected.detach(), atol=1e-4)
    free = torch.cat([with_experts_of(trainer, trainer, turn) for turn in turns])
    assert (free - expected).abs().max() > 0.01

    (-(torch.tensor(np.concatenate([turn.advantages for turn in turns])) * expected).mean()).backward()
    wanted = {name: x.grad.numpy() for name, x in trainer.named_parameters() if ".experts." not in name}
    assert np.abs(wanted["model.layers.0.mlp.gate.weight"]).max() > 1e-4
    assert_close({name: gradients[name] for name in wanted}, wanted, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_both_back_ends_agree_on_each_family_and_the_reference_routes_freely(start, mixture, family):
    options = f"model.name={mixture(family)}", "model.lora.rank=2", "model.router=trained", "loss.kl.coef=0.1"
    found = []
    for changes in ([REPLAY], [REPLAY, "backend=mlx"], []):
        runtime = start(*changes, *options, "trainer.lr=0.05", "trainer.eps=1e-3")
        turns = sampled_and_moved(runtime)
        found.append((flat_scores(runtime, turns), flat_scores(runtime, turns, reference=True), mismatch(runtime)))
    on_torch, on_mlx, without = found
    assert on_torch[2] == on_mlx[2] == 0 < without[2]
    np.testing.assert_allclose(on_torch[0], on_mlx[0], atol=2e-3)
    np.testing.assert_allclose(on_torch[1], without[1], atol=1e-4)


@pytest.mark.parametrize("name", [quick_if(name == "torch", name) for name in ("torch", "mlx")])
def test_a_fork_is_replayed_and_counted_and_later_sampling_takes_no_experts_away(start, mixture, name):
    runtime = start(f"backend={name}", f"model.name={mixture()}", REPLAY, "trainer.lr=0.02")
    runtime.tokenizer.end_ids = frozenset()
    forks = runtime.sample([turn.continuation(4) for turn in runtime.sample(REQUESTS)])
    update_with(runtime, forest()[3:], apply=True)
    # The new weights prefill the forks again, and choose other experts.
    runtime.policy("default").network.sample([Request(TASK, [*x.prompt_ids, *x.ids, 4], Sampling(1)) for x in forks])
    runtime.score(forks)
    assert runtime.config.backend.routing.compared == len(forks) * (10 - 4 - 1)
    assert mismatch(runtime) == 0


@pytest.mark.slow
def test_preempted_rows_keep_their_experts(start, mixture, backend):
    runtime = start(backend, f"model.name={mixture()}", REPLAY, "trainer.lr=0.02", "backend.sync_every=4")
    runtime.tokenizer.end_ids = frozenset()
    runtime.sample(REQUESTS[:1])
    footprint = runtime.policy("default").network.cache_footprint()
    length = 2 * footprint.page_size + 2
    runtime.config.backend.kv_cache_mb = footprint.pages_for(length + 12) * footprint.page_bytes / 2**20
    runtime.score(sampled_and_moved(runtime, [Request(TASK, [1, 5 + n], Sampling(length)) for n in range(4)]))
    metrics = runtime.config.backend.metrics()
    assert metrics["sampler/preempted"] > 0 and metrics["routing/mismatch"] == 0


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_cuda")
def test_a_captured_step_reports_its_experts(start, mixture):
    runtime = start(
        f"model.name={mixture()}", REPLAY, "trainer.lr=0.02", "backend.sync_every=4", "backend.kv_cache_mb=1"
    )
    runtime.score(sampled_and_moved(runtime))
    assert runtime.policy("default").network._fast_sampler.mode.captured and mismatch(runtime) == 0


@pytest.mark.slow
def test_in_bfloat16_no_route_changes(train, mixture, backend):
    options = backend, f"model.name={mixture()}", "backend.precision=bf16", "generator.max_new_tokens=48"
    options += "generator.group_size=16", "trainer.max_logprob_gap=9"
    free, replayed = train(*options), train(*options, REPLAY)
    print(backend, *(run.series(name) for name in ("routing/mismatch", "logprob_gap") for run in (free, replayed)))
    if backend == "backend=torch":  # On a CPU, MLX's sampler and trainer round alike.
        assert max(free.series("routing/mismatch")) > 0
    assert replayed.series("routing/mismatch") == [0, 0]


@pytest.mark.slow
def test_it_resumes_exactly(train, mixture, backend):
    options = f"model.name={mixture()}", REPLAY, "backend.precision=bf16", "trainer.epochs=2", "selector=recent"
    assert_resumes_exactly(train, backend, *options, "trainer.prompts_per_step=2")


@pytest.mark.parametrize(
    ("options", "message"),
    [quick_if(True, "", "no experts"), quick_if(False, "backend.fast=false", "needs the fast path")],
)
def test_where_it_would_do_nothing_it_is_refused(start, backend, options, message):
    with pytest.raises(RlplugError, match=message):
        start(backend, REPLAY, *options.split())


def test_a_sampler_with_its_own_weights_is_refused():
    with pytest.raises(RlplugError, match="sampler=local"):
        rlplug.configure(REPLAY, "sampler=vllm")


@pytest.mark.slow
def test_weights_that_are_not_normalised_work_on_torch_and_are_refused_on_mlx(start, mixture):
    options = f"model.name={mixture(norm_topk_prob=False)}", REPLAY, "trainer.lr=0.02"
    runtime = start(*options)
    runtime.score(sampled_and_moved(runtime))
    assert mismatch(runtime) == 0
    with pytest.raises(RlplugError, match="normalised"):
        start("backend=mlx", *options)
