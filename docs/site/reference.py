"""Writes the reference pages of the manual's site from the code. `make docs` runs `python reference.py FOLDER`.

Each page is a generator of Markdown blocks.
"""

import ast
import contextlib
import enum
import html
import inspect
import io
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import rlplug
from rlplug.cli import COMMANDS, main
from rlplug.cli.list import option_defaults, summary_of
from rlplug.config.docstrings import attributes, find_option, syntax_tree
from rlplug.config.registry import registry
from rlplug.interfaces import hookspecs
from rlplug.interfaces.hookspecs import KEYS, KINDS, PRESET_KINDS


def prose(text: str | None) -> str:
    """A docstring as Markdown. Outside backticks, characters such as < and * are escaped."""
    parts = []
    pieces = re.split(r"(`[^`]*`)", text or "")
    for index, part in enumerate(pieces):
        is_code = index % 2 == 1
        parts.append(part if is_code else re.sub(r"[*_\[]", r"\\\g<0>", html.escape(part, quote=False)))
    return "".join(parts)


def description(value: Any) -> str:
    return prose(ast.get_docstring(syntax_tree(value)))


def table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def options(cls: type, without: list[str]) -> str:
    """The table of a class's options, less those that `without` lists as key=default."""
    rows = []
    for setting in option_defaults(cls):
        if setting in without:
            continue
        key, _, default = setting.partition("=")
        option = find_option(cls, key)
        shown_default = "required" if default == "???" else f"`{default}`"
        rows.append([f"`{key}`", f"`{option.annotation}`", shown_default, prose(option.docstring)])
    return table(["Option", "Type", "Default", "Meaning"], rows)


def components() -> Iterator[str]:
    yield "# Components and options"
    yield "## The core's keys"
    required = [setting for setting in option_defaults(rlplug.Config) if setting.endswith("=???")]
    yield options(rlplug.Config, without=required)
    for kind, (base, _) in KINDS.items():
        yield f"## {kind}"
        yield description(base)
        yield options(base, without=[])
        for name, entry in sorted(registry().entries[kind].items()):
            yield f"### `{KEYS[kind]}={name}`"
            yield description(entry.value)
            yield f"From `{entry.package}`."
            yield options(entry.value, without=option_defaults(base))
    for kind in PRESET_KINDS:
        presets = sorted(registry().entries[kind].items())
        rows = [[f"`{name}`", entry.package, prose(summary_of(entry.value))] for name, entry in presets]
        yield f"## {kind}"
        yield table(["Preset", "Package", "Meaning"], rows)


def function_entry(node: Any, name: str) -> str:
    """A function's signature and docstring."""
    signature = name
    is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    if not is_property:
        arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
        signature += f"({arguments})"
    if isinstance(node, ast.AsyncFunctionDef):
        signature = f"async {signature}"
    if node.returns:
        signature += f" -> {ast.unparse(node.returns)}"
    return f"```python\n{signature}\n```\n\n{prose(ast.get_docstring(node))}"


def class_entry(cls: type, name: str) -> Iterator[str]:
    """A class's docstring and public members, with those that it has from a base that has no entry of its own."""
    node = syntax_tree(cls)
    yield description(cls)
    if issubclass(cls, enum.Enum):
        yield ", ".join(f"`{member}`" for member in cls.__members__)
        return
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("rlplug")]
    private_bases = [base for base in bases if base.__name__ not in rlplug.__all__]
    if node.bases:
        yield f"Extends `{ast.unparse(node.bases[0])}`."

    owners = [cls, *private_bases]
    rows = []
    for attribute_name, attribute in attributes(cls).items():
        if any(attribute_name in inspect.get_annotations(owner) for owner in owners):
            rows.append([f"`{attribute_name}`", f"`{attribute.annotation}`", prose(attribute.docstring)])
    yield table(["Attribute", "Type", "Meaning"], rows)

    methods = {}
    for owner in owners:
        for member in syntax_tree(owner).body:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                methods.setdefault(member.name, member)
    for method_name, method in methods.items():
        if method_name == "__init__" and "__init__" in vars(cls):
            yield function_entry(method, name)
        elif not method_name.startswith("_"):
            yield function_entry(method, f"{name}.{method_name}")


def api() -> Iterator[str]:
    yield "# Python API"
    for module_name in ("rlplug", "rlplug.toolkit", "rlplug.testing"):
        module = import_module(module_name)
        yield f"## {module_name}"
        others = []
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            is_definition = inspect.isfunction(value) or inspect.isclass(value)
            if not is_definition or not value.__module__.startswith("rlplug"):
                others.append(f"`{name}`")
                continue
            yield f"### `{name}`"
            if inspect.isfunction(value):
                yield function_entry(syntax_tree(value), name)
            else:
                yield from class_entry(value, name)
        if others:
            yield "### Other names"
            yield ", ".join(others)
    yield "## Hooks"
    for name, hook in vars(hookspecs).items():
        if name.startswith("rlplug_"):
            yield function_entry(syntax_tree(hook), name)


def commands() -> Iterator[str]:
    yield "# Commands"
    for command in COMMANDS:
        help_text = io.StringIO()
        with contextlib.redirect_stdout(help_text), contextlib.suppress(SystemExit):
            main([command, "--help"])
        yield f"## rlplug {command}\n\n```text\n{help_text.getvalue()}```"


def pages() -> dict[str, str]:
    blocks = {"components.md": components(), "api.md": api(), "commands.md": commands()}
    return {name: "\n\n".join(filter(None, page)) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    for name, text in pages().items():
        (folder / name).write_text(text, encoding="utf-8")
