"""Configs as runs have stored them: by an older version, or from another folder."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from rlplug.config import locations
from rlplug.config.classes import is_target
from rlplug.config.literals import mapped
from rlplug.config.merge import Layer
from rlplug.config.registry import registry
from rlplug.config.values import describe, is_location, option_types, sections_in
from rlplug.interfaces.component import Component, options_of, stored_defaults
from rlplug.interfaces.hookspecs import PRESET_KINDS
from rlplug.interfaces.keys import TYPE, join
from rlplug.interfaces.settings import Config
from rlplug.runs.folder import RunFolder


@dataclass(frozen=True)
class Gap:
    """An option that some runs lack, and for which they are not known to have acted as the others did."""

    key: str
    taken_as: Any
    acted_as: Any
    """MISSING if their component is not installed."""


def stored_layer(folder: RunFolder) -> Layer:
    config = folder.config()
    # Each command has to accept a change anew.
    kept = {key: value for key, value in config.items() if key != "accept_changes"}
    return Layer(kept, origin=origin_of(folder.path, config))


def origin_of(run: Path, config: Mapping[str, Any]) -> Path:
    """The folder that a run was started in, as far as its `run_dir` tells. Otherwise the working folder."""
    typed, actual = Path(str(config.get("run_dir") or "")).parts, Path(locations.absolute_path(run))
    return actual.parents[len(typed) - 1] if typed and actual.parts[1:][-len(typed) :] == typed else Path.cwd()


def canonical(config: Mapping[str, Any], origin: Path) -> dict[str, Any]:
    """With each local file spelled in one way."""

    def spell(item: Any, _: Any = None) -> Any:
        return locations.shortest(item, origin) if isinstance(item, str) else item

    result = copy.deepcopy(dict(config))
    for _, cls, section in list(_sections(result, Config, "")):
        for name, value in section.items():
            if is_location(cls, name) or (name == TYPE and is_target(value)):
                section[name] = mapped(value, spell)
    for kind in PRESET_KINDS:
        if isinstance(names := result.get(kind), str):
            result[kind] = ",".join(spell(name) if name.endswith(locations.YAML) else name for name in names.split(","))
    return result


def aligned(configs: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], list[Gap]]:
    """Copies in which a run has the options that were added after it.

    It takes the value that stands for how it acted. But where that would set it apart from every newer run, it joins
    those that left the option at its default: the same command made them.
    """
    copies, gaps = [copy.deepcopy(dict(config)) for config in configs], []
    alike: dict[tuple[str, type, str], list[dict[str, Any]]] = defaultdict(list)
    for config in copies:
        for path, cls, section in _sections(config, Config, ""):
            alike[path, cls, str(section.get(TYPE))].append(section)
    for (path, cls, _), sections in alike.items():
        for name in dict.fromkeys(name for section in sections for name in section):
            values = [section[name] for section in sections if name in section]
            if len(values) == len(sections):
                continue
            default, acted = _defaults(cls, name)
            if default is MISSING and all(value == values[0] for value in values):
                default = values[0]
            taken = default if acted not in values and default in values else acted
            if taken is not acted:
                gaps.append(Gap(join(path, name), taken, acted))
            for section in sections if taken is not MISSING else ():
                section.setdefault(name, taken)
    return copies, gaps


def _defaults(cls: type, name: str) -> tuple[Any, Any]:
    """An option's default, and the value that stands for runs without it."""
    default: Any = MISSING
    for f in options_of(cls):
        if f.name == name:
            default = f.default if f.default_factory is MISSING else f.default_factory()
    acted = stored_defaults(cls).get(name, default)
    default, acted = (value if value is MISSING else describe(value, absolute=False) for value in (default, acted))
    return default, acted


def _sections(value: Any, cls: Any, path: str) -> Iterator[tuple[str, type, dict[str, Any]]]:
    """Each section of a stored config, with its class. No file is run, so a user's own component has its kind's."""
    if not isinstance(value, dict):
        return
    if issubclass(cls, Component) and cls.kind and (entry := registry().entries[cls.kind].get(str(value.get(TYPE)))):
        cls = entry.value
    yield path, cls, value
    for name, hint in option_types(cls).items():
        if name in value and (shape := sections_in(hint)):
            (container, inner), held = shape, value[name]
            if container is None:
                yield from _sections(held, inner, join(path, name))
            elif isinstance(held, dict | list):
                for label, item in held.items() if isinstance(held, dict) else enumerate(held):
                    yield from _sections(item, inner, join(join(path, name), label))
