"""Policies' weights as files that the servers read."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from rlplug import Runtime


@dataclass(frozen=True)
class Weights:
    folder: Path
    version: int
    adapter: bool


class Shelf:
    """The latest weights of each policy, in a folder that is its own."""

    def __init__(self, folder: Path) -> None:
        self.latest: dict[str, Weights] = {}
        self._folder = folder
        self.clear()  # What a killed run left.

    def update(self, name: str, runtime: Runtime) -> None:
        config, policy, earlier = runtime.config, runtime.policy(name), self.latest.get(name)
        if earlier and earlier.version == policy.version:
            return
        weights = Weights(self._folder / f"{name}-{policy.version}", policy.version, config.model.has_adapter)
        weights.folder.mkdir(parents=True)
        dtype = "bfloat16" if config.backend.hardware().get("precision") == "bf16" else "float32"
        config.model.export(policy.network, weights.folder, weights.adapter, dtype)
        self.latest[name] = weights
        if earlier:
            shutil.rmtree(earlier.folder)

    def clear(self) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)
