"""The httpx2 transports that put the gate in front of a client's own."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import httpx2

from runcap._errors import Stopped
from runcap._io import finish
from runcap.gate import AgentCall, Attempt, metered_endpoint
from runcap.relay import relay
from runcap.runs import LiveRun, current_run
from runcap.transport._errors import for_sdk
from runcap.transport._httpx import HttpxAdapter, response_of


class Pin(NamedTuple):
    """Ties a client to one run, in place of the current one."""

    run: LiveRun
    agent_call: Callable[[], AgentCall | None] = lambda: None
    """Gives what an `Agent` tells the gate about the call that it is making."""
    admitted: Callable[[Attempt], None] = lambda attempt: None
    """Is given each attempt that the gate admits."""


class Guarded:
    """With a pin it only borrows `inner`, and leaves opening and closing to the client that owns it."""

    def __init__(self, inner: Any, pin: Pin | None) -> None:
        self.inner: Any = inner.inner if isinstance(inner, Guarded) else inner
        self.pin = pin
        self.traces = type(self.inner) in (httpx2.HTTPTransport, httpx2.AsyncHTTPTransport)


class SyncTransport(Guarded, httpx2.BaseTransport):
    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return finish(_relay(HttpxAdapter(request, self.inner.handle_request, False, self.traces), self.pin))

    def __enter__(self) -> Self:
        if not self.pin:
            self.inner.__enter__()
        return self

    def close(self) -> None:
        if not self.pin:
            self.inner.close()


class AsyncTransport(Guarded, httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await _relay(
            HttpxAdapter(request, self.inner.handle_async_request, True, self.traces), self.pin
        )

    async def __aenter__(self) -> Self:
        if not self.pin:
            await self.inner.__aenter__()
        return self

    async def aclose(self) -> None:
        if not self.pin:
            await self.inner.aclose()


async def _relay(adapter: HttpxAdapter, pin: Pin | None) -> httpx2.Response:
    run, request, url = pin.run if pin else current_run(), adapter.request, adapter.request.url
    try:
        exchange = None
        port, path = url.port or (443 if url.scheme == "https" else 80), url.raw_path.decode()
        if endpoint := metered_endpoint(run, request.method, url.host, port, path, request.headers):
            hooks = (pin.agent_call(), pin.admitted) if pin else ()
            exchange = await relay(adapter, run, endpoint, await adapter.body(), *hooks)
        return response_of(exchange) if exchange else await adapter.pass_on(request)
    except Stopped as stop:
        raise for_sdk(stop) from None
