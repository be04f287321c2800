"""Reads overrides in Hydra's grammar into nested settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from rlplug.config.merge import ADD
from rlplug.config.values import TYPE
from rlplug.interfaces.errors import RlplugError


def parse(lines: Sequence[str]) -> list[Override]:
    parser = OverridesParser.create()
    parsed = []
    for line in lines:
        try:
            parsed += parser.parse_overrides([line])
        except HydraException as error:
            raise RlplugError(
                f"Cannot read the override {line!r}. Write KEY=VALUE, and quote text that has commas, "
                """brackets or accents: 'task.system="Be brief, please."'"""
            ) from error
    return parsed


def settings(overrides: Sequence[Override]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for override in overrides:
        if override.is_sweep_override():
            raise RlplugError(
                f"{override.input_line} lists several values. Add -m to sweep them, "
                "put a list in [brackets], or put text in quotes."
            )
        key, value = override.package or override.key_or_group, override.value()
        if override.is_delete():
            assign(tree, key if value is None else f"{key}.{value}", None)
        elif override.is_add() and key in ("reward", "eval.reward", "eval.tasks"):
            added = _section(tree, key.split(".")).setdefault(ADD, [])
            added += value if isinstance(value, list) else [value]
        else:
            assign(tree, key, value)
    return tree


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key. `loss=gspo` and `loss.clip_high=1` end in one section, in either order."""
    *parents, name = key.split(".")
    section = _section(tree, parents)
    if isinstance(value, Mapping):
        _section(section, [name])
        for inner, item in value.items():
            assign(section, f"{name}.{inner}", item)
    elif isinstance(section.get(name), dict) and value is not None:
        section[name][TYPE] = value
    else:
        section[name] = value


def _section(tree: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        if not isinstance(tree.setdefault(name, {}), dict):
            tree[name] = {TYPE: tree[name]}
        tree = tree[name]
    return tree
