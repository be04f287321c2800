"""Against a real vLLM server on loopback, with a tiny model: `make test-vllm`."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.request import urlopen

import numpy as np
import pytest
import tiny
from helpers import TASK, Opening, flat_scores, forest, rollouts, turns_of
from transformers import GenerationConfig
from vllm_helpers import check_update_in_mid_completion

import rlplug
from rlplug import Request, RlplugError, Sampling, Stop

pytestmark = pytest.mark.vllm
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
LONG = np.random.default_rng(0).integers(4, 48, 200).tolist()
"""More than a block of the prefix cache."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its generation_config would make a server that heeds it nearly greedy."""
    folder = tiny.save_model(tmp_path_factory.mktemp("served"), "llama_untied", spread=0.05, hidden_size=128)
    opinions = {"do_sample": True, "top_k": 2, "temperature": 0.1, "repetition_penalty": 3.0}
    GenerationConfig(eos_token_id=[tiny.EOS, tiny.EOT], **opinions).save_pretrained(folder)
    return folder


@contextmanager
def serving(folder, port, *flags):
    program = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server", "--model", folder]
    program += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--dtype", "float32", *flags]
    program += ["--max-model-len", "auto", "--no-enable-chunked-prefill"]
    with (
        (folder.parent / f"vllm-{time.time():.0f}.log").open("w+") as log,
        subprocess.Popen(
            program, env=os.environ | ENVIRONMENT, stdout=log, stderr=log, start_new_session=True
        ) as server,
    ):
        try:
            while True:
                assert server.poll() is None, (log.seek(0), log.read()[-4000:])[1]
                try:
                    urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.5)
            yield server
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def server(folder, port):
    with serving(folder, port, "--logprobs-mode", "processed_logprobs", "--enable-lora") as process:
        yield process


@pytest.fixture
def vllm(server, folder, port):
    """The tests share one server, so each also shows that an earlier run's weights are gone."""
    return "sampler=vllm", f"sampler.url=http://127.0.0.1:{port}", f"model.name={folder}"


def gap(runtime, turns):
    return np.abs(flat_scores(runtime, turns) - np.concatenate([turn.sampler_logprobs for turn in turns])).max()


@pytest.mark.parametrize("rank", [0, 4])
def test_after_an_update_its_logprobs_are_the_trainers(start, vllm, backend, rank):
    """In other trainers they have differed at a temperature other than 1, and a prefix cache outlived an update."""
    runtime = start(*vllm, backend, f"model.lora.rank={rank}", "trainer.lr=0.01")
    requests = [Request(TASK, LONG, Sampling(6, temperature)) for temperature in (0.6, 1.0, 0.0) for _ in range(2)]
    for _ in range(3):
        turns = runtime.sample(requests)
        assert gap(runtime, turns) < 1e-3
        runtime.policy("default").update(turns, lambda _: lambda outputs: {"loss": outputs["logprobs"].sum()}, "test")
        assert gap(runtime, turns) > 0.1, "the update must be large enough for stale weights or a stale cache to show"


@pytest.mark.parametrize("rank", [0, 4])
def test_an_update_in_mid_completion(start, vllm, rank, tmp_path):
    check_update_in_mid_completion(start(*vllm, f"model.lora.rank={rank}", "trainer.lr=0.003"), tmp_path, LONG)


def test_a_stale_prefix_cache_would_show(start, vllm, monkeypatch):
    from rlplug_vllm.server import Server

    runtime, ask = start(*vllm, "trainer.lr=0.01"), Server._ask

    async def keeping_the_cache(server, path, *more, **options):
        if "prefix" in path:
            return {"success": True}
        return await ask(server, path.replace("clear_cache=true", "clear_cache=false"), *more, **options)

    turns = runtime.sample(requests := [Request(TASK, LONG, Sampling(6))])
    runtime.policy("default").update(turns, lambda _: lambda outputs: {"loss": outputs["logprobs"].sum()}, "test")
    with monkeypatch.context() as patch:
        patch.setattr(Server, "_ask", keeping_the_cache)
        assert gap(runtime, runtime.sample(requests)) > 0.01


def test_the_runs_seed_decides_the_samples(train, vllm):
    """In another trainer, the run's seed never reached vLLM."""
    first, again, other = ([t["ids"] for t in rollouts(train(*vllm, f"seed={seed}"))] for seed in (0, 0, 1))
    assert first == again != other and len(set(map(tuple, first[:4]))) > 1


def test_replies_follow_the_distribution_and_end_as_local_ones_do(start, vllm):
    runtime = start(*vllm)
    turns = runtime.sample([Request(TASK, LONG[:5], Sampling(12, stop=("a", "<s>")))] * 150)
    assert {turn.stop for turn in turns} == {Stop.END, Stop.STRING, Stop.LENGTH}
    assert {turn.ids[-1] for turn in turns if turn.stop is Stop.END} == {tiny.EOS, tiny.EOT}
    for turn in turns:
        ends = [
            place for place, token in enumerate(turn.ids) if token in (tiny.EOS, tiny.EOT, tiny.BOS, *tiny.encode("a"))
        ]
        assert ends == ([] if turn.truncated else [len(turn.ids) - 1])
    # If tokens follow the distribution, their mean log-prob is minus the mean entropy.
    assert flat_scores(runtime, turns).mean() == pytest.approx(-flat_scores(runtime, turns, "entropy").mean(), abs=0.1)
    with pytest.raises(RlplugError, match="include top-p and top-k"):
        runtime.sample([Request(TASK, LONG[:5], Sampling(1, top_k=3))])


@pytest.mark.parametrize("options", ["trainer.lr=1e-3", "model.lora.rank=4 trainer.lr=1e-3 trainer.overlap=true"])
def test_reward_rises(train, vllm, options):
    sizes = "trainer.steps=25", "trainer.prompts_per_step=6", "generator.group_size=6", "generator.max_new_tokens=2"
    result = train(*vllm, *sizes, "trainer.eval_every=99", "eval.samples=4", *options.split(), reward=Opening())
    first, last = result.series("eval/reward")
    print(f"held-out reward {first:.3f} -> {last:.3f}, gap at most {max(result.series('logprob_gap')):.2g}")
    assert last - first >= 0.2 and result.series("mismatch_weight")
    assert max(result.series("policy_lag")) == 1 if "overlap" in options else max(result.series("logprob_gap")) < 1e-3
    assert not list(result.run_dir.glob(".weights*"))


def test_each_role_samples_its_own_adapter(train, vllm):
    result = train(*vllm, "algorithm=magrpo", "generator.policy=per_role", "model.lora.rank=4", "trainer.lr=0.01")
    assert max(result.series("logprob_gap")) < 1e-3 < min(result.series("grad_norm"))


def test_a_server_with_another_base_model_is_refused(train, vllm, tmp_path):
    other = tiny.save_model(tmp_path / "other", "llama_untied", spread=0.3, seed=1, hidden_size=128)
    with pytest.raises(RlplugError, match="differ from the trainer's"):
        train(*vllm, f"model.name={other}", "model.lora.rank=4")


def test_two_sharded_processes_feed_it(toy, vllm, tmp_path):
    from test_distributed import torchrun

    options = "backend.shard=true", "reward=length", "reward.length.target=1", "trainer.lr=0.01", f"run_dir={tmp_path}"
    program = torchrun("-m", "rlplug", "train", *toy, *vllm, *options, "loss.entropy_coef=0.1", "trainer.steps=3")
    subprocess.run(program, stdout=sys.stderr, check=True, timeout=200)
    result = rlplug.train(run_dir=tmp_path, resume=True)
    assert max(result.series("logprob_gap")) < 1e-3 < min(result.series("grad_norm"))


def test_its_top_k_is_the_trainers(start, vllm):
    runtime = start(*vllm, "loss=score_centering", "generator.temperature=0.7")
    turns = turns_of(runtime.rollout(runtime.draw()))
    scores = runtime.score(turns, queries=dict.fromkeys(turns, rlplug.Query(top_k=8)))
    for turn in turns:
        np.testing.assert_allclose(turn.sampler_top_logprobs, scores["top_logprobs"][turn], atol=1e-3)
        np.testing.assert_equal(turn.sampler_top_ids[:, 0], scores["top_ids"][turn][:, 0])


def test_a_dead_server_ends_the_run_and_it_resumes_on_a_new_one(train, vllm, server, folder, port, tmp_path):
    """This ends the module's server, so it comes last."""

    @dataclass
    class Killer(rlplug.Tracker):
        @rlplug.hookimpl
        def rlplug_step_end(self, runtime):
            if runtime.step == 2:
                os.killpg(server.pid, signal.SIGKILL)
                server.wait()

    options = *vllm, "trainer.steps=4", "trainer.checkpoint_every=1", "trainer.lr=0.01", "sampler.wait=0.1"
    with pytest.raises(RlplugError, match=r"vLLM failed 4 times in a row \(.*refused.*resume=true"):
        train(*options, tracker=Killer(), run_dir=tmp_path / "run")
    with serving(folder, port):
        result = train(*options, "resume=true", "tracker=none", run_dir=tmp_path / "run")
        assert result.series("step") == [1, 2, 3, 4] and max(result.series("logprob_gap")) < 1e-3
        with pytest.raises(RlplugError, match="leave the temperature out"):
            train(*vllm, "generator.temperature=0.6")
        with pytest.raises(RlplugError, match="Use --enable-lora"):
            train(*vllm, "model.lora.rank=4", "sampler.retries=0")


def test_a_served_teacher_scores_as_a_local_one(start, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    turns = turns_of(forest(temperature=1.0))
    with serving(folder, port):
        served = start("teacher=vllm", f"teacher.url=http://127.0.0.1:{port}").teacher().score(turns, top_k=3)
    for turn, local in start(f"teacher.name={folder}").teacher().score(turns, top_k=3).items():
        np.testing.assert_allclose(served[turn].logprobs, local.logprobs, atol=1e-3)
        np.testing.assert_allclose(served[turn].top_k.logprobs, local.top_k.logprobs, atol=1e-3)
