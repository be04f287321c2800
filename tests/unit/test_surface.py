"""Pins what the manual and its generated reference show. Run this file to write `tests/surface.txt` anew.

An option may get another default, and a function further parameters that have defaults. Any other line that goes or
changes needs its upgrade step in CHANGELOG.md.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import io
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

import rlplug
from rlplug import Config
from rlplug.cli import COMMANDS, main
from rlplug.cli.list import option_defaults
from rlplug.config.registry import registry
from rlplug.interfaces import hookspecs

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests/surface.txt"


@functools.cache
def words_in_the_manual():
    """Those in code blocks and between backticks."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/tutorials/*.md")]
    pages += ROOT.glob("plugins/*/README.md")
    text = "".join(page.read_text(encoding="utf-8") for page in pages if page.name != "architecture.md")
    text += "".join(runpy.run_path(str(ROOT / "docs/site/reference.py"))["pages"]().values())
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.DOTALL))
    return {*re.findall(r"\w+", code), *re.findall(r"(?<![\w-])--?[a-z-]+", code)}


def is_shown(line):
    """Whether the manual has the name, option or flag that a line of the surface is about."""
    subject = re.sub(r" \(\S+\)", "", line).partition("(")[0]  # Without a package or parameters.
    words = subject.split()
    if "=" in words[0]:  # KIND=NAME, and perhaps OPTION=DEFAULT.
        parts = [words[0].partition("=")[2], *(word.partition("=")[0] for word in words[1:2])]
    else:
        parts = [words[2 if words[0] == "rlplug" else min(1, len(words) - 1)].partition("=")[0]]
    return all(part.rpartition(".")[2] in words_in_the_manual() for part in parts)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def names():
    for module in map(import_module, ("rlplug", "rlplug.toolkit", "rlplug.testing")):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (signature(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value) and value.__module__.startswith("rlplug"):
                yield from (f"{path}.{member}" for member in members(value))


def members(cls):
    """With those of a base that is not public itself."""
    own = {}
    for each in reversed(cls.__mro__):
        if each is cls or (each.__module__.startswith("rlplug") and each.__name__ not in rlplug.__all__):
            own |= dict.fromkeys(inspect.get_annotations(each)) | dict(vars(each))
    if issubclass(cls, enum.Enum):
        own = dict(cls.__members__)
    for name, value in own.items():
        if not name.startswith("_"):
            yield name + (signature(value) if inspect.isfunction(value) else "")


def keys():
    yield from (f"key {key}" for key in option_defaults(Config))
    for kind, entries in sorted(registry().entries.items()):
        shared = option_defaults(hookspecs.KINDS[kind][0]) if kind in hookspecs.KINDS else []
        yield from (f"key {kind}.{option}" for option in shared)
        for name, entry in sorted(entries.items()):
            own = (
                [x for x in option_defaults(entry.value) if x not in shared]
                if dataclasses.is_dataclass(entry.value)
                else []
            )
            yield from (f"{kind}={name} ({entry.package}) {option}".strip() for option in ["", *own])


def commands():
    for command in COMMANDS:
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            main([command, "--help"])
        flags = re.findall(r"(?:^  |, )(--?[a-z-]+)", text.getvalue(), re.MULTILINE)
        yield from (f"rlplug {command} {flag}" for flag in dict.fromkeys(flags))


def surface():
    hooks = (f"hook {name}{signature(hook)}" for name, hook in vars(hookspecs).items() if name.startswith("rlplug_"))
    return [*names(), *hooks, *keys(), *commands()]


def shown():
    return list(filter(is_shown, surface()))


def facts(lines):
    """Pairs of a name and its default or its parameters. One line may hold several options or flags."""
    for line in lines:
        if found := re.fullmatch(r"(\w+=\S+ \(\S+\)|key|rlplug \w+)( .*)?", line):
            yield found[1], ""
            for word in re.findall(r'(?:"(?:\\.|[^"\\])*"|\S)+', found[2] or ""):
                option, equals, default = word.partition("=")
                yield f"{found[1]} {option}", equals + default
        else:
            name, bracket, parameters = line.partition("(")
            yield name, bracket + parameters


def still_serves(old, new):
    """Whether a call or a config that was written for `old` works with `new`."""
    if old.startswith("(") and old != new:
        start = old.removesuffix(")") + ", " * (old != "()")
        added = re.sub(r"\([^()]*\)", "", new.removeprefix(start).removesuffix(")")).split(", ")
        return new.startswith(start) and all("=" in each or each.startswith("*") for each in added)
    return old == new or (old.startswith("=") and new != "=???")


def unpinned():
    pinned = dict(facts(PINNED.read_text().splitlines()))
    return [line for line in shown() if not dict(facts([line])).items() <= pinned.items()]


def test_all_that_is_pinned_still_works():
    now = dict(facts(surface()))
    pinned = facts(PINNED.read_text().splitlines())
    assert [name for name, old in pinned if name not in now or not still_serves(old, now[name])] == []


def test_what_the_manual_shows_is_pinned_and_nothing_else():
    assert unpinned() == []
    assert [line for line in PINNED.read_text().splitlines() if not is_shown(line)] == []
    assert is_shown("key trainer.lr=1e-05") and not is_shown("key trainer.no_such_key=1")


def test_each_exported_name_is_in_the_manual():
    assert [line for line in names() if not is_shown(line)] == [], "document these, or make them private"


def test_positional_fields_keep_their_places():
    lines = PINNED.read_text().splitlines()
    classes = [cls for name in rlplug.__all__ if dataclasses.is_dataclass(cls := getattr(rlplug, name))]
    for cls in classes:
        positional = [f"rlplug.{cls.__name__}.{f.name}" for f in dataclasses.fields(cls) if f.init and not f.kw_only]
        assert [line for line in lines if line in positional] == [name for name in positional if name in lines]
    assert rlplug.Turn in classes


@pytest.mark.parametrize(
    ("old", "new", "serves"),
    [
        ("(a)", "(a, b=())", True),
        ("()", "(*, b=1)", True),
        ("(a)", "(a, b)", False),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("=1", "=2", True),
        ("=1", "=???", False),
    ],
)
def test_only_additions_with_defaults_count_as_compatible(old, new, serves):
    assert still_serves(old, new) == serves


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in shown()))
