"""Finds the installed plugins, and checks what they register."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from rlplug.config.classes import checked, is_target, load_class, target_of
from rlplug.interfaces import hookspecs
from rlplug.interfaces.errors import RlplugError, first_line, unknown
from rlplug.interfaces.hookspecs import KINDS, PRESET_KINDS

logger = logging.getLogger(__name__)
BUILT_IN = ("rlplug.builtin", "rlplug.backends.plugin")


@dataclass(frozen=True)
class Plugin:
    package: str
    version: str
    module: ModuleType


@dataclass(frozen=True)
class Entry:
    value: Any
    """A component's class, or a preset's file."""
    package: str


@dataclass
class Registry:
    plugins: list[Plugin] = field(default_factory=list)
    entries: dict[str, dict[str, Entry]] = field(default_factory=lambda: defaultdict(dict))
    broken: dict[str, str] = field(default_factory=dict)

    def add(self, package: str, version: str, module_name: str) -> None:
        try:
            module = import_module(module_name)
            offers = _offers(module)
        except Exception as error:  # A broken package must not end the runs that do not use it.
            if module_name in BUILT_IN:
                raise
            self.broken[package] = first_line(error)
            logger.warning("The plugin package %s failed to load (%s).", package, self.broken[package])
            return
        for kind, name, value in offers:
            if rival := self.entries[kind].get(name):
                raise RlplugError(
                    f"The packages {rival.package} and {package} both register the {kind} '{name}'. "
                    "Rename it in one of them, or uninstall one."
                )
            self.entries[kind][name] = Entry(value, package)
        self.plugins.append(Plugin(package, version, module))

    def find(self, kind: str, name: object) -> Any:
        """What is registered under a name, or the class that `FILE.py:Class` or `module:Class` names."""
        if isinstance(name, str) and name in self.entries[kind]:
            return self.entries[kind][name].value
        if isinstance(name, str) and kind in KINDS and is_target(name):
            return load_class(name, kind)
        hints = [f" It may be in {package}, which failed to load ({why})." for package, why in self.broken.items()]
        raise RlplugError(f"{unknown(kind, name, self.entries[kind])}{''.join(hints)}")

    def name_of(self, cls: Any) -> str:
        """A class's registered name, else where it was loaded from, else its qualified name."""
        names = (name for name, entry in self.entries[cls.kind].items() if entry.value is cls)
        return next(names, target_of(cls) or f"{cls.__module__}.{cls.__qualname__}")


@cache
def registry() -> Registry:
    found = Registry()
    for module_name in BUILT_IN:
        found.add("rlplug", metadata.version("rlplug"), module_name)
    for point in sorted(metadata.entry_points(group="rlplug"), key=lambda point: point.name):
        assert point.dist is not None
        found.add(point.dist.name, point.dist.version, point.module)
    return found


def component(kind: str, name: str, /, **options: Any) -> Any:
    """A component by its name: `component("advantage", "grpo")`, or `component("loss", "mine.py:Mine")`."""
    if kind not in KINDS:
        raise unknown("kind of component", kind, KINDS)
    return registry().find(kind, name)(**options)


def plugin_manager(*plugins: object) -> pluggy.PluginManager:
    """A manager over `plugins`, refusing hooks and hook arguments that do not exist."""
    manager = pluggy.PluginManager("rlplug")
    manager.add_hookspecs(hookspecs)
    try:
        for index, plugin in enumerate(plugins):
            manager.register(plugin, f"{getattr(plugin, '__name__', type(plugin).__name__)}#{index}")
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise RlplugError(" ".join(str(error).split())) from error
    return manager


def _offers(module: ModuleType) -> list[tuple[str, str, Any]]:
    hooks = plugin_manager(module).hook
    offers: list[tuple[str, str, Any]] = []
    for kind, (base, hook) in KINDS.items():
        for classes in getattr(hooks, hook)():
            offers += [(kind, name, checked(cls, base)) for name, cls in classes.items()]
    for folder in hooks.rlplug_presets():
        if not Path(folder).is_dir():
            raise RlplugError(f"its preset folder {folder} is missing; ship it as package data")
        for kind in PRESET_KINDS:
            offers += [(kind, file.stem, file) for file in sorted(Path(folder, kind).glob("*.yaml"))]
    return offers
