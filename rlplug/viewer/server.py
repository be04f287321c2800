"""The web application that `rlplug view` serves: its routes and its security headers."""

import asyncio
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from jinja2 import PackageLoader

from rlplug.interfaces.errors import RlplugError
from rlplug.transcripts.colours import token_values
from rlplug.transcripts.layout import opening
from rlplug.transcripts.rendering import environment, stylesheet
from rlplug.viewer.addresses import Query, parse_query, url
from rlplug.viewer.library import ViewedFolder
from rlplug.viewer.pages import Content, Pages
from rlplug.viewer.search import Filters

Responder = Callable[[Query, Filters, dict[str, str]], web.Response]
"""It also gets the address's parameters as they were typed."""
LOCAL_HOSTS = ("127.0.0.1", "localhost")
HEADERS = {
    # A second defence after HTML escaping: text from a completion can run no script and reach no other host.
    # Plotly needs inline styles.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
IMAGE_HEADERS = {"Cache-Control": "private, max-age=3600"}  # An image's address has the hash of its content.


def application(folder: Path, tokenizer: str | None = None) -> web.Application:
    pages = Pages(ViewedFolder(folder.resolve(), tokenizer))
    templates = environment(PackageLoader("rlplug.viewer"))
    templates.globals |= {"url": url, "opening": opening, "token_values": token_values}
    templates.globals["folder"] = pages.folder.root.name

    def html(template: str, status: int = 200, **content: Any) -> web.Response:
        text = templates.get_template(f"{template}.html").render(**content)
        return web.Response(
            body=text.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8"
        )

    def page(template: str, compute: Callable[[Query, Filters], Content]) -> Responder:
        return lambda query, filters, given: html(template, query=query, given=given, **compute(query, filters))

    def live(query: Query, filters: Filters, _: dict[str, str]) -> web.Response:
        """The plots' data, and the HTML of each block of the overview that can change."""
        content = pages.live(query, filters)
        template = templates.get_template("overview.html")
        parts = {}
        for name, render in template.blocks.items():
            if name.startswith("live_"):
                parts[name] = "".join(render(template.new_context(content)))
        return web.json_response({"panels": content["panels"], "parts": parts})

    def image(query: Query, *_: object) -> web.Response:
        return web.Response(body=pages.image(query), content_type="image/png", headers=IMAGE_HEADERS)

    def handler(responder: Responder) -> Handler:
        def respond(request: web.Request) -> web.Response:
            try:
                query, filters = parse_query({key: request.query.getall(key) for key in request.query})
                return responder(query, filters, dict(request.query))
            except (RlplugError, OSError, OverflowError) as error:
                return html("error", 400, message=str(error))

        async def handle(request: web.Request) -> web.Response:
            return await asyncio.to_thread(respond, request)

        return handle

    async def episode_css(request: web.Request) -> web.Response:
        return web.Response(text=stylesheet(), content_type="text/css")

    async def plotly(request: web.Request) -> web.FileResponse:
        package = find_spec("plotly")
        assert package and package.origin, "rlplug depends on it"
        return web.FileResponse(Path(package.origin).with_name("package_data") / "plotly.min.js")

    app = web.Application(middlewares=[_only_local])
    app.router.add_get("/", handler(page("overview", pages.overview)))
    app.router.add_get("/step", handler(page("step", pages.step)))
    app.router.add_get("/group", handler(page("group", pages.group)))
    app.router.add_get("/task", handler(page("task", pages.task)))
    app.router.add_get("/search", handler(page("search", pages.search)))
    app.router.add_get("/leads", handler(page("leads", pages.leads)))
    app.router.add_get("/live", handler(live))
    app.router.add_get("/image", handler(image))
    app.router.add_get("/episode.css", episode_css)
    app.router.add_get("/plotly.js", plotly)
    app.router.add_static("/static", Path(__file__).with_name("static"))
    return app


@web.middleware
async def _only_local(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refuses other host names. By DNS rebinding, a web site could otherwise read the runs through the browser."""
    if request.host.rsplit(":", 1)[0] not in LOCAL_HOSTS:
        raise web.HTTPForbidden(text="Open the viewer as 127.0.0.1 or localhost.")
    response = await handler(request)
    response.headers.update(HEADERS)
    return response
