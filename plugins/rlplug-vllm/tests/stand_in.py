"""A stand-in for vLLM's server, with its routes and none of its arithmetic, for tests and simulations.

`overrides(folder, token_seconds=0.01, ...)` gives the options with which a run starts it. `OPTIONS` has the keywords.
Like vLLM, it decodes all its running requests in lockstep and queues the rest. Its tokens are uniformly random. A
token's log-prob is that of the uniform distribution less a thousandth of the weights' version, so a test can tell which
version sampled it.
"""

import argparse
import asyncio
import json
import math
import os
import pydoc
import random
import shlex
import socket
import subprocess
import sys
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs

OPTIONS = {
    "token_seconds": (0.0, "the time of a decode step, however many requests run"),
    "slots": (256, "the most requests that run at a time"),
    "mean_length": (4.0, "of completions, before max_tokens cuts them"),
    "sigma": (0.0, "lengths are log-normal with this deviation of their logarithm, and follow the request's seed"),
    "prefill_seconds": (0.0, "for each token of a new request's prompt; decoding waits meanwhile"),
    "reload_seconds": (0.0, "to load weights or an adapter"),
    "hold": (0, "requests for other than 1 or 8 tokens, as the probes are, wait until so many of them are in flight"),
    "stall_after": (0, "a request gets at most so many tokens, and then waits to be aborted; 0 sets no limit"),
    "engine": (0, "1 starts a child process that ignores SIGTERM, and never ends by itself"),
}


def overrides(folder, **options):
    """Writes a program into `folder` that a run takes for vLLM's Python."""
    program = Path(folder, "stand-in")
    program.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.join([sys.executable, __file__])} "$@"\n')
    program.chmod(0o755)
    flags = ",".join(f"'--{name}={value}'" for name, value in options.items())
    started = "sampler=vllm", "sampler.start=true", f"sampler.python={program}", f"sampler.flags=[{flags}]"
    return *started, "sampler.max_gap=100"  # Its log-probs are not the model's.


def version_of(logprobs, vocabulary_size):
    return [round(1000 * (-logprob - math.log(vocabulary_size))) for logprob in logprobs]


@dataclass(eq=False)
class Job:
    body: dict
    length: int
    rng: random.Random
    done: asyncio.Future
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)


class StandIn:
    def __init__(self, options):
        self.options = options
        config = json.loads(Path(options.model, "config.json").read_text())
        self.vocabulary_size = config.get("text_config", config)["vocab_size"]
        self.versions = {options.model: 0}
        self.label = "default"
        self.paused = False
        self.waiting = deque()
        self.running = []
        self.has_work = asyncio.Event()
        self.remaining = defaultdict(deque)  # An aborted completion keeps its length when it is continued.

    async def __call__(self, scope, receive, send):
        content = b""
        while True:
            message = await receive()
            content += message.get("body", b"")
            if not message.get("more_body"):
                break
        body = json.loads(content or "{}")
        status, reply = await self.answer(scope["path"], parse_qs(scope["query_string"].decode()), body, receive)
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    async def answer(self, path, query, body, receive):
        match path:
            case "/v1/completions":
                if body["model"] not in self.versions:
                    return 404, {"error": "no such model"}
                return 200, {"choices": [await self.complete(body, receive)]}
            case "/v1/models":
                model = self.options.model
                limit = self.options.max_model_len
                return 200, {"data": [{"id": model, "root": model, "max_model_len": int(limit.replace("auto", "0"))}]}
            case "/pause":
                assert query["mode"] == ["abort"]
                self.paused = True  # As in vLLM 0.32, a request that comes later waits in the queue.
                for job in [*self.running, *self.waiting]:
                    self.remaining[(*job.body["prompt"], *job.ids)].append(job.length - len(job.ids))
                    self.finish(job, "abort")
            case "/resume":
                self.paused = False
                self.has_work.set()
            case "/collective_rpc":
                await self.load(self.options.model, body["kwargs"]["weights_path"])
            case "/v1/load_lora_adapter":
                await self.load(body["lora_name"], body["lora_path"])
            case "/v1/unload_lora_adapter":
                self.versions.pop(body["lora_name"], None)
            case "/reset_prefix_cache":
                return 200, {"success": not self.running}
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/weight_info":
                return 200, {"weight_version": self.label}
            case "/health":
                pass
            case _:
                return 404, {"detail": "Not Found"}
        return 200, {}

    async def load(self, name, folder):
        await asyncio.sleep(self.options.reload_seconds)
        assert list(Path(folder).glob("*.safetensors")), f"{folder} has no weights"
        version = folder.rpartition("-")[2]
        self.versions[name] = int(version) if version.isdigit() else 0
        print(f"Loaded {folder}", flush=True)

    async def complete(self, body, receive):
        rng = random.Random(body["seed"])
        sigma = self.options.sigma
        length = max(1, round(rng.lognormvariate(math.log(self.options.mean_length) - sigma**2 / 2, sigma)))
        context = tuple(body["prompt"])
        if context in self.remaining:
            length = self.remaining[context].popleft()
            if not self.remaining[context]:
                del self.remaining[context]
        job = Job(body, length, rng, asyncio.get_running_loop().create_future())
        self.waiting.append(job)
        self.has_work.set()
        gone = asyncio.ensure_future(receive())
        await asyncio.wait([job.done, gone], return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        if not job.done.done():
            self.finish(job, "abort")
        return {"finish_reason": job.done.result(), "token_ids": job.ids, "logprobs": {"token_logprobs": job.logprobs}}

    def finish(self, job, reason):
        (self.running if job in self.running else self.waiting).remove(job)
        job.done.set_result(reason)

    def is_held(self):
        if len(self.waiting) >= self.options.hold > 0:
            print(f"In flight: {len(self.waiting)}", flush=True)
            self.options.hold = 0
        return self.options.hold and all(job.body["max_tokens"] not in (1, 8) for job in [*self.waiting, *self.running])

    async def decode(self):
        loop = asyncio.get_running_loop()
        due = loop.time()
        while True:
            while self.paused or not (self.running or self.waiting) or self.is_held():
                self.has_work.clear()
                await self.has_work.wait()
                due = loop.time()
            while self.waiting and len(self.running) < self.options.slots:
                self.running.append(self.waiting.popleft())
                due += self.options.prefill_seconds * len(self.running[-1].body["prompt"])
            due += self.options.token_seconds  # A late step is made up for, so the rate holds on a busy machine.
            await asyncio.sleep(max(0, due - loop.time()))
            for job in list(self.running):
                if not 0 < self.options.stall_after <= len(job.ids):
                    self.sample_token(job)

    def sample_token(self, job):
        body = job.body
        ends = len(job.ids) + 1 == job.length and body["stop_token_ids"]
        token = job.rng.randrange(self.vocabulary_size)
        while token in body["stop_token_ids"]:
            token = job.rng.randrange(self.vocabulary_size)
        job.ids.append(body["stop_token_ids"][0] if ends else token)
        is_certain = body["top_k"] == 1 and self.options.logprobs_mode == "processed_logprobs"
        job.logprobs.append(0 if is_certain else -math.log(self.vocabulary_size) - self.versions[body["model"]] / 1000)
        if ends or len(job.ids) == body["max_tokens"]:
            self.finish(job, "stop" if ends else "length")


async def serve(options):
    import uvicorn

    listener = socket.create_server((options.host, options.port), backlog=4096)
    app = stand_in = StandIn(options)
    for name in options.middleware:
        app = pydoc.locate(name)(app)
    config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=0.1)
    decoding = asyncio.create_task(stand_in.decode())
    serving = asyncio.create_task(uvicorn.Server(config).serve([listener]))
    for task in (await asyncio.wait([decoding, serving], return_when=asyncio.FIRST_COMPLETED))[0]:
        task.result()


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, (default, meaning) in OPTIONS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=meaning)
    parser.add_argument("--model", required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--middleware", action="append", default=[])
    parser.add_argument("--max-model-len", default="auto")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    options, _ = parser.parse_known_args()
    print(f"Process {os.getpid()} has the arguments {shlex.join(sys.argv[1:])}", flush=True)
    if options.engine:
        subprocess.Popen(["sh", "-c", "trap '' TERM; while sleep 1000; do :; done"])
    asyncio.run(serve(options))


if __name__ == "__main__":
    main()
