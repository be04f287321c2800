"""Pins what programs may rely on. A line may be added, with `python tests/unit/test_surface.py > tests/surface.txt`.

No line of a release may go or change, except for a parameter or option with a default at its end.
"""

import contextlib
import dataclasses
import enum
import inspect
import io
import re
from importlib import import_module
from pathlib import Path

import rlplug
from rlplug import Config
from rlplug.cli import COMMANDS, main
from rlplug.cli.list import _options
from rlplug.config.registry import registry
from rlplug.interfaces import hookspecs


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
    yield from (f"key {key}" for key in _options(Config))
    for kind, entries in sorted(registry().entries.items()):
        shared = _options(hookspecs.KINDS[kind][0]) if kind in hookspecs.KINDS else []
        yield from (f"key {kind}.{option}" for option in shared)
        for name, entry in sorted(entries.items()):
            own = [x for x in _options(entry.value) if x not in shared] if dataclasses.is_dataclass(entry.value) else []
            yield " ".join([f"{kind}={name} ({entry.package})", *own])


def commands():
    for command in COMMANDS:
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            main([command, "--help"])
        flags = re.findall(r"(?:^  |, )(--?[a-z]+)", text.getvalue(), re.MULTILINE)
        yield " ".join(["rlplug", command, *dict.fromkeys(flags)])


def surface():
    hooks = (f"hook {name}{signature(hook)}" for name, hook in vars(hookspecs).items() if name.startswith("rlplug_"))
    return [*names(), *hooks, *keys(), *commands()]


def test_the_public_names_hooks_keys_and_commands_are_the_pinned_ones():
    assert surface() == (Path(__file__).parents[1] / "surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(surface()))
