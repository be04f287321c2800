import json

import numpy as np
from safetensors.numpy import load_file, save_file

from rlplug.backends.hf.unused_weights import add_unused_weights


def test_only_missing_tensors_with_a_whole_part_are_copied_and_indexed(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    base.mkdir(), out.mkdir()
    tower = {"model.visual.a": np.arange(3, dtype=np.int8), "model.visual.b": np.ones((2, 3), np.float32)}
    save_file(tower | {"model.visual.own": np.zeros(2)}, base / "model-00001-of-00002.safetensors")
    save_file({"mtp.c": np.ones(1), "model.audiovisual.d": np.ones(1)}, base / "model-00002-of-00002.safetensors")
    save_file({"model.visual.own": np.ones(2)}, out / "model.safetensors")

    add_unused_weights(base, out, ["audio"])
    assert [file.name for file in out.iterdir()] == ["model.safetensors"]
    add_unused_weights(base, out, ["visual", "mtp"])
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    written = {name: load_file(out / file)[name] for name, file in index.items()}
    np.testing.assert_equal(written, tower | {"model.visual.own": np.ones(2), "mtp.c": np.ones(1)})
    assert not (out / "model.safetensors").exists()
