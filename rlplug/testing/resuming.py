"""What must hold of any component: a run with it trains, and resumes exactly."""

import zlib
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from rlplug.api.assembly import assemble
from rlplug.api.environment import environment
from rlplug.api.steps import take_step
from rlplug.config.values import describe
from rlplug.runs.folder import RunFolder
from rlplug.runs.records import rollout_file
from rlplug.testing.bench import Mismatch, Subject
from rlplug.training import checkpoints
from rlplug.training.runtime import RunState

SAVED, LAST = 2, 3


def state(subject: Subject) -> None:
    whole = _steps(subject, first := subject.new_folder())
    resumed = _steps(subject, subject.new_folder(), checkpoints.checkpoints(first)[SAVED])
    if resumed != whole:
        if (again := _steps(subject, subject.new_folder())) != whole:
            raise Mismatch(
                f"Two runs with one seed should be the same, but {_difference(whole, again)}. "
                "Take all randomness from runtime.rng."
            )
        place = "the optimiser's own state" if subject.kind == "optimizer" else "state_dict and load_state_dict"
        raise Mismatch(
            f"A run that resumes after step {SAVED} should go on like one that never stopped, but "
            f"{_difference(whole, resumed)}. Put all that it remembers in {place}.",
        )


def _steps(subject: Subject, path: Path, checkpoint: Path | None = None) -> dict[str, Any]:
    """The last step's records."""
    config, folder, row = subject.configure(), RunFolder(path), {}
    with assemble(config, path) as parts:
        runtime, progress = parts.runtime, parts.state
        if checkpoint:
            checkpoints.restore(checkpoint, config.parts(), progress)
        folder.begin(environment(config.backend.hardware()), describe(config), -1)
        try:
            parts.hooks.rlplug_run_start(runtime=runtime)
            while progress.step < LAST:
                groups = take_step(parts, folder)
                row = {"step": progress.step} | progress.metrics.take()
                parts.hooks.rlplug_step_end(runtime=runtime, metrics=row, groups=groups)
                if progress.step == SAVED:
                    states = checkpoints.component_states(config.parts())
                    checkpoints.save(path, checkpoints.capture(states, progress), progress)
            if subject.kind == "optimizer":  # A step's records are all from before its update.
                row["the weights' checksum"] = _checksum(progress, subject.new_folder())
        finally:
            parts.hooks.rlplug_run_end(runtime=runtime, status="finished" if progress.step == LAST else "failed")
    measured = {name: repr(value) for name, value in row.items() if "time/" not in name and "memory/" not in name}
    return measured | {"rollouts": rollout_file(path, LAST).read_text(encoding="utf-8")}


def _checksum(progress: RunState, folder: Path) -> int:
    value = 0
    for policy in progress.policies.values():
        policy.optimizer.save(folder)
        for _, weight in sorted(load_file(folder / "weights.safetensors").items()):
            value = zlib.crc32(weight.tobytes(), value)
    return value


def _difference(first: dict[str, Any], second: dict[str, Any]) -> str:
    name = next(name for name in first | second if first.get(name) != second.get(name))
    what = "the rollouts differ" if name == "rollouts" else f"{name} is {second.get(name)}, not {first.get(name)}"
    return f"at step {LAST} {what}"
