"""Components' state as JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from rlplug.interfaces.types import Group, Stop, Task, Turn
from rlplug.runs.records import plain, read_sampling

TAG = "__rlplug__"


def encode(value: Any) -> Any:
    """A component's state as JSON values that `decode` restores exactly."""
    if isinstance(value, Group):
        index = {turn: place for place, turn in enumerate(value.turns)}
        turns = [
            {f.name: getattr(turn, f.name) for f in fields(Turn) if f.name != "task"}
            | {"parent": index[turn.parent] if turn.parent else None, "sampling": asdict(turn.sampling)}
            for turn in value.turns
        ]
        return {TAG: "group", "task": encode(value.task), "turns": encode(turns), "greedy": encode(value.greedy)}
    if isinstance(value, Task):
        return {TAG: "task", "fields": json.loads(json.dumps(vars(value), default=plain))}
    if isinstance(value, np.ndarray):
        return {TAG: "array", "dtype": str(value.dtype), "shape": value.shape, "values": value.ravel().tolist()}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {TAG: "pairs", "items": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {TAG: "tuple", "items": [encode(item) for item in value]}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}. Use JSON values, NumPy arrays or groups.")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get(TAG):
        case "group":
            group = Group(decode(value["task"]), [], decode(value["greedy"]))
            for saved in decode(value["turns"]):
                parent = None if saved["parent"] is None else group.turns[saved["parent"]]
                saved |= {"parent": parent, "stop": Stop(saved["stop"]), "sampling": read_sampling(saved["sampling"])}
                group.turns.append(Turn(task=group.task, **saved))
            return group
        case "task":
            return Task(**value["fields"])
        case "array":
            return np.array(value["values"], value["dtype"]).reshape(value["shape"])
        case "pairs":
            return dict(decode(value["items"]))
        case "tuple":
            return tuple(decode(value["items"]))
    return {key: decode(item) for key, item in value.items()}
