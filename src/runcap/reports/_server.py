"""The dashboard's HTTP server. It listens on loopback, and no request changes anything."""

import asyncio
import base64
import contextlib
import hashlib
import importlib.metadata
import os
import re
import socket
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from runcap._errors import RuncapError, Stopped, UsageError
from runcap.reports._pages import FOLDER, Missing, Pages

# Another site can point its own name at 127.0.0.1, but cannot make the browser send one of these.
# Any port will do, since a tunnel has its own.
_OUR_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
# Plotly adds its rules to an empty style element.
_EMPTY_STYLE = base64.b64encode(hashlib.sha256(b"").digest()).decode()
# It also adds a stylesheet for maps, which the policy would refuse, unless an element has that sheet's id.
_MAP_STYLES = re.compile(r'getElementById\("([0-9a-f]{64})"\)')
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' 'sha256-{_EMPTY_STYLE}'; img-src 'self';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve(port: int, announce: Callable[[str], None]) -> None:
    """Until interrupted."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UsageError(f"Port {port} cannot be used ({cause}). Pick another with --port.") from None
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    with contextlib.suppress(KeyboardInterrupt):
        web.run_app(_application(), sock=listener, print=lambda _: announce(url), shutdown_timeout=1)


def _application() -> web.Application:
    plotly = importlib.metadata.distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    assets = {name: FOLDER / name for name in ("page.css", "page.js", "theme.js", "icon.svg")}
    assets["plotly.js"] = Path(str(plotly))
    pages = Pages(_MAP_STYLES.findall(assets["plotly.js"].read_text(encoding="utf-8")))

    async def page(render: Callable[[], str], kind: str = "text/html") -> web.Response:
        status = 200
        try:
            text = await asyncio.to_thread(render)
        except Missing as error:
            status, text, kind = 404, pages.problem("Not found", str(error)), "text/html"
        except RuncapError as error:
            title = "The store cannot be read" if isinstance(error, Stopped) else "This cannot be shown"
            status, text, kind = 503, pages.problem(title, str(error)), "text/html"
        return web.Response(
            text=text, status=status, content_type=kind, headers={"Cache-Control": "no-store"}
        )

    async def overview(request: web.Request) -> web.Response:
        return await page(lambda: pages.overview(request.query.get("since"), request.query.get("by")))

    async def run(request: web.Request) -> web.Response:
        return await page(lambda: pages.run(request.match_info["run"]))

    async def result(request: web.Request) -> web.Response:
        return await page(
            lambda: pages.result(request.match_info["run"], request.match_info["place"]), "text/plain"
        )

    async def asset(request: web.Request) -> web.FileResponse:
        if request.match_info["name"] not in assets:
            raise web.HTTPNotFound
        return web.FileResponse(assets[request.match_info["name"]], headers={"Cache-Control": "no-cache"})

    application = web.Application(middlewares=[_only_our_host])
    application.router.add_get("/", overview)
    application.router.add_get("/runs/{run}", run)
    application.router.add_get("/runs/{run}/results/{place}", result)
    application.router.add_get("/assets/{name}", asset)
    application.on_response_prepare.append(_harden)
    return application


@web.middleware
async def _only_our_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not _OUR_HOST.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="The dashboard answers only to 127.0.0.1 and localhost.\n")
    return await handler(request)


async def _harden(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
