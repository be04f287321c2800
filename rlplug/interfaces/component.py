"""What all components share: options as dataclass fields, needs and state.

A component is a replaceable part of a training run, such as a loss, a reward or a model. A section is any dataclass in
the config, whether it is a component or not.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, ClassVar

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image
from rlplug.interfaces.keys import join
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Needs


@dataclass(kw_only=True)
class Component:
    """A dataclass whose fields are its options. Fields with `init=False` are working state, not options."""

    kind: ClassVar[str | None] = None
    """Which base class it has, such as "loss" or "reward"."""
    suggests: ClassVar[Mapping[str, Any]] = {}
    """Defaults that it sets for other parts of the config, such as `{"generator": {"max_new_tokens": 16}}`.

    Presets and the user's settings override them.
    """
    overrides_nested_suggests: ClassVar[bool] = False
    """Whether the `suggests` of the components nested in this one are ignored, as a mixture ignores its sources'."""
    exempt: ClassVar[Mapping[str, str]] = {}
    """The checks of `rlplug check` that do not apply to this method, each with the reason."""
    may_change: ClassVar[tuple[str, ...]] = ()
    """Options that decide resources and not results. A resumed run may change them, and `compare` ignores them."""
    stored_defaults: ClassVar[Mapping[str, Any]] = {}
    """For options that a plugin adds after a release: the value for runs that were stored without the option."""
    locations: ClassVar[tuple[str, ...]] = ()
    """Text options that may name local code or weights, as PATH or PATH:NAME.

    A run stores them as absolute paths, and notices when their content has changed.
    """
    model_options: ClassVar[tuple[str, ...]] = ()
    """Options that name a model. Users may give a run or a checkpoint there, which is exported to a model's folder."""
    free_text: ClassVar[tuple[str, ...]] = ()
    """Options, such as a prompt, in which `${...}` is text and is never interpolated."""
    in_memory: ClassVar[tuple[str, ...]] = ()
    """Options that hold a data set in memory. The stored config has only a label in their place."""
    run_files: ClassVar[tuple[str, ...]] = ()
    """Files or folders that it keeps in `runtime.run_dir`. A fork has a copy of its parent's by `rlplug_run_start`."""

    _changed_by_a_run = ""
    """The name of an attribute that a training run has changed, after which no other run may start with this object."""

    config_key: str = field(default="", init=False, repr=False, compare=False)
    """Where the config holds it, such as `reward.exact`. The core sets this."""

    def needs(self) -> Needs:
        """What the run must compute or provide for this component."""
        return Needs()

    def check(self, config: Any) -> None:
        """Raises `RlplugError` if this component cannot work under the run's `Config`. No model is loaded yet."""

    def check_images(self, image: Image, config: Any) -> None:
        """Raises `RlplugError` if this model, teacher or reward cannot see `image`, one of its tasks' images.

        No model is loaded yet. It is not called if the tasks have no images.
        """

    def frozen_models(self, config: Any) -> list[Any]:
        """Each `Model` that it will load with `load_frozen`, so that `Model.plan_memory` leaves room for it."""
        return []

    def setup(self, runtime: Runtime) -> None:
        """Called once, after the policies load and before a checkpoint is restored."""

    def close(self) -> None:
        """Releases processes and connections. Called however the run ends, even before `setup`."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold: JSON values, NumPy arrays, tasks and groups."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned. In a fork, that may have been under other options."""
        if state:
            raise RlplugError(f"{type(self).__name__} saves state, so it must define load_state_dict.")


def options_of(section: Any) -> list[Field[Any]]:
    """The options of a component or of another section of the config, or of such a class."""
    return [f for f in fields(section) if f.init]


def declared(cls: type, name: str) -> frozenset[str]:
    """The options that a class or any of its bases lists in the class attribute `name`, such as "locations"."""
    return _declared(cls, name)


@cache  # Walking a config asks for each option. The wrapper is for mypy, which takes a dataclass's type for unhashable.
def _declared(cls: type, name: str) -> frozenset[str]:
    options: set[str] = set()
    for base in cls.__mro__:
        options.update(vars(base).get(name, ()))
    return frozenset(options)


def vouches(component: Component, flag: str, method: str) -> bool:
    """Whether the class attribute `flag` is true, and no subclass has overridden `method` since it was set."""
    for cls in type(component).__mro__:
        if flag in vars(cls):
            return bool(getattr(component, flag))
        if method in vars(cls):
            return False
    return False


def holds_rows(cls: type, option: Field[Any]) -> bool:
    """Whether an option holds a data set in memory. The config's checks and `walk` skip such an option."""
    return option.name in declared(cls, "in_memory")


def is_section(cls: Any) -> bool:
    """Whether an item of a list is a section with options. A frozen dataclass, such as a `Task`, is data instead."""
    if not (isinstance(cls, type) and is_dataclass(cls)):
        return False
    return issubclass(cls, Component) or not cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each dataclass in a config, with its dotted key."""
    if is_dataclass(value) and not isinstance(value, type):
        yield path, value
        for f in options_of(value):
            if not holds_rows(type(value), f):
                yield from walk(getattr(value, f.name), join(path, f.name))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from walk(item, join(path, name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if isinstance(item, Mapping | list | tuple) or is_section(type(item)):
                yield from walk(item, join(path, index))


def components(value: Any) -> dict[str, Component]:
    """The components in a config, nested ones too, by their dotted keys."""
    return {path: item for path, item in walk(value) if isinstance(item, Component)}


def title(component: Component) -> str:
    """How messages name a component: its kind, class and package."""
    cls = type(component)
    return f"{cls.kind or 'component'} {cls.__name__} (from {cls.__module__.partition('.')[0]})"


@contextmanager
def blame(component: Component) -> Iterator[None]:
    """Adds the component's name to any exception from within, which keeps its traceback."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, RlplugError):
            error.add_note(f"This happened in the {title(component)}.")
        raise
