"""The built-in components. They register, and use rlplug, just as any plugin does."""

from importlib.resources import files
from pathlib import Path

import rlplug
from rlplug import hookimpl
from rlplug.builtin.advantages.grpo import GRPO
from rlplug.builtin.generators.replay import Replay
from rlplug.builtin.generators.sample import Sample
from rlplug.builtin.losses.clipped import Clipped
from rlplug.builtin.rewards.exact import Exact
from rlplug.builtin.rewards.math import Math
from rlplug.builtin.rewards.python import Python
from rlplug.builtin.samplers import Local
from rlplug.builtin.selectors.all import All
from rlplug.builtin.tasks.arithmetic import Arithmetic
from rlplug.builtin.tasks.datasets import GSM8K
from rlplug.builtin.tasks.file import File
from rlplug.builtin.trackers import NoTracker


@hookimpl
def rlplug_generators() -> dict[str, type[rlplug.Generator]]:
    return {"sample": Sample, "replay": Replay}


@hookimpl
def rlplug_rewards() -> dict[str, type[rlplug.Reward]]:
    return {"exact": Exact, "math": Math, "python": Python}


@hookimpl
def rlplug_advantages() -> dict[str, type[rlplug.Advantage]]:
    return {"grpo": GRPO}


@hookimpl
def rlplug_losses() -> dict[str, type[rlplug.Loss]]:
    return {"clipped": Clipped}


@hookimpl
def rlplug_selectors() -> dict[str, type[rlplug.Selector]]:
    return {"all": All}


@hookimpl
def rlplug_tasks() -> dict[str, type[rlplug.TaskSource]]:
    return {"arithmetic": Arithmetic, "gsm8k": GSM8K, "file": File}


@hookimpl
def rlplug_samplers() -> dict[str, type[rlplug.Sampler]]:
    return {"local": Local}


@hookimpl
def rlplug_trackers() -> dict[str, type[rlplug.Tracker]]:
    return {"none": NoTracker}


@hookimpl
def rlplug_presets() -> Path:
    return Path(str(files("rlplug.conf")))
