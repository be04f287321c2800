"""`sampler.start=true` on real vLLM, with tiny models: `make test-vllm`."""

import os
import re
import signal
from dataclasses import replace

import numpy as np
import psutil
import pytest
import tiny
from helpers import TASK, flat_scores
from vision_families import picture
from vllm_helpers import (
    check_update_in_mid_completion,
    has_ended,
    run_in_a_process,
    servers_under,
    until,
    update,
    vision_model,
)

from rlplug import Query, Request, Sampling, Stop

pytestmark = pytest.mark.vllm


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    started = "sampler=vllm", "sampler.start=true", f"sampler.python={os.environ['VLLM_PYTHON']}"
    return *started, "sampler.flags=[--enforce-eager]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("served"), "llama_untied", spread=0.05, hidden_size=128)


def test_weights_change_and_the_engine_dies_in_mid_completion(start, vllm, folder, tmp_path):
    runtime = start(*vllm, f"model.name={folder}", "trainer.lr=0.003")
    runtime.config.sampler.refresh(runtime)
    first = servers_under(psutil.Process())
    listening = [each.laddr.ip for child in first for each in child.net_connections() if each.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
    (engine,) = [child for child in first if "EngineCor" in child.name()]

    def kill_the_engine():
        if runtime.policy("default").version == 2:
            engine.kill()

    check_update_in_mid_completion(runtime, tmp_path, list(range(4, 44)) * 5, kill_the_engine)
    assert runtime._state.metrics.take()["sampler/restarts"] == 1
    until(lambda: all(map(has_ended, first)))


COUNTED_RUN = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import threading, time, psutil
from rlplug.toolkit import request_json
from rlplug_vllm.sampler import VLLM

def counted(self, requests, runtime, sample=VLLM.sample):
    (server,) = self._processes
    def ask(path, body=None):
        return request_json(server.url + path, body, timeout=600, key=server.key)
    def resume_when_all_are_there():
        while ask("/load")["server_load"] < 2048:
            time.sleep(0.5)
        print(f"The run has {psutil.Process().num_fds()} descriptors and {threading.active_count()} threads.")
        ask("/resume", {})
    ask("/pause?mode=keep", {})
    threading.Thread(target=resume_when_all_are_there, daemon=True).start()
    assert all(sample(self, requests, runtime))
    print("All are answered.", flush=True)
    (runtime.run_dir / "answered").touch()
    time.sleep(1000)

VLLM.sample = counted
"""


def test_2048_requests_are_in_flight_under_256_descriptors_and_sigkill_leaves_nothing(toy, vllm, folder, tmp_path):
    """vLLM has the same limit. It is paused until it has counted all the requests."""
    sizes = "generator.group_size=128", "trainer.prompts_per_step=16", "generator.max_new_tokens=2"
    options = "sampler.max_requests=2048", "sampler.retries=0", f"model.name={folder}"
    counting = "sampler.flags=[--enforce-eager,--enable-server-load-tracking]"
    run = run_in_a_process(toy, (*vllm[:-1], *sizes, *options, counting), tmp_path, COUNTED_RUN)
    try:
        until(lambda: (tmp_path / "answered").exists() or run.poll() is not None)
        started = servers_under(psutil.Process(run.pid))
        assert any("EngineCor" in child.name() for child in started)
    finally:
        run.kill()
    assert run.wait() == -signal.SIGKILL
    until(lambda: all(map(has_ended, started)))


@pytest.mark.parametrize("rank", [0, 4])
def test_images_for_the_sampler_and_for_a_teacher(start, vllm, tmp_path, monkeypatch, rank):
    """vLLM needs torchvision for Gemma 3, which its CPU build cannot have."""
    folder = vision_model("idefics3", tmp_path / "model", head_dim=32)
    options = f"model.name={folder}", f"model.lora.rank={rank}", "trainer.lr=0.01"
    options += ("model.processor_kwargs={image_mean:[0.2,0.3,0.4]}",)  # The servers must get this too.
    runtime = start(*vllm, *options)
    wide, twin, tall = picture(0, 40, 16), picture(1, 40, 16), picture(2, 16, 24)
    texts = f"look\n{wide}a{tall} b", f"look\n{twin}a{tall} b", f"{wide}{wide}", "look at nothing"
    prompts = [runtime.encode([{"role": "user", "content": text}]) for text in texts]
    marker = runtime.tokenizer.images.with_markers(prompts[2])[3]
    prompts.append([*prompts[0], marker, runtime.tokenizer.images.token_id, 7])  # As if the policy had sampled these.
    requests = [Request(TASK, prompt, Sampling(6, top_logprobs=3)) for prompt in prompts]

    def check():
        turns = runtime.sample(requests)
        gap = np.abs(flat_scores(runtime, turns) - np.concatenate([turn.sampler_logprobs for turn in turns])).max()
        print(f"The largest gap is {gap:.2g}")
        assert gap < 1e-4
        top = runtime.score(turns, queries=dict.fromkeys(turns, Query(top_k=3)))["top_logprobs"]
        for turn in turns:
            np.testing.assert_allclose(turn.sampler_top_logprobs, top[turn], atol=1e-4)
        return turns

    turns = check()
    (server,) = runtime.config.sampler._processes
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    name = re.search(r"--model (\S+)", " ".join(server._command))[1]
    teacher = start(*options, "teacher=vllm", f"teacher.url={server.url}", f"teacher.name={name}").teacher()
    served = teacher.logprobs(turns)
    np.testing.assert_allclose(np.concatenate(list(served.values())), flat_scores(runtime, turns), atol=1e-4)
    update(runtime)
    check()
    later = replace(requests[0], prompt_ids=prompts[-1] + prompts[1], parent=turns[0])
    assert runtime.sample([later])[0].stop is Stop.FAILED
