"""The peak memory of one step on a prompt of 32,768 tokens, with a tiny model: `long_context.py [OVERRIDES]`."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from job import peak_gb
from workloads import noise

import rlplug
from rlplug.testing.tiny import Shape, save_model

TOKENS = 32_768

with TemporaryDirectory() as folder:
    model = save_model(Path(folder, "model"), shape=Shape(width=64, layers=2, heads=4, kv_heads=2))
    config = json.loads((model / "config.json").read_bytes()) | {"max_position_embeddings": 2 * TOKENS}
    (model / "config.json").write_text(json.dumps(config), encoding="utf-8")
    prompt = bytes(np.random.default_rng(0).integers(97, 123, TOKENS).tolist()).decode()  # A token is a byte.
    (row,) = rlplug.train(
        *["task.eval_fraction=0", "generator.group_size=2", "generator.max_new_tokens=8", *sys.argv[1:]],
        model={"name": str(model)},
        task=[{"prompt": prompt}],
        reward=noise,
        trainer={"steps": 1, "prompts_per_step": 1, "max_tokens": 2 * TOKENS, "eval_every": 0},
        run_dir=Path(folder, "run"),
    ).metrics
print(f"{peak_gb('cpu'):.2f} GB and {row['time/step']:.0f} s, with a gradient norm of {row['grad_norm']:.3g}")
