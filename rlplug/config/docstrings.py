"""Reads the docstrings of options from their classes' source, since Python does not keep those of attributes."""

import ast
import inspect
import textwrap
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, cast

from rlplug.config.values import option_types


class Attribute(NamedTuple):
    annotation: str
    docstring: str


@cache
def syntax_tree(value: Any) -> Any:
    """The definition of a class or function."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def attributes(cls: type) -> dict[str, Attribute]:
    """The public annotated attributes of a class and its bases. An override without a docstring inherits one."""
    found: dict[str, Attribute] = {}
    for base in reversed(cls.__mro__):
        if not inspect.get_annotations(base):
            continue
        for node, following in pairwise([*syntax_tree(base).body, None]):
            if not isinstance(node, ast.AnnAssign):
                continue
            name = ast.unparse(node.target)
            if name.startswith("_"):
                continue
            docstring = found[name].docstring if name in found else ""
            if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                docstring = " ".join(str(following.value.value).split())
            found[name] = Attribute(ast.unparse(node.annotation), docstring)
    return found


def find_option(cls: type, key: str) -> Attribute:
    """The attribute that a dotted key names, or else the innermost section on the way to it."""
    attribute = Attribute("", "")
    owner: Any = cls
    for name in key.split("."):
        known = attributes(owner) if inspect.isclass(owner) else {}
        if name in known:
            attribute = known[name]
            owner = option_types(cast(Any, owner)).get(name)
    return attribute
