"""Training from Python."""

from collections.abc import Mapping
from typing import Any

from rlplug.config.schema import Config
from rlplug.errors import RlplugError
from rlplug.options import Component
from rlplug.registry import registry
from rlplug.runs.result import Result


def train(*overrides: str, **settings: Any) -> Result:
    """Does what `rlplug train` does.

    `overrides` are written as on the command line. `settings` are top-level keys, and take names, dictionaries of
    options and component objects; `reward` also takes plain functions in TRL's style, and lists:

        train("task=gsm8k", loss=MyLoss(), reward=["math", my_function], trainer={"steps": 100})
    """
    from rlplug.runs.training import run  # Here, so that importing rlplug stays quick.

    return run(configure(*overrides, **settings))


def configure(*overrides: str, **settings: Any) -> Config:
    """The checked config that `train` would run with these arguments."""
    from rlplug.config import overrides as grammar
    from rlplug.config.compose import compose
    from rlplug.terminal import show_log

    show_log()
    if not all(isinstance(override, str) for override in overrides):
        raise RlplugError('Positional arguments are overrides such as "trainer.steps=5". Pass the rest by keyword.')
    keywords: dict[str, Any] = {}
    for key, value in settings.items():
        grammar.assign(keywords, key, value)
    for section in (keywords, keywords.get("eval")):
        if isinstance(section, dict) and "reward" in section:
            section["reward"] = _rewards(section["reward"])
    return compose(grammar.settings(grammar.parse(overrides)), keywords)


def _rewards(given: Any) -> Any:
    """Gives a label to each function and object."""
    if not isinstance(given, Mapping):
        items, given = given if isinstance(given, list | tuple) else [given], {}
        for item in items:
            label = _label(item)
            given[label if label not in given else f"{label}_{len(given) + 1}"] = item
    return {
        label: {"type": "python", "function": item} if callable(item) and not isinstance(item, Component) else item
        for label, item in given.items()
    }


def _label(item: Any) -> str:
    if isinstance(item, Component):
        return registry().name_of(type(item)).rpartition(".")[2]
    return item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__).strip("<>")
