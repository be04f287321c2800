"""What a run was made from: hub commits, and hashes of local weights and of users' code."""

import inspect
import logging
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

from rlplug.api.environment import top_level_name
from rlplug.config.registry import registry
from rlplug.interfaces.component import Component, declared
from rlplug.interfaces.errors import RlplugError
from rlplug.runs.hashes import hash_definition, hash_location, module_file
from rlplug.runs.surroundings import hash_surroundings

logger = logging.getLogger(__name__)
Source: TypeAlias = dict[str, Any]
"""A `location`, with either its `hashes` by name or its `commit` on the hub.

That of a function which was given as an object also has its module's source, under `file`.
"""
Sources: TypeAlias = Mapping[str, Source]
"""By the config key of the option or the component."""


@runtime_checkable
class OnTheHub(Protocol):
    """A component whose `locations` may name repositories on the hub."""

    def pin(self, option: str, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Makes the option load one commit: an `earlier` record's, or else the present one. Returns its record."""


def trace(
    components: Mapping[str, Component], recorded: Sources, with_reference: bool, accept_changes: bool
) -> dict[str, Source]:
    """The sources as they are now. What comes from the hub is pinned to its `recorded` commit."""
    sources = {}
    for key, component in components.items():
        if source := _class_source(type(component)):
            sources[key] = source
        for option, name, value in _locations(component, key):
            if name == "model.reference" and not with_reference:
                continue
            source = _function_source(value) if callable(value) else _local_source(str(value))
            if source is None and isinstance(component, OnTheHub):
                earlier = recorded.get(name, {})
                earlier = earlier if earlier.get("location") == value else {}
                source = {"location": value} | _pinned(component, option, earlier, accept_changes)
            if source:
                sources[name] = source
    return sources


def surroundings(components: Mapping[str, Component]) -> dict[str, str]:
    """For `rlplug compare`. A resumed run is not held to them, since its script changes in order to resume."""
    objects: dict[str, Any] = {key: component for key, component in components.items() if _is_users(type(component))}
    for key, component in components.items():
        objects |= {name: value for _, name, value in _locations(component, key) if callable(value)}
    return {key: hash_surroundings(value, _is_users) for key, value in objects.items()}


def what_changed(was: Sources, now: Sources) -> list[str]:
    changes = []
    for key in (key for key in now if key in was):
        before, after = _in_one_form(was[key], now[key])
        if "hashes" in before and "hashes" in after:
            names = [x for x in before["hashes"] | after["hashes"] if before["hashes"].get(x) != after["hashes"].get(x)]
            if len(before["hashes"]) == 1 and [*before["hashes"].values()] == [*after["hashes"].values()]:
                continue  # A file that has only been renamed.
            if names:
                changes.append(f"{key} ({', '.join(names[:4])}{', …' * (len(names) > 4)} in {after['location']})")
        elif "commit" in before and "commit" in after:
            if before["commit"] != after["commit"]:
                changes.append(f"{key} (commit {before['commit']:.10} -> {after['commit']:.10} of {after['location']})")
        elif "commit" in before and Path(before["location"]).absolute() == Path(after["location"]):
            changes.append(f"{key} (a local folder now hides {before['location']} on the hub)")
    return changes


def require_consent(changes: Sequence[str], run_dir: Path, accept_changes: bool) -> None:
    if changes and not accept_changes:
        raise RlplugError(
            f"Changed since {run_dir} was trained: {'; '.join(changes)}. "
            "Restore that, or add accept_changes=true to go on with it."
        )
    if changes:
        logger.warning("Going on with what has changed since %s was trained: %s.", run_dir, "; ".join(changes))


def check_trained_model(
    components: Mapping[str, Component], recorded: Sources, run_dir: Path, accept_changes: bool
) -> None:
    """For evaluation and export, which use only some of a run's components, and may be given others."""
    if not recorded:
        return
    now = trace(components, recorded, with_reference=False, accept_changes=accept_changes)
    # Another reward is the user's choice. The model must be the checkpoint's base, wherever it is now.
    same = {
        key: source
        for key, source in now.items()
        if key.startswith("model.") or (key in recorded and _stands_for(source, recorded[key]))
    }
    require_consent(what_changed(recorded, same), run_dir, accept_changes)
    if unused := what_changed(recorded, _rehashed_files(recorded, now.keys())):
        logger.warning("Changed since %s was trained, but not used here: %s.", run_dir, "; ".join(unused))


def _rehashed_files(recorded: Sources, skipped: Collection[str]) -> Sources:
    files = {key: Path(source["location"]) for key, source in recorded.items() if key not in skipped}
    return {key: _path_source(file) for key, file in files.items() if file.is_file()}


def _in_one_form(was: Source, now: Source) -> tuple[Source, Source]:
    """A function may be given as an object once, and another time be loaded by the module:NAME that the run stored."""
    if Path(was["location"]).is_absolute() == Path(now["location"]).is_absolute():
        return was, now
    return was.get("file", was), now.get("file", now)


def _stands_for(now: Source, was: Source) -> bool:
    """Whether it is in the same place, or has moved with its project's folder."""
    was, now = _in_one_form(was, now)
    new, old = Path(now["location"]).absolute(), Path(was["location"]).absolute()
    return new == old or (new.name == old.name and not old.exists())


def _locations(component: Component, key: str) -> Iterator[tuple[str, str, Any]]:
    """Each option, key and value. An option may list several."""
    for option in sorted(declared(type(component), "locations")):
        if isinstance(value := getattr(component, option), list | tuple):
            yield from ((option, f"{key}.{option}.{index}", item) for index, item in enumerate(value))
        elif value:
            yield option, f"{key}.{option}", value


def _pinned(component: OnTheHub, option: str, earlier: Source, accept_changes: bool) -> Source:
    try:
        return component.pin(option, earlier)
    except RlplugError as error:
        if "commit" not in earlier:
            raise
        if not accept_changes:
            raise RlplugError(
                f"The run was trained on commit {earlier['commit']} of {earlier['location']}, which cannot be had. "
                f"Add accept_changes=true to go on with the present one. {error}"
            ) from error
        return component.pin(option, {})


def _path_source(path: Path) -> Source:
    return {"location": str(path.absolute()), "hashes": hash_location(path.absolute())}


def _local_source(location: str) -> Source | None:
    """For PATH, PATH:NAME, or module:NAME outside the installed packages."""
    place, colon, _ = location.rpartition(":")
    for path in (Path(text).expanduser() for text in (location, place * place.endswith(".py")) if text):
        if path.exists():
            return _path_source(path)
    top, *inner = place.split(".")
    # Without importing it, since a reward's module runs only in its worker.
    if colon and top.isidentifier() and (spec := PathFinder.find_spec(top)):
        folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
        stems = [folder.joinpath(*inner) for folder in folders] or [Path(str(spec.origin)).with_suffix("")]
        if (file := next(filter(None, map(module_file, stems)), None)) and not _is_installed(top, file):
            return _path_source(file)
    return None


def _class_source(cls: type[Component]) -> Source | None:
    """A component that is named by its file or module goes by that. An object goes by its classes' text."""
    if cls.kind and ":" in (name := registry().name_of(cls)) and (source := _local_source(name)):
        return source
    return _definitions_source(cls.__mro__)


def _function_source(function: Any) -> Source | None:
    function = inspect.unwrap(getattr(function, "func", function))  # A partial has no text of its own.
    source = _definitions_source([function] if inspect.isroutine(function) else type(function).__mro__)
    if source and (file := _local_source(source["location"])):
        source["file"] = file
    return source


def _definitions_source(definitions: Sequence[Any]) -> Source | None:
    hashes = {each.__name__: digest for each in definitions if _is_users(each) and (digest := hash_definition(each))}
    return {"location": f"{definitions[0].__module__}:{definitions[0].__name__}", "hashes": hashes} if hashes else None


def _is_users(definition: Any) -> bool:
    module = str(getattr(definition, "__module__", "builtins"))
    return not _is_installed(module.partition(".")[0], Path(getattr(sys.modules.get(module), "__file__", None) or ""))


def _is_installed(top: str, file: Path) -> bool:
    """Such code has a version, and an upgrade must not keep a run from resuming."""
    if top in sys.stdlib_module_names or top in map(top_level_name, registry().plugins):
        return True
    return bool({"site-packages", "dist-packages"} & set(file.parts))
