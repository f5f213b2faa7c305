"""The httpx2 transports that put the gate in front of a client's own."""

from collections.abc import AsyncIterator
from typing import Any, Self

import httpx2

from runcap._io import ASYNC, SYNC, finish
from runcap.transport._relay import Pin, relay


class Guarded:
    """With a pin it only borrows `inner`, and leaves opening and closing to the client that owns it."""

    def __init__(self, inner: Any, pin: Pin | None) -> None:
        self.inner: Any = inner.inner if isinstance(inner, Guarded) else inner
        self.pin = pin
        self.traces = type(self.inner) in (httpx2.HTTPTransport, httpx2.AsyncHTTPTransport)


class SyncTransport(Guarded, httpx2.BaseTransport):
    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return finish(relay(_SyncLine(self), self.pin, request))

    def __enter__(self) -> Self:
        if not self.pin:
            self.inner.__enter__()
        return self

    def close(self) -> None:
        if not self.pin:
            self.inner.close()


class AsyncTransport(Guarded, httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await relay(_AsyncLine(self), self.pin, request)

    async def __aenter__(self) -> Self:
        if not self.pin:
            await self.inner.__aenter__()
        return self

    async def aclose(self) -> None:
        if not self.pin:
            await self.inner.aclose()


class _Line:
    def __init__(self, transport: Guarded) -> None:
        self._inner = transport.inner
        self.traces = transport.traces


class _SyncLine(_Line):
    io = SYNC

    async def read(self, request: httpx2.Request) -> bytes:
        return request.read()

    async def send(self, request: httpx2.Request) -> Any:
        return self._inner.handle_request(request)

    async def chunks(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes():
            yield chunk

    async def close(self, response: httpx2.Response) -> None:
        response.close()


class _AsyncLine(_Line):
    io = ASYNC

    async def read(self, request: httpx2.Request) -> bytes:
        return await request.aread()

    async def send(self, request: httpx2.Request) -> Any:
        return await self._inner.handle_async_request(request)

    def chunks(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        return response.aiter_bytes()

    async def close(self, response: httpx2.Response) -> None:
        await response.aclose()
