"""Faults, injected by a stand-in for vLLM that gives one token, with its true log-prob.

test_vllm_server.py has the real one.
"""

import json
import re
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlplug import RlplugError, configure

ANSWERS = {
    "/v1/models": {"data": [{"id": "base", "root": "base"}]},
    "/reset_prefix_cache": {"success": True},
}


@pytest.fixture(scope="module")
def complete(model):
    stock = AutoModelForCausalLM.from_pretrained(model())

    @torch.no_grad()
    def answer(body, error=0.0):
        logprob = stock(torch.tensor([body["prompt"]])).logits[0, -1].log_softmax(-1)[tiny.EOS].item() + error
        choice = {"finish_reason": "stop", "token_ids": [tiny.EOS], "logprobs": {"token_logprobs": [logprob]}}
        return {"choices": [choice]}

    answer({"prompt": [tiny.BOS]})  # The first pass is slow.
    return answer


@pytest.fixture
def serve(complete):
    """`serve(fault)` starts one. `fault(path, body)` may give a status or a reply in place of the usual."""
    servers = []

    def begin(fault=lambda path, body: None):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                server.asked.append((self.path, body, self.headers["Authorization"]))
                server.label = body.get("new_version", server.label)
                answers = ANSWERS | {"/weight_info": {"weight_version": server.label}}
                reply = fault(self.path, body) or (complete(body) if "prompt" in body else answers.get(self.path, {}))
                with suppress(ConnectionError):  # The client has given up.
                    self.send_response(reply if isinstance(reply, int) else 200)
                    self.send_header("Content-Type", "application/json")
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.label = "default"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield begin
    for server in servers:
        server.shutdown()
        server.server_close()


def vllm(*urls):
    quick = "sampler.wait=0", "sampler.max_gap=1e-4", "sampler.max_requests=1", "trainer.steps=1"
    return "sampler=vllm", f"sampler.url=[{','.join(urls)}]", *quick


def training(body):
    return body.get("max_tokens") == 6


def test_a_failed_request_is_sent_again_and_only_a_restarted_server_gets_the_weights_again(train, serve):
    def restart():
        server.label = "default"
        return 502

    faults = [lambda: 503, lambda: time.sleep(1), restart]

    def fault(path, body):
        if faults and training(body) and body["seed"] == wanted.setdefault("seed", body["seed"]):
            return faults.pop(0)()

    wanted, server = {}, serve(fault)
    result = train(*vllm(server.url), "sampler.timeout=0.5")
    assert result.series("sampler/retries") == [3] and result.series("tokens/generated") == [16]
    sent = [path.partition("?")[0] for path, body, _ in server.asked if re.search("pause|rpc|reset|resume", path)]
    assert sent == ["/pause", "/collective_rpc", "/reset_prefix_cache", "/resume"] * 2


def test_a_pause_that_a_dead_engine_never_answers_is_not_waited_for(train, serve, monkeypatch):
    def fault(path, body):
        if "pause" in path:
            has_died.set()
            released.wait(60)
        return 503 if has_died.is_set() else None

    monkeypatch.setattr("rlplug_vllm.server.WATCH_SECONDS", 0.01)
    has_died, released = threading.Event(), threading.Event()
    with pytest.raises(RlplugError, match="/health answered 503"):
        train(*vllm(serve(fault).url), "sampler.retries=0")
    released.set()


def test_a_server_that_cannot_pause_serves_adapters_and_gets_one_again_that_it_has_lost(train, serve):
    def fault(path, body):
        is_lost = training(body) and body["model"] == first.setdefault("name", body["model"])
        return 404 if is_lost or not path.startswith(("/v1", "/health")) else None

    first, server = {}, serve(fault)
    assert train(*vllm(server.url), "model.lora.rank=2").series("tokens/generated") == [16]
    assert [path for path, *_ in server.asked].count("/v1/load_lora_adapter") == 2


def test_a_server_with_another_model_is_refused_before_it_samples(train, serve, complete):
    server = serve(lambda path, body: complete(body, error=-0.7) if "prompt" in body else None)
    with pytest.raises(RlplugError, match=r"differ from the trainer's by 0\.7 on average"):
        train(*vllm(server.url), "sampler.max_gap=0.5")
    assert not any(training(body) for _, body, _ in server.asked)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_a_server_gets_the_weights_in_the_trainers_precision(start, serve, precision, dtype):
    server = serve()
    runtime = start(*vllm(server.url), "sampler.max_gap=0.1", f"backend.precision={precision}")
    runtime.config.sampler.refresh(runtime)
    (folder,) = [body["kwargs"]["weights_path"] for path, body, _ in server.asked if "rpc" in path]
    assert {weight.dtype for weight in load_file(f"{folder}/model.safetensors").values()} == {getattr(torch, dtype)}


def test_a_prefix_cache_that_was_not_reset_is_never_sampled_from(train, serve):
    server = serve(lambda path, body: {"success": False} if "prefix" in path else None)
    with pytest.raises(RlplugError, match=r"failed 4 times .* hold its prefix cache"):
        train(*vllm(server.url))
    assert "/v1/completions" not in [path for path, *_ in server.asked]


def test_one_dead_server_among_several_ends_the_run(train, serve):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}"
    with pytest.raises(RlplugError, match=f"failed 4 times .*{dead}.*refused"):
        train(*vllm(serve().url, dead))


def test_servers_share_the_prompts_and_a_key_reaches_only_them(train, serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-key")
    servers = serve(), serve()
    folder = train(*vllm(*(server.url for server in servers))).run_dir
    prompts = [[tuple(body["prompt"]) for _, body, _ in server.asked if training(body)] for server in servers]
    assert [(len(each), len(set(each))) for each in prompts] == [(8, 2)] * 2 and not {*prompts[0]} & {*prompts[1]}
    assert {key for server in servers for *_, key in server.asked} == {"Bearer secret-key"}
    assert not any(b"secret-key" in file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_a_missing_endpoint_names_the_servers_setting(train, serve):
    server = serve(lambda path, body: 404 if "rpc" in path else None)
    with pytest.raises(RlplugError, match="Start vLLM with VLLM_SERVER_DEV_MODE=1"):
        train(*vllm(server.url))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sampler.url=localhost:8000", "addresses like"),
        ("sampler.url=http://localhost:8000/v1", "without /v1"),
        ("sampler.url='http://me:key@localhost'", "seems to hold a secret"),
        ("algorithm=c3 generator.policy=per_role", "set model.lora.rank"),
    ],
)
def test_impossible_settings_are_refused(overrides, message):
    with pytest.raises(RlplugError, match=message):
        configure("sampler=vllm", *overrides.split())


@pytest.mark.parametrize("choice", ["algorithm=grpo", "algorithm=dapo", "loss=gspo"])
def test_mismatch_correction_is_on(choice):
    assert configure("sampler=vllm", choice).loss.mismatch.mode == "token_truncate"


def test_a_server_that_drifts_from_the_trainer_later_stops_the_run(train, serve, complete):
    """As one does that skips an adapter's layers in silence."""
    server = serve(lambda path, body: complete(body, error=-0.7) if training(body) else None)
    with pytest.raises(RlplugError, match=r"differed from the trainer's by 0\.7 on average in this step"):
        train(*vllm(server.url), "sampler.max_gap=0.5", "advantage=reinforce", "model.lora.rank=2")


def test_under_an_adapter_a_hub_models_base_is_reloaded_from_the_trainers_own_commit(start, serve, model):
    server = serve(lambda path, body: {"data": [{"id": "base", "root": "org/name"}]} if "models" in path else None)
    runtime = start(*vllm(server.url), "model.lora.rank=2")
    runtime.config.model.name = "org/name"  # Its files have been found, as in the hub's cache.
    runtime.config.sampler.refresh(runtime)
    (folder,) = [body["kwargs"]["weights_path"] for path, body, _ in server.asked if "rpc" in path]
    assert Path(folder, "model.safetensors").read_bytes() == (model() / "model.safetensors").read_bytes()


def test_the_top_k_is_ranked_and_a_server_that_gives_too_few_is_refused(start, serve, complete):
    def with_top_k(path, body):
        if not body.get("logprobs"):
            return None
        assert body["logprobs"] == 2 and body["return_tokens_as_token_ids"]
        reply = complete(body)
        reply["choices"][0]["logprobs"]["top_logprobs"] = [top]
        return reply

    runtime = start(*vllm(serve(with_top_k).url), "loss=score_centering", "loss.top_k=2")
    top = {f"token_id:{tiny.EOS}": -4.0, "token_id:7": -2.0, "token_id:11": -1.0}  # The sampled token is not in it.
    turn = runtime.rollout(runtime.draw(1))[0].turns[0]
    assert (turn.sampler_top_ids.tolist(), turn.sampler_top_logprobs.tolist()) == ([[11, 7]], [[-1, -2]])
    for top in ({"token_id:7": -2.0}, {"a": -2.0, "b": -1.0}, None):  # noqa: B007
        with pytest.raises(RlplugError, match="--max-logprobs 2"):
            runtime.rollout(runtime.draw(1))


@pytest.mark.parametrize("loss", [("loss=score_centering",), ("loss=high_entropy", "loss.base=score_centering")])
def test_a_loss_with_its_own_weight_for_the_sampler_may_overlap(loss):
    assert configure("sampler=vllm", "trainer.overlap=true", *loss).loss.mismatch.mode == "none"


@pytest.mark.parametrize("options", [("sampler=vllm",), ("teacher=vllm", "algorithm=distill")])
def test_logits_processors_are_refused_before_any_request(options):
    with pytest.raises(RlplugError, match="logits processors"):
        configure(*options, "generator.processors=ban", "generator.processors.ban.ids=[5]")


def test_evaluation_may_combine_a_temperature_with_top_p_which_training_may_not(train, serve):
    server = serve()
    own = "eval.temperature=0.6", "eval.top_p=0.95", "eval.top_k=20", "eval.max_new_tokens=9", "eval.limit=1"
    train(*vllm(server.url), *own, "trainer.eval_every=1")
    asked = [body for _, body, _ in server.asked if body.get("max_tokens") == 9]
    assert [(body["temperature"], body["top_p"], body["top_k"]) for body in asked] == [(0.6, 0.95, 20)] * 2
    with pytest.raises(RlplugError, match="leave the temperature out"):
        train(*vllm(server.url), "generator.temperature=0.6")
