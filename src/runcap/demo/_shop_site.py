"""A small, made-up shop on loopback. Its prices appear only once a browser has run the page's script."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

NAME = "Fellside Packs"


@dataclass(frozen=True)
class _Backpack:
    name: str
    cents: int
    litres: int
    grams: int
    blurb: str

    @property
    def path(self) -> str:
        return f"/backpacks/{self.name.lower().replace(' ', '-')}"


_BACKPACKS = (
    _Backpack("Daybreak 22", 5900, 22, 640, "A light pack for short walks and the way to work."),
    _Backpack("Ridgeline 38", 8900, 38, 1150, "A weekend pack with a padded hip belt and a rain cover."),
    _Backpack("Summit 55", 17900, 55, 1820, "A framed pack for a week in the hills."),
)

_SHOW_PRICE = """<script>
const price = document.getElementById("price");
price.textContent = "Price: $" + (price.dataset.cents / 100).toFixed(2);
</script>"""


def _page(title: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<head><meta charset="utf-8"><title>{title}</title><link rel="icon" href="data:,"></head>
<body>
<nav><a href="/">Home</a> | <a href="/about">About</a></nav>
<main><h1>{title}</h1>
{body}
</main>
</body>
</html>"""


def _product(pack: _Backpack) -> str:
    return _page(
        pack.name,
        f"""<p>{pack.blurb}</p>
<ul>
<li id="price" data-cents="{pack.cents}">Loading the price</li>
<li>Capacity: {pack.litres} litres</li>
<li>Weight: {pack.grams} g</li>
</ul>
{_SHOW_PRICE}""",
    )


def _pages() -> dict[str, str]:
    items = "".join(f'<li><a href="{pack.path}">{pack.name}</a></li>' for pack in _BACKPACKS)
    return {
        "/": _page(NAME, f"<p>Our backpacks:</p><ul>{items}</ul>"),
        "/about": _page("About", f"<p>{NAME} exists only for this demo. Nothing here is for sale.</p>"),
        **{pack.path: _product(pack) for pack in _BACKPACKS},
    }


@dataclass
class Shop:
    url: str = ""
    """The front page, with its final slash."""
    fetched: list[str] = field(default_factory=list)
    """The path of every request so far, in order."""


@contextlib.contextmanager
def serve_shop() -> Iterator[Shop]:
    """Serve the shop on a free loopback port."""
    shop, pages = Shop(), _pages()

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            path = urlsplit(self.path).path
            shop.fetched.append(path)
            if path not in pages:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            body = pages[path].encode()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """The demo's own output is what the terminal is for."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        shop.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield shop
        finally:
            server.shutdown()
