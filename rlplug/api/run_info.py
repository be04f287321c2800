"""What a run writes about itself whenever it starts, is forked or resumes."""

from collections.abc import Mapping
from typing import Any

from rlplug.api.assembly import Assembly
from rlplug.api.environment import environment
from rlplug.config.registry import registry
from rlplug.config.values import describe
from rlplug.interfaces.component import Component
from rlplug.interfaces.settings import Config
from rlplug.runs.component_state import hash_state
from rlplug.training.best_checkpoint import BestCheckpoint
from rlplug.training.checkpoints import component_states


def stored_form(config: Config) -> dict[str, Any]:
    """The content of `config.yaml`. `resume` and `accept_changes` hold for one command, so they are stored as False."""
    return {**describe(config), "resume": False, "accept_changes": False}


def run_info(parts: Assembly) -> dict[str, Any]:
    """The part of `run.json` that is measured anew each time. No checkpoint may have been restored yet."""
    config = parts.runtime.config
    states = component_states(config.parts())
    benchmarks = [name for name in parts.data.evaluation if config.eval.benchmark(name)]
    return {
        "status": "running",
        **environment(config.backend.hardware()),
        "data": parts.data.summary() | {"benchmarks": benchmarks},
        "split": "hash",
        "validation_prefixes": list(BestCheckpoint.of(config, parts.data).prefixes),
        "may_change": config.may_change(),
        "packages_of": packages_of(config.parts()),
        "memory_plan": parts.memory_plan,
        "starting_states": {key: hash_state(state) for key, state in states.items() if state},
    }


def packages_of(components: Mapping[str, Component]) -> dict[str, str]:
    """By config key, the plugin that each component is from. With that plugin's hash, it tells versions apart."""
    packages: dict[type, str] = {}
    for entries in registry().entries.values():
        packages |= {entry.value: entry.package for entry in entries.values()}
    found = {key: packages.get(type(part), "rlplug") for key, part in components.items()}
    return {key: package for key, package in found.items() if package != "rlplug"}
