"""Hashes of the files and the code that a run is made from."""

import ast
import hashlib
import inspect
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import CodeType
from typing import Any

MODEL_FILES = ("*.safetensors", "*config.json", "*token*", "*.model", "vocab*", "merges.txt", "chat_template*", "*.py")
"""What loading reads of a model's or an adapter's folder. A model card or a result may come and go."""


def hash_location(path: Path) -> dict[str, str]:
    """By name: a model's files, or a file with the modules beside it that it imports."""
    if path.is_dir():
        found = {file for pattern in MODEL_FILES for file in path.glob(pattern) if file.is_file()}
        files, root = sorted(file for file in found if not file.name.startswith(".")), path
    else:
        files, root = _with_imports(path) if path.suffix == ".py" else [path], path.parent
    with ThreadPoolExecutor() as threads:  # hashlib releases the GIL, and large weights come in shards.
        return dict(zip((os.path.relpath(file, root) for file in files), threads.map(_hash_file, files), strict=True))


def hash_definition(value: Any) -> str | None:
    """Of a class's or a function's own text, since the script around it changes in order to resume.

    Where Python has no source, as for a class in a notebook, it is of the compiled code.
    """
    try:
        if value.__name__ != "<lambda>":
            text = inspect.getsource(value)
        else:  # Its source would be the whole line, with the other arguments of the call.
            nodes = ast.walk(ast.parse("".join(inspect.findsource(value)[0])))
            line = value.__code__.co_firstlineno
            text = "".join(ast.unparse(node) for node in nodes if isinstance(node, ast.Lambda) and node.lineno == line)
    except (OSError, TypeError, SyntaxError):
        text = _compiled(value)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def _compiled(value: Any) -> str:
    """What a class, a function or a constant does, without where it was written."""
    if isinstance(value, type):
        own = {name: item for name, item in vars(value).items() if name == "__call__" or not name.startswith("_" * 2)}
        return "".join(f"{name}={text};" for name, item in own.items() if (text := _compiled(item)))
    if code := getattr(getattr(value, "fget", value), "__code__", None):
        return _compiled(code) + _compiled(getattr(value, "__defaults__", None) or ())
    if isinstance(value, CodeType):
        return f"{value.co_code.hex()}{value.co_names}{_compiled(value.co_consts)}"
    if isinstance(value, tuple | frozenset):
        return ",".join((list if isinstance(value, tuple) else sorted)(map(_compiled, value)))
    return repr(value) if isinstance(value, int | float | str | bytes) else ""


def module_file(stem: Path) -> Path | None:
    """The file of the module or package whose dotted name became this path."""
    return next((file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()), None)


def _hash_file(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]


def _with_imports(file: Path) -> list[Path]:
    # An absolute import starts beside the file, or beside the package that it is part of.
    roots = [file.parent, next(folder for folder in file.parents if not (folder / "__init__.py").is_file())]
    files = [file]
    for importer in files:  # It grows.
        for stem in _imported(importer, roots):
            if (found := module_file(stem)) and found not in files:
                files.append(found)
    return files


def _imported(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Where each of its imports would be if it were local, without the suffix."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # Whatever runs the file reports that. Its hash needs no imports to differ from a working file's.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (root.joinpath(*alias.name.split(".")) for root in roots for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for root in file.parents[node.level - 1 : node.level] if node.level else roots:
                yield (module := root.joinpath(*(node.module or "").split(".")))
                yield from (module / alias.name for alias in node.names)
