"""Checkpoints: safetensors and JSON, which appear whole or not at all."""

import json
import os
import shutil
from pathlib import Path

from rlplug.config.schema import Config
from rlplug.errors import RlplugError
from rlplug.learners import Learner
from rlplug.options import blame, components
from rlplug.paths import existing_path
from rlplug.runs.folder import RunFolder
from rlplug.runs.records import decode, encode
from rlplug.runtime import RunState


def checkpoints(run_dir: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {int(path.name.removeprefix("step-")): path for path in run_dir.glob("checkpoints/step-*[0-9]")}
    return dict(sorted(found.items()))


def locate(path: str | Path) -> tuple[RunFolder, Path]:
    """A run and its last checkpoint, or the checkpoint that `path` names."""
    path = existing_path(path, "RUN")
    is_checkpoint = (path / "state.json").is_file()
    folder = RunFolder(path.resolve().parents[1] if is_checkpoint else path)
    folder.info()
    if not is_checkpoint and not checkpoints(path):
        raise RlplugError(f"{path} has no checkpoint. Train with trainer.checkpoint_every above 0.")
    return folder, path if is_checkpoint else max(checkpoints(path).items())[1]


def step_of(checkpoint: Path) -> int:
    return int(json.loads((checkpoint / "state.json").read_bytes())["step"])


def save(run_dir: Path, config: Config, state: RunState) -> None:
    draft = run_dir / "checkpoints" / ".draft"
    _remove(draft)
    saved = {}
    for key, component in components(config).items():
        with blame(component):
            saved[key] = encode(component.state_dict())
    for name, learner in _learners(state).items():
        (draft / name).mkdir(parents=True)
        learner.optimizer.save(draft / name)
    content = {
        "step": state.step,
        "drawn": state.drawn,
        "tokens": state.tokens,
        "versions": {name: learner.version for name, learner in _learners(state).items()},
        "components": {key: value for key, value in saved.items() if value},
    }
    (draft / "state.json").write_text(json.dumps(content), encoding="utf-8")
    for path in [*draft.rglob("*"), draft]:
        _sync(path)
    draft.rename(draft.with_name(f"step-{state.step:06d}"))
    _sync(draft.parent)
    for old in list(checkpoints(run_dir).values())[: -config.trainer.keep_checkpoints]:
        _remove(old.rename(draft))  # Renamed first, so that no half-deleted checkpoint can be found.


def restore(checkpoint: Path, config: Config, state: RunState) -> None:
    content = json.loads((checkpoint / "state.json").read_bytes())
    state.step, state.drawn, state.tokens = content["step"], content["drawn"], content["tokens"]
    for name, learner in _learners(state).items():
        learner.optimizer.load_weights(checkpoint / name)
        learner.optimizer.load_moments(checkpoint / name)
        learner.version = content["versions"][name]
    for key, component in components(config).items():
        if key in content["components"]:
            with blame(component):
                component.load_state_dict(decode(content["components"][key]))


def _learners(state: RunState) -> dict[str, Learner]:
    policies: dict[str, Learner] = {f"policies/{name}": policy for name, policy in state.policies.items()}
    return policies | {f"critics/{name}": critic for name, critic in state.critics.items()}


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
