"""How a GKD update's peak memory grows with its tokens and the vocabulary. Arguments are overrides, as backend=mlx.

The model is narrow, so that logits would be nearly all of the memory. Each case runs in a process of its own.
"""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import load_file, save_file

import rlplug
from rlplug.testing.tiny import save_model

ROW_TOKENS = 256


def peak_gb(tokens: int, vocabulary: int, overrides: list[str]) -> float:
    """All the tokens are in one micro-batch."""
    with TemporaryDirectory() as folder:
        model, rng = save_model(Path(folder, "model")), np.random.default_rng(0)
        weights, config = load_file(model / "model.safetensors"), json.loads((model / "config.json").read_bytes())
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name] = rng.normal(0, 0.1, (vocabulary, config["hidden_size"])).astype(np.float32)
        save_file(weights, model / "model.safetensors", {"format": "pt"})
        (model / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary}), encoding="utf-8")
        texts = ("".join(rng.choice(list("abcdefgh"), ROW_TOKENS - 1)) for _ in range(tokens // ROW_TOKENS))
        rows = [{"prompt": f"{number}:", "completion": text} for number, text in enumerate(texts)]
        rlplug.train(
            *["algorithm=gkd", "generator=given", "reward=[]", f"model.name={model}", f"teacher.name={model}"],
            *["trainer.steps=1", f"trainer.prompts_per_step={len(rows)}", f"trainer.max_tokens={2 * tokens}"],
            *["trainer.eval_every=0", "trainer.checkpoint_every=0", f"run_dir={folder}/run", *overrides],
            task={"type": "rows", "rows": rows, "eval_fraction": 0},
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    if case := os.environ.get("GKD_CASE"):
        print(peak_gb(*json.loads(case), sys.argv[1:]))
        return
    print("  tokens  vocabulary  peak GB  one copy of the logits, GB")
    for tokens, vocabulary in ((512, 16_384), (4096, 16_384), (512, 131_072), (4096, 131_072)):
        environment = os.environ | {"GKD_CASE": json.dumps([tokens, vocabulary])}
        done = subprocess.run([sys.executable, *sys.argv], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        print(
            f"{tokens:8}{vocabulary:12}{float(done.stdout.split()[-1]):9.2f}{4e-9 * tokens * vocabulary:9.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
