"""Printing in which users' and models' text is never markup or a control sequence."""

import logging

from rich.console import Console
from rich.text import Text

console = Console(stderr=True, highlight=False, soft_wrap=True)


def printable(text: str, keep: str = "\n") -> str:
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def say(text: str, style: str = "") -> None:
    console.print(Text(printable(text), style))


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
