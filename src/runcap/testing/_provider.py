"""The fake provider as a test sees it."""

import time
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Self

from runcap import UsageError
from runcap.testing._rates import PriceList, Prices
from runcap.testing._record import Request
from runcap.testing._script import Script, player
from runcap.testing._server import Server
from runcap.testing._service import POLL_SECONDS, Service

if TYPE_CHECKING:
    from anthropic import Anthropic, AsyncAnthropic
    from openai import AsyncOpenAI, OpenAI

_KEY = "fake-key"


class FakeProvider:
    """A scripted stand-in for Anthropic and OpenAI on loopback, which keeps its own bill.

    `script` is one item, a list of them (played in order, the last repeating) or a function of the
    `Request`. `prices` maps a model to its input and output price in USD per million tokens.
    """

    def __init__(
        self,
        script: Script = "Done.",
        *,
        prices: Prices | None = None,
        caching: bool = True,
        gzip: bool = False,
    ) -> None:
        self._script = script
        self._service = Service(script, PriceList(prices or {}), caching=caching, gzip=gzip)
        self._server: Server | None = None
        self._url: str | None = None

    def start(self) -> Self:
        if self._server is None:
            self._server = Server(self._service.handle)
            self._url = self._server.url
        return self

    def close(self) -> None:
        """Drop every connection and stop. If the script raised an exception, raise it here."""
        server, self._server = self._server, None
        if server:
            server.stop()
        error, self._service.script_error = self._service.script_error, None
        if error:
            raise error

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def script(self) -> Script:
        """Assign to it to play another script, from its start."""
        return self._script

    @script.setter
    def script(self, script: Script) -> None:
        self._service.play = player(script)
        self._script = script

    @property
    def url(self) -> str:
        """Anthropic's base URL. OpenAI's is this plus `/v1`."""
        if self._url is None:
            raise UsageError("The fake provider has not started. Write `with FakeProvider(...) as fake:`.")
        return self._url

    @property
    def env(self) -> dict[str, str]:
        """Variables that point a child process's SDKs here."""
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": _KEY,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": _KEY,
        }

    @property
    def requests(self) -> list[Request]:
        """Every HTTP request so far, oldest first."""
        return list(self._service.requests)

    @property
    def bill(self) -> Decimal:
        """In dollars, exact. A request is billed when it arrives."""
        return sum((request.usd for request in self.requests), Decimal(0))

    def wait_for_requests(self, count: int, timeout: float = 30) -> None:
        """Block until `count` requests in all have arrived and been billed."""
        deadline = time.monotonic() + timeout
        while (arrived := len(self._service.requests)) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Only {arrived} of {count} requests arrived in {timeout} s.")
            time.sleep(POLL_SECONDS)

    # Each SDK takes about a second to import, so a test pays only for the one that it uses.

    def anthropic(self, **options: Any) -> "Anthropic":
        import anthropic

        return anthropic.Anthropic(**self._options("", options))

    def async_anthropic(self, **options: Any) -> "AsyncAnthropic":
        import anthropic

        return anthropic.AsyncAnthropic(**self._options("", options))

    def openai(self, **options: Any) -> "OpenAI":
        import openai

        return openai.OpenAI(**self._options("/v1", options))

    def async_openai(self, **options: Any) -> "AsyncOpenAI":
        import openai

        return openai.AsyncOpenAI(**self._options("/v1", options))

    def _options(self, path: str, options: dict[str, Any]) -> dict[str, Any]:
        return {"base_url": self.url + path, "api_key": _KEY, **options}
