"""What must hold of a choice of `trainer.optimizer`, on each back end for which it builds an optimiser."""

from dataclasses import replace
from typing import Any

from rlplug.config.registry import registry
from rlplug.interfaces.component import Component
from rlplug.testing import resuming
from rlplug.testing.bench import BACKENDS, Mismatch, Subject, expect


def backends_of(choice: str | Component) -> list[str]:
    rule: Any = registry().find("optimizer", choice) if isinstance(choice, str) else type(choice)
    found = [name for name in BACKENDS if rule.runs_on(name)]
    expect(found, f"It should define {' or '.join(f'on_{name}' for name in BACKENDS)}.")
    return found


def state(subject: Subject) -> None:
    for backend in backends_of(subject.choice):
        try:
            resuming.state(replace(subject, example={**subject.example, "backend": backend}))
        except Mismatch as mismatch:
            raise Mismatch(f"With backend={backend}: {mismatch}") from None
