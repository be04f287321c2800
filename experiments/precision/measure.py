"""Learning and exports in 16 bits against float32, on the default run: `measure.py FOLDER`.

It needs a device with bfloat16 arithmetic. Each result is kept in FOLDER, so an interrupted measurement
continues, and two processes can share the work.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import rlplug
from rlplug.api.assembly import assemble

SEEDS = (0, 1, 2)
LEARNING = [("fp32", "unbiased", 1e-5), ("bf16", "unbiased", 1e-5), ("fp32", "unbiased", 3e-5)]
LEARNING += [("bf16", "nearest", lr) for lr in (1e-5, 3e-5, 1e-4)]
EXPORTS = {
    "all weights, fp32": ["backend.precision=fp32"],
    "all weights, bf16": ["backend.precision=bf16"],
    "LoRA, bf16": ["backend.precision=bf16", "model.lora.rank=8", "model.lora.layers=0", "trainer.lr=1e-4"],
}


def learn(precision: str, rounding: str, lr: float, seed: int, scratch: Path) -> dict[str, Any]:
    """In float32 the whole run, with its held-out reward, which decides the default learning rate."""
    whole = precision == "fp32"
    result = rlplug.train(
        seed=seed,
        backend={"precision": precision, "rounding": rounding},
        trainer={"lr": lr, "steps": 20 if whole else 8, "eval_every": 0, "checkpoint_every": 20 * whole},
        run_dir=scratch,
    )
    held_out = rlplug.evaluate(scratch)["eval/reward"] if whole else None
    return {"rewards": result.series("reward/mean"), "gaps": result.series("logprob_gap"), "held_out": held_out}


def export(overrides: list[str], scratch: Path) -> dict[str, float]:
    """After six steps, when the weights have moved little. Each export is evaluated in bfloat16."""
    run = rlplug.train(*overrides, "trainer.steps=6", "trainer.eval_every=0", run_dir=scratch / "run").run_dir
    scores = {"checkpoint": rlplug.evaluate(run)["eval/reward"]}
    for rounding in ("unbiased", "nearest"):
        out = rlplug.export(run, scratch / rounding, f"backend.rounding={rounding}", dtype="bfloat16")
        scores[rounding] = held_out_reward(out, step=6, scratch=scratch)
    return scores


def held_out_reward(model: Path, step: int, scratch: Path) -> float:
    """With the random numbers of a checkpoint's evaluation at `step`, so that only the weights differ."""
    with assemble(rlplug.configure("backend.precision=bf16", model={"name": str(model)}), scratch) as parts:
        parts.state.step = step
        parts.state.begin(evaluating="held_out")
        return fmean(group.returns()[0] for group in parts.runtime.rollout(parts.data.evaluation["held_out"]))


def kept(folder: Path, name: str, measure: Callable[[Path], Any]) -> Any:
    """None while another process is at it. Remove the folder of one that was killed."""
    file, scratch = folder / f"{name}.json", folder / name
    if not file.exists() and not scratch.exists():
        scratch.mkdir(parents=True)
        try:
            file.write_text(json.dumps(measure(scratch)), encoding="utf-8")
        finally:
            shutil.rmtree(scratch)
    return json.loads(file.read_bytes()) if file.exists() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    for setting in LEARNING:
        name = " ".join(map(str, setting))
        if all(runs := [kept(options.folder, f"{name} {seed}", partial(learn, *setting, seed)) for seed in SEEDS]):
            means = [round(fmean(run["rewards"][2:8]), 3) for run in runs]
            print(f"{name}: steps 3-8 {fmean(means):.3f} {means}, held out {[run['held_out'] for run in runs]}")
    for name, overrides in EXPORTS.items():
        print(f"{name}: {kept(options.folder, name, partial(export, overrides))}")


if __name__ == "__main__":
    main()
