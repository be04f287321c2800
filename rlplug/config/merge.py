"""Merges layers of settings into components.

A plain merge would hand one loss's options to another. Here a layer's options reach only the component that it names.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, is_dataclass, replace
from typing import Any, get_args, get_origin

from rlplug.config.registry import registry
from rlplug.config.values import TYPE, convert, describe, option_types
from rlplug.interfaces.component import Component, options_of, stored_defaults
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.keys import join

ADD = "+"
"""The key under which `+reward=NAME` lists additions."""


@dataclass(frozen=True)
class Layer:
    value: Any
    strict: bool = True
    """Whether an option that the component lacks is an error."""
    command_line: bool = False
    preset: bool = False
    stored: bool = False
    """Whether a run stored it. An option that it lacks was added since, and takes its stored default."""

    def at(self, name: str) -> "list[Layer]":
        return [replace(self, value=self.value[name])] if name in self.value else []


@dataclass(frozen=True)
class Merger:
    expand: Callable[[str, str], Any]
    """Resolves an interpolation at a key, or returns MISSING to leave the default."""

    def section(self, cls: type, layers: list[Layer], path: str, owner: str = "") -> Any:
        hints = option_types(cls)
        for layer in layers:
            if not isinstance(layer.value, Mapping):
                raise RlplugError(f"{path} is a section. Set one of: {', '.join(join(path, key) for key in hints)}.")
            for name in layer.value if layer.strict else ():
                if name not in hints:
                    raise unknown(f"option{owner}", join(path, name), (join(path, key) for key in hints))
        layers = [replace(x, value=stored_defaults(cls) | x.value) if x.stored else x for x in layers]
        options = {}
        for f in options_of(cls):
            key = join(path, f.name)
            value = self._field(f, hints[f.name], [inner for layer in layers for inner in layer.at(f.name)], key)
            if value is not MISSING:
                options[f.name] = value
            elif f.default is MISSING and f.default_factory is MISSING:
                raise RlplugError(f"{key} has no default. Set it with {key}=...")
        return cls(**options)

    def _field(self, f: Field[Any], hint: Any, layers: list[Layer], key: str) -> Any:
        if not layers:
            return MISSING
        default = f.default if f.default_factory is MISSING else f.default_factory()
        stacked = layers if default is MISSING else [Layer(describe(default)), *layers]
        if kind := _kind(hint):
            return self._one(kind, stacked, key, default)
        if get_origin(hint) is dict and (kind := _kind(get_args(hint)[1])):
            return self._several(kind, stacked, key)
        if get_origin(hint) is dict and is_dataclass(get_args(hint)[1]):
            return self._labelled(get_args(hint)[1], stacked, key)
        if is_dataclass(hint):
            return self._plain(hint, stacked, key)
        value = layers[-1].value
        if get_origin(hint) is dict and all(isinstance(layer.value, Mapping) for layer in stacked):
            value = {name: item for layer in stacked for name, item in layer.value.items()}
        # Text is never expanded: a prompt may well hold "${x}".
        if isinstance(value, str) and "${" in value and not {hint, *get_args(hint)} & {str, Any, object}:
            value = self.expand(value, key)
        return value if value is MISSING else convert(value, hint, key)

    def _plain(self, cls: Any, layers: list[Layer], key: str) -> Any:
        return layers[-1].value if isinstance(layers[-1].value, cls) else self.section(cls, layers, key)

    def _labelled(self, cls: Any, layers: list[Layer], key: str) -> dict[str, Any]:
        """Sections under labels, in the order of their first mention. None removes one."""
        history: dict[str, list[Layer]] = {}
        for layer in layers:
            if not isinstance(layer.value, Mapping):
                raise RlplugError(f"{key} holds named sections, as in {key}.NAME.OPTION=VALUE.")
            for name, item in layer.value.items():
                history[name] = [] if item is None else history.get(name, []) + layer.at(name)
        return {name: self._plain(cls, given, join(key, name)) for name, given in history.items() if given}

    def _one(self, kind: str, layers: list[Layer], key: str, default: Any = MISSING) -> Any:
        if isinstance(made := layers[-1].value, Component):
            if made.kind != kind:
                raise RlplugError(f"{key} must be a {kind}, not a {type(made).__name__}.")
            if any(layer.command_line for layer in layers):
                raise RlplugError(f"{key} is given as an object, so set its options there and not by overrides.")
            return made
        layers = [x if isinstance(x.value, Mapping) else replace(x, value={TYPE: x.value}) for x in layers]
        name = next(layer.value[TYPE] for layer in reversed(layers) if TYPE in layer.value)
        own_default = isinstance(default, Component) and name == describe(default)[TYPE]
        cls: type = type(default) if own_default else registry().find(kind, name)
        applicable, selected = [], None
        for layer in layers:
            selected = layer.value.get(TYPE, selected)
            if ADD in layer.value:
                raise RlplugError(f"A run has one {kind}. Write {key}=NAME, without the plus.")
            if selected == name or TYPE not in layer.value:
                # A preset that names no component may serve several, but an option that none has is a typo.
                shared = layer.preset and TYPE not in layer.value
                ignored = {TYPE} | (_options_of_kind(kind) - option_types(cls).keys() if shared else set())
                options = {option: value for option, value in layer.value.items() if option not in ignored}
                applicable.append(replace(layer, value=options, strict=layer.strict and (shared or selected == name)))
        return self.section(cls, applicable, key, f" for the {kind} {name}:")

    def _several(self, kind: str, layers: list[Layer], key: str) -> dict[str, Any]:
        """Components under labels. A label is its component's name unless the entry has a type."""
        labels: list[str] = []
        history: list[Layer] = []
        for layer in layers:
            entries = dict(layer.value) if isinstance(layer.value, Mapping) else {TYPE: layer.value}
            listed, added = entries.pop(TYPE, MISSING), _names(entries.pop(ADD, None))
            typed = [name for name, item in entries.items() if not isinstance(item, Mapping) or TYPE in item]
            if listed is not MISSING:
                labels = _names(listed)
            elif not layer.command_line and (typed or not entries):
                labels = list(entries)
            labels = [name for name in dict.fromkeys(labels + added + typed) if entries.get(name, {}) is not None]
            for name in entries if layer.strict else ():
                if name not in labels and entries[name] is not None:
                    raise RlplugError(
                        f"{key}.{name} is not selected ({key} has: {', '.join(labels) or 'nothing'}). "
                        f"Check the spelling, or add it with +{key}={name}."
                    )
            history.append(replace(layer, value={name: item for name, item in entries.items() if item is not None}))
        return {
            label: self._one(kind, [Layer(label), *(x for layer in history for x in layer.at(label))], join(key, label))
            for label in labels
        }


def _kind(hint: Any) -> str | None:
    return hint.kind if isinstance(hint, type) and issubclass(hint, Component) else None


def _options_of_kind(kind: str) -> set[str]:
    return {f.name for entry in registry().entries[kind].values() for f in options_of(entry.value)}


def _names(value: Any) -> list[str]:
    return [] if value is None else [str(name) for name in (value if isinstance(value, list | tuple) else [value])]
