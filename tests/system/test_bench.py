"""The benchmark runs. Its figures mean nothing on a tiny model, and none is checked."""

import json
import re
import sys

import pytest
from helpers import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize(("more", "peer"), [([], "TRL"), (["--without-trl"], "generate")])
def test_it_times_both_trainers(model, tmp_path, more, peer):
    (file := tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"question": f"what is {n}?", "answer": f"#### {n}"}) + "\n" for n in range(170))
    )
    options = "trl", "--gsm8k", file, "--model", model(), "--workloads", "short", "--steps", "2", "--trl-rows", "8"
    said = run(sys.executable, ROOT / "experiments/speed/bench.py", *options, "--rounds", "1", *more, cwd=tmp_path)
    assert re.search(rf"short: rlplug .*\nshort: {peer}, 8 at a time .*\n .* times as fast.*\n.* matmuls alone", said)
