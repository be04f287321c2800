"""Exports each policy's weights for `sampler=vllm`, as files that the servers read."""

import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlplug import Config, Runtime

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def dtype_of(config: Config) -> str:
    """The servers get the weights that the trainer computes with."""
    return DTYPES.get(str(config.backend.hardware().get("precision")), "float32")


@dataclass(frozen=True)
class ExportedWeights:
    """One version of a policy on disk: the whole model, or only its LoRA adapter."""

    folder: Path
    version: int
    adapter: bool


class WeightExports:
    """The latest export of each policy, in a folder that holds nothing else."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.latest: dict[str, ExportedWeights] = {}
        """It is replaced and never changed, since another thread reads it."""
        self.current_model = folder / "current"
        """A link to the latest export of a whole model. A server starts from it, and may read its files at any time."""
        self._folder = folder
        self._config = config
        self._copy_lock = threading.Lock()
        self.clear()  # A killed run may have left its exports.

    def changed(self, runtime: Runtime) -> list[str]:
        """The policies whose latest export is out of date."""
        exported = {name: weights.version for name, weights in self.latest.items()}
        names = self._config.generator.policies()
        return [name for name in names if exported.get(name) != runtime.policy(name).version]

    def update(self, runtime: Runtime) -> list[ExportedWeights]:
        """Exports the policies that have changed. Returns their previous exports, which servers may still read."""
        model = self._config.model
        exported = {}
        for name in self.changed(runtime):
            policy = runtime.policy(name)
            folder = self._folder / f"{name}-{policy.version}"
            folder.mkdir(parents=True)
            model.export(policy.network, folder, model.has_adapter, dtype_of(self._config))
            exported[name] = ExportedWeights(folder, policy.version, model.has_adapter)
            if not model.has_adapter:
                link = self._folder / "next"
                link.symlink_to(folder.name)
                link.replace(self.current_model)
        previous = [self.latest[name] for name in exported if name in self.latest]
        self.latest = self.latest | exported
        return previous

    def base(self, served: str) -> str:
        """The path from which a server reloads its base model, which it knows by the name `served`.

        For a hub name this is a copy of the trainer's files, since vLLM reloads `main` whatever its --revision.
        """
        model: Any = self._config.model
        if served != model.name or Path(served).exists():
            return served
        copy = self._folder / "base"
        with self._copy_lock:
            if not copy.exists():
                shutil.copytree(model.folder, copy)
        return str(copy)

    def base_for_adapters(self) -> Path:
        """Links to the base model's files, but for its image processor's settings, which are the run's."""
        folder = self._folder / "served"
        folder.mkdir()
        for file in next(iter(self.latest.values())).folder.glob("*processor_config.json"):
            shutil.copyfile(file, folder / file.name)
        model: Any = self._config.model
        for file in model.folder.absolute().iterdir():
            if not (folder / file.name).exists():
                (folder / file.name).symlink_to(file)
        return folder

    def clear(self) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)
