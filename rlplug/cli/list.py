"""`rlplug list`: prints the installed components and presets, and describes their options."""

import argparse
import inspect
import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from rlplug.config.docstrings import find_option
from rlplug.config.registry import registry
from rlplug.config.values import describe
from rlplug.interfaces.component import options_of
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.hookspecs import KEYS, KINDS, PRESET_KINDS
from rlplug.interfaces.keys import TYPE, flatten
from rlplug.interfaces.settings import Config
from rlplug.toolkit.terminal import printable

EXAMPLES = """examples:
  rlplug list                  every component and preset, with its defaults
  rlplug list loss             those of one kind
  rlplug list loss=clipped     what one component does, and what each of its options means
  rlplug list algorithm=dapo   the settings in a preset
  rlplug list trainer          the same for trainer, eval, shaping, or one key such as trainer.lr
"""
WIDTH = 110


def main(arguments: Sequence[str]) -> None:
    kinds = [*KINDS, *PRESET_KINDS]
    parser = argparse.ArgumentParser(
        prog="rlplug list",
        description="Components and presets, with their options.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("kind", nargs="?", help=f"KIND, KIND=NAME or a key. The kinds are {', '.join(kinds)}")
    subject = parser.parse_args(arguments).kind
    if subject is None:
        print(printable("\n\n".join(_section(kind) for kind in kinds if registry().entries[kind])))
        return

    key, _, name = subject.partition("=")
    kind = {each: kind for kind, each in KEYS.items()}.get(key, key)
    if kind not in kinds:
        text = _core_keys(key, kinds)
    elif name:
        text = _entry(kind, name)
    else:
        text = f"{_section(kind)}\n\nFor what one of these does, and its options' meanings: rlplug list {key}=NAME"
    print(printable(text))


def _core_keys(section: str, kinds: list[str]) -> str:
    """The described options of a section that is no component, such as `trainer`, or one such option."""
    settings = option_defaults(Config)
    chosen = [setting for setting in settings if setting.startswith((f"{section}.", f"{section}="))]
    if chosen:
        return "\n".join(_described(Config, setting, prefix="") for setting in chosen)
    start, dot, _ = section.partition(".")
    if not dot:
        raise unknown("kind", section, [*kinds, "trainer", "eval", "shaping"])
    if start in KINDS:
        raise RlplugError(f"The options of {start} depend on the component. Name one: rlplug list {start}=NAME")
    raise unknown("key", section, [setting.partition("=")[0] for setting in settings])


def _entry(kind: str, name: str) -> str:
    """A preset's file, or a component's docstring and its described options."""
    entries = registry().entries[kind]
    if name not in entries:
        raise unknown(kind, name, entries)
    value = entries[name].value
    if isinstance(value, Path):
        return value.read_text(encoding="utf-8-sig").rstrip()

    key = KEYS[kind]
    prefix = f"{key}.{name}." if kind in ("reward", "tracker", "processor") else f"{key}."
    lines = [f"{key}={name} ({entries[name].package})", ""]
    if summary_of(value):
        lines += [inspect.cleandoc(value.__doc__), ""]
    shared_options = option_defaults(KINDS[kind][0])
    own_first = sorted(option_defaults(value), key=lambda setting: setting in shared_options)
    lines += [_described(value, setting, prefix) for setting in own_first]
    return "\n".join(lines).rstrip()


def _described(cls: type, setting: str, prefix: str) -> str:
    """`KEY=DEFAULT`, and below it the option's choices and docstring."""
    option = find_option(cls, setting.partition("=")[0])
    choices = re.search(r"Literal\[(.*?)\]", option.annotation)
    sentences = [f"One of {choices[1]}."] if choices else []
    words = " ".join([*sentences, option.docstring]).split()
    if not words:
        return prefix + setting
    return f"{prefix}{setting}\n{_wrapped(words, indent=4)}"


def _section(kind: str) -> str:
    """A heading, the options that all components of this kind take, and each component with its own options."""
    key = KEYS.get(kind, kind)
    lines = [kind if key == kind else f"{kind} (the key is {key})"]
    has_options = kind in KINDS  # A preset has none.
    shared_options = option_defaults(KINDS[kind][0]) if has_options else []
    if shared_options:
        lines.append(_wrapped(["all take:", *shared_options], indent=2))
    for name, entry in sorted(registry().entries[kind].items()):
        lines.append(f"  {name} ({entry.package}): {summary_of(entry.value)}")
        if has_options:
            own_options = [text for text in option_defaults(entry.value) if text not in shared_options]
            if own_options:
                lines.append(_wrapped(own_options, indent=6))
    return "\n".join(lines)


def summary_of(value: type | Path) -> str:
    """The first line of a component's docstring, or the comment in a preset's first line."""
    if isinstance(value, Path):
        first_line = value.read_text(encoding="utf-8-sig").partition("\n")[0]
        return first_line.removeprefix("#").strip() if first_line.startswith("#") else ""
    first_line = (value.__doc__ or "").strip().partition("\n")[0]
    if first_line.startswith(f"{value.__name__}("):  # A dataclass without a docstring gets its signature as one.
        return ""
    return first_line


def option_defaults(cls: type) -> list[str]:
    """`KEY=DEFAULT` for each option. A required one has `???`, and a nested component has its name."""
    texts = []
    for option in options_of(cls):
        default = option.default if option.default_factory is MISSING else option.default_factory()
        if default is MISSING:
            texts.append(f"{option.name}=???")
            continue
        described = describe(default, absolute=False)
        if isinstance(described, dict) and TYPE in described:
            texts.append(f"{option.name}={described[TYPE]}")
        else:
            texts += [f"{key}={_as_typed(value)}" for key, value in flatten(described, option.name).items()]
    return texts


def _as_typed(value: Any) -> str:
    """A single word as it is, and anything else as JSON."""
    if isinstance(value, str) and value and " " not in value:
        return value
    return json.dumps(value, separators=(",", ":"))


def _wrapped(words: list[str], indent: int) -> str:
    space = " " * indent
    return textwrap.fill(" ".join(words), WIDTH, initial_indent=space, subsequent_indent=space, break_on_hyphens=False)
