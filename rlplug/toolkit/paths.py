"""Checks on the paths that users type."""

import os
from difflib import get_close_matches
from pathlib import Path

from rlplug.interfaces.errors import RlplugError


def existing_path(path: str | Path, option: str) -> Path:
    """`path` with `~` expanded, or an error that names `option` and the nearest real paths."""
    path = Path(path).expanduser()
    if path.exists():
        return path
    hint = f" Did you mean {' or '.join(near)}?" if (near := nearest_paths(path)) else ""
    raise RlplugError(f"{option}: '{path}' does not exist.{hint}")


def nearest_paths(path: Path) -> list[str]:
    """Respellings of the first part of `path` that does not exist."""
    missing = next(part for part in [path, *path.parents] if part.parent.is_dir())
    names = get_close_matches(missing.name, [entry.name for entry in missing.parent.glob("*")], n=3)
    return [str(missing.with_name(name) / path.relative_to(missing)) for name in names]


def cache_folder() -> Path:
    """For what rlplug makes once and can make again."""
    folder = Path(os.environ.get("RLPLUG_CACHE") or "~/.cache/rlplug").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
