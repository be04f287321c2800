"""Gymnasium control, multi-turn text environments and tool calling for rlplug."""

from pathlib import Path

import rlplug
from rlplug_envs.control.generator import Gymnasium
from rlplug_envs.control.mlp import MLP
from rlplug_envs.seeds import Seeds
from rlplug_envs.text.dialogue import Dialogue
from rlplug_envs.text.guessing import Guessing
from rlplug_envs.text.products import Products
from rlplug_envs.text.tools import Tools


@rlplug.hookimpl
def rlplug_generators() -> dict[str, type[rlplug.Generator]]:
    return {"gymnasium": Gymnasium, "dialogue": Dialogue, "tools": Tools}


@rlplug.hookimpl
def rlplug_models() -> dict[str, type[rlplug.Model]]:
    return {"mlp": MLP}


@rlplug.hookimpl
def rlplug_tasks() -> dict[str, type[rlplug.TaskSource]]:
    return {"seeds": Seeds, "guessing": Guessing, "products": Products}


@rlplug.hookimpl
def rlplug_presets() -> Path:
    return Path(__file__).parent / "presets"
