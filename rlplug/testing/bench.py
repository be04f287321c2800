"""What checks run on: a tiny model, a few tasks, and the real runtime."""

import copy
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from rlplug.api import configure
from rlplug.api.assembly import Assembly, assemble
from rlplug.interfaces.component import Component
from rlplug.interfaces.hookspecs import KEYS
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.settings import Config
from rlplug.interfaces.types import Turn

BACKENDS = [name for name, module in (("torch", "torch"), ("mlx", "mlx_lm")) if find_spec(module)]


class Mismatch(AssertionError):
    """What a check expected of a tiny input, and what it got."""


def expect(holds: object, message: str) -> None:
    if not holds:
        raise Mismatch(message)


@dataclass
class Noise(Reward):
    """It seldom ties, so that every step has a gradient."""

    def score(self, turn: Turn) -> float:
        return zlib.crc32(repr(turn.ids).encode()) % 1000 / 1000


@dataclass
class Bench:
    """What the `rlplug_check_settings` hook may build on."""

    folder: Path
    """For any files. It is removed afterwards."""
    stack: ExitStack
    """Closed afterwards."""

    @cached_property
    def model(self) -> Path:
        """The folder of a tiny language model with a chat template."""
        from rlplug.testing.tiny import save_model

        return save_model(self.folder / "model")

    @cached_property
    def teacher(self) -> Path:
        """That of another with the same vocabulary."""
        from rlplug.testing.tiny import Shape, save_model

        return save_model(self.folder / "teacher", shape=Shape(width=48))

    def settings(self) -> dict[str, Any]:
        """For `rlplug.train`: three quick steps of the tiny model."""
        return {
            "model.name": str(self.model),
            "teacher": {"type": "local", "name": str(self.teacher)},
            "task": "arithmetic",
            "task.largest": 3,
            "reward": {"noise": Noise()},
            "generator.group_size": 4,
            "generator.max_new_tokens": 4,
            "backend": BACKENDS[0],
            "backend.device": "cpu",
            "backend.precision": "fp32",
            "trainer.steps": 3,
            "trainer.prompts_per_step": 2,
            "trainer.minibatches": 1,
            "trainer.lr": 1e-3,
            "trainer.eval_every": 0,
            "trainer.checkpoint_every": 0,
        }


@dataclass
class Subject:
    """One component under test."""

    kind: str
    choice: str | Component
    """Its registered name, or an object."""
    example: Mapping[str, Any]
    bench: Bench
    stack: ExitStack
    _shared: dict[str, Assembly] = field(default_factory=dict)

    def configure(self, **changes: Any) -> Config:
        """With new components. The example, and then `changes`, go over the bench's settings."""
        own = {KEYS[self.kind]: copy.deepcopy(self.choice), **self.example}
        replaced = {"model", "task", "reward", "teacher"} & own.keys()
        if "experiment" in own:
            replaced |= {"model", "task", "reward", "generator"}
        if isinstance(self.choice, Component):
            replaced.add(self.kind)
        base = {key: value for key, value in self.bench.settings().items() if key.partition(".")[0] not in replaced}
        return configure(**base | own | changes)

    def start(self, **changes: Any) -> Assembly:
        """A run at the start of its first step."""
        parts = self.stack.enter_context(assemble(self.configure(**changes), self.new_folder()))
        parts.state.step = 1
        return parts

    def shared(self, **changes: Any) -> Assembly:
        """The same for all checks that leave its weights alone."""
        if (key := repr(changes)) not in self._shared:
            self._shared[key] = self.start(**changes)
        return self._shared[key]

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.bench.folder))
