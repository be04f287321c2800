"""Merges layers of settings into components.

A plain merge would hand one loss's options to another. Here a layer's options reach only the component that it names.
"""

from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, replace
from pathlib import Path
from typing import Any, get_origin

from rlplug.config import locations
from rlplug.config.classes import is_target, label_of
from rlplug.config.interpolation import Interpolation, Pending, Resolver
from rlplug.config.literals import mapped
from rlplug.config.overrides import ADD, as_list
from rlplug.config.registry import registry
from rlplug.config.values import Opaque, convert, describe, is_location, option_types, sections_in
from rlplug.interfaces.component import Component, options_of, stored_defaults
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.hookspecs import KEYS, UNNAMED
from rlplug.interfaces.keys import TYPE, join


class UnknownOption(RlplugError):
    """The chosen component lacks it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Layer:
    value: Any
    strict: bool = True
    """Whether an option that the component lacks is an error."""
    command_line: bool = False
    preset: bool = False
    origin: Path | None = None
    """If a run stored it, the folder that the run was started in.

    An option that such a layer lacks was added since, and takes its stored default.
    """

    def at(self, name: str) -> "list[Layer]":
        return [replace(self, value=self.value[name])] if name in self.value else []


@dataclass(frozen=True)
class Merger:
    resolver: Resolver = field(default_factory=Resolver)
    warnings: dict[str, None] = field(default_factory=dict)

    def section(self, cls: type, layers: list[Layer], path: str, name: str = "") -> Any:
        """`name` is that of the component, if the section is one."""
        hints = option_types(cls)
        for layer in layers:
            if not isinstance(layer.value, Mapping):
                raise RlplugError(f"{path} is a section. Set one of: {', '.join(join(path, key) for key in hints)}.")
            for option in layer.value if layer.strict else ():
                if option not in hints:
                    error = _unknown_option(cls, option, path, name)
                    raise UnknownOption(str(error), join(path, option)) if name else error
        layers = [replace(x, value=stored_defaults(cls) | x.value) if x.origin else x for x in layers]
        options = {}
        for f in options_of(cls):
            key = join(path, f.name)
            value = self._field(cls, f, [inner for layer in layers for inner in layer.at(f.name)], key)
            if value is not MISSING:
                options[f.name] = value
            elif f.default is MISSING and f.default_factory is MISSING:
                raise RlplugError(f"{key} has no default. Set it with {key}=...")
        return cls(**options)

    def _field(self, cls: type, f: Field[Any], layers: list[Layer], key: str) -> Any:
        if not layers:
            return MISSING
        default = f.default if f.default_factory is MISSING else f.default_factory()
        stacked = layers if default is MISSING else [Layer(describe(default, absolute=False)), *layers]
        shape = sections_in(option_types(cls)[f.name])
        try:
            if shape is None:
                return self._value(cls, f.name, stacked, key)
            if default is None:
                return None if layers[-1].value is None else self._sections(*shape, _after_none(layers), key)
            return self._sections(*shape, stacked, key, default)
        except Pending:
            # A draft goes on without what is not known yet.
            earlier = self._field(cls, f, layers[:-1], key) if shape else MISSING
            return layers[-1].value if earlier is MISSING and default is MISSING else earlier

    def _value(self, cls: type, name: str, layers: list[Layer], key: str) -> Any:
        if isinstance(layers[-1].value, Opaque):
            return layers[-1].value.value
        if layers[-1].preset and isinstance(layers[-1].value, str) and layers[-1].value == "???":
            raise RlplugError(f"{key} is ???, so it must be given. Set it with {key}=...")
        hint = option_types(cls)[name]
        merges = get_origin(hint) is dict and all(isinstance(layer.value, Mapping) for layer in layers)
        values = [self._located(x) if is_location(cls, name) else x.value for x in (layers if merges else layers[-1:])]
        value = {name: item for each in values for name, item in each.items()} if merges else values[-1]
        return convert(self.resolver.option(value, cls, key), hint, key)

    def _located(self, layer: Layer) -> Any:
        def locate(item: Any, _: Any) -> Any:
            if layer.origin is None or not isinstance(item, str):
                return item
            if (found := locations.relocated(item, layer.origin)) != item and Path(item).is_absolute():
                self.warnings[f"{item} is gone, so the run takes {found}."] = None
            return found

        return mapped(layer.value, locate)

    def _sections(self, container: type | None, cls: Any, layers: list[Layer], key: str, default: Any = MISSING) -> Any:
        kind = cls.kind if issubclass(cls, Component) else None
        if kind and container is None:  # A choice that a later one replaces need not resolve.
            final = max((index for index, layer in enumerate(layers) if _names_one(layer.value)), default=0)
            layers = [x for index, x in enumerate(layers) if index >= final or not isinstance(x.value, Interpolation)]
        layers = self._chosen(layers, key)
        if container is dict:
            return self._several(cls, layers, key) if kind else self._labelled(cls, layers, key)
        if container is not None:
            return container(self._listed(cls, layers, key))
        if kind:
            return self._one(kind, layers, key, default)
        return layers[-1].value if isinstance(layers[-1].value, cls) else self.section(cls, layers, key)

    def _chosen(self, layers: list[Layer], key: str) -> list[Layer]:
        """With the interpolations resolved that choose a component or stand for a whole section."""
        chosen = []
        for layer in layers:
            entries = dict(layer.value) if isinstance(layer.value, Mapping) else {TYPE: layer.value}
            for name in entries.keys() & {TYPE, ADD}:
                if all(isinstance(item, str) for item in as_list(entries[name])):
                    entries[name] = self.resolver.choice(entries[name], key)
            if isinstance(entries.get(TYPE), Mapping):  # A whole section, in place of what came before.
                chosen.append(replace(layer, value=entries.pop(TYPE), command_line=False))
                chosen += [replace(layer, value=entries)] if entries else []
            else:
                chosen.append(replace(layer, value=entries if isinstance(layer.value, Mapping) else entries[TYPE]))
        return chosen

    def _labelled(self, cls: Any, layers: list[Layer], key: str) -> dict[str, Any]:
        """Sections under labels, in the order of their first mention. None removes one."""
        history: dict[str, list[Layer]] = {}
        for layer in layers:
            if not isinstance(layer.value, Mapping):
                raise RlplugError(f"{key} holds named sections, as in {key}.NAME.OPTION=VALUE.")
            for name, item in layer.value.items():
                history[name] = [] if item is None else history.get(name, []) + layer.at(name)
        return {name: self._sections(None, cls, given, join(key, name)) for name, given in history.items() if given}

    def _listed(self, cls: Any, layers: list[Layer], key: str) -> list[Any]:
        """Sections in a list. A later list takes an earlier one's place, and `KEY.0.OPTION` reaches into it."""
        items: list[list[Layer]] = []
        for layer in layers:
            entries = dict(layer.value) if isinstance(layer.value, Mapping) else {TYPE: layer.value}
            if TYPE in entries:
                items = [[replace(layer, value=item)] for item in as_list(entries.pop(TYPE))]
            for index, item in entries.items():
                if not (str(index).isdecimal() and int(index) < len(items)):
                    raise RlplugError(f"{key} is a list of {len(items)}. Set it whole, or as in {key}.0.OPTION=VALUE.")
                items[int(index)].append(replace(layer, value=item))
        return [self._sections(None, cls, given, join(key, index)) for index, given in enumerate(items)]

    def _one(self, kind: str, layers: list[Layer], key: str, default: Any) -> Any:
        if isinstance(made := layers[-1].value, Component):
            if made.kind != kind:
                raise RlplugError(f"{key} must be a {kind}, not a {type(made).__name__}.")
            if not any(layer.command_line for layer in layers):
                return made
        layers = [x if isinstance(x.value, Mapping) else replace(x, value={TYPE: x.value}) for x in layers]
        if kind in UNNAMED and not any(TYPE in layer.value for layer in layers):
            layers = [Layer({TYPE: UNNAMED[kind]}), *layers]
        if not (naming := [layer for layer in layers if TYPE in layer.value]):
            raise RlplugError(f"{key} names no {kind}. Choose one with {key}=NAME.")
        if isinstance(name := naming[-1].value[TYPE], Component):
            raise RlplugError(f"{key} is given as an object, so set its options there and not by overrides.")
        if is_target(name):
            name = self._located(naming[-1].at(TYPE)[0])
        own_default = isinstance(default, Component) and name == describe(default)[TYPE]
        cls: type = type(default) if own_default else registry().find(kind, name)
        applicable, selected = [], False
        for layer in layers:
            if ADD in layer.value:
                raise RlplugError(f"A run has one {kind}. Write {key}=NAME, without the plus.")
            if TYPE in layer.value:
                selected = _same(layer.value[TYPE], name, moved=layer.origin is not None)
            if selected or TYPE not in layer.value:
                # A layer that names no component may serve several, but an option that none has is a typo.
                shared = TYPE not in layer.value and (layer.preset or (layer.command_line and not selected))
                ignored = _options_of_kind(kind) - option_types(cls).keys() if shared else set()
                if kind == "task" and len(naming) == 1:  # Nobody chose the task, so it is hardly the one meant.
                    for option in ignored & layer.value.keys():
                        self.warnings[f"{_unknown_option(cls, option, key, name)} It is left out."] = None
                options = {option: value for option, value in layer.value.items() if option not in {TYPE, *ignored}}
                applicable.append(replace(layer, value=options, strict=layer.strict and (shared or selected)))
        return self.section(cls, applicable, key, name)

    def _several(self, cls: Any, layers: list[Layer], key: str) -> dict[str, Any]:
        """Components under labels. A label is its component's name unless the entry has a type."""
        labels: list[str] = []
        history: list[Layer] = []
        for layer in layers:
            entries = dict(layer.value) if isinstance(layer.value, Mapping) else {TYPE: layer.value}
            listed, added = entries.pop(TYPE, MISSING), [str(name) for name in as_list(entries.pop(ADD, None))]
            names = [] if listed is MISSING else [str(name) for name in as_list(listed)]
            typed = [name for name, item in entries.items() if not isinstance(item, Mapping) or TYPE in item]
            if listed is not MISSING:
                labels = list(map(label_of, names))
            elif not layer.command_line and not added and (typed or not entries):
                labels = list(entries)
            labels = [*labels, *map(label_of, added), *typed]
            labels = [name for name in dict.fromkeys(labels) if entries.get(name, {}) is not None]
            for name in entries if layer.strict else ():
                if name not in labels and entries[name] is not None:
                    raise RlplugError(
                        f"{key}.{name} is not selected ({key} has: {', '.join(labels) or 'nothing'}). "
                        f"Check the spelling, or add it with +{key}={name}."
                    )
            history.append(Layer(_targets([*names, *added], key)))
            history.append(replace(layer, value={name: item for name, item in entries.items() if item is not None}))
        given = {label: [Layer(label), *(x for layer in history for x in layer.at(label))] for label in labels}
        return {label: self._sections(None, cls, given[label], join(key, label)) for label in labels}


def _names_one(value: Any) -> bool:
    return not isinstance(value, Mapping) or TYPE in value


def _after_none(layers: list[Layer]) -> list[Layer]:
    """Those after the last that removed an optional section."""
    removals = [index for index, layer in enumerate(layers) if layer.value is None]
    return layers[max(removals, default=-1) + 1 :]


def _same(one: Any, other: Any, moved: bool) -> bool:
    """Whether two names are of one component. The file that a run stored may have `moved` since."""
    if not (is_target(one) and is_target(other)):
        return bool(one == other)
    if moved:
        return bool(one.rpartition(":")[2] == other.rpartition(":")[2])
    return locations.canonical(one, Path()) == locations.canonical(other, Path())


def _targets(names: list[str], key: str) -> dict[str, str]:
    """The names of the form FILE.py:Class, by their labels."""
    targets: dict[str, str] = {}
    for name in filter(is_target, names):
        if targets.setdefault(label_of(name), name) != name:
            raise RlplugError(f"{key} has two classes of one name. Give one a label of its own: {key}.LABEL={name}")
    return targets


def _options_of_kind(kind: str) -> set[str]:
    return {f.name for entry in registry().entries[kind].values() for f in options_of(entry.value)}


def _unknown_option(cls: Any, option: str, path: str, name: str) -> RlplugError:
    valid = [join(path, key) for key in option_types(cls)]
    if not path and option in KEYS:
        return RlplugError(f"Unknown option '{option}'. Did you mean {KEYS[option]}?")
    if not name:
        return unknown("option", join(path, option), valid)
    what, entries = f"option for the {cls.kind} {name}:", registry().entries[cls.kind]
    owners = [other for other, entry in entries.items() if option in {f.name for f in options_of(entry.value)}]
    if not owners:
        return unknown(what, join(path, option), valid)
    choices = " or ".join(f"{path}={owner}" for owner in sorted(owners))
    return RlplugError(f"Unknown {what} '{join(path, option)}'. It needs {choices}.")
