"""Paged decoding with real values: admission, preemption, host synchronisation, graphs, and later turns."""

import re
import sys
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from families import save_family
from helpers import ROOT, TASK, flat_scores, forest, quick_if, run, turns_of, update_with
from watching import HostReads, Replayed, tokens_read

from rlplug import AdamW, Request, RlplugError, Sampling, Stop
from rlplug.backends import scheduler
from rlplug.backends.torch.decoding import decoder, graphs, memory
from rlplug.backends.torch.kernels import cpu

AS_ON_A_GPU = "backend.sync_every=16"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    @cache
    def build(name):
        return model(name) if name in ("llama", "gpt2", "gemma2") else save_family(tmp_path_factory.mktemp(name), name)

    return lambda name: f"model.name={build(name)}"


def requests(new_tokens=20, **sampling):
    prompts = [turn.prompt_ids for turn in turns_of(forest())]
    return [Request(TASK, ids, Sampling(new_tokens, 0.8, **sampling), seed=n) for n, ids in enumerate(prompts)]


def network_of(runtime):
    return runtime.policy("default").network


def assert_as_scored(runtime, turns):
    sampled = np.concatenate([turn.sampler_logprobs for turn in turns])
    np.testing.assert_allclose(sampled, flat_scores(runtime, turns), atol=1e-4)


def warmed(runtime):
    """Its decoder has been made and probed."""
    network_of(runtime).sample(requests(1)[:1])
    return runtime


def episodes(runtime, batch_size=256, new_tokens=6, depth=3, endings=(7, 7, 7, 8, 8, 8)):
    """An episode of `depth` turns for each ending of a common prompt. Returns all the turns."""
    prompts = [[1, *range(4, 40), *[ending] * 9] for ending in endings]
    turns = []
    for level in range(depth):
        asked = [Request(TASK, ids, Sampling(new_tokens), seed=9 * level + n) for n, ids in enumerate(prompts)]
        turns += (replies := network_of(runtime).sample_queue(asked, batch_size))
        prompts = [[*turn.prompt_ids, *turn.ids, *[4 + n] * (1 + n % 3)] for n, turn in enumerate(replies)]
    return turns


def prefixes_of(turns):
    rows = [turn.prompt_ids + turn.ids[:-1] for turn in turns]
    return {tuple(row[:length]) for row in rows for length in range(1, len(row) + 1)}


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "granitemoehybrid", quick_if(False, "qwen3_5_text")])
def test_neither_the_sync_interval_nor_refilling_changes_a_completion(start, backend, folder, name):
    """Completions end by a token, a stop string and their length, also between host synchronisations."""
    runtime, asked = start(backend, folder(name)), requests(12, stop=("7", "a"))[::2]
    expected = network_of(runtime).sample(asked)
    assert {turn.stop for turn in expected} == {Stop.END, Stop.STRING, Stop.LENGTH}
    assert_as_scored(runtime, expected)
    for runtime.config.backend.sync_every, batch_size in [(1, 7), (3, 5), (16, 99)]:
        for turn, wanted in zip(network_of(runtime).sample_queue(asked, batch_size), expected, strict=True):
            assert (turn.ids, turn.stop, turn.text) == (wanted.ids, wanted.stop, wanted.text)
            np.testing.assert_allclose(turn.sampler_logprobs, wanted.sampler_logprobs, atol=1e-4)


def test_a_waiting_request_takes_a_finished_ones_place(start, backend, monkeypatch):
    runtime, sizes, in_batch_order = start(backend), [], scheduler._in_batch_order

    def counting(rows):
        sizes.append(sum(len(row.completions) for row in rows))
        return in_batch_order(rows)

    monkeypatch.setattr(scheduler, "_in_batch_order", counting)
    turns = network_of(runtime).sample_queue(requests(40), 8)
    in_batches = sum(max(len(turn.ids) for turn in turns[first : first + 8]) for first in range(0, len(turns), 8))
    assert max(sizes) == 8 and len(sizes) < 0.8 * in_batches


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2", quick_if(False, "qwen3_5_text")])
def test_the_host_reads_at_most_once_for_eight_steps(start, folder, name):
    """With refills, and with sampling filters."""
    runtime = warmed(start(folder(name), AS_ON_A_GPU))
    runtime.tokenizer.end_ids = frozenset()
    with HostReads() as reads, tokens_read(runtime) as passes:
        turns = network_of(runtime).sample_queue(requests(20, top_k=9, top_p=0.9), 16)
    assert {len(turn.ids) for turn in turns} == {20} and len(passes) == 2 * (1 + 20)
    assert reads.found == ["cpu"] * 4 and len(reads.found) <= len(passes) / 8


def test_the_count_of_host_reads_sees_each_kind():
    x = torch.arange(4.0)
    kinds = [lambda: x.tolist(), lambda: x.numpy(), lambda: x.cpu().sum().item(), lambda: x[0].item()]
    kinds += [lambda: x.nonzero(), lambda: bool(x[0]), lambda: x[x > 0], lambda: torch.equal(x, x)]
    for read, mode in product(kinds, (torch.no_grad, torch.inference_mode)):
        with HostReads() as reads, mode():
            read()
        assert len(reads.found) == 1, read


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ("backend.precision=bf16", 1),
        quick_if(False, "model.lora.rank=2 model.lora.layers=2", 2),
        quick_if(False, "backend.gradient_checkpointing=true", 1),
    ],
)
def test_one_graph_serves_every_layer_bucket_and_update(start, model, traced, options, kinds):
    """`fullgraph=True` raises at a graph break. An adapted block is another kind than a plain one."""
    name = f"model.name={model(num_hidden_layers=4)}"
    runtime = start(name, AS_ON_A_GPU, "backend.compile=true", *options.split())
    for count, new_tokens in ((28, 8), (3, 5), (11, 40)):
        turns = network_of(runtime).sample(requests(new_tokens)[:count])
        gaps = np.concatenate([turn.sampler_logprobs for turn in turns]) - flat_scores(runtime, turns)
        assert np.abs(gaps).max() < (0.15 if "bf16" in options else 1e-4)
        assert network_of(runtime)._fast_sampler.mode.compiled and len(traced) == kinds
        update_with(runtime, forest(), apply=True)
    inputs = [node.meta["example_value"] for graph in traced for node in graph.graph.find_nodes(op="placeholder")]
    assert all(x.ndim for x in inputs if torch.is_tensor(x)), "a float has become a scalar tensor on the CPU"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3", "gemma4_text", "qwen3_5_text", "phi3", "gpt2"])
def test_generated_code_samples_as_the_trainer_scores(start, folder, name, caplog):
    runtime = start(folder(name), AS_ON_A_GPU, "backend.compile=true")
    assert_as_scored(runtime, network_of(runtime).sample(requests()))
    assert "without compiled blocks" not in caplog.text


@pytest.mark.parametrize("name", ["llama", quick_if(False, "qwen3_5_text"), quick_if(False, "gpt_oss")])
def test_mlx_traces_its_step_once_for_a_shape_whatever_the_weights(start, folder, name, caplog):
    runtime = start("backend=mlx", folder(name), AS_ON_A_GPU, "backend.compile=true", "trainer.lr=0.01")
    runtime.tokenizer.end_ids, passes = frozenset(), []
    network_of(runtime).sample(requests(9)[:7])
    for _ in range(2):
        update_with(runtime, forest(), apply=True)
        with tokens_read(runtime) as sizes:
            turns = network_of(runtime).sample(requests(9)[:7])
        passes.append(len(sizes))
        assert_as_scored(runtime, turns)
    assert passes == [1, 1] and "without mx.compile" not in caplog.text, "Python runs the model only to prefill"


@pytest.mark.parametrize(("name", "options"), [("gemma2", ""), ("lfm2", ""), ("llama", "backend.precision=bf16")])
def test_graphs_are_captured_once_and_follow_an_update(start, folder, as_on_cuda, name, options):
    """That is all which a CUDA graph asks of a step: static shapes, fixed addresses, and no decision on the host."""
    runtime = start(folder(name), AS_ON_A_GPU, "trainer.lr=0.01", "backend.kv_cache_mb=1", *options.split())
    runtime.tokenizer.end_ids, captured = frozenset({2}), []
    for _ in range(2):
        turns = network_of(runtime).sample_queue(requests(34), 20)
        gaps = np.concatenate([turn.sampler_logprobs for turn in turns]) - flat_scores(runtime, turns)
        assert np.abs(gaps).max() < (0.15 if "bf16" in options else 1e-4)
        captured.append(network_of(runtime)._fast_sampler._graphs)
        update_with(runtime, forest(), apply=True)
    assert captured[0] is captured[1] and list(captured[0].recordings) == [8, 16, 20]


def test_graphs_are_captured_again_when_the_cache_has_moved(start, as_on_cuda, monkeypatch):
    runtime = warmed(start(AS_ON_A_GPU, "backend.kv_cache_mb=1"))
    first = network_of(runtime)._fast_sampler._graphs
    monkeypatch.setattr(memory.CacheMemory, "_zeros", lambda self: torch.zeros(2**21, dtype=torch.uint8))
    assert_as_scored(runtime, network_of(runtime).sample(requests(1)[:1]))
    assert network_of(runtime)._fast_sampler._graphs is not first


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_llama_like_blocks_decode_in_fewer_operators_as_the_trainer_scores(start, model, name, precision, caplog):
    runtime = start(f"model.name={model(name)}", f"backend.precision={precision}", "backend.device=cpu")
    turns = network_of(runtime).sample_queue(requests(12), 99)
    if not cpu._has_onednn(network_of(runtime).dtype):
        pytest.skip("This CPU has no oneDNN kernels for the precision.")
    forwards = network_of(runtime)._fast_sampler._packed._forwards.values()
    assert sum(isinstance(forward, cpu._LlamaBlock) for forward in forwards) == 2 and "runs without" not in caplog.text
    gaps = np.concatenate([turn.sampler_logprobs for turn in turns]) - flat_scores(runtime, turns)
    assert np.abs(gaps).max() < (0.15 if precision == "bf16" else 1e-4)


def test_a_plugins_hook_in_a_block_also_acts_in_sampling(start):
    runtime = warmed(start())
    network_of(runtime).decoder.layers[0].self_attn.o_proj.register_forward_hook(lambda _, __, output: -output)
    assert_as_scored(runtime, network_of(runtime).sample(requests(4)))


@pytest.mark.parametrize("compiled", [False, True])
def test_substitutes_run_a_blocks_hooks_and_leave_the_model_as_it_was(start, traced, compiled):
    """The hooks come after the probes, which would otherwise turn a faulty mode off."""
    runtime = warmed(start(f"backend.compile={compiled}", "backend.device=cpu"))
    model = network_of(runtime).model
    modules = dict(model.named_modules())
    model.model.layers[0].register_forward_hook(lambda _, __, output: -output)
    assert_as_scored(runtime, network_of(runtime).sample(requests(4)))
    mode = network_of(runtime)._fast_sampler.mode
    assert (mode.compiled, mode.packed) == (compiled, not compiled)
    assert dict(model.named_modules()) == modules


def test_every_matmul_of_sampling_is_packed_even_the_heads(start, monkeypatch):
    if not cpu._has_onednn(torch.float32):
        pytest.skip("This CPU has no oneDNN kernels.")
    network = network_of(warmed(start("backend.device=cpu")))
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *_: pytest.fail("an unpacked weight was used"))
    network.sample(requests(2))


def test_a_wrong_kernel_for_a_cpu_is_not_used(start, monkeypatch, caplog):
    monkeypatch.setattr(cpu._RMSNorm, "__call__", lambda _, x: x)
    runtime = start("backend.device=cpu")
    assert_as_scored(runtime, network_of(runtime).sample(requests(4)))
    assert "without its faster kernels" in caplog.text or not cpu._has_onednn(torch.float32)


def test_a_compiled_step_that_is_wrong_or_fails_is_not_used(start, traced, monkeypatch, caplog):
    def wrong(graph, _):
        return lambda *inputs: [0.9 * output.flip(0) for output in graph.forward(*inputs)]

    for compiler, reason in ((wrong, "is off by"), (lambda *_: 1 / 0, "ZeroDivisionError")):
        monkeypatch.setattr(graphs, "COMPILER", compiler)
        runtime = start("backend.compile=true")
        assert_as_scored(runtime, network_of(runtime).sample(requests(4)))
        assert "without compiled blocks" in caplog.text and reason in caplog.text
        caplog.clear()


def test_a_graph_that_replays_wrongly_is_not_used(start, as_on_cuda, monkeypatch, caplog):
    monkeypatch.setattr(Replayed, "__call__", lambda self, size: self.recordings[size].outputs)
    runtime = start("backend.kv_cache_mb=1")
    assert_as_scored(runtime, network_of(runtime).sample(requests(4)))
    assert network_of(runtime)._fast_sampler.mode == decoder.Mode(fused=True) and "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("names", ["gemma2 lfm2", quick_if(False, "qwen3_5_text")])
def test_no_tensor_is_on_the_wrong_device(folder, names):
    models = (folder(name).partition("=")[2] for name in names.split())
    assert run(sys.executable, ROOT / "tests/on_a_fake_gpu.py", *models).split()[-1] in ("cuda", "privateuseone")


def test_a_row_that_has_ended_stays_within_the_models_positions(start, folder, backend):
    """GPT-2 has an embedding for each position, and none after the last. Other rows go on meanwhile."""
    runtime = start(backend, folder("gpt2"), AS_ON_A_GPU)
    runtime.tokenizer.end_ids = frozenset({2})
    asked = [Request(TASK, [4 + n % 3] * 236, Sampling(20), seed=n) for n in range(18)]
    assert_as_scored(runtime, network_of(runtime).sample_queue(asked, 12))


def test_each_token_of_an_episode_passes_once(start, backend, monkeypatch):
    monkeypatch.setattr("rlplug.backends.mlx.attention.BLOCK", {"cpu": 999, "gpu": 999})  # So that MLX pads nothing.
    monkeypatch.setattr("rlplug.backends.mlx.decoding.tiles.CELL_COST", 1e9)
    runtime = warmed(start(backend, "backend.sync_every=1", "backend.compile=false"))
    runtime.tokenizer.end_ids = frozenset()
    with tokens_read(runtime) as passes:
        turns = episodes(runtime)
    assert sum(passes) == len(prefixes_of(turns))
    assert_as_scored(runtime, turns)


@pytest.mark.parametrize("name", ["gemma2", "lfm2", quick_if(False, "qwen3_5_text"), quick_if(False, "gemma4_text")])
@pytest.mark.parametrize("megabytes", [100, 0.02])
def test_later_turns_are_right_however_little_is_kept(start, backend, folder, monkeypatch, name, megabytes):
    """A hybrid goes on from its last prompt, and so reads each completion twice."""
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 30)
    runtime = warmed(start(backend, folder(name), f"backend.kept_kv_mb={megabytes}", "backend.sync_every=2"))
    with tokens_read(runtime) as passes:
        turns = episodes(runtime, batch_size=5)
    assert_as_scored(runtime, turns)
    assert megabytes < 1 or sum(passes) < 2.2 * len(prefixes_of(turns))


def test_a_deep_tree_goes_on_from_the_pool(start, backend, folder, monkeypatch):
    expected = episodes(runtime := start(backend, folder("gemma2")))
    monkeypatch.setattr("rlplug.backends.prefix_tree.tree.DEEP", 0)
    network_of(runtime).drop_kv_cache()
    assert [turn.ids for turn in episodes(runtime)] == [turn.ids for turn in expected]


def test_nothing_is_kept_from_other_weights_or_after_a_rollout(start, backend, tmp_path):
    runtime, other = start(backend), start(backend, "trainer.lr=0.1")
    update_with(other, forest(), apply=True)
    other.policy("default").optimizer.save(tmp_path)
    episodes(runtime)
    runtime.policy("default").optimizer.load_weights(tmp_path)
    assert_as_scored(runtime, episodes(runtime))
    assert holds_a_cache(runtime)
    runtime.rollout(runtime.draw())
    assert not holds_a_cache(runtime)


def holds_a_cache(runtime):
    sampler = network_of(runtime)._fast_sampler
    if runtime.config.backend.framework == "torch":
        return sampler._memory.is_held
    return any(array.size for arrays in sampler.cache.pages for array in arrays)


def test_any_networks_update_frees_every_cache(start, backend):
    runtime = start(backend)
    critic = runtime.critic("critic", AdamW())
    turns = episodes(runtime, depth=1)
    assert holds_a_cache(runtime)
    critic.fit(turns, lambda values, _, xp: (values - 1) ** 2)
    assert not holds_a_cache(runtime)


def test_finished_completions_fill_only_a_part_of_a_cache_on_the_host(start, backend, monkeypatch):
    monkeypatch.setattr("rlplug.backends.language_network.LEAST_KEPT_BYTES", 0)
    runtime = start(backend)
    runtime.config.backend.kv_cache_mb = budget_for(runtime, 4000)
    network_of(runtime).sample_queue([Request(TASK, [4 + n % 9, 4 + n // 9] * 20, Sampling(2)) for n in range(81)], 4)
    pool = network_of(runtime)._fast_sampler.pool
    assert pool.capacity.pages / 8 <= pool._touched < pool.capacity.pages / 4


def budget_for(runtime, tokens):
    footprint = network_of(warmed(runtime)).cache_footprint()
    return (footprint.pages_for(tokens) * footprint.page_bytes + 6 * footprint.state_bytes) / 2**20


def long_episodes(runtime):
    """Three rows start on one prompt's pages, and outgrow a budget for the longest sequence, of 117 tokens."""
    return episodes(runtime, new_tokens=34, depth=2, endings=(7, 7, 7, 8))


@pytest.mark.parametrize(
    ("name", "interval"),
    [
        quick_if(name == "gemma2" or (name, interval) in [("lfm2", 1), ("granitemoehybrid", 16)], name, interval)
        for name, interval in product(["gemma2", "lfm2", "granitemoehybrid", "qwen3_5_text"], [1, 16])
    ],
)
def test_preemption_changes_no_sample_over_several_turns(start, backend, folder, name, interval):
    runtime = start(backend, folder(name), f"backend.sync_every={interval}")
    runtime.tokenizer.end_ids = frozenset()
    expected = long_episodes(runtime)
    assert runtime.config.backend.metrics()["sampler/preempted"] == 0
    runtime.config.backend.kv_cache_mb = budget_for(runtime, 120)
    turns = long_episodes(runtime)
    assert runtime.config.backend.metrics()["sampler/preempted"] > 0
    assert [turn.ids for turn in turns] == [turn.ids for turn in expected]
    assert_as_scored(runtime, turns)
    assert runtime.config.backend.metrics().get("routing/mismatch", 0) == 0


def test_preemption_on_cudas_tables_and_graphs(start, folder, as_on_cuda):
    runtime = start(folder("gemma2"), AS_ON_A_GPU, "backend.kv_cache_mb=1")
    runtime.tokenizer.end_ids = frozenset()
    runtime.config.backend.kv_cache_mb = budget_for(runtime, 120)
    assert_as_scored(runtime, long_episodes(runtime))
    assert runtime.config.backend.metrics()["sampler/preempted"] > 0


def test_a_budget_below_one_sequence_is_refused_with_one_that_works(start, backend):
    runtime = start(backend, "backend.kv_cache_mb=0.001")
    with pytest.raises(RlplugError, match="cannot hold one sequence") as refusal:
        network_of(runtime).sample(requests(6)[::4])
    runtime.config.backend.kv_cache_mb = float(re.search(r"at least ([\d.]+),", str(refusal.value))[1])
    assert_as_scored(runtime, network_of(runtime).sample(requests(6)[::4]))
