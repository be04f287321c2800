"""Policies' weights as files that the servers read."""

import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from rlplug import Runtime

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
"""The servers get the weights as the trainer computes with them, by its precision."""


@dataclass(frozen=True)
class Weights:
    folder: Path
    version: int
    adapter: bool


class WeightExports:
    """The latest export of each policy, in a folder that holds nothing else."""

    def __init__(self, folder: Path) -> None:
        self.latest: dict[str, Weights] = {}
        self._folder, self._copying = folder, threading.Lock()
        self.clear()  # What a killed run left.

    def update(self, name: str, runtime: Runtime) -> None:
        config, policy, earlier = runtime.config, runtime.policy(name), self.latest.get(name)
        if earlier and earlier.version == policy.version:
            return
        weights = Weights(self._folder / f"{name}-{policy.version}", policy.version, config.model.has_adapter)
        weights.folder.mkdir(parents=True)
        dtype = DTYPES.get(str(config.backend.hardware().get("precision")), "float32")
        config.model.export(policy.network, weights.folder, weights.adapter, dtype)
        self.latest[name] = weights
        if earlier:
            shutil.rmtree(earlier.folder)

    def base(self, runtime: Runtime, served: str) -> str:
        """Where a server finds its base model again. By a hub name it would take `main`, whatever its --revision."""
        model = runtime.config.model
        if served != model.name or Path(served).exists():
            return served
        with self._copying:
            if not (copy := self._folder / "base").exists():
                shutil.copytree(model.folder, copy)
        return str(copy)

    def clear(self) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)
