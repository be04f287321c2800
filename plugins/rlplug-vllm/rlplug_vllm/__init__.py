"""Sampling from vLLM servers, which get the policy's weights after each update."""

from pathlib import Path

from rlplug import Sampler, hookimpl
from rlplug_vllm.sampler import VLLM


@hookimpl
def rlplug_samplers() -> dict[str, type[Sampler]]:
    return {"vllm": VLLM}


@hookimpl
def rlplug_presets() -> Path:
    return Path(__file__).parent / "presets"
