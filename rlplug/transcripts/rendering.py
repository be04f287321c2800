"""The Jinja environment of every page. It escapes all text."""

import json
from importlib.resources import files
from typing import Any

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader

from rlplug.interfaces.images import TAG
from rlplug.transcripts import text
from rlplug.transcripts.layout import lay_out


def environment(pages: BaseLoader) -> Environment:
    """For the templates in `pages`, which can import the macros of `episode.html`."""
    loader = ChoiceLoader([pages, PackageLoader("rlplug.transcripts")])
    templates = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.globals |= {"lay_out": lay_out, "find_all": text.find_all, "pieces": text.pieces}
    templates.filters |= {
        "number": _number,
        "thousands": "{:,}".format,
        "text": _text,
        "beginning": text.beginning,
        "ending": text.ending,
        "excerpt": text.excerpt,
        "split_at_images": TAG.split,
    }
    return templates


def stylesheet() -> str:
    """The colours of every page, and the rules of `episode.html`."""
    return (files("rlplug.transcripts") / "templates/episode.css").read_text(encoding="utf-8")


def _number(value: float | list[float | None] | None) -> str:
    """Formats a reward or a metric. A list has a value for each token, and is shown as its sum."""
    if value is None:
        return "none"
    total = sum(filter(None, value)) if isinstance(value, list) else value
    return f"{total:,.0f}" if 1e3 <= abs(total) < 1e9 else f"{total:.4g}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
