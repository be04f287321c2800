"""Printing in which users' and models' text is never markup or a control sequence."""

import logging

from rich.console import Console
from rich.text import Text

console = Console(stderr=True, highlight=False, soft_wrap=True)
_speaker = ""


def printable(text: str, keep: str = "\n") -> str:
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def say(text: str, style: str = "") -> None:
    console.print(Text(printable(_speaker + text), style))


def share_with_others(name: str) -> None:
    """For one of several processes in a terminal: its lines carry its name, and it draws no bar."""
    global _speaker
    _speaker, console.is_interactive = f"[{name}] ", False


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(f"warning: {record.getMessage()}" if warning else record.getMessage(), "yellow" if warning else "")


def show_log() -> None:
    """Sends rlplug's log to the terminal, unless the program has set up logging itself."""
    logger = logging.getLogger("rlplug")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
