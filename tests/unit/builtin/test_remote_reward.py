"""The remote reward, against real servers on the loopback address."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import rollouts

from rlplug import RlplugError, configure


def by_length(body):
    return {"rewards": [len(query) for query in body["query"]]}


@pytest.fixture
def serve():
    """`serve(answer)` starts a server. `answer(body)` gives a reply, raw bytes or an HTTP status."""
    servers = []

    def begin(answer=by_length):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                server.key, reply = self.headers["Authorization"], answer(body)
                with suppress(ConnectionError):  # The client has given up.
                    self.send_response(reply if isinstance(reply, int) else 200)
                    self.end_headers()
                    self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}/get_reward"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield begin
    for server in servers:
        server.shutdown()
        server.server_close()


def remote(*servers):
    urls = ",".join(f"'{server.url}'" for server in servers)
    return (
        "reward=remote",
        f"reward.remote.url=[{urls}]",
        "reward.remote.wait=0",
        "trainer.steps=1",
        "task.shuffle=false",
    )


def test_the_protocol(train, serve):
    server = serve(lambda body: by_length(body) | {"scores": [0.5] * 16, "extra_logs": {"judge": [1, 3] * 8}})
    result = train(*remote(server))
    (body,), turns = server.bodies, rollouts(result)
    assert body["prompts"] == [f"<s>{turn['task']['prompt']}" for turn in turns]
    assert body["labels"] == [turn["task"]["answer"] for turn in turns] == [meta["answer"] for meta in body["metas"]]
    assert all(query.startswith(prompt) for query, prompt in zip(body["query"], body["prompts"], strict=True))
    assert all(q.endswith(("</s>", "<eot>")) == (t["stop"] == "end") for q, t in zip(body["query"], turns, strict=True))
    assert [(turn["reward"], turn["info"]) for turn in turns] == [
        (len(q), {"remote/score": 0.5}) for q in body["query"]
    ]
    assert result.series("reward/remote/judge") == [2]


def test_several_servers_get_contiguous_parts(train, serve):
    servers = [serve() for _ in range(3)]
    turns = rollouts(train(*remote(*servers)))
    assert [len(server.bodies[0]["query"]) for server in servers] == [6, 6, 4]
    assert [turn["reward"] for turn in turns] == [len(q) for server in servers for q in server.bodies[0]["query"]]


def test_a_busy_slow_or_garbled_server_is_tried_again_with_the_same_request(train, serve):
    faults = iter([lambda: 500, lambda: time.sleep(1), lambda: b"<html>", lambda: None])
    server = serve(lambda body: next(faults)() or by_length(body))
    result = train(*remote(server), "reward.remote.timeout=0.3")
    assert result.series("reward/remote/retries") == [3] and server.bodies == [server.bodies[0]] * 4


def test_a_server_that_refuses_metas_gets_them_once(train, serve):
    server = serve(lambda body: 422 if "metas" in body else by_length(body))
    train(*remote(server), "trainer.steps=2")
    assert ["metas" in body for body in server.bodies] == [True, False, False]


@pytest.mark.parametrize(
    ("answer", "requests", "message"),
    [
        (500, 5, r"'remote' got no answer from 127.0.0.1:\d+ for tasks row-1.* in 5 attempts .*500"),
        pytest.param(b" " * 17_000_000, 1, "answered with over 16,000,000 bytes", id="huge"),
        ({"rewards": [1.0]}, 1, r"'remote' returned 1 scores for 16 completions \(tasks row-1"),
        ({"error": "no model"}, 1, "'remote' returned {'error': 'no model'}"),
        ({"rewards": [float("inf")] * 16}, 1, "'remote' gave inf on task row-1"),
    ],
)
def test_a_failing_server_ends_the_run_with_the_cause(train, serve, answer, requests, message):
    server = serve(lambda body: answer)
    with pytest.raises(RlplugError, match=message):
        train(*remote(server))
    assert len(server.bodies) == requests


def test_a_key_goes_from_the_environment_to_the_server_alone(train, serve, monkeypatch):
    monkeypatch.setenv("JUDGE", "the-key")
    folder = train(*remote(server := serve()), "reward.remote.key_variable=JUDGE").run_dir
    assert server.key == "Bearer the-key" and b"the-key" not in (folder / "config.yaml").read_bytes()


def test_an_address_needs_its_scheme():
    with pytest.raises(RlplugError, match="start with http"):
        configure("reward=remote", "reward.remote.url=127.0.0.1:5000")
