"""Roles that solve a task together, and three ways to credit each: MAGRPO, MAPPO and C3 (arXiv:2603.06859)."""

from pathlib import Path

from rlplug import Advantage, Generator, hookimpl
from rlplug_multiagent.c3 import C3
from rlplug_multiagent.magrpo import MAGRPO
from rlplug_multiagent.mappo import MAPPO
from rlplug_multiagent.tree import Tree

__all__ = ["C3", "MAGRPO", "MAPPO", "Tree"]


@hookimpl
def rlplug_generators() -> dict[str, type[Generator]]:
    return {"tree": Tree}


@hookimpl
def rlplug_advantages() -> dict[str, type[Advantage]]:
    return {"magrpo": MAGRPO, "mappo": MAPPO, "c3": C3}


@hookimpl
def rlplug_presets() -> Path:
    return Path(__file__).parent / "presets"
