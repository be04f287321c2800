"""Runs with images, in one process and under torchrun: `images_on_processes.py FOLDER OVERRIDES...`."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

from helpers import Echo
from on_processes import LORA, Gradients
from vision_families import picture

import rlplug
from rlplug.backends.torch.vision import Vision

TRAINED = "model.train_vision=true"
CASES = {
    "frozen": ("qwen3_vl", "loss.kl.coef=0.1"),
    "trained": ("qwen3_vl", f"{TRAINED} trainer.epochs=2 loss.kl.coef=0.1"),
    # Only a rank with an image has a reason to pass backward through the first block.
    "adapted": ("idefics3", f"{TRAINED} {LORA} model.lora.layers=1 loss.kl.coef=0.1"),
    "critic": ("gemma3", f"{TRAINED} algorithm=ppo advantage.critic.eps=1e-3"),
    "plain": ("qwen2_5_vl", f"{TRAINED} backend.fast=false"),
    "hybrid": ("qwen3_5", f"{LORA} backend.gradient_checkpointing=true"),
    "per_layer": ("gemma4", f"{TRAINED} {LORA}"),
}
IN_16_BITS = "frozen", "trained"


def rows():
    """With no, one and two images. Only rank 0 makes them."""
    sizes = [(40, 16), (40, 16), (16, 24)]
    wide = twin = tall = ""
    if os.environ.get("RANK", "0") == "0":
        wide, twin, tall = (picture(seed, *size) for seed, size in enumerate(sizes))
    texts = {"a": f"{wide}say a", "b": "say b", "c": f"say {twin} or {tall} c", "d": "say d"}
    return [{"prompt": [{"role": "user", "content": text}], "answer": answer} for answer, text in texts.items()]


def train(folder, case, name, *overrides):
    """Also notes each run of a tower and each image that is sent, in a file for each process."""
    family, own = CASES[case]
    options = f"model.name={folder}/{family}", "task.eval_fraction=0"
    options += "trainer.eps=1e-3", "trainer.lr=0.01", "trainer.max_tokens=40"
    dropped = ("task", "generator.group_size", "generator.max") if "generator=replay" in overrides else ("task",)
    kept = [override for override in overrides if not override.startswith(dropped)]
    seen = {"encoded": [], "sent": []}
    run_tower, pickle = Vision._run_tower, rlplug.Image.__reduce__
    with (
        patch.object(Vision, "_run_tower", lambda self, x: seen["encoded"].append(x.hash) or run_tower(self, x)),
        patch.object(rlplug.Image, "__reduce__", lambda x: seen["sent"].append(x.hash) or pickle(x)),
    ):
        parts = {"task": rows(), "reward": Echo(noise=0.5), "tracker": Gradients(), "run_dir": Path(folder, name)}
        result = rlplug.train(*kept, *options, *own.split(), **parts)
    Path(folder, f"{name}.seen-{os.environ.get('RANK', 0)}").write_text(json.dumps(seen))
    return result


def replaying_in_16_bits(folder, case):
    """Rounding may tip a sample, so gradients are compared on recorded ones."""
    return "backend.precision=bf16", "generator=replay", f"generator.path={folder}/{case}-bf16"


if __name__ == "__main__":
    folder, *toy = sys.argv[1:]
    for case in CASES:
        for shard in ("false", "true"):
            train(folder, case, f"{case}-{shard}", *toy, f"backend.shard={shard}")
    for case in IN_16_BITS:
        train(folder, case, f"{case}-bf16", *toy, "backend.shard=true", "backend.precision=bf16")
        train(folder, case, f"{case}-replayed", *toy, "backend.shard=true", *replaying_in_16_bits(folder, case))
