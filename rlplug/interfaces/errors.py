"""The one error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class RlplugError(Exception):
    """Names a cause and its fix. The command line prints it without a traceback."""


def unknown(what: str, name: object, valid: Iterable[str]) -> RlplugError:
    """The error for a mistyped name, with the nearest valid ones."""
    names = sorted(valid)
    if near := get_close_matches(str(name), names, n=3):
        return RlplugError(f"Unknown {what} '{name}'. Did you mean {' or '.join(near)}?")
    if not names:
        return RlplugError(f"Unknown {what} '{name}'. There are none to choose from.")
    return RlplugError(f"Unknown {what} '{name}'. Choose from: {', '.join(names)}.")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
