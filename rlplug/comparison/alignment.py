"""Takes out of runs' configs what differs only by rlplug's version or by where their files were."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

from rlplug.comparison.runs import Run, written
from rlplug.config.locations import split
from rlplug.config.stored import Gap, aligned, canonical, origin_of
from rlplug.interfaces.keys import TYPE


def comparable(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """The runs, and notes on what was taken out though it may have changed a result."""
    configs, gaps = aligned([canonical(run.sections, origin_of(run.path, run.sections)) for run in runs])
    notes = [*_by_content(runs, configs), *map(_note, gaps), *_given_as_objects(runs)]
    return [replace(run, sections=config) for run, config in zip(runs, configs, strict=True)], notes


def _by_content(runs: Sequence[Run], configs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """In `configs`, gives files of equal content one location, and marks each version of one that has changed."""
    older = {key for run in runs for key in _objects(run) if key not in run.info.get("surroundings", {})}
    found = [each for run, config in zip(runs, configs, strict=True) for each in _sources(run, config, older)]
    first: dict[tuple[str, str, str], str] = {}
    contents: dict[tuple[str, str], set[str]] = defaultdict(set)
    for key, section, name, content, is_hashed in found:
        path, inner = split(section[name])
        # Classes and functions that a module's name stands for share that module's hash.
        if is_hashed and (inner or not (":" in path or name == TYPE)):
            section[name] = first.setdefault((key, content, inner), section[name])
        contents[key, section[name]].add(content)
    for key, section, name, content, _ in found:
        if len(contents[key, section[name]]) > 1:
            section[name] += f"@{zlib.crc32(content.encode()):08x}"
    for (key, location), versions in contents.items():
        if len(versions) > 1:
            yield f"{key} ({location}) changed between runs, so each version is a method of its own."


def _objects(run: Run) -> list[str]:
    """The keys of what was given as a Python object. Its location is module:NAME, and a file's its absolute path."""
    sources = run.info.get("sources", {}).items()
    return [key for key, source in sources if "hashes" in source and not Path(source["location"]).is_absolute()]


def _given_as_objects(runs: Sequence[Run]) -> Iterator[str]:
    for key in dict.fromkeys(key for run in runs for key in _objects(run)):
        yield (
            f"{key} was given as a Python object. Runs that differ only in a list, dict or array that it reads are "
            "pooled: make that an option, or compare them as FILE.py:NAME."
        )


def _sources(run: Run, config: dict[str, Any], older: set[str]) -> Iterator[tuple[str, Any, Any, str, bool]]:
    """Each key, where its text is, its content, and whether that is files' hashes.

    For the `older` keys, some run did not record its object's surroundings.
    """
    sources = run.info.get("sources", {})
    around = {key: run.info["surroundings"][key] for key in _objects(run) if key not in older}
    for key, source in sources.items():
        if place := _place(config, key):
            content = json.dumps(sorted(source["hashes"].values()) if "hashes" in source else source.get("commit"))
            yield key, *place, content + around.get(key, ""), bool(source.get("hashes"))
    for key, package in run.info.get("packages_of", {}).items():
        if key not in sources and (place := _place(config, key)) and package in run.info["plugins"]:
            yield key, *place, str(run.info["plugins"][package]["source_hash"]), False


def _place(config: Any, key: str) -> tuple[Any, Any] | None:
    """The container and the name of the text at a key. A component's is its type."""
    section: Any = None
    name: int | str = ""
    value = config
    for part in key.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            section, name, value = value, int(part), value[int(part)]
        elif isinstance(value, dict) and part in value:
            section, name, value = value, part, value[part]
        else:
            return None
    if isinstance(value, dict) and TYPE in value:
        return value, TYPE
    return (section, name) if isinstance(value, str) else None


def _note(gap: Gap) -> str:
    acted = "" if gap.acted_as is MISSING else f" They acted as with {written(gap.acted_as)}."
    return f"Some runs are older than {gap.key}, and count with those that have {written(gap.taken_as)}.{acted}"
