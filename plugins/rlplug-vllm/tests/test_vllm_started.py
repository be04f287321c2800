"""Servers that the run starts, and weights that change in mid-completion, on the stand-in of `stand_in.py`."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest
import stand_in
import tiny
from helpers import TASK
from rlplug_vllm import launch, process
from rlplug_vllm.process import cause_of_failure
from vllm_helpers import has_ended, run_in_a_process, sample_during, servers_under, until, update

import rlplug
from rlplug import Request, RlplugError, Sampling, Stop, configure

SIZE = len(tiny.VOCABULARY)


@pytest.fixture
def vllm(tmp_path):
    return lambda **options: (*stand_in.overrides(tmp_path, **options), "sampler.wait=0")


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_completions_go_on_under_new_weights_and_know_each_tokens_version(start, vllm, rank):
    """Some requests run, some are queued at the server or here, and some are on their way."""
    options = vllm(token_seconds=0.002, mean_length=60, slots=4, stall_after=20)
    runtime = start(*options, "sampler.max_requests=6", f"model.lora.rank={rank}", "sampler.retries=0")
    requests = [Request(TASK, [5, 6, 7], Sampling(100 if seed else 50), seed=seed) for seed in range(8)]
    turns = sample_during(runtime, requests, lambda: (time.sleep(0.02), update(runtime)))
    assert [(len(turn.ids), turn.stop) for turn in turns] == [(50, Stop.LENGTH)] + [(60, Stop.END)] * 7
    for turn in turns:
        assert turn.versions.tolist() == stand_in.version_of(turn.sampler_logprobs, SIZE)
        assert len(set(turn.versions)) >= 3
    # With the first seed again, each continuation would repeat the completion's first tokens.
    cuts = [(turn.ids, turn.versions.tolist().count(turn.versions[0])) for turn in turns]
    assert any(ids[cut] != ids[0] for ids, cut in cuts)
    (turn,) = runtime.config.sampler.sample([Request(TASK, [5], Sampling(9))], runtime)
    assert set(turn.versions) == {runtime.policy("default").version}
    assert len(list(runtime.run_dir.glob(".weights-*/default-*"))) <= 2


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.slow)], ids=["server", "guard"])
def test_a_server_that_dies_is_replaced_with_the_latest_weights_and_its_requests_go_on(start, vllm, victim, caplog):
    runtime = start(*vllm(token_seconds=0.002, mean_length=100, engine=1, stall_after=40))
    update(runtime)
    update(runtime)
    killed = servers_under(psutil.Process())

    def kill_and_update():
        time.sleep(0.02)
        if not has_ended(killed[victim]):
            killed[victim].kill()
        update(runtime)

    turns = sample_during(runtime, [Request(TASK, [5], Sampling(200), seed=seed) for seed in range(4)], kill_and_update)
    for turn in turns:
        assert turn.stop is Stop.END
        assert turn.versions.tolist() == stand_in.version_of(turn.sampler_logprobs, SIZE) and turn.versions[0] >= 2
    assert runtime._state.metrics.take()["sampler/restarts"] == 1 and "is replaced" in caplog.text
    until(lambda: all(map(has_ended, killed)))


@pytest.mark.slow
def test_a_frozen_server_is_replaced(start, vllm):
    runtime = start(*vllm(), "sampler.timeout=2")
    runtime.config.sampler.refresh(runtime)
    _, server = servers_under(psutil.Process())
    server.suspend()
    assert runtime.sample([Request(TASK, [5], Sampling(9))])[0].stop is Stop.END
    until(lambda: has_ended(server))


def test_a_run_keeps_its_key_to_itself_and_leaves_no_process(train, vllm, monkeypatch):
    """Its first port is taken by the time that the server wants it, as by another run of a sweep."""
    seen = {}

    @dataclass
    class Watcher(rlplug.Tracker):
        @rlplug.hookimpl
        def rlplug_step_end(self):
            seen["processes"] = _, server, *_ = servers_under(psutil.Process())
            seen["commands"] = str([each.cmdline() for each in seen["processes"]])
            seen["environment"] = server.environ()
            (address,) = [each.laddr for each in server.net_connections() if each.status == psutil.CONN_LISTEN]
            assert address.ip == "127.0.0.1"
            for path in "/health", "/collective_rpc", "/pause", "/rlplug/replies/1":
                with pytest.raises(rlplug.toolkit.HttpError, match="401"):
                    rlplug.toolkit.request_json(f"http://127.0.0.1:{address.port}{path}", {}, timeout=60, key="other")

    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        ports = iter([taken.getsockname()[1], process.free_port()])
        monkeypatch.setattr(process, "free_port", lambda: next(ports))
        monkeypatch.setenv("VLLM_API_KEY", "the-teachers-key")
        folder = train(*vllm(engine=1), tracker=Watcher()).run_dir
    until(lambda: all(map(has_ended, seen["processes"])))
    environment = seen["environment"]
    assert environment["VLLM_NO_USAGE_STATS"] == environment["DO_NOT_TRACK"] == "1"
    assert "VLLM_API_KEY" not in environment
    key = environment["RLPLUG_SERVER_KEY"]
    assert key not in seen["commands"]
    assert not any(key.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert not list(folder.glob(".weights*"))


def test_a_guard_ends_its_server_and_that_ones_children_after_sigkill(tmp_path):
    server = ["sh", "-c", "(trap '' TERM; sleep 1000) & sleep 1000", "server"]
    program = (
        "import os, subprocess, sys, time\n"
        f"guard = [sys.executable, '-I', '-S', {process.rlplug_guard.__file__!r}, str(os.getpid())]\n"
        f"subprocess.Popen(guard + {server}, start_new_session=True)\n"
        "time.sleep(1000)"
    )
    with subprocess.Popen([sys.executable, "-S", "-c", program]) as run:
        try:
            until(
                lambda: [each.name() for each in psutil.Process(run.pid).children(recursive=True)].count("sleep") == 2
            )
            started = servers_under(psutil.Process(run.pid))
        finally:
            run.kill()
    until(lambda: all(map(has_ended, started)))


@pytest.mark.slow
def test_two_runs_side_by_side_leave_no_server_after_sigkill(toy, vllm, tmp_path):
    options = *vllm(engine=1), "sampler.servers=2", "trainer.steps=100000", f"sampler.weights_dir={tmp_path}"
    runs = [run_in_a_process(toy, options, tmp_path / name) for name in "ab"]
    try:
        until(lambda: all(list((tmp_path / name).glob("rollouts/*2*")) for name in "ab"))
        started = [each for run in runs for each in servers_under(psutil.Process(run.pid))]
    finally:
        for run in runs:
            run.kill()
    assert [run.wait() for run in runs] == [-signal.SIGKILL] * 2
    assert len(started) == 2 * 2 * 4
    until(lambda: all(map(has_ended, started)))


@pytest.mark.slow
def test_2048_requests_are_in_flight_under_256_descriptors(toy, vllm, tmp_path):
    """The stand-in has the same limit, and samples nothing until it holds all the requests."""
    before = (
        "import atexit, resource, threading\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "threads = []\n"
        "threading.settrace(lambda *_: threads.append(threading.active_count()) or __import__('sys').settrace(None))\n"
        f"atexit.register(lambda: open({str(tmp_path / 'threads')!r}, 'w').write(str(max(threads))))"
    )
    sizes = "trainer.steps=1", "generator.group_size=128", "trainer.prompts_per_step=16", "sampler.max_requests=2048"
    run = run_in_a_process(toy, (*vllm(hold=2048), *sizes, "sampler.retries=0"), tmp_path / "run", before)
    assert run.wait(300) == 0
    assert "In flight: 2048" in (tmp_path / "run/vllm/server-0.log").read_text()
    assert int((tmp_path / "threads").read_text()) < 10


@pytest.mark.slow
def test_time_in_the_queue_does_not_count(start, vllm):
    """One slot takes twice the timeout for these requests."""
    runtime = start(*vllm(slots=1, token_seconds=0.1, mean_length=1), "sampler.timeout=3", "sampler.retries=0")
    assert len(runtime.sample([Request(TASK, [5], Sampling(2))] * 60)) == 60


@pytest.mark.slow
def test_under_torchrun_the_first_rank_starts_them(toy, vllm, tmp_path):
    from test_distributed import torchrun

    options = "backend.shard=true", "reward=length", "reward.length.target=1", f"run_dir={tmp_path / 'run'}"
    subprocess.run(torchrun("-m", "rlplug", "train", *toy, *vllm(), *options), check=True, timeout=600)
    log = (tmp_path / "run/vllm/server-0.log").read_text()
    assert log.count("has the arguments") == 1 and "default-1" in log and "exit status" in log


def test_many_callers_share_a_few_sockets(start, vllm):
    runtime = start(*vllm(hold=300), "sampler.max_requests=300")
    sampler = runtime.config.sampler
    sampler.refresh(runtime)
    me = psutil.Process()
    descriptors = most = me.num_fds()
    with ThreadPoolExecutor(30) as threads:
        calls = [threads.submit(sampler.sample, [Request(TASK, [5], Sampling(2))] * 10, runtime) for _ in range(30)]
        while not all(call.done() for call in calls):
            most = max(most, me.num_fds())
            time.sleep(0.02)
    assert sum(len(call.result()) for call in calls) == 300
    assert most <= descriptors + 5


def test_closing_releases_the_callers(start, vllm):
    runtime = start(*vllm(hold=99))
    sampler = runtime.config.sampler
    sampler.refresh(runtime)
    started = servers_under(psutil.Process())
    closing = threading.Timer(0.1, sampler.close)
    closing.start()
    with pytest.raises(RlplugError, match="The run has ended"):
        sampler.sample([Request(TASK, [5], Sampling(2))], runtime)
    closing.join()
    until(lambda: all(map(has_ended, started)))


def test_a_server_that_cannot_start_gives_its_own_error(train, vllm):
    with pytest.raises(RlplugError, match=r"could not start: error: argument --slots: invalid int .*\nIts log is"):
        train(*vllm(slots="many"))
    with pytest.raises(RlplugError, match=r"could not start: .*No module named 'vllm'"):
        train(*vllm(), f"sampler.python={sys.executable}")
    with pytest.raises(RlplugError, match="is neither a Python nor"):
        train(*vllm(), "sampler.python=nowhere")
    with pytest.raises(RlplugError, match="This environment has no vLLM"):
        train("sampler=vllm", "sampler.start=true")


def test_the_cause_is_the_engines_and_not_its_echo():
    output = (
        "(EngineCore pid=7) WARNING ImportError: an optional kernel is missing\n"
        "(EngineCore pid=7) ERROR 12-31 [core.py:9]     raise ValueError(\n"
        "\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 12-31 [core.py:9] ValueError: No memory for the cache blocks.\n"
        "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.\n"
        "The server's exit status is 1.\n"
    )
    assert cause_of_failure(output) == "ValueError: No memory for the cache blocks."
    assert cause_of_failure("a\nLoading\nThe server's exit status is -9.") == "Loading The server's exit status is -9."
    invalid = "(APIServer pid=6) core.ValidationError: 1 validation error for A\n(APIServer pid=6)   Value error, no"
    assert cause_of_failure(invalid) == "ValidationError: 1 validation error for A: Value error, no"
    assert len(cause_of_failure("OSError: " + "x" * 9999)) < 600


def test_a_server_that_holds_too_few_tokens_is_refused_before_training(train, vllm):
    with pytest.raises(RlplugError, match="holds 40 tokens of a sequence, and the run needs 41"):
        train(
            *vllm(**{"max-model-len": 40}),
            "eval.max_new_tokens=11",
            "task.max_prompt_tokens=30",
            "trainer.eval_every=9",
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sampler.url=http://localhost:1", "Remove sampler.url"),
        ("sampler.flags=[--host,0.0.0.0]", "sets vLLM's --host itself"),
        ("generator.temperature=0.7 generator.top_p=0.9", "Set generator.temperature=1"),
    ],
)
def test_impossible_settings_are_refused(overrides, message):
    with pytest.raises(RlplugError, match=message):
        configure("sampler=vllm", "sampler.start=true", *overrides.split())


@pytest.fixture
def on_gpus(toy, monkeypatch):
    """`on_gpus(visible, *overrides)` is a config whose back end says that it has a GPU."""

    def make(visible, *overrides):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        config = configure(*toy, "sampler=vllm", "sampler.start=true", f"sampler.python={sys.executable}", *overrides)
        monkeypatch.setattr(config.backend, "hardware", lambda: {"device": "H100", "precision": "bf16"})
        return config

    return make


@pytest.mark.parametrize(
    ("visible", "ranks", "overrides", "gpus", "shared"),
    [
        ("7", 1, "", [["7"]], True),
        ("4,5,6", 1, "", [["5"], ["6"]], False),
        ("a,b,c,d,e,f,g", 2, "sampler.gpus_per_server=2", [["c", "d"], ["e", "f"]], False),
        ("0,1", 2, "", [["0"], ["1"]], True),
        ("0,1,2", 1, "backend.device=cuda:1 sampler.servers=1", [["0"]], False),
    ],
)
def test_servers_get_the_gpus_that_the_trainer_leaves(on_gpus, monkeypatch, visible, ranks, overrides, gpus, shared):
    config = on_gpus(visible, "backend.device=auto", *overrides.split())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    sampler = config.sampler
    assert launch.place(config, sampler.servers, sampler.gpus_per_server) == launch.Placement(gpus, shared)
    assert sampler.device_share(config, 80e9) == (0.2 if shared else 0)
    with pytest.raises(RlplugError, match="vLLM needs 9 GPUs"):
        launch.place(config, 9, 1)


def test_the_memory_plan_leaves_a_server_its_share(on_gpus, caplog):
    config = on_gpus("0", "sampler.gpu_memory=0.75")
    shared = config.model.plan_memory(config, True, {})["budget"]
    config = on_gpus("0,1", "sampler.gpu_memory=0.75")
    assert shared < 0.4 * config.model.plan_memory(config, True, {})["budget"]


def test_the_flags_follow_the_run_and_torchruns_variables_stay_behind(on_gpus, tmp_path):
    config = on_gpus("0", "model.lora.rank=24", "loss=score_centering", "loss.top_k=32")
    assert launch.logprobs_mode(on_gpus("0", "generator.top_p=0.9")) == "raw_logprobs"
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 24}))
    (tmp_path / "config.json").write_text("{}")
    flags = " ".join(launch.flags(config, tmp_path, [launch.ExportedWeights(tmp_path, 0, True)] * 2))
    for expected in "--dtype bfloat16", "-mode processed", "-logprobs 33", "-lora-rank 32", "--max-loras 2":
        assert expected in flags
    ranked = dict.fromkeys(["RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"], "1")
    environment = launch.environment(os.environ | ranked | {"HF_HOME": "kept"}, sys.executable, ["2", "3"])
    assert not ranked.keys() & environment.keys()
    assert (environment["HF_HOME"], environment["CUDA_VISIBLE_DEVICES"]) == ("kept", "2,3")
