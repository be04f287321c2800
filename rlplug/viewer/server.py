"""The viewer's addresses, and how its pages are written."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler
from jinja2 import Environment, PackageLoader

from rlplug.interfaces.errors import RlplugError
from rlplug.viewer.groups import STOPS, written
from rlplug.viewer.library import Library
from rlplug.viewer.pages import Pages, parsed, progress

LOCAL = ("127.0.0.1", "localhost")
HEADERS = {
    # Even text that escaped its escaping could run no script and reach no other host. Plotly sets styles inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def application(folder: Path, tokenizer: str | None = None) -> web.Application:
    pages, templates = Pages(Library(folder.resolve()), tokenizer), _templates()

    def html(template: str, status: int = 200, **content: Any) -> web.Response:
        text = templates.get_template(f"{template}.html").render(folder=pages.library.root.name, **content)
        return web.Response(
            body=text.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8"
        )

    def answer(name: str, request: web.Request) -> web.Response:
        try:
            query, filters = parsed({key: request.query.getall(key) for key in request.query})
            content = getattr(pages, name)(query, filters)
            if name == "curves":
                return web.json_response(content)
            return html(name, query=query, given=dict(request.query), **content)
        except (RlplugError, OSError, OverflowError) as error:
            return html("error", 400, message=str(error))

    def page(name: str) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            return await asyncio.to_thread(answer, name, request)

        return handle

    async def plotly(request: web.Request) -> web.FileResponse:
        package = find_spec("plotly")
        assert package and package.origin, "rlplug depends on it"
        return web.FileResponse(Path(package.origin).with_name("package_data") / "plotly.min.js")

    app = web.Application(middlewares=[_only_local])
    app.add_routes([web.get("/", page("overview")), web.get("/plotly.js", plotly)])
    app.add_routes(
        web.get(f"/{name}", page(name)) for name in ("curves", "step", "group", "search", "question", "leads")
    )
    app.add_routes([web.static("/static", Path(__file__).with_name("static"))])
    return app


@web.middleware
async def _only_local(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Another site could otherwise read the runs, by pointing a name of its own at this machine."""
    if request.host.rsplit(":", 1)[0] not in LOCAL:
        raise web.HTTPForbidden(text="Open the viewer as 127.0.0.1 or localhost.")
    response = await handler(request)
    response.headers.update(HEADERS)
    return response


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("rlplug.viewer"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals |= {"url": _url, "progress": progress, "STOPS": STOPS}
    templates.filters |= {"number": _number, "text": _text, "around": _around, "written": written}
    templates.filters["twice"] = lambda name, prefix="": (prefix + name, prefix + name)  # An option's value and label.
    return templates


def _url(page: str, /, **query: Any) -> str:
    kept = {name: value for name, value in query.items() if value not in (None, "") and (name, value) != ("run", ".")}
    return f"/{page}?{urlencode(kept, doseq=True, errors='replace')}".removesuffix("?")


def _number(value: float | list[float] | None) -> str:
    """A list has one for each token, and is shown as its sum."""
    return "none" if value is None else f"{sum(value) if isinstance(value, list) else value:.4g}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _around(text: str, sought: str | None, reach: int = 200) -> tuple[str, str, str]:
    """The text before its first match, the match, and the text after it."""
    if not sought or (folded := text.casefold().find(sought.casefold())) < 0:
        return text[: 2 * reach], "", "…" * (len(text) > 2 * reach)
    places = [place for place, char in enumerate(text) for _ in char.casefold()]  # Folding can lengthen a character.
    start, end = places[folded], places[folded + len(sought.casefold()) - 1] + 1
    before, after = "…" * (start > reach) + text[max(start - reach, 0) : start], text[end : end + reach]
    return before, text[start:end], after + "…" * (len(text) > end + reach)
