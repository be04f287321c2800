"""Writes the reference pages of the manual's site from the code: `python reference.py FOLDER`."""

import ast
import contextlib
import html
import inspect
import io
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import rlplug
from rlplug.cli import COMMANDS, main
from rlplug.cli.list import option_defaults, summary_of
from rlplug.config.registry import registry
from rlplug.config.values import option_types
from rlplug.interfaces import hookspecs
from rlplug.interfaces.hookspecs import KEYS, KINDS, PRESET_KINDS


def prose(text: str | None) -> str:
    """Outside backticks, a docstring's < and * are text."""
    parts = re.split(r"(`[^`]*`)", text or "")
    return "".join(x if n % 2 else re.sub(r"[*_\[]", r"\\\g<0>", html.escape(x, False)) for n, x in enumerate(parts))


@cache
def source_of(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def attributes(cls: type) -> dict[str, tuple[str, str]]:
    """Each one's annotation and the string after it, also from the bases."""
    found = {}
    for base in (base for base in reversed(cls.__mro__) if base.__module__.startswith("rlplug")):
        for node, after in pairwise([*source_of(base).body, None]):
            if isinstance(node, ast.AnnAssign) and not (name := ast.unparse(node.target)).startswith("_"):
                said = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else found.get(name, ("", ""))[1]
                found[name] = ast.unparse(node.annotation), " ".join(said.split())
    return found


def table(header: str, rows: list[tuple[str, ...]]) -> str:
    lines = [header.split(), ["---"] * len(header.split()), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def options(cls: type, without: list[str]) -> str:
    rows = []
    for key, _, default in (x.partition("=") for x in option_defaults(cls) if x not in without):
        kind, said, owner = "", "", cls
        for name in key.split("."):
            if inspect.isclass(owner) and name in (known := attributes(owner)):
                (kind, said), owner = known[name], option_types(owner).get(name)
        rows.append((f"`{key}`", f"`{kind}`", "required" if default == "???" else f"`{default}`", prose(said)))
    return table("Option Type Default Meaning", rows)


def components() -> Iterator[str]:
    yield "# Components and options"
    yield "## The core's keys"
    yield options(rlplug.Config, [x for x in option_defaults(rlplug.Config) if x.endswith("=???")])
    for kind, (base, _) in KINDS.items():
        yield from (f"## {kind}", prose(ast.get_docstring(source_of(base))), options(base, []))
        for name, entry in sorted(registry().entries[kind].items()):
            yield from (f"### `{KEYS[kind]}={name}`", prose(ast.get_docstring(source_of(entry.value))))
            yield from (f"From `{entry.package}`.", options(entry.value, option_defaults(base)))
    for kind in PRESET_KINDS:
        presets = sorted(registry().entries[kind].items())
        yield f"## {kind}"
        yield table("Preset Package Meaning", [(f"`{x}`", y.package, prose(summary_of(y.value))) for x, y in presets])


def function(node: Any, name: str) -> str:
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
    call = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}{'' if is_property else f'({arguments})'}"
    return f"```python\n{call}{returns}\n```\n\n{prose(ast.get_docstring(node))}"


def api() -> Iterator[str]:
    yield "# Python API"
    for module in map(import_module, ("rlplug", "rlplug.toolkit", "rlplug.testing")):
        yield f"## {module.__name__}"
        others = []
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if not (inspect.isfunction(value) or inspect.isclass(value)) or not value.__module__.startswith("rlplug"):
                others.append(f"`{name}`")
                continue
            yield f"### `{name}`"
            if inspect.isfunction(value):
                yield function(source_of(value), name)
                continue
            node, own = source_of(value), inspect.get_annotations(value)
            yield prose(ast.get_docstring(node))
            yield "".join(f"Extends `{ast.unparse(base)}`." for base in node.bases[:1])
            rows = [(f"`{x}`", f"`{kind}`", prose(said)) for x, (kind, said) in attributes(value).items() if x in own]
            yield table("Attribute Type Meaning", rows)
            for member in (x for x in node.body if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef)):
                if member.name == "__init__" or not member.name.startswith("_"):
                    yield function(member, f"{name}.{member.name}".removesuffix(".__init__"))
        yield f"### Other names\n\n{', '.join(others)}" * bool(others)
    yield "## Hooks"
    yield from (function(source_of(x), name) for name, x in vars(hookspecs).items() if name.startswith("rlplug_"))


def commands() -> Iterator[str]:
    yield "# Commands"
    for command in COMMANDS:
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            main([command, "--help"])
        yield f"## rlplug {command}\n\n```text\n{text.getvalue()}```"


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    for page in (components, api, commands):
        (folder / f"{page.__name__}.md").write_text("\n\n".join(filter(None, page())) + "\n", encoding="utf-8")
