"""`rlplug new NAME`"""

import argparse
import keyword
import re
import shutil
from collections.abc import Sequence
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from string import Template

import yaml

from rlplug.config.overrides import assign
from rlplug.config.registry import registry
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.hookspecs import KINDS
from rlplug.runs.folder import read_yaml
from rlplug.toolkit.terminal import say

CHOICES = ("advantage", "loss", "reward", "selector", "generator", "task")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rlplug new", description="Writes an installable package into ./NAME: a component, a preset and a test."
    )
    parser.add_argument("name", metavar="NAME", help="of the package and, without any rlplug- before it, of its method")
    parser.add_argument("--kind", choices=CHOICES, default="advantage", help="of the component (default: %(default)s)")
    parser.add_argument("--prove", action="store_true", help="then tests it against GRPO on the proving ground")
    options = parser.parse_args(arguments)
    package, kind = options.name, options.kind
    if options.prove and kind == "task":
        raise RlplugError("The proving ground has a task of its own. Leave out --prove.")
    name = _method_name(package, kind)
    words = {"package": package, "name": name, "kind": kind, "hook": KINDS[kind][1]}
    words["Class"] = name.title().replace("_", "")
    words["preset"] = _preset(kind, name)
    words["group"] = "experiment" if kind == "task" else "algorithm"
    words["trial"] = f"rlplug train experiment={name} --dry-run" if kind == "task" else f"rlplug prove algorithm={name}"
    module = f"rlplug_{name}"
    layout = {
        "pyproject.toml": ["pyproject"],
        "README.md": ["readme"],
        f"{module}/__init__.py": [kind, "hooks"],
        f"{module}/presets/{words['group']}/{name}.yaml": ["preset"],
        f"tests/test_{name}.py": ["test"],
    }
    try:
        Path(package).mkdir()
    except OSError as error:
        raise RlplugError(f"Cannot create ./{package} ({error.strerror}). Choose another name or place.") from error
    try:
        for place, parts in layout.items():
            texts = [(files("rlplug.cli") / "templates" / f"{part}.txt").read_text(encoding="utf-8") for part in parts]
            (file := Path(package, place)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(Template("\n\n".join(texts)).substitute(words), encoding="utf-8")
    except BaseException:
        shutil.rmtree(package)
        raise
    say(
        f"Your {kind} is in {package}/{module}/__init__.py. Next:\n\n"
        f"  pip install -e ./{package}\n"
        f"  rlplug check {package}\n"
        f"  {words['trial']}"
    )
    if options.prove:
        from rlplug.cli import prove

        prove.main([f"{kind}={package}/{module}/__init__.py:{words['Class']}"])


def _preset(kind: str, name: str) -> str:
    """GRPO's own with one change, so that a sweep against it tests only that."""
    preset = {} if kind == "task" else read_yaml(registry().find("algorithm", "grpo"))
    assign(preset, kind, name)
    return yaml.safe_dump(preset, sort_keys=False)


def _method_name(package: str, kind: str) -> str:
    name = package.lower().replace("-", "_").removeprefix("rlplug_")
    # An override or a preset would read these as something other than a name.
    unusable = keyword.iskeyword(name.title()) or name in ("type", "null", "inf", "nan", "on", "off", "yes", "no")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or unusable:
        raise RlplugError(f"'{package}' cannot name a method. Use letters, digits and hyphens, as in rank-grpo.")
    for taken in (kind, "algorithm", "experiment"):
        if entry := registry().entries[taken].get(name):
            raise RlplugError(f"The package {entry.package} already has the {taken} '{name}'. Choose another name.")
    if any(any(metadata.distributions(name=rival)) for rival in (package, f"rlplug-{name}")):
        raise RlplugError(f"A package by the name of {package} is installed. Choose another name.")
    return name
