"""Components' state: copied after each step, and written with a checkpoint as JSON and safetensors."""

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from rlplug.interfaces.secrets import mask_json
from rlplug.interfaces.types import Group, Stop, Task, Turn
from rlplug.runs.migrations import FORMAT, upgrade_state
from rlplug.runs.records import plain, read_sampling
from rlplug.runs.stored_images import packed_ids, stored_task, storing_images, unpacked_ids

Arrays: TypeAlias = dict[str, NDArray[Any]]
STATE = "state.json"
ARRAYS = "state.safetensors"
TAG = "__rlplug__"
"""The key that marks a JSON object as something else, such as a group, an array or a tuple."""
SCALARS = (type(None), bool, int, float, str)
IMMUTABLE = (*SCALARS, np.generic, Task)
SAFETENSORS_DTYPES = {
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
}


def snapshot(value: Any) -> Any:
    """A copy that the next step cannot change. It refuses what a checkpoint could not hold.

    It runs at every step, so it avoids `copy.deepcopy`, which visits each token id.
    """
    if isinstance(value, IMMUTABLE):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {snapshot(key): snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [snapshot(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Group):
        return _snapshot_of_group(value)
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}. Use JSON values, NumPy arrays or groups.")


_MUTABLE_IN_A_TURN = [f.name for f in fields(Turn) if f.name not in ("parent", "prompt_ids", "ids", "sampling")]
"""The fields that go through `snapshot`. `sampling` is frozen, and `_snapshot_of_group` copies the other three."""


def _snapshot_of_group(group: Group) -> Group:
    copies = {turn: copy.copy(turn) for turn in group.turns}
    for turn in copies.values():
        turn.parent = copies[turn.parent] if turn.parent else None
        turn.prompt_ids = copy.copy(turn.prompt_ids)
        turn.ids = copy.copy(turn.ids)
        for name in _MUTABLE_IN_A_TURN:
            setattr(turn, name, snapshot(getattr(turn, name)))
    return Group(group.task, list(copies.values()), snapshot(group.greedy))


def write_state(checkpoint: Path, state: Mapping[str, Any], run_dir: Path) -> None:
    """The images of any tasks and turns in the state go to the run's folder."""
    arrays: Arrays = {}
    (text,) = storing_images(run_dir, mask_json([json.dumps(_encode({"format": FORMAT, **state}, arrays))]))
    (checkpoint / STATE).write_text(text, encoding="utf-8")
    if arrays:
        save_file(arrays, checkpoint / ARRAYS)


def hash_state(state: Any) -> str:
    """The same for two results of `snapshot` that a checkpoint would hold alike."""
    arrays: Arrays = {}
    digest = hashlib.sha256(json.dumps(_encode(state, arrays)).encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def read_state(checkpoint: Path) -> dict[str, Any]:
    arrays = load_file(checkpoint / ARRAYS) if (checkpoint / ARRAYS).exists() else {}
    state: dict[str, Any] = _decode(read_state_json(checkpoint), arrays)
    return state


def read_state_json(checkpoint: Path) -> dict[str, Any]:
    """Quicker than `read_state`, for the counters: groups and arrays stay encoded."""
    return upgrade_state(json.loads((checkpoint / STATE).read_bytes()))


def _encode(value: Any, arrays: Arrays) -> Any:
    """Converts a value to JSON data. Numeric arrays are moved into `arrays`, and the JSON refers to them by name."""
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, Group):
        index = {turn: place for place, turn in enumerate(value.turns)}
        turns = []
        for turn in value.turns:
            saved = {f.name: getattr(turn, f.name) for f in fields(Turn) if f.name != "task"}
            saved["parent"] = index[turn.parent] if turn.parent else None
            saved["prompt_ids"] = packed_ids(turn.prompt_ids)
            saved["sampling"] = asdict(turn.sampling)
            turns.append(saved)
        parts = {"task": value.task, "turns": turns, "greedy": value.greedy}
        return {TAG: "group"} | _encode(parts, arrays)
    if isinstance(value, Task):
        return {TAG: "task", "fields": json.loads(json.dumps(vars(value), default=plain))}
    if isinstance(value, np.ndarray) and str(value.dtype) in SAFETENSORS_DTYPES:
        name = str(len(arrays))
        arrays[name] = np.asarray(value, order="C")  # safetensors writes the buffer, whatever its strides.
        return {TAG: "tensor", "name": name}
    if isinstance(value, np.ndarray):  # Of text or objects, which safetensors cannot hold.
        return {TAG: "array", "dtype": str(value.dtype), "shape": value.shape, "values": value.ravel().tolist()}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: _encode(item, arrays) for key, item in value.items()}
        return {TAG: "pairs", "items": [_encode(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, tuple):
        return {TAG: "tuple", "items": _encode(list(value), arrays)}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    return plain(value)


def _decode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get(TAG):
        case "group":
            group = Group(_decode(value["task"], arrays), [], _decode(value["greedy"], arrays))
            for saved in _decode(value["turns"], arrays):
                saved["parent"] = None if saved["parent"] is None else group.turns[saved["parent"]]
                saved["prompt_ids"] = unpacked_ids(saved["prompt_ids"])
                saved["stop"] = Stop(saved["stop"])
                saved["sampling"] = read_sampling(saved["sampling"])
                group.turns.append(Turn(task=group.task, **saved))
            return group
        case "task":
            return stored_task(value["fields"])
        case "tensor":
            return arrays[value["name"]]
        case "array":
            return np.array(value["values"], value["dtype"]).reshape(value["shape"])
        case "pairs":
            return dict(_decode(value["items"], arrays))
        case "tuple":
            return tuple(_decode(value["items"], arrays))
    return {key: _decode(item, arrays) for key, item in value.items()}
