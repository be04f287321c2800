"""Local files that a config names, as PATH or FILE.py:NAME. A run stores them as absolute paths."""

import os
from pathlib import Path

YAML = (".yaml", ".yml")


def split(location: str) -> tuple[str, str]:
    """The path, and any `:NAME` after it."""
    source, colon, name = location.rpartition(":")
    return (source, colon + name) if source.endswith(".py") else (location, "")


def exists(location: str) -> bool:
    return os.path.exists(os.path.expanduser(split(location)[0]))


def absolute_path(path: str | Path) -> str:
    """A link is not followed at the end, since its target may lack the suffix that tells a file's format."""
    whole = Path(os.path.expanduser(path)).absolute()
    if ".." not in whole.parts:
        return str(whole)
    return str(whole.resolve() if whole.name == ".." else whole.parent.resolve() / whole.name)


def absolute(location: str) -> str:
    """Text that names nothing local, such as a hub model or a module, stays as it is."""
    path, name = split(location)
    return absolute_path(path) + name if name or exists(path) else location


def absolute_presets(names: str) -> str:
    """The names of presets, between commas, of which some may be files."""
    return ",".join(absolute_path(name) if name.endswith(YAML) else name for name in names.split(","))


def canonical(location: str, origin: Path) -> str:
    """The same for all spellings of one file, in the config of a run that was started in `origin`."""
    path, name = split(location)
    places = (os.path.join(folder, os.path.expanduser(path)) for folder in (origin, Path.cwd()))
    found = next(filter(os.path.exists, places), None) if path else None
    return os.path.realpath(found) + name if found else location


def shortest(location: str, origin: Path) -> str:
    """The canonical spelling, from the working folder if it lies below that."""
    return canonical(location, origin).removeprefix(f"{Path.cwd()}/")


def relocated(location: str, origin: Path) -> str:
    """Where to find what a run stored, if it was started in what is now `origin`.

    Runs of format 1 hold relative paths. And a project's folder may have moved, with the run and its files in it.
    """
    path, name = split(location)
    if not os.path.isabs(path):
        return absolute_path(origin / path) + name if path and os.path.exists(origin / path) else location
    if not os.path.exists(path):
        parts = Path(path).parts
        for start in range(1, len(parts)):
            if os.path.exists(moved := origin.joinpath(*parts[start:])):
                return f"{moved}{name}"
    return location
