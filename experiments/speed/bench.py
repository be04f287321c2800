"""Times rlplug and its peers back to back. Run nothing else meanwhile."""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from job import Job, Step
from random_model import RANDOM
from safetensors.numpy import load_file, save_file
from to_reward import time_to_reward
from workloads import VISION_MODEL, WORKLOADS

from rlplug.backends.hf.hub import DEFAULT_MODEL
from rlplug.doctor import variants
from rlplug.doctor.lab import SHAPE
from rlplug.testing.tiny import save_model

HEADER = f"{'':30}   step s sample s update s  start s   tokens  peak GB"


def both(job: Job, options: argparse.Namespace) -> None:
    against_trl(job, options)
    if find_spec("trl") and not options.without_trl:
        on_given_text(job, options)
    if job.model != RANDOM:  # A random model earns no reward.
        time_to_reward(job, options)


def against_trl(job: Job, options: argparse.Namespace) -> None:
    trainer, label = ("trl", "TRL") if find_spec("trl") and not options.without_trl else ("generate", "generate")
    print(HEADER)
    for name in options.workloads:
        job = replace(job, workload=WORKLOADS[name])
        peer = replace(job, trainer=trainer, precision=options.trl_precision or job.precision)
        rows = options.trl_rows or ([2, 4, 8] if job.device == "cpu" else [4, 8, 8 * job.workload.prompts])
        peers = {f"{name}: {label}, {n} at a time": replace(peer, micro_batch=n) for n in dict.fromkeys(rows)}
        ours = in_turns(f"{name}: rlplug", job, peers, options)
        limit = replace(job, trainer="products").measure(options.gsm8k)
        # Each distinct token passes once to be sampled, and once forward and twice backward to train.
        least = 4 * 2 * (limit["body"] * ours["nodes"] + limit["head"] * ours["tokens"]) / limit["flops"]
        print(f"  At {limit['flops'] / 1e9:.0f} GFLOP/s the matmuls alone take {least:.1f} s:")
        print(f"  {least / ours['step']:.0%} of rlplug's step. Its hooks, conversions and records: {rest(ours):.2%}.")


def on_images(job: Job, options: argparse.Namespace) -> None:
    print(HEADER)
    job = replace(job, workload=WORKLOADS["images"], model=options.model or VISION_MODEL)
    rows = options.trl_rows or [2, 4, 8]
    peers = {f"images: TRL, {n} at a time": replace(job, trainer="trl", micro_batch=n) for n in rows}
    in_turns("images: rlplug", job, peers, options)


def long_completions(job: Job, options: argparse.Namespace) -> None:
    """Against vLLM's sampling, TRL's step and another checkout, as far as each is there."""
    print(HEADER)
    job = replace(job, workload=WORKLOADS["reasoning"])
    peers = {}
    if "VLLM_PYTHON" in os.environ:
        peers["vLLM"] = replace(job, trainer="vllm"), ["sample"]
    if options.checkout:
        peers[options.checkout.name] = replace(job, checkout=str(options.checkout.resolve())), ["sample", "step"]
    if find_spec("trl") and not options.without_trl:
        peers["TRL"] = replace(job, trainer="trl", micro_batch=(options.trl_rows or [4])[0]), ["step"]
    for _ in range(options.rounds):
        ours = show("reasoning: rlplug", job, options)
        for name, (peer, phases) in peers.items():
            theirs = show(f"reasoning: {name}", peer, options)
            for phase in phases:
                print(f"  For each token, rlplug's {phase} is {speedup(ours, theirs, phase):.2f} times as fast.")


def against_checkout(job: Job, options: argparse.Namespace) -> None:
    if not options.checkout:
        raise SystemExit("Name the folder of another commit with --checkout.")
    print(HEADER)
    for name in options.workloads:
        job = replace(job, workload=WORKLOADS[name])
        other = replace(job, checkout=str(options.checkout.resolve()))
        in_turns(f"{name}: rlplug", job, {f"{name}: {options.checkout.name}": other}, options)


def speedup(ours: Step, theirs: Step, phase: str) -> float:
    """For each token, since the two sample other completions."""
    return (theirs[phase] / theirs["tokens"]) / (ours[phase] / ours["tokens"])


def on_given_text(job: Job, options: argparse.Namespace) -> None:
    print(HEADER)
    for name in ("sft", "dpo") if options.suite == "both" else [options.suite]:
        ours = replace(job, trainer="given", workload=WORKLOADS[name])
        sizes = [n for n in options.trl_rows or (1, 2, 4, 8) if n <= ours.workload.prompts]
        peers = {f"{name}: TRL, {n} at a time": replace(ours, trainer="trl_given", micro_batch=n) for n in sizes}
        in_turns(f"{name}: rlplug", ours, peers, options)


def on_mlx(job: Job, options: argparse.Namespace) -> None:
    print(HEADER)
    for name in options.workloads:
        small = replace(job, workload=WORKLOADS[f"{name} on MLX"], overrides=["backend=mlx", *job.overrides])
        in_turns(f"{name}: rlplug", small, {f"{name}: mlx-lm-lora": replace(small, trainer="mlx_lm_lora")}, options)


def episodes(job: Job, options: argparse.Namespace) -> None:
    """Against another checkout of rlplug, or else against this one without its KV cache between turns."""
    print(HEADER)
    job = replace(job, trainer="agent", workload=WORKLOADS["agent"])
    if options.checkout:
        peers = {f"agent: {options.checkout.name}": replace(job, checkout=str(options.checkout.resolve()))}
    else:
        peers = {"agent: nothing kept": replace(job, overrides=[*job.overrides, "backend.kept_kv_mb=0"])}
    in_turns("agent: rlplug", job, peers, options, phase="sample")


def in_turns(label: str, job: Job, peers: dict[str, Job], options: argparse.Namespace, phase: str = "step") -> Step:
    """They alternate, so that a machine whose speed drifts favours neither. The first round finds the best peer."""
    pairs = []
    for _ in range(options.rounds):
        ours, theirs = show(label, job, options), {name: show(name, peer, options) for name, peer in peers.items()}
        best = min(theirs, key=lambda name: theirs[name][phase])
        peers = {best: peers[best]}
        pairs.append((ours, theirs[best]))
    speed = _spread([peer[phase] / ours[phase] for ours, peer in pairs], 2)
    memory = _spread([ours["peak_gb"] / peer["peak_gb"] for ours, peer in pairs], 2)
    print(f"  Its {phase} is {speed} times as fast, in {memory} of the memory.", flush=True)
    return {name: median(ours[name] for ours, _ in pairs) for name in pairs[0][0]}


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def on_a_hybrid(job: Job, options: argparse.Namespace) -> None:
    print(HEADER)
    with TemporaryDirectory() as folder:
        model = variants.hybrid(save_model(Path(folder, "llama"), shape=SHAPE), Path(folder, "hybrid"))
        weights = load_file(file := model / "model.safetensors")
        weights["lm_head.weight"][0, 0] *= -1  # Its end token is now the least likely, so completions have full length.
        save_file(weights, file, {"format": "pt"})
        for tokens in (16, 64):
            fast = replace(job, model=str(model), workload=replace(WORKLOADS["long in bytes"], new_tokens=tokens))
            plain = replace(fast, overrides=[*job.overrides, "backend.fast=false"])
            in_turns(f"{tokens} tokens: rlplug", fast, {f"{tokens} tokens: its plain path": plain}, options)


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
    seconds = "".join(f"{step[phase]:9.2f}" for phase in ("step", "sample", "update", "start"))
    print(f"{label:30}{seconds}{step['tokens']:9.0f}{step['peak_gb']:9.1f}", flush=True)
    return step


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
    suites |= {"hybrid": on_a_hybrid, "agent": episodes, "sft": on_given_text, "dpo": on_given_text}
    suites |= {"reasoning": long_completions, "checkout": against_checkout, "images": on_images}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=suites, default="both", help="both is trl, sft, dpo and reward")
    parser.add_argument("--gsm8k", type=Path, help="its training file; by default the hub's")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["short", "long"])
    parser.add_argument("--model", help=f"by default {DEFAULT_MODEL}, and on CUDA {RANDOM}, which needs no network")
    parser.add_argument("--rounds", type=int, default=3, help="how often rlplug and its peer alternate")
    parser.add_argument("--without-trl", action="store_true", help="against generate and a padded training pass")
    parser.add_argument("--checkout", type=Path, help="the folder of another commit to compare with")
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
    model = options.model or (RANDOM if device == "cuda" else DEFAULT_MODEL)
    job = Job("rlplug", WORKLOADS["short"], model, options.steps, device, precision, overrides=options.set)
    suites[options.suite](job, options)


if __name__ == "__main__":
    main()
