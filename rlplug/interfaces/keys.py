"""Dotted keys, such as `trainer.lr`, and the nested settings that they stand for."""

from collections.abc import Iterable, Mapping
from typing import Any

TYPE = "type"
"""The key under which a section names its component."""


def join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def within(key: str, keys: Iterable[str]) -> bool:
    """Whether a dotted key is one of `keys`, or lies below one."""
    return any(key == other or key.startswith(f"{other}.") for other in keys)


def flatten(tree: Any, path: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys. A component in a list goes by its index, and any other list is one value."""
    if isinstance(tree, list) and tree and all(isinstance(item, Mapping) and TYPE in item for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping) or (path and not tree):
        return {path: tree}
    return {key: leaf for name, item in tree.items() for key, leaf in flatten(item, join(path, name)).items()}
