"""Times rlplug and its peers back to back. Run nothing else meanwhile."""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from job import Job, Step
from to_reward import time_to_reward
from workloads import WORKLOADS

from rlplug.backends.hf.hub import DEFAULT_MODEL
from rlplug.doctor import variants
from rlplug.doctor.lab import SHAPE
from rlplug.testing.tiny import save_model

HEADER = f"{'':26}   step s sample s update s   tokens  peak GB"


def both(job: Job, options: argparse.Namespace) -> None:
    against_trl(job, options)
    time_to_reward(job, options)


def against_trl(job: Job, options: argparse.Namespace) -> None:
    print(HEADER)
    for name in options.workloads:
        job = replace(job, workload=WORKLOADS[name])
        peer = replace(job, trainer="trl", precision=options.trl_precision or job.precision)
        rows = options.trl_rows or ([2, 4, 8] if job.device == "cpu" else [4, 8, 8 * job.workload.prompts])
        # They take turns, and as often each, so that a machine whose speed drifts favours neither.
        pairs = [
            (
                show(f"{name}: rlplug", job, options),
                show(f"{name}: TRL, {n} at a time", replace(peer, micro_batch=n), options),
            )
            for n in rows
        ]
        ours, best = (min(runs, key=lambda step: step["step"]) for runs in zip(*pairs, strict=True))
        limit = replace(job, trainer="products").measure(options.gsm8k)
        # Each distinct token passes once to be sampled, and once forward and twice backward to train.
        least = 4 * 2 * (limit["body"] * ours["nodes"] + limit["head"] * ours["tokens"]) / limit["flops"]
        print(f"  {ratios(ours, best)}. At {limit['flops'] / 1e9:.0f} GFLOP/s the products alone take {least:.1f} s:")
        print(f"  {least / ours['step']:.0%} of rlplug's step. Its hooks, conversions and records: {rest(ours):.2%}.")


def on_mlx(job: Job, options: argparse.Namespace) -> None:
    print(HEADER)
    for name in options.workloads:
        small = replace(job, workload=WORKLOADS[f"{name} on MLX"], overrides=["backend=mlx", *job.overrides])
        ours = show(f"{name}: rlplug", small, options)
        plain = show(
            f"{name}: its plain path", replace(small, overrides=[*small.overrides, "backend.fast=false"]), options
        )
        peer = show(f"{name}: mlx-lm-lora", replace(small, trainer="mlx_lm_lora"), options)
        print(f"  Against the plain path: {ratios(ours, plain)}. Against mlx-lm-lora: {ratios(ours, peer)}.")


def on_a_hybrid(job: Job, options: argparse.Namespace) -> None:
    print(HEADER)
    with TemporaryDirectory() as folder:
        model = variants.hybrid(save_model(Path(folder, "llama"), shape=SHAPE), Path(folder, "hybrid"))
        job = replace(job, model=str(model), workload=WORKLOADS["long in bytes"])
        ours = show("rlplug", job, options)
        plain = show("its plain path", replace(job, overrides=[*job.overrides, "backend.fast=false"]), options)
    print(f"  Against the plain path: {ratios(ours, plain)}.")


def scaling(job: Job, options: argparse.Namespace) -> None:
    # The base is small, so that ten times it is quick. It still fills this micro-batch, as real runs fill theirs.
    job = replace(job, workload=WORKLOADS["base"], overrides=["trainer.max_tokens=384", *job.overrides])
    print(HEADER)
    base = show("base", job, options)
    for size in ("prompts", "group_size", "new_tokens", "tasks"):
        larger = replace(job.workload, **{size: 10 * getattr(job.workload, size)})
        step = show(f"10 x {size}", replace(job, workload=larger), options)
        time, memory, loading = (step[name] / base[name] for name in ("step", "peak_gb", "outside"))
        print(f"  time x {time:.1f}, memory x {memory:.2f}, loading x {loading:.1f}")


def show(label: str, job: Job, options: argparse.Namespace) -> Step:
    step = job.measure(options.gsm8k)
    seconds = "".join(f"{step[phase]:9.1f}" for phase in ("step", "sample", "update"))
    print(f"{label:26}{seconds}{step['tokens']:9.0f}{step['peak_gb']:9.1f}", flush=True)
    return step


def ratios(ours: Step, peer: Step) -> str:
    return f"{peer['step'] / ours['step']:.1f} times as fast, in {ours['peak_gb'] / peer['peak_gb']:.2f} of the memory"


def rest(step: Step) -> float:
    return 1 - (step["sample"] + step["update"] - step["converting"]) / step["step"]


def hardware(backend: str, options: argparse.Namespace) -> tuple[str, str]:
    """The device and precision that rlplug would choose. Asked in another process, whose memory no job inherits."""
    program = (
        "import rlplug, sys; b = rlplug.component('backend', sys.argv[1], device=sys.argv[2], precision=sys.argv[3]);"
        "print(b.engine.device, b.hardware()['precision'])"
    )
    asked = [sys.executable, "-c", program, backend, options.device, options.precision]
    device, precision = subprocess.check_output(asked, text=True).split()
    return device, precision


def main() -> None:
    suites = {"both": both, "trl": against_trl, "reward": time_to_reward, "mlx": on_mlx, "scaling": scaling}
    suites["hybrid"] = on_a_hybrid
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=suites, default="both", help="both is trl and then reward")
    parser.add_argument("--gsm8k", type=Path, help="its training file; by default the hub's")
    parser.add_argument("--workloads", nargs="+", choices=["short", "long"], default=["short", "long"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, choices=range(2, 17), default=3, metavar="N", help="the first warms up")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--trl-precision", choices=["fp32", "bf16"], help="by default the same, which is its best")
    parser.add_argument("--trl-rows", nargs="+", type=int, help="micro-batches; the fastest counts")
    parser.add_argument("--learning-rates", nargs="+", type=float, default=[3e-5, 1e-4, 1e-5], help="for reward")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="for reward")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for rlplug")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    device, precision = hardware("mlx" if options.suite == "mlx" else "torch", options)
    if device.startswith("cuda"):  # TRL refuses to run with several in sight.
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.partition(":")[2]
        os.environ["CUDA_VISIBLE_DEVICES"], device = visible.split(",")[int(index)] if visible else index, "cuda"
    print(f"On {device}, in {precision}.", flush=True)
    job = Job("rlplug", WORKLOADS["short"], options.model, options.steps, device, precision, overrides=options.set)
    suites[options.suite](job, options)


if __name__ == "__main__":
    main()
