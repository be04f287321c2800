"""Whether a run may resume under the config that it is given."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlplug.config import locations
from rlplug.config.classes import is_target
from rlplug.config.stored import origin_of
from rlplug.config.values import describe, is_location
from rlplug.interfaces.component import options_of, stored_defaults, walk
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.hookspecs import PRESET_KINDS
from rlplug.interfaces.keys import TYPE, flatten, join, within
from rlplug.interfaces.settings import Config
from rlplug.runs.folder import RunFolder


def check_unchanged(folder: RunFolder, config: Config) -> None:
    if changed := changed_keys(folder, config):
        changes = "; ".join(f"{key}: {was!r} -> {now!r}" for key, (was, now) in list(changed.items())[:6])
        raise RlplugError(f"The config differs from {folder.path}'s ({changes}). Undo that, or use a new run_dir.")


def changed_keys(folder: RunFolder, config: Config) -> dict[str, tuple[Any, Any]]:
    """The stored value and the present one, of those that must stay the same."""
    was, now = flatten(stored := folder.config()), flatten(describe(config))
    for path, section in walk(config):
        if (defaults := stored_defaults(type(section))) and any(within(key, [path]) for key in was):
            was = flatten(defaults, path) | was
    # An option added since the run began is no change, but a further entry is, such as a reward or a keyword.
    options = (join(path, option.name) for path, section in walk(config) for option in options_of(section))
    free = config.may_change() + [option for option in options if not any(within(key, [option]) for key in was)]
    # What a preset says is compared key by key, so its file may be anywhere.
    free += [kind for kind in PRESET_KINDS if _preset_names(was.get(kind)) == _preset_names(now[kind])]
    origin, sources = origin_of(folder.path, stored), folder.info().get("sources", {})
    for key in _locations(config, now):
        if _has_only_moved(was.get(key), now.get(key), key.removesuffix(f".{TYPE}"), origin, sources):
            free.append(key)
    pairs = {key: (was.get(key), now.get(key)) for key in was | now if not within(key, free)}
    return {key: (before, after) for key, (before, after) in pairs.items() if before != after}


def _preset_names(names: str | None) -> list[str]:
    return [os.path.basename(name) for name in (names or "").split(",")]


def _locations(config: Config, flat: Mapping[str, Any]) -> Iterator[str]:
    for path, section in walk(config):
        yield from (join(path, f.name) for f in options_of(section) if is_location(type(section), f.name))
        if is_target(flat.get(join(path, TYPE))):
            yield join(path, TYPE)


def _has_only_moved(was: Any, now: Any, key: str, origin: Path, sources: Mapping[str, Any]) -> bool:
    """Whether a location may stand for the stored one. `sources` are what the run has recorded of their content."""
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        pairs = enumerate(zip(was, now, strict=True))
        return all(old == new or _has_only_moved(old, new, join(key, n), origin, sources) for n, (old, new) in pairs)
    if not (isinstance(was, str) and isinstance(now, str) and locations.exists(now)):
        return False
    (old, old_name), (new, new_name) = locations.split(was), locations.split(now)
    if old_name != new_name:
        return False
    if key in sources:
        return "hashes" in sources[key]  # Those are compared next. A hub commit cannot be, with a local folder.
    if locations.exists(found := locations.canonical(was, origin)):
        return found == locations.canonical(now, origin)
    return os.path.isabs(old) or Path(old).name == Path(new).name
