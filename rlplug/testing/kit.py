"""Finds the components to check, runs the checks of each one's kind, and returns the findings.

`rlplug check` calls `check_each`, and plugins' tests call `assert_conforms` or `check`.

The *kit* is this package's contract tests. `bench.py` defines the `Bench` of tiny models and the `Subject` under test.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from rlplug.api import configure
from rlplug.config.classes import is_target
from rlplug.config.registry import plugin_manager, registry
from rlplug.interfaces.component import Component, components
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.hookspecs import KEYS, PRESET_KINDS
from rlplug.interfaces.keys import within
from rlplug.testing import advantages, benchmarks, losses, optimizers, rewards, rollouts, teachers
from rlplug.testing.bench import (
    BACKEND_MODULES,
    INSTALLED_BACKENDS,
    Bench,
    CheckFailed,
    Subject,
    with_fresh_components,
)
from rlplug.testing.examples import built_in_settings
from rlplug.testing.fixtures import quietly
from rlplug.testing.resuming import state
from rlplug.toolkit import explain

Check = Callable[[Subject], str | None]
"""Raises if the component fails. Returns None if it passes, or the reason why the check was skipped.

The function's name is the check's name, in reports and in `Component.exempt`, the checks that a component opts out of.
"""
CHECKS: dict[str, tuple[Check, ...]] = {
    "generator": (rollouts.forest, rollouts.logprobs, rollouts.evaluation, state),
    "reward": (*rewards.CHECKS, state),
    "advantage": (*advantages.CHECKS, state),
    "loss": (*losses.CHECKS, state),
    "selector": (rollouts.selection, rollouts.whole_groups, state),
    "task": (rollouts.repeatable, rollouts.held_out, state),
    "model": (rollouts.logprobs, state),
    "teacher": (teachers.scores, state),
    "sampler": (rollouts.logprobs, state),
    "backend": (rollouts.logprobs, state),
    "tracker": (state,),
    "optimizer": (optimizers.state,),
    "processor": (rollouts.logprobs, rollouts.backends, state),
}
CHECKED_KINDS = [*CHECKS, *PRESET_KINDS]


@dataclass(frozen=True)
class Finding:
    """The result of one check of one component."""

    component: str
    """Such as `loss=clipped`."""
    check: str
    """Such as `direction`. It is `config` for a preset, and for a component that cannot be configured."""
    outcome: Literal["passed", "failed", "exempt", "skipped"]
    """`exempt` if the component declares that the check does not apply, and `skipped` if the check could not run."""
    detail: str = ""
    """Why the check did not pass."""


def assert_conforms(target: str | Component | type[Component], **settings: Any) -> None:
    """For pytest: runs `check`, and raises an `AssertionError` that lists every failure."""
    failures = [finding for finding in check(target, **settings) if finding.outcome == "failed"]
    if failures:
        raise AssertionError("\n".join(f"{each.component} fails {each.check}: {each.detail}" for each in failures))


def check(target: str | Component | type[Component], **settings: Any) -> list[Finding]:
    """Checks all that an installed package offers, one component by `KIND=NAME`, or any class or object.

    `settings` are keywords of `rlplug.train` that the components need. The checks run on copies of the objects.
    """
    findings = []
    for of_one_component in check_each(target, settings):
        findings += of_one_component
    return findings


def check_each(target: str | Component | type[Component], settings: Mapping[str, Any]) -> Iterator[list[Finding]]:
    """The findings of one component at a time, as soon as its checks have run."""
    if not INSTALLED_BACKENDS:
        raise RlplugError("The checks need a back end. In rlplug's folder, run: pip install '.[torch,mlx]'")
    choices = _choices(target)
    with TemporaryDirectory(prefix="rlplug-check-") as folder, ExitStack() as stack:
        bench = Bench(Path(folder), stack)
        for kind, choice in choices:
            with quietly():
                if kind in PRESET_KINDS:
                    findings = [_check_preset(kind, str(choice), settings, bench)]
                else:
                    findings = _check_component(kind, choice, settings, bench)
            yield findings


def _choices(target: str | Component | type[Component]) -> list[tuple[str, str | Component]]:
    """The kind, and the name or the object, of each component or preset that `target` stands for."""
    if not isinstance(target, str):
        component = target() if isinstance(target, type) else target
        return [(str(component.kind), component)]
    if "=" not in target:
        return _offered_by(target)
    key, _, name = target.partition("=")
    kind_of_key = {key: kind for kind, key in KEYS.items()}
    kind = kind_of_key.get(key, key)
    if kind not in CHECKED_KINDS:
        raise unknown("kind of component", kind, CHECKS)
    if not is_target(name):
        registry().find(kind, name)  # Raises if there is none of that name.
    return [(kind, name)]


def _offered_by(target: str) -> list[tuple[str, str | Component]]:
    """All that a package registers. `target` is the package's name or its folder."""
    wanted = _normalised(Path(target).name)
    for package, why in registry().broken.items():
        if _normalised(package) == wanted:
            raise RlplugError(f"The package {package} fails to load ({why}).")
    installed = {plugin.package for plugin in registry().plugins}
    if wanted not in map(_normalised, installed):
        raise RlplugError(f"{unknown('plugin package', target, installed)} To install one: pip install -e FOLDER")
    offered: list[tuple[str, str | Component]] = []
    for kind in CHECKED_KINDS:
        for name, entry in registry().entries[kind].items():
            if _normalised(entry.package) == wanted:
                offered.append((kind, name))
    if not offered:
        raise RlplugError(f"The package {target} registers nothing. Mark its hooks with @rlplug.hookimpl.")
    return offered


def _normalised(package: str) -> str:
    """The package's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", package).lower()


def _check_preset(kind: str, name: str, settings: Mapping[str, Any], bench: Bench) -> Finding:
    """A preset only has to give a valid config."""
    label = f"{kind}={name}"
    try:
        configure(**{kind: name, "teacher": bench.settings()["teacher"], **with_fresh_components(settings)})
    except Exception as error:
        return Finding(label, "config", "failed", _explained(error))
    return Finding(label, "config", "passed")


def _check_component(kind: str, choice: str | Component, settings: Mapping[str, Any], bench: Bench) -> list[Finding]:
    name = choice if isinstance(choice, str) else type(choice).__name__
    label = f"{kind}={name}"
    if kind == "backend" and name in BACKEND_MODULES and name not in INSTALLED_BACKENDS:
        return [Finding(label, "config", "skipped", "it is not installed")]
    with ExitStack() as stack:
        try:
            # If the user chooses a component, the options of the one that it replaces go too.
            chosen = [key for key, value in settings.items() if not isinstance(value, Mapping)]
            needed = _needed_settings(kind, choice, bench)
            needed = {key: value for key, value in needed.items() if not within(key, chosen)}
            subject = Subject(kind, choice, {**needed, **settings}, bench, stack)
            exemptions = _exemptions(subject)
        except Exception as error:
            hint = "Give the settings that it needs as overrides, or implement rlplug_check_settings."
            return [Finding(label, "config", "failed", f"{_explained(error)} {hint}")]
        return [_run_check(function, subject, label, exemptions) for function in _checks_of(subject)]


def _checks_of(subject: Subject) -> tuple[Check, ...]:
    return benchmarks.CHECKS if subject.is_benchmark else CHECKS[subject.kind]


def _run_check(function: Check, subject: Subject, label: str, exemptions: Mapping[str, str]) -> Finding:
    name = function.__name__
    if name in exemptions:
        return Finding(label, name, "exempt", exemptions[name])
    try:
        why_skipped = function(subject)
    except Exception as error:
        return Finding(label, name, "failed", _explained(error))
    if why_skipped:
        return Finding(label, name, "skipped", why_skipped)
    return Finding(label, name, "passed")


def _needed_settings(kind: str, choice: str | Component, bench: Bench) -> dict[str, Any]:
    """What the component's kind needs in order to be used in a run, and what its package says that it needs."""
    settings: dict[str, Any] = {}
    if kind == "optimizer":
        settings["backend"] = optimizers.backends_of(choice)[0]
    if kind == "teacher":
        settings["algorithm"] = "distill"
    if isinstance(choice, str) and choice in registry().entries[kind]:  # An object or FILE.py:Class has no package.
        settings.update(_settings_from_package(kind, choice, bench))
    return settings


def _settings_from_package(kind: str, name: str, bench: Bench) -> Mapping[str, Any]:
    package = registry().entries[kind][name].package
    if package == "rlplug":
        return built_in_settings(kind, name, bench)
    modules = [plugin.module for plugin in registry().plugins if plugin.package == package]
    return plugin_manager(*modules).hook.rlplug_check_settings(kind=kind, name=name, bench=bench) or {}


def _exemptions(subject: Subject) -> dict[str, str]:
    """The checks that do not apply, each with its reason. A wrapper inherits those of the components that it wraps."""
    section: Any = attrgetter("eval.tasks" if subject.is_benchmark else KEYS[subject.kind])(subject.config)
    exemptions: dict[str, str] = {}
    for part in components(section).values():
        if part.kind == subject.kind:
            exemptions.update(part.exempt)
    names = {function.__name__ for function in _checks_of(subject)}
    for name in exemptions:
        if name not in names:
            raise unknown("check in exempt:", name, names)
    # Only a loss that declares itself 0 at zero advantages is checked for that.
    if subject.kind == "loss" and not section.vanishes:
        exemptions["vanishes"] = "the loss does not declare that it is 0 where the advantages are 0"
    return exemptions


def _explained(error: Exception) -> str:
    """The error with its notes, except the one that names the component, since the finding does that."""
    message = str(error) if isinstance(error, CheckFailed) else explain(error)
    notes = [note for note in getattr(error, "__notes__", []) if not note.startswith("This happened in")]
    return " ".join([message, *notes])
