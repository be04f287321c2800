"""Checkpoints: safetensors and JSON, which appear whole or not at all, with a checksum for each file.

Other commands may read a checkpoint while its run trains on. They lock its checksums' file, and pruning then spares it.
"""

import fcntl
import json
import logging
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlplug.interfaces.component import Component, blame
from rlplug.interfaces.errors import RlplugError, first_line, unknown
from rlplug.interfaces.networks import Optimizer
from rlplug.interfaces.types import Group
from rlplug.runs.component_state import read_state, read_state_json, snapshot, write_state
from rlplug.runs.evaluation_folder import refuse_evaluation
from rlplug.runs.folder import RunFolder
from rlplug.runs.migrations import upgraded_weights
from rlplug.runs.records import by_step
from rlplug.runs.safetensors_bytes import follow_umask
from rlplug.toolkit.paths import existing_path
from rlplug.training.runtime import RunState

logger = logging.getLogger(__name__)
CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class PendingStep:
    """A step whose updates are done, but not its evaluation and its `rlplug_step_end`. A run resumes with those."""

    metrics: dict[str, float]
    groups: list[Group]


@dataclass(frozen=True)
class Capture:
    """A step's state in memory: all that its checkpoint holds but the weights and the optimiser's moments.

    Those two are too large to copy at each step.
    """

    counters: dict[str, Any]
    versions: dict[str, int]
    """How often the weights of each policy, critic and frozen copy have changed."""
    components: dict[str, Any]
    pending: PendingStep | None

    @property
    def step(self) -> int:
        return int(self.counters["step"])

    def matches(self, state: RunState) -> bool:
        """Whether the weights are still those of the captured step: no update has finished since, or failed halfway."""
        return self.versions == state.versions() and not state.guard.torn


def checkpoints(run_dir: Path) -> dict[int, Path]:
    """A run's checkpoint folders by step, oldest first."""
    return by_step(run_dir.glob("checkpoints/step-*"))


def last_whole(saved: Sequence[Path], resuming: bool) -> Path:
    """The last of a run's checkpoints that is not damaged. With `resuming`, later ones are renamed to make room."""
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(saved):
        cause = _damage(checkpoint, resuming)
        if cause:
            damaged[checkpoint] = cause
            continue
        for path, why in damaged.items():
            logger.warning("%s is damaged (%s), so %s is used.", path, why, checkpoint.name)
            if resuming:
                aside = path.with_name(f"damaged-{path.name}")
                _remove(aside)
                path.rename(aside)
        return checkpoint
    path, why = next(iter(damaged.items()))
    raise RlplugError(f"{path} is damaged ({why}), and no earlier checkpoint is whole. Restore one from a copy.")


@contextmanager
def reading(path: str | Path, moments: bool = False) -> Iterator[Path]:
    """Gives a run's last checkpoint, or the checkpoint that `path` names. Meanwhile, the run does not prune it.

    With `moments`, a checkpoint that is named must have the optimiser's state too.
    """
    path = existing_path(path, "RUN")
    if path.resolve().parent.name == "checkpoints":
        checkpoint = path.resolve()
        run_of(checkpoint).info()  # Raises unless the folder is a run.
        with _spared(checkpoint):
            if moments and checkpoint.is_dir() and not any(checkpoint.glob("policies/*/optimizer.safetensors")):
                raise RlplugError(
                    f"{checkpoint} no longer has the optimiser's state, as under trainer.keep_optimizer=latest. "
                    "Fork the run's last checkpoint, or start from these weights alone with model.name."
                )
            cause = _damage(checkpoint, resuming=moments)
            if cause:
                raise RlplugError(f"{checkpoint} is damaged ({cause}). Name another checkpoint, or the run.")
            yield checkpoint
        return
    folder = RunFolder(path.absolute())  # Users' code may change the working folder.
    folder.info()
    while True:
        saved = list(checkpoints(folder.path).values())
        if not saved:
            refuse_evaluation(folder.path)
            raise RlplugError(f"{folder.path} has no checkpoint. Train with trainer.checkpoint_every above 0.")
        with _spared(saved[-1]):
            if saved[-1] in checkpoints(folder.path).values():  # Otherwise it was pruned just before the lock.
                yield last_whole(saved, resuming=False)
                return


@contextmanager
def _spared(checkpoint: Path) -> Iterator[None]:
    """Keeps `prune` from deleting a checkpoint, in any process."""
    with ExitStack() as stack:
        with suppress(FileNotFoundError):  # It is damaged or has just been pruned, which the caller checks next.
            lock = stack.enter_context((checkpoint / CHECKSUMS).open("rb"))
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield


def run_of(checkpoint: Path) -> RunFolder:
    """The run of a checkpoint that `reading` gave."""
    return RunFolder(checkpoint.parents[1])


def step_of(checkpoint: Path) -> int:
    return int(read_state_json(checkpoint)["step"])


def component_states(components: Mapping[str, Component]) -> dict[str, Any]:
    """A copy of each component's `state_dict`, by its config key, or a tracker's by its class."""
    states = {}
    for key, name in _state_names(components).items():
        with blame(components[key]):
            states[name] = snapshot(components[key].state_dict())
    return states


def _state_names(components: Mapping[str, Component]) -> dict[str, str]:
    """By config key, the name under which a component's state is stored.

    A resumed run may replace its tracker, or add another, which moves the first from `tracker` to `tracker.LABEL`. So
    a tracker's state goes by its class, unless the run has two of one class.
    """
    trackers = {key: f"tracker:{type(part).__name__}" for key, part in components.items() if part.kind == "tracker"}
    counts = Counter(trackers.values())
    return {key: key for key in components} | {key: name for key, name in trackers.items() if counts[name] == 1}


def capture(states: Mapping[str, Any], state: RunState, pending: PendingStep | None = None) -> Capture:
    """Records the run's counters together with the components' `states`, which are from `component_states`."""
    counters = {name: getattr(state, name) for name in ("step", "drawn", "tokens", "stopped")}
    if state.in_flight:
        counters["in_flight"] = state.in_flight
    if state.returned:
        counters["returned"] = list(state.returned)
    return Capture(counters, state.versions(), {key: item for key, item in states.items() if item}, pending)


def save(run_dir: Path, captured: Capture, state: RunState) -> None:
    """Writes into a hidden folder and then renames it, so that a checkpoint appears whole or not at all."""
    assert captured.matches(state), "the weights must be those of the captured step"
    content = captured.counters | {"versions": captured.versions, "components": captured.components}
    if captured.pending:
        content["pending"] = vars(captured.pending)
    draft = run_dir / "checkpoints" / ".draft"
    _remove(draft)
    try:
        for name, learner in state.checkpointed().items():
            (draft / name).mkdir(parents=True)
            learner.optimizer.save(draft / name)
        write_state(draft, content, run_dir)
        follow_umask(draft)
        sums = {str(file.relative_to(draft)): _checksum(file) for file in sorted(draft.rglob("*")) if file.is_file()}
        (draft / CHECKSUMS).write_text(json.dumps(sums, indent=2), encoding="utf-8")
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
    except (OSError, RuntimeError, SafetensorError) as error:  # A failed write is not always an OSError.
        _remove(draft)
        raise RlplugError(
            f"Cannot write a checkpoint in {run_dir} ({first_line(error):.200}). The earlier ones are whole. "
            "Free some space, and continue with resume=true."
        ) from error
    draft.rename(draft.with_name(f"step-{captured.step:06d}"))
    _sync(draft.parent)


def prune(folder: RunFolder, keep: int, best: Collection[int] = ()) -> None:
    """Keeps the latest `keep` checkpoints, and those of the `best` steps."""
    saved = checkpoints(folder.path)
    for step in list(saved)[:-keep]:
        if step not in best:
            _delete_unless_read(saved[step])


def _delete_unless_read(checkpoint: Path) -> None:
    draft = checkpoint.with_name(".draft")
    _remove(draft)
    with _unless_read(checkpoint) as is_free:
        if is_free:
            checkpoint.rename(draft)  # So that no half-deleted checkpoint can be found.
    _remove(draft)


@contextmanager
def _unless_read(checkpoint: Path) -> Iterator[bool]:
    """Gives whether no other command is reading a checkpoint. If so, none begins to within the block."""
    with (checkpoint / CHECKSUMS).open("ab") as lock:  # On NFS, an exclusive lock needs a file that is open to write.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except BlockingIOError:
            logger.info("Another command is reading %s, so it stays until the next checkpoint.", checkpoint)
            is_free = False
        yield is_free


def drop_older_moments(run_dir: Path) -> None:
    """Deletes the optimiser's state from all checkpoints but the latest."""
    for checkpoint in list(checkpoints(run_dir).values())[:-1]:
        files = list(checkpoint.glob("*/*/optimizer.safetensors"))
        if not files:
            continue
        with _unless_read(checkpoint) as is_free:
            if is_free:
                for file in files:
                    _remove(file.with_suffix(""))  # The ranks' shards.
                    file.unlink()


def restore(
    checkpoint: Path,
    components: Mapping[str, Component],
    state: RunState,
    training: bool = True,
    new_networks: Collection[str] = (),
    policy_moments: bool = True,
) -> PendingStep | None:
    """Loads a checkpoint into a run and into these components, and returns its step if that is still to be reported.

    Without `training`, only what an evaluation needs is loaded: the step, the policies' weights and components' state.
    The `new_networks` are critics and frozen copies that a fork has gained, by their folders.
    """
    content = read_state(checkpoint)
    state.step = content["step"]
    if training:
        state.drawn = content["drawn"]
        state.tokens = content["tokens"]
        state.stopped = content["stopped"]
        state.in_flight = content.get("in_flight", {})
        state.returned = content.get("returned", [])
        for name, learner in state.learners().items():
            if name not in new_networks:
                load_network(checkpoint / name, learner.optimizer, policy_moments or name.startswith("critics/"))
                learner.version = content["versions"][name]
    else:
        for name, policy in state.policies.items():
            load_network(policy_folder(checkpoint, name), policy.optimizer, moments=False)
    for name, copy in state.copies.items():
        if name in new_networks:
            copy.optimizer.move_towards(state.originals[name].optimizer, 1.0)
        else:
            load_network(checkpoint / name, copy.optimizer, moments=False)
            copy.version = content["versions"][name]
    for key, name in _state_names(components).items():
        stored = content["components"].get(name) or content["components"].get(key)
        if stored:
            with blame(components[key]):
                components[key].load_state_dict(stored)
    return PendingStep(**content["pending"]) if "pending" in content else None


def load_network(folder: Path, optimizer: Optimizer, moments: bool) -> None:
    """Loads a policy's or a critic's folder in a checkpoint: its weights, and with `moments` the optimiser's state."""
    state = read_state_json(folder.parents[1])  # `folder` is CHECKPOINT/policies/NAME or CHECKPOINT/critics/NAME.
    with upgraded_weights(folder, state, optimizer.shapes(), moments) as current:
        optimizer.load_weights(current)
        if moments:
            optimizer.load_moments(current)


def policy_folder(checkpoint: Path, name: str | None) -> Path:
    """The folder of the named policy, or of the only one."""
    folders = {folder.name: folder for folder in sorted(checkpoint.glob("policies/*"))}
    if name is None and len(folders) > 1:
        raise RlplugError(f"The run has the policies {', '.join(folders)}. Choose one with --policy.")
    if name is not None and name not in folders:
        raise unknown("policy", name, folders)
    return folders[name or next(iter(folders))]


def _damage(checkpoint: Path, resuming: bool) -> str | None:
    """What is wrong with a checkpoint, if anything. Only resuming needs the moments, which users may have deleted."""
    try:
        for name, expected in json.loads((checkpoint / CHECKSUMS).read_bytes()).items():
            is_needed = resuming or not _holds_moments(Path(name))
            if is_needed and _checksum(checkpoint / name) != expected:
                return f"{name} is not as it was written"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except ValueError:
        return f"{CHECKSUMS} is not JSON"
    return None


def _holds_moments(file: Path) -> bool:
    """`policies/NAME/optimizer.safetensors`, or a rank's file in the folder `optimizer` beside it."""
    return "optimizer" in file.name or file.parts[2:3] == ("optimizer",)


def _checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as content:
        while block := content.read(2**22):  # 4 MiB
            value = zlib.crc32(block, value)
    return value


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
