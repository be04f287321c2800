"""Runs each kind's checks on components."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest.mock import patch

from rlplug.api import configure
from rlplug.config.classes import is_target
from rlplug.config.registry import plugin_manager, registry
from rlplug.interfaces.component import Component, components
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.hookspecs import KEYS, PRESET_KINDS
from rlplug.testing import advantages, losses, optimizers, rewards, rollouts, teachers
from rlplug.testing.bench import BACKENDS, Bench, Mismatch, Subject
from rlplug.testing.resuming import state
from rlplug.toolkit.targets import explain
from rlplug.toolkit.terminal import console

Check = Callable[[Subject], str | None]
"""Raises if its property does not hold. It may return why it could not tell."""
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
}


@dataclass(frozen=True)
class Finding:
    component: str
    """Such as `loss=clipped`."""
    check: str
    outcome: Literal["passed", "failed", "exempt", "skipped"]
    detail: str = ""


def assert_conforms(target: str | Component | type[Component], **settings: Any) -> None:
    """For pytest: fails with all that `check` finds wrong."""
    if failed := [finding for finding in check(target, **settings) if finding.outcome == "failed"]:
        raise AssertionError("\n".join(f"{each.component} fails {each.check}: {each.detail}" for each in failed))


def check(target: str | Component | type[Component], **settings: Any) -> list[Finding]:
    """Checks all that an installed package offers, one component by `KIND=NAME`, or any class or object.

    `settings` are keywords of `rlplug.train` that the components need.
    """
    return [finding for findings in check_each(target, settings) for finding in findings]


def check_each(target: str | Component | type[Component], settings: Mapping[str, Any]) -> Iterator[list[Finding]]:
    if not BACKENDS:
        raise RlplugError("The checks need a back end. In rlplug's folder, run: pip install '.[torch,mlx]'")
    chosen = _chosen(target)
    with TemporaryDirectory(prefix="rlplug-check-") as folder, ExitStack() as stack:
        bench = Bench(Path(folder), stack)
        for kind, choice in chosen:
            with ExitStack() as own:
                own.enter_context(quietly())
                findings = list(_findings(kind, choice, settings, bench, own))
            yield findings


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps the output of the runs that a check makes out of its report."""
    with patch.object(console, "quiet", True), patch.object(logging.getLogger("rlplug"), "propagate", False):
        yield


def _chosen(target: str | Component | type[Component]) -> list[tuple[str, str | Component]]:
    if not isinstance(target, str):
        made = target() if isinstance(target, type) else target
        return [(str(made.kind), made)]
    if "=" in target:
        kind, _, name = target.partition("=")
        kind = {key: kind for kind, key in KEYS.items()}.get(kind, kind)
        if kind not in (*CHECKS, *PRESET_KINDS):
            raise unknown("kind of component", kind, CHECKS)
        if not is_target(name):
            registry().find(kind, name)
        return [(kind, name)]

    def plain(package: str) -> str:
        return re.sub(r"[-_.]+", "-", package).lower()

    wanted, installed = plain(Path(target).name), {plugin.package for plugin in registry().plugins}
    for package, why in registry().broken.items():
        if plain(package) == wanted:
            raise RlplugError(f"The package {package} fails to load ({why}).")
    if wanted not in map(plain, installed):
        raise RlplugError(f"{unknown('plugin package', target, installed)} To install one: pip install -e FOLDER")
    entries = registry().entries.items()
    if not (offered := [(k, name) for k, named in entries for name, x in named.items() if plain(x.package) == wanted]):
        raise RlplugError(f"The package {target} registers nothing. Mark its hooks with @rlplug.hookimpl.")
    return sorted(offered, key=lambda pair: [*CHECKS, *PRESET_KINDS].index(pair[0]))


def _findings(
    kind: str, choice: str | Component, settings: Mapping[str, Any], bench: Bench, stack: ExitStack
) -> Iterator[Finding]:
    name = choice if isinstance(choice, str) else type(choice).__name__
    label = f"{kind}={name}"
    try:
        if kind in PRESET_KINDS:
            configure(**{kind: name, "teacher": bench.settings()["teacher"]} | dict(settings))
            yield Finding(label, "config", "passed")
            return
        if kind == "backend" and name in ("torch", "mlx") and name not in BACKENDS:
            yield Finding(label, "config", "skipped", "it is not installed")
            return
        example = _example(kind, choice, bench) if isinstance(choice, str) else {}
        if kind == "optimizer":
            example = {"backend": optimizers.backends_of(choice)[0], **example}
        if kind == "teacher":
            example = {"algorithm": "distill", **example}
        subject = Subject(kind, choice, {**example, **settings}, bench, stack)
        exempt = _exemptions(attrgetter(KEYS[kind])(subject.configure()), kind)
    except Exception as error:
        hint = " To give the kit the settings that it needs, implement rlplug_check_settings." * (
            kind not in PRESET_KINDS
        )
        yield Finding(label, "config", "failed", _explained(error) + hint)
        return
    for each in CHECKS[kind]:
        if each.__name__ in exempt:
            yield Finding(label, each.__name__, "exempt", exempt[each.__name__])
            continue
        try:
            doubt = each(subject)
        except Exception as error:
            yield Finding(label, each.__name__, "failed", _explained(error))
        else:
            yield Finding(label, each.__name__, "skipped" if doubt else "passed", doubt or "")


def _example(kind: str, name: str, bench: Bench) -> Mapping[str, Any]:
    if name not in registry().entries[kind]:  # It is FILE.py:Class.
        return {}
    package = registry().entries[kind][name].package
    if package == "rlplug":
        from rlplug.testing.examples import built_in_example

        return built_in_example(kind, name, bench)
    hooks = plugin_manager(*(plugin.module for plugin in registry().plugins if plugin.package == package)).hook
    return hooks.rlplug_check_settings(kind=kind, name=name, bench=bench) or {}


def _exemptions(section: Any, kind: str) -> dict[str, str]:
    """A wrapper has those of the components that it wraps."""
    exempt = {
        key: why for part in components(section).values() if part.kind == kind for key, why in part.exempt.items()
    }
    for key in exempt.keys() - (names := {each.__name__ for each in CHECKS[kind]}):
        raise unknown("check in exempt:", key, names)
    return exempt | ({"vanishes": "it is not declared"} if kind == "loss" and not section.vanishes else {})


def _explained(error: Exception) -> str:
    notes = [note for note in getattr(error, "__notes__", []) if not note.startswith("This happened in")]
    return " ".join([str(error) if isinstance(error, Mismatch) else explain(error), *notes])
