"""A function's JSON schema, as chat templates take it, and the check of a call against it.

transformers' `get_json_schema` would import torch into the worker, and refuses an argument without a description.
"""

import inspect
import json
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints

from rlplug import RlplugError

Schemas: TypeAlias = dict[str, dict[str, Any]]
"""A set of tools, by their names."""
ONLY_TOOLSET = ""
"""The name of the set where all tasks get the same tools."""
NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    NoneType: "null",
}


def schema_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    if not inspect.isroutine(function) or not (description := inspect.getdoc(function)):
        raise RlplugError(f"{name} must be a function with a docstring, which tells the model what it does.")
    hints, properties, required = get_type_hints(function), {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise RlplugError(f"{name} must take each argument by its name, unlike '{parameter}'.")
        properties[key] = _type(hints.get(key, Any), f"the argument {key} of {name}")
        required += [key] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def objection(arguments: dict[str, Any], schema: dict[str, Any]) -> str | None:
    """Why the function should not be called with these arguments, in words for the model."""
    parameters = schema["function"]["parameters"]
    for key, value in arguments.items():
        if key not in parameters["properties"]:
            return f"there is no argument '{key}'. The arguments are: {', '.join(parameters['properties']) or 'none'}"
        if not _fits(value, parameters["properties"][key]):
            return f"the argument '{key}' must be {json.dumps(parameters['properties'][key])}"
    return next((f"the argument '{key}' is missing" for key in parameters["required"] if key not in arguments), None)


def _type(hint: Any, where: str) -> dict[str, Any]:
    origin, args = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return {}
    if origin is Literal and all(type(arg) in NAMES for arg in args):
        return {"type": NAMES[type(args[0])], "enum": list(args)} if len({*map(type, args)}) == 1 else {"enum": [*args]}
    if origin in (Union, UnionType):
        return {"anyOf": [_type(arg, where) for arg in args]}
    if origin not in NAMES:
        raise RlplugError(f"JSON cannot hold {where} ({hint}). Use str, int, float, bool, list, dict or Literal.")
    inner = {"items" if origin is list else "additionalProperties": _type(args[-1], where)} if args else {}
    return {"type": NAMES[origin], **inner}


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    if "anyOf" in schema:
        return any(_fits(value, option) for option in schema["anyOf"])
    kind = NAMES[type(value)]
    if schema.get("type", kind) != kind and (schema["type"], kind) != ("number", "integer"):
        return False
    if "items" in schema:
        return all(_fits(item, schema["items"]) for item in value)
    if "additionalProperties" in schema:
        return all(_fits(item, schema["additionalProperties"]) for item in value.values())
    return value in schema.get("enum", [value])
