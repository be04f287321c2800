"""`rlplug doctor` passes on a correct back end, and names the check that a planted fault breaks."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

from rlplug.backends.mlx.frozen_blocks import FrozenBlocks
from rlplug.backends.mlx.images import Vision
from rlplug.backends.pages import PagePool
from rlplug.backends.prefix_tree import Tree
from rlplug.backends.processors import Chain
from rlplug.backends.router_replay import ExpertTable
from rlplug.backends.scheduler import Scheduler
from rlplug.backends.torch import transformer, working_copy
from rlplug.backends.torch.decoding import decoder, graphs
from rlplug.backends.torch.kernels import grouped, recurrence
from rlplug.backends.torch.kernels.attention import TreeLayout
from rlplug.backends.torch.kernels.distributions import _InChunks
from rlplug.backends.torch.kernels.head import _Chunked
from rlplug.backends.torch.kernels.trunks import Trunk
from rlplug.backends.torch.lora import Adapted
from rlplug.backends.torch.optimizer import TorchOptimizer
from rlplug.cli import main
from rlplug.doctor import report
from rlplug.doctor.checks import CHECKS, Figure

OFFLINE_NODE = """import socket, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
socket.socket.connect = None
from rlplug.cli import main
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(("backend", "other"), [("torch", "mlx mlx_lm"), ("mlx", "torch")])
def test_it_passes_offline_and_without_the_optional_libraries(device, backend, other, tmp_path):
    options = f"backend={backend}", f"backend.device={device}", "backend.precision=bf16", "--json"
    missing = f"datasets wandb matplotlib math_verify {other}"
    command = [sys.executable, "-c", OFFLINE_NODE, missing, "doctor", *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert found["ok"] and found["path"] == "fast" and found["device"] and not any(tmp_path.iterdir())
    expected = dict.fromkeys([*CHECKS, "path"], "ok") | ({"graphs": "skipped"} if device == "cpu" else {})
    expected |= {"frozen_blocks": "skipped"} if backend == "torch" else {}
    assert {check["check"]: check["status"] for check in found["checks"]} == expected


def wrapped(owner, name, wrapper):
    real = getattr(owner, name)
    return owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options)


def to_nearest(real, name, weight, dtype, rounding, *rest):
    return real(name, weight, dtype, "nearest", *rest)


def sees_siblings(real, tree, queries, keys, window=None):
    return keys <= queries[:, None] if len(tree.tokens) > 60 else real(tree, queries, keys, window)


def reversed_beyond_the_probe(real, forks, mixer, hidden, *starts):
    return real(forks, mixer, hidden.flip(0) if len(hidden) > 60 else hidden, *starts)


def reversed_if_long(real, frozen, entry, tokens, rows):
    return real(frozen, entry, tokens, rows[::-1] if len(rows) > 9 else rows)


def at_most_position_40(real, model, tokens, positions, layout):
    return real(model, tokens, positions.clip(max=40), layout)


def beyond_the_match(real, pool, tokens):
    pages, length, state = real(pool, tokens)
    return pages, length + (length > 35 and length % pool.page_size > 0 and length < len(tokens)), state


def with_other_numbers(real, scheduler, row):
    real(scheduler, row)
    if row.completions[0] in scheduler._completions.alive:
        scheduler._uniforms[row.completions[0]] = scheduler._uniforms[row.completions[0]][::-1]


def of_the_first_chunk(real, ctx, gradient):
    return real(ctx, gradient * (torch.arange(len(gradient), device=gradient.device) < ctx.settings[1][0].stop))


FAULTS = {
    # A token sees its siblings. Here and below, the fault spares the few tokens of the probe at load.
    "logprobs": lambda: wrapped(Tree, "mask", sees_siblings),
    "gradients": lambda: wrapped(_Chunked, "backward", lambda real, ctx, d_logprobs, _: real(ctx, d_logprobs, None)),
    "sampler": lambda: wrapped(decoder, "hidden_states", at_most_position_40),
    "later_turns": lambda: wrapped(PagePool, "lookup", beyond_the_match),
    "preemption": lambda: wrapped(Scheduler, "_release", with_other_numbers),
    "graphs": lambda: (graphs, "_compiled", lambda _: lambda block, hidden, *_, **__: hidden),
    "processors": lambda: wrapped(Chain, "advance", lambda real, chain, progress, ids: real(chain, progress, 0 * ids)),
    "long_prompt": lambda: (Trunk, "backward", lambda _: None),
    "rounding": lambda: wrapped(working_copy, "rounded", to_nearest),
    "learning": lambda: wrapped(TorchOptimizer, "step", lambda real, self, lr, scale: real(self, lr, -scale)),
    "resume": lambda: (TorchOptimizer, "load_moments", lambda *_: None),
    "lora": lambda: (Adapted, "forward", lambda self, x: self.base(x) + x @ self.lora_A.T @ self.lora_B.T),
    "frozen_blocks": lambda: wrapped(FrozenBlocks, "add", reversed_if_long),
    "export": lambda: wrapped(transformer, "rounded", to_nearest),
    # A kernel that is wrong in 16 bits alone, where the probe at load does not look.
    "experts": lambda: wrapped(grouped, "_at_once", lambda real, *given: real(*given) * (given[0].itemsize / 4)),
    "router_replay": lambda: wrapped(
        ExpertTable, "of_nodes", lambda real, self, tree, nodes: real(self, tree, nodes * 0)
    ),
    "hybrid": lambda: wrapped(recurrence.Forks, "mix", reversed_beyond_the_probe),
    "images": lambda: wrapped(Vision, "rotary_offset", lambda real, self, ids: real(self, ids) * (len(ids) > 17)),
    "teacher": lambda: wrapped(_InChunks, "backward", of_the_first_chunk),
    "queries": lambda: wrapped(_InChunks, "backward", of_the_first_chunk),
    "projection": lambda: wrapped(TorchOptimizer, "project_gradient", lambda real, *given: real(*given)[::-1]),
    "deep_tree": lambda: wrapped(
        TreeLayout, "_attend_run", lambda real, *given: real(*given[:3], given[3].detach(), *given[4:])
    ),
}


@pytest.mark.parametrize("check", CHECKS)
def test_a_planted_fault_fails_its_check(check, device, monkeypatch, capsys):
    monkeypatch.setattr(report, "CHECKS", {check: CHECKS[check]})
    monkeypatch.setattr(grouped, "_has_kernel", lambda *_: True)
    monkeypatch.setattr(*FAULTS[check]())
    precision = "bf16" if check in ("rounding", "export", "experts") else "fp32"
    options = f"backend.device={device}", f"backend.precision={precision}", f"backend.compile={check == 'graphs'}"
    assert main(["doctor", f"backend={'mlx' if check in ('frozen_blocks', 'images') else 'torch'}", *options]) == 1
    shown = capsys.readouterr()
    assert f"{check:15}FAILED" in shown.out and "Error" not in shown.out, "by its figure, and not by raising"
    assert f"Failed: {check}." in shown.err


def test_a_check_that_raises_or_gives_nan_fails_and_the_others_still_run(monkeypatch, capsys):
    checks = {"crash": lambda lab: 1 / 0, "nan": lambda lab: [Figure("error", np.nan, 1)]}
    monkeypatch.setattr(report, "CHECKS", checks)
    assert main(["doctor", "--json"]) == 1
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert not found["ok"] and [check["status"] for check in found["checks"]] == ["failed", "failed", "ok"]
    assert "ZeroDivisionError" in found["checks"][0]["error"]


@pytest.mark.parametrize(("rope", "path"), [("linear", "fast"), ("dynamic", "plain")])
def test_it_tells_a_models_path_gap_and_memory(tmp_path, backend, monkeypatch, capsys, rope, path):
    monkeypatch.setattr(report, "CHECKS", {})
    folder = tiny.save_model(tmp_path, rope_parameters={"rope_type": rope, "factor": 2.0, "rope_theta": 1e4})
    options = "doctor", backend, f"model.name={folder}"
    assert main([*options, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["path"] == path and ("rotary" in (found["why_plain"] or "")) == (path == "plain")
    assert "gap" in found["checks"][0]["figures"][0]["what"] and found["model"]["memory_gb"]["total"] > 0
    assert main(options) == 0 and f"takes the {path} path" in capsys.readouterr().out
