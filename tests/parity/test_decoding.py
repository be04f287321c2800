"""The decode batch: its slots, the host's looks, its graphs, and the KV cache that is kept between turns."""

import sys
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from families import save_family
from helpers import ROOT, TASK, flat_scores, forest, quick_if, run, turns_of, update_with
from hypothesis import given
from hypothesis import strategies as st
from watching import HostReads, Replayed, tokens_read

from rlplug import Request, Sampling, Stop
from rlplug.backends import scheduler
from rlplug.backends.prefix_tree import Kept, decoding_trunks, kept
from rlplug.backends.torch.decoding import decoder, graphs, trial

AS_ON_A_GPU = "backend.sync_every=16"
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    @cache
    def build(name):
        return model(name) if name in ("llama", "gpt2", "gemma2") else save_family(tmp_path_factory.mktemp(name), name)

    return lambda name: f"model.name={build(name)}"


@pytest.fixture
def traced(monkeypatch):
    """The graphs that `torch.compile` makes. They run as they are, since generating their code takes minutes."""
    made = []
    monkeypatch.setattr(graphs, "COMPILER", lambda graph, _: (made.append(graph), graph.forward)[1])
    torch._dynamo.reset()
    return made


def requests(new_tokens=20, **sampling):
    prompts = [turn.prompt_ids for turn in turns_of(forest())]
    return [Request(TASK, ids, Sampling(new_tokens, 0.8, **sampling), seed=n) for n, ids in enumerate(prompts)]


def network_of(runtime):
    return runtime.policy("default").network


def assert_as_scored(runtime, turns):
    sampled = np.concatenate([turn.sampler_logprobs for turn in turns])
    np.testing.assert_allclose(sampled, flat_scores(runtime, turns), atol=1e-4)


def episodes(runtime, batch_size=256, new_tokens=6):
    """Two prompts, each with four episodes of four turns. Returns all the turns."""
    prompts = [[1, *range(4, 40), *[first] * 9] for first in (7, 8) for _ in range(4)]
    turns = []
    for depth in range(4):
        asked = [Request(TASK, ids, Sampling(new_tokens), seed=9 * depth + n) for n, ids in enumerate(prompts)]
        turns += (replies := network_of(runtime).sample_queue(asked, batch_size))
        prompts = [[*turn.prompt_ids, *turn.ids, *[4 + n] * (1 + n % 3)] for n, turn in enumerate(replies)]
    return turns


def prefixes_of(turns):
    rows = [turn.prompt_ids + turn.ids[:-1] for turn in turns]
    return {tuple(row[:length]) for row in rows for length in range(1, len(row) + 1)}


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "granitemoehybrid", quick_if(False, "qwen3_5_text")])
def test_neither_the_hosts_interval_nor_refilling_changes_a_completion(start, backend, folder, name):
    """Completions end by a token, a stop string and their length, also between two looks."""
    runtime, asked = start(backend, folder(name)), requests(stop=("7", "a"))
    expected = network_of(runtime).sample(asked)
    assert {turn.stop for turn in expected} == {Stop.END, Stop.STRING, Stop.LENGTH}
    assert_as_scored(runtime, expected)
    for runtime.config.backend.sync_every, batch_size in [(1, 9), (3, 6), (16, 99)]:
        for turn, wanted in zip(network_of(runtime).sample_queue(asked, batch_size), expected, strict=True):
            assert (turn.ids, turn.stop, turn.text) == (wanted.ids, wanted.stop, wanted.text)
            np.testing.assert_allclose(turn.sampler_logprobs, wanted.sampler_logprobs, atol=1e-4)


def test_a_waiting_request_takes_a_finished_ones_place(start, backend, monkeypatch):
    runtime, sizes, arrange = start(backend), [], scheduler._arrange
    monkeypatch.setattr(scheduler, "_arrange", lambda rows, *more: (sizes.append(len(rows)), arrange(rows, *more))[1])
    turns = network_of(runtime).sample_queue(requests(40), 8)
    in_batches = sum(max(len(turn.ids) - 1 for turn in turns[first : first + 8]) for first in range(0, len(turns), 8))
    assert max(sizes) == 8 and len(sizes) < 0.8 * in_batches


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_the_host_reads_at_most_once_for_eight_steps(start, folder, name):
    """With refills, and with sampling filters."""
    runtime = start(folder(name), AS_ON_A_GPU)
    runtime.tokenizer.end_ids = frozenset()
    with HostReads() as reads, tokens_read(runtime) as passes:
        turns = network_of(runtime).sample_queue(requests(64, top_k=9, top_p=0.9), 16)
    assert {len(turn.ids) for turn in turns} == {64} and len(passes) == 2 * 64
    assert reads.found == ["cpu"] * 10 and len(reads.found) <= len(passes) / 8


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
    for count, new_tokens in ((28, 20), (3, 5), (11, 90)):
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
def test_a_recorded_step_can_be_replayed_also_after_an_update(start, folder, monkeypatch, name, options):
    """That is all which a CUDA graph asks of it: static shapes, fixed addresses, and no decision on the host."""
    monkeypatch.setattr(decoder, "Captured", Replayed)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    eager, recorded = (start(folder(name), AS_ON_A_GPU, "trainer.lr=0.01", *options.split()) for _ in range(2))
    for runtime, captured in ((eager, False), (recorded, True)):
        network_of(runtime).sample(requests(1))
        runtime.config.backend.compile = True
        network_of(runtime)._fast_sampler.mode = decoder.Mode(static=True, captured=captured)
        runtime.tokenizer.end_ids = frozenset({2})
    counts = []
    for _ in range(2):
        ours, theirs = (network_of(runtime).sample_queue(requests(34), 16) for runtime in (recorded, eager))
        assert [turn.ids for turn in ours] == [turn.ids for turn in theirs]
        counts.append(Replayed.made)
        for runtime in (eager, recorded):
            update_with(runtime, forest(), apply=True)
    graphs_held = [graph for each in network_of(recorded)._fast_sampler._recorded.values() for graph in each.graphs]
    assert 1 <= len(graphs_held) <= 6 and counts[1] - counts[0] < len(graphs_held)


def test_a_compiled_step_that_is_wrong_or_fails_is_not_used(start, traced, monkeypatch, caplog):
    def wrong(graph, _):
        return lambda *inputs: [0.9 * output.flip(0) for output in graph.forward(*inputs)]

    for compiler, reason in ((wrong, "is off by"), (lambda *_: 1 / 0, "ZeroDivisionError")):
        monkeypatch.setattr(graphs, "COMPILER", compiler)
        runtime = start("backend.compile=true")
        assert_as_scored(runtime, network_of(runtime).sample(requests(4)))
        assert "without compiled blocks" in caplog.text and reason in caplog.text
        caplog.clear()


def test_a_graph_that_replays_wrongly_is_not_used(start, monkeypatch, caplog):
    class Forgetful(Replayed):
        def __call__(self):
            return self._output.clone() if self._kernels else super().__call__()

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(trial, "without_host_reads", HostReads)
    network, wanted = network_of(start()), decoder.Mode(static=True, captured=True)

    def build(mode):
        return decoder.Decoder(network.model, network.head, torch.float32, False, 1e9, mode)

    for graph, expected in ((Replayed, wanted), (Forgetful, decoder.Mode())):
        monkeypatch.setattr(decoder, "Captured", graph)
        assert trial.decoding_mode(build, wanted, torch.float32) == expected
    assert caplog.text.count("without CUDA graphs") == 1


def test_no_tensor_is_on_the_wrong_device(folder):
    models = (folder(name).partition("=")[2] for name in ("gemma2", "qwen3_5_text"))
    assert run(sys.executable, ROOT / "tests/on_a_fake_gpu.py", *models).split()[-1] in ("cuda", "privateuseone")


def test_a_row_that_has_ended_stays_within_the_models_positions(start, folder, backend):
    """GPT-2 has an embedding for each position, and none after the last. Other rows go on meanwhile."""
    runtime = start(backend, folder("gpt2"), AS_ON_A_GPU)
    runtime.tokenizer.end_ids = frozenset({2})
    asked = [Request(TASK, [4 + n % 3] * 236, Sampling(20), seed=n) for n in range(40)]
    assert_as_scored(runtime, network_of(runtime).sample_queue(asked, 12))


def test_each_token_of_an_episode_passes_once(start, backend, monkeypatch):
    monkeypatch.setattr("rlplug.backends.mlx.attention.BLOCK", {"cpu": 999, "gpu": 999})  # So that MLX pads nothing.
    monkeypatch.setattr("rlplug.backends.mlx.decoding.tiles.CELL_COST", 1e9)
    runtime = start(backend, "backend.sync_every=1", "backend.compile=false")
    runtime.tokenizer.end_ids = frozenset()
    with tokens_read(runtime) as passes:
        turns = episodes(runtime)
    assert sum(passes) == len(prefixes_of(turns))
    assert_as_scored(runtime, turns)


@pytest.mark.parametrize("name", ["gemma2", "lfm2", quick_if(False, "qwen3_5_text"), quick_if(False, "gemma4_text")])
@pytest.mark.parametrize("megabytes", [100, 0.02])
def test_later_turns_are_right_also_when_the_pool_overflows(start, backend, folder, monkeypatch, name, megabytes):
    """A hybrid goes on from its last prompt, and so reads each completion twice."""
    monkeypatch.setattr(kept, "PREFILL_TOKENS", 30)
    runtime = start(backend, folder(name), f"backend.kept_kv_mb={megabytes}", "backend.sync_every=2")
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
    assert network_of(runtime)._fast_sampler.pool.nbytes > 0
    runtime.rollout(runtime.draw())
    assert network_of(runtime)._fast_sampler.pool.nbytes == 0


def test_mlx_holds_a_prompt_once_for_its_completions(start, monkeypatch):
    from rlplug.backends.mlx.decoding import decoder as on_mlx

    shapes, rebuilt = [], on_mlx.rebuilt
    runtime = start("backend=mlx", AS_ON_A_GPU, "backend.compile=false")
    monkeypatch.setattr(on_mlx, "rebuilt", lambda *given: (shapes.append(given[1]), rebuilt(*given))[1])
    runtime.tokenizer.end_ids = frozenset()
    runtime.sample([Request(TASK, [first] * 200, Sampling(16)) for first in (5, 6) for _ in range(8)])
    assert [(shape.tiles, shape.width, shape.trunk, shape.room) for shape in shapes] == [(2, 8, 200, 16)]


def test_groups_share_whole_prompts_and_diverged_episodes_their_first():
    first = [[5] * 300 + [task] * 90 for task in (1, 2) for _ in range(8)]
    assert decoding_trunks(first) == [(390, [*range(8)]), (390, [*range(8, 16)])]
    later = [prompt + [n] * 30 for n, prompt in enumerate(first)]
    assert decoding_trunks(later) == decoding_trunks(first)


@given(st.lists(sequences, min_size=1, max_size=4), st.booleans())
def test_a_slot_of_the_pool_always_holds_its_own_prefix(calls, shrinks):
    index, held = Kept(recurrent=False), {}
    for prompts in calls:
        if shrinks and (used := index.shrink(prompts)) is not None:
            held = {slot: held[old] for slot, old in enumerate(used.tolist())}
        for reading in index.readings(prompts):
            for number, path in zip(reading.prompts, reading.tree.paths, strict=True):
                for length, node in enumerate(path, 1):
                    if node in reading.nodes:
                        held[reading.slots[node]] = prompts[number][:length]
                    assert held[reading.slots[node]] == prompts[number][:length]
        held |= dict(zip(index.extend(prompts[0], [1]).tolist(), [[*prompts[0], 1]], strict=True))
        for prompt in prompts:
            assert [held[slot] for slot in index.slots(prompt)] == [prompt[: n + 1] for n in range(len(prompt))]
