"""A sharded rank's decode step against a lone process's: `sharded_decoding.py [OVERRIDES]`.

Rank 0 of two holds the model both ways, and decodes the same batch with each in turn. The other rank only gives its
shards, so that it takes no share of a CPU's cores or memory bandwidth.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import random_model

import rlplug

ROWS, STEPS, ROUNDS = 16, 16, 7


def seconds(sample: Callable[[list[rlplug.Request]], Any], tokens: int) -> float:
    task, sampling = rlplug.Task("", ""), rlplug.Sampling(tokens)
    requests = [rlplug.Request(task, list(range(4, 36)), sampling, seed=seed) for seed in range(ROWS)]
    start = time.perf_counter()
    sample(requests)
    return time.perf_counter() - start


def measure(config: rlplug.Config) -> None:
    sharded: Any = config.model.load(config.backend)
    lone = sharded._engine.load_transformer(config.model, critic=False, to_shard=False)
    samplers = {
        "alone": partial(lone.sample_queue, batch_size=ROWS),
        "sharded": lambda requests: sharded.group.call("sample", sharded.index, ROWS, each=[requests, []]),
    }
    steps: dict[str, list[float]] = {name: [] for name in samplers}
    for sample in samplers.values():
        seconds(sample, STEPS)  # Gathers, packs or compiles, and caches the prompt.
    for _ in range(ROUNDS):
        for name, sample in samplers.items():
            steps[name].append(1000 * seconds(sample, STEPS) / STEPS)
    ratio = median(ours / theirs for ours, theirs in zip(steps["sharded"], steps["alone"], strict=True))
    times = ", ".join(f"{median(each):.1f} ms {name}" for name, each in steps.items())
    print(f"A decode step of {ROWS} rows: {times}. The ratio is {ratio:.2f}.")


def main() -> None:
    if "RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        subprocess.run([*torchrun, __file__, f"model.name={random_model.folder().name}", *sys.argv[1:]], check=True)
        return
    config = rlplug.configure("backend=torch", "backend.shard=true", "backend.kv_cache_mb=1024", *sys.argv[1:])
    with config.backend.processes() as is_first:
        if is_first:
            measure(config)


if __name__ == "__main__":
    main()
