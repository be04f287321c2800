"""Takes out of runs' configs what differs only by rlplug's version or by where their files were."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, replace
from typing import Any

from rlplug.comparison.runs import Run, written
from rlplug.config.locations import split
from rlplug.config.stored import Gap, aligned, canonical, origin_of
from rlplug.interfaces.keys import TYPE


def comparable(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """The runs, and notes on what was taken out though it may have changed a result."""
    configs, gaps = aligned([canonical(run.sections, origin_of(run.path, run.sections)) for run in runs])
    notes = [*_by_content(runs, configs), *map(_note, gaps)]
    return [replace(run, sections=config) for run, config in zip(runs, configs, strict=True)], notes


def _by_content(runs: Sequence[Run], configs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Gives files of equal content one location in `configs`, and names each location whose content has changed."""
    first: dict[tuple[str, str, str], str] = {}
    contents: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run, config in zip(runs, configs, strict=True):
        for key, source in run.info.get("sources", {}).items():
            if not (place := _place(config, key)):
                continue
            section, name = place
            content = json.dumps(sorted(source["hashes"].values()) if "hashes" in source else source.get("commit"))
            contents[key, section[name]].add(content)
            path, inner = split(section[name])
            # Classes and functions that a module's name stands for share that module's hash.
            if source.get("hashes") and (inner or not (":" in path or name == TYPE)):
                section[name] = first.setdefault((key, content, inner), section[name])
    for (key, location), found in contents.items():
        if len(found) > 1:
            yield f"{key} ({location}) changed between runs."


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
