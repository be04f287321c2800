"""`rlplug list [KIND]`"""

import argparse
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from rlplug.config.registry import registry
from rlplug.config.values import describe
from rlplug.interfaces.component import options_of
from rlplug.interfaces.errors import unknown
from rlplug.interfaces.hookspecs import KEYS, KINDS, PRESET_KINDS
from rlplug.interfaces.keys import TYPE, flatten
from rlplug.toolkit.terminal import printable


def main(arguments: Sequence[str]) -> None:
    kinds = [*KINDS, *PRESET_KINDS]
    parser = argparse.ArgumentParser(prog="rlplug list", description="Components and presets, with their options.")
    parser.add_argument("kind", nargs="?", help=", ".join(kinds))
    kind = parser.parse_args(arguments).kind
    if kind not in (None, *kinds):
        raise unknown("kind", kind, kinds)
    sections = [_section(each) for each in ([kind] if kind else kinds) if kind or registry().entries[each]]
    print(printable("\n\n".join("\n".join(lines) for lines in sections)))


def _section(kind: str) -> Iterator[str]:
    yield kind if KEYS.get(kind, kind) == kind else f"{kind} (the key is {KEYS[kind]})"
    shared = option_defaults(KINDS[kind][0]) if kind in KINDS else []
    if shared:
        yield _wrapped(["all", "take:", *shared], 2)
    for name, entry in sorted(registry().entries[kind].items()):
        yield f"  {name} ({entry.package}): {summary_of(entry.value)}"
        if kind in KINDS and (own := [text for text in option_defaults(entry.value) if text not in shared]):
            yield _wrapped(own, 6)


def summary_of(value: type | Path) -> str:
    if isinstance(value, Path):
        first = value.read_text(encoding="utf-8-sig").partition("\n")[0]
        return first.removeprefix("#").strip() if first.startswith("#") else ""
    text = (value.__doc__ or "").strip().partition("\n")[0]
    return "" if text.startswith(f"{value.__name__}(") else text  # A dataclass's stand-in is its signature.


def option_defaults(cls: type) -> list[str]:
    texts = []
    for f in options_of(cls):
        default = f.default if f.default_factory is MISSING else f.default_factory()
        if default is MISSING:
            texts.append(f"{f.name}=???")
        elif isinstance(described := describe(default, absolute=False), dict) and TYPE in described:
            texts.append(f"{f.name}={described[TYPE]}")
        else:
            texts += [f"{key}={_written(value)}" for key, value in flatten(described, f.name).items()]
    return texts


def _written(value: Any) -> str:
    plain = isinstance(value, str) and value and " " not in value
    return str(value) if plain else json.dumps(value, separators=(",", ":"))


def _wrapped(words: list[str], indent: int) -> str:
    space = " " * indent
    return textwrap.fill(" ".join(words), 110, initial_indent=space, subsequent_indent=space, break_on_hyphens=False)
