"""The peak memory of each of four sharded ranks, against one process's: `sharded_memory.py [OVERRIDES]`.

The prompts are so short that nearly all of it is weights, gradients and moments. A run takes two steps and saves a
checkpoint, and each process's memory with a tiny model is subtracted.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from job import peak_gb
from workloads import noise

import rlplug
from rlplug.testing.tiny import Shape, save_model

RANKS = 4
SHAPES = {"tiny": Shape(width=64, layers=1, heads=2), "large": Shape(width=1024, layers=24, heads=16, kv_heads=4)}


def save(folder: Path, name: str) -> None:
    """In bfloat16, as models are published."""
    from safetensors.torch import load_file, save_file

    file = save_model(folder / name, shape=SHAPES[name]) / "model.safetensors"
    save_file({key: x.bfloat16() for key, x in load_file(file).items()}, file, {"format": "pt"})


def train(model: Path, out: Path, overrides: list[str]) -> None:
    rlplug.train(
        *["backend=torch", "backend.precision=bf16", "generator.group_size=4", "generator.max_new_tokens=3"],
        *["task.eval_fraction=0", f"backend.shard={'RANK' in os.environ}", *overrides],
        model={"name": str(model)},
        task=[{"prompt": "a"}, {"prompt": "b"}],
        reward=noise,
        trainer={"steps": 2, "prompts_per_step": 1, "eval_every": 0},
        run_dir=out / "run",
    )
    device = rlplug.configure("backend=torch", *overrides).backend.engine.device
    (out / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(peak_gb(str(device))), encoding="utf-8")


def peaks(model: Path, launcher: list[str]) -> list[float]:
    with TemporaryDirectory() as out:
        subprocess.run([sys.executable, *launcher, __file__, "--train", model, out, *sys.argv[1:]], check=True)
        return [json.loads(file.read_bytes()) for file in sorted(Path(out).glob("*.json"))]


def main() -> None:
    # glibc then returns each freed tensor to the system, so that the peak is of what is in use, as on CUDA.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    with TemporaryDirectory() as folder:
        for name in SHAPES:  # In another process, since a child inherits its parent's peak.
            subprocess.run([sys.executable, __file__, "--save", folder, name], check=True)
        (one,), ranks = (
            [
                large - tiny
                for tiny, large in zip(*(peaks(Path(folder, name), launcher) for name in SHAPES), strict=True)
            ]
            for launcher in ([], torchrun)
        )
    print(f"One process: {one:.2f} GB. Ranks: {', '.join(f'{gb:.2f} GB ({gb / one:.2f})' for gb in ranks)}.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--save", folder, name]:
            save(Path(folder), name)
        case ["--train", model, out, *overrides]:
            train(Path(model), Path(out), overrides)
        case _:
            main()
