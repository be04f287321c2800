"""The configs that a defaults list or an override can name: users' files, installed presets, and components."""

import logging
import os
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from rlplug.config.locations import YAML, absolute_path
from rlplug.config.registry import Entry, registry
from rlplug.config.user_yaml import read_settings
from rlplug.interfaces.hookspecs import GROUPS, PRESET_KINDS
from rlplug.interfaces.keys import TYPE

logger = logging.getLogger("rlplug.config")
CONF = Path(str(files("rlplug.conf")))
_SLASH = "\N{DIVISION SLASH}"


def name_of_file(file: str | Path) -> str:
    """A config's path for a file anywhere. It holds no "/", from which Hydra would derive a group and a package."""
    return absolute_path(file).replace("/", _SLASH)


def shown(text: str) -> str:
    return text.replace(_SLASH, "/")


@dataclass
class Catalogue:
    """A config's path is `GROUP/NAME`, as in Hydra. A user's file goes before what is installed."""

    folders: dict[Path, str] = field(default_factory=dict)
    """The search path, with what put each folder on it."""

    def search(self, place: str, provider: str) -> None:
        """Adds a folder, `file://FOLDER` or `pkg://PACKAGE`."""
        try:
            is_package = place.startswith("pkg://")
            package, _, inner = place.removeprefix("pkg://").partition("/")
            folder = Path(str(files(package) / inner) if is_package else absolute_path(place.removeprefix("file://")))
        except (ImportError, TypeError, ValueError):
            folder = None
        if folder and folder.is_dir():
            self.folders.setdefault(folder, provider)
        else:
            logger.warning("%s names %s, which does not exist.", provider, place)

    def users_file(self, path: str) -> Path | None:
        if path.startswith(_SLASH):
            return Path(shown(path))
        return next((file for folder in self.folders if (file := _file(folder, path))), None)

    def is_stored(self, path: str) -> bool:
        """Whether it is a run's own config, in which `${...}` is text."""
        file = self.users_file(path)
        return file is not None and file.name == "config.yaml" and file.with_name("run.json").is_file()

    def has(self, path: str) -> bool:
        return bool(self.users_file(path) or _installed(path))

    def has_group(self, group: str) -> bool:
        return group in (*GROUPS, *PRESET_KINDS) or any((folder / group).is_dir() for folder in self.folders)

    def options(self, group: str) -> list[str]:
        own = [file.stem for folder in self.folders for file in (folder / group).glob("*") if file.suffix in YAML]
        return sorted({*own, *_entries(group)})

    def beside(self, path: str, name: str) -> str:
        """What a defaults list means by `name`, if it is in a file that was given by its place."""
        file = _file(Path(shown(path)).parent, name) if path.startswith(_SLASH) else None
        return name_of_file(file) if file and ("/" not in name or name.startswith(".")) else name

    def read(self, path: str) -> tuple[dict[str, Any], str | None]:
        """A config's settings, and the package that its header names or implies."""
        (group, _, name), file, entry = path.rpartition("/"), self.users_file(path), _installed(path)
        if entry and not file and group in PRESET_KINDS:
            file = entry.value
        settings, package = read_settings(file) if file else ({}, None)
        if entry and group in GROUPS and package is None:
            settings = {TYPE: name} | settings  # loss/gspo.yaml is about GSPO.
        return settings, package or ("_global_" if group.partition("/")[0] in PRESET_KINDS else None)


def _installed(path: str) -> Entry | None:
    group, _, name = path.rpartition("/")
    return _entries(group).get(name)


def _entries(group: str) -> dict[str, Entry]:
    return registry().entries.get(group, {}) if group in (*GROUPS, *PRESET_KINDS) else {}


def _file(folder: Path, path: str) -> Path | None:
    names = [path] if path.endswith(YAML) else [f"{path}{suffix}" for suffix in YAML]
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)
