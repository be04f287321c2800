"""Sampling from vLLM servers, which get the policy's weights after each update, and teachers on them."""

from pathlib import Path

from rlplug import Sampler, Teacher, hookimpl
from rlplug_vllm.sampler import VLLM
from rlplug_vllm.teacher import VLLMTeacher


@hookimpl
def rlplug_samplers() -> dict[str, type[Sampler]]:
    return {"vllm": VLLM}


@hookimpl
def rlplug_teachers() -> dict[str, type[Teacher]]:
    return {"vllm": VLLMTeacher}


@hookimpl
def rlplug_presets() -> Path:
    return Path(__file__).parent / "presets"
