"""The relay's adapter for httpx2."""

import contextlib
import inspect
import socket
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any

import httpx2

from runcap._errors import Stopped
from runcap._io import ASYNC, SYNC, finish, iterate
from runcap.relay import Detour, Exchange, Failure
from runcap.transport._errors import for_sdk

SIGNER = "runcap_signer"
"""The extension in which a request carries the function of its SDK that signs it."""
_SIGNATURE_HEADERS = ("authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")
_FAILURES = (
    ((httpx2.ConnectError, httpx2.ConnectTimeout), Failure.UNREACHABLE),
    (
        (httpx2.LocalProtocolError, httpx2.PoolTimeout, httpx2.ProxyError, httpx2.UnsupportedProtocol),
        Failure.NOT_STARTED,
    ),
    (httpx2.TimeoutException, Failure.TIMEOUT),
    (httpx2.RequestError, Failure.BROKEN),
)


class HttpxResponse:
    def __init__(self, response: httpx2.Response, is_async: bool) -> None:
        self.inner = response
        self.status = response.status_code
        self.headers = response.headers
        self._chunks = response.aiter_bytes() if is_async else response.iter_bytes()

    async def read(self) -> bytes:
        chunks = self._chunks
        return await anext(chunks, b"") if isinstance(chunks, AsyncIterator) else next(chunks, b"")

    async def close(self) -> None:
        await self.inner.aclose() if isinstance(self._chunks, AsyncIterator) else self.inner.close()

    def hang_up(self) -> None:
        # Other requests may share an HTTP/2 connection.
        if self.inner.http_version != "HTTP/2" and (network := self.inner.extensions.get("network_stream")):
            with contextlib.suppress(OSError, AttributeError):
                socket.socket.shutdown(network.get_extra_info("socket"), socket.SHUT_RDWR)


class HttpxAdapter:
    """`handle` is the method of the transport underneath, and `traces` says if that reports its steps."""

    def __init__(
        self, request: httpx2.Request, handle: Callable[[httpx2.Request], Any], is_async: bool, traces: bool
    ) -> None:
        self.request = request
        self.io = ASYNC if is_async else SYNC
        self.has_written = False
        self.can_sign = SIGNER in request.extensions
        self._handle = handle
        self._traces = traces

    async def body(self) -> bytes:
        return await self.request.aread() if self.io.is_async else self.request.read()

    async def pass_on(self, request: httpx2.Request) -> httpx2.Response:
        sent = self._handle(request)
        response: httpx2.Response = await sent if self.io.is_async else sent
        return response

    async def send(self, body: bytes, seconds: float | None, detour: Detour | None = None) -> HttpxResponse:
        self.has_written = False
        request, extensions = self.request, dict(self.request.extensions)
        url, headers = request.url, request.headers.copy()
        if detour:
            query = detour.query(url.query.decode())
            url = url.copy_with(raw_path=f"{detour.path}{'?' * bool(query)}{query}".encode())
            detour.adapt(headers)
            extensions["timeout"] = dict(extensions.get("timeout", {}))
        if seconds is not None:
            # The dict is changed in place, since an SDK keeps it to change it once a stream has begun.
            timeouts = extensions.setdefault("timeout", {})
            for phase in ("connect", "pool", "write", "read"):
                timeouts[phase] = max(min(timeouts.get(phase) or seconds, seconds), 0.001)
        if self._traces:
            extensions["trace"] = self._tracer(extensions.get("trace"))
        headers.pop("transfer-encoding", None)
        headers["content-length"] = str(len(body))
        stream = httpx2.ByteStream(body)
        outgoing = httpx2.Request(request.method, url, headers=headers, stream=stream, extensions=extensions)
        outgoing.read()
        await _sign_again(outgoing)
        self.has_written = not self._traces
        return HttpxResponse(await self.pass_on(outgoing), self.io.is_async)

    def failure_of(self, error: BaseException) -> Failure | None:
        return next((failure for kinds, failure in _FAILURES if isinstance(error, kinds)), None)

    def _tracer(self, theirs: Any) -> Any:
        def note(event: str, info: Any) -> Any:
            # A CONNECT only asks a proxy for a tunnel, and the request itself comes later.
            if event.endswith("send_request_headers.started") and info["request"].method != b"CONNECT":
                self.has_written = True
            return theirs(event, info) if theirs else None

        async def anote(event: str, info: object) -> None:
            if (pending := note(event, info)) is not None:
                await pending

        return anote if self.io.is_async else note


async def _sign_again(request: httpx2.Request) -> None:
    """The SDK signed the body that it wrote, some time ago. Only the body that is sent may be signed."""
    if (sign := request.extensions.get(SIGNER)) and "x-amz-date" in request.headers:
        for name in _SIGNATURE_HEADERS:
            request.headers.pop(name, None)
        if inspect.isawaitable(signing := sign(request)):
            await signing


def response_of(exchange: Exchange[HttpxResponse]) -> httpx2.Response:
    """The response that the application gets."""
    inner = exchange.response.inner
    headers = inner.headers.copy()
    # The meter needs the body decompressed, and may keep a usage chunk back.
    if headers.pop("content-encoding", None) or exchange.is_stream:
        headers.pop("content-length", None)
    stream = _Stream(exchange) if exchange.is_stream else httpx2.ByteStream(exchange.body)
    return httpx2.Response(inner.status_code, headers=headers, stream=stream, extensions=inner.extensions)


class _Stream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, exchange: Exchange[HttpxResponse]) -> None:
        self._exchange = exchange
        weakref.finalize(self, exchange.orphaned)

    def __iter__(self) -> Iterator[bytes]:
        return iterate(self.__aiter__())

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        try:
            async with contextlib.aclosing(self._exchange.chunks()) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Stopped as stop:
            raise for_sdk(stop) from None

    def close(self) -> None:
        finish(self._exchange.close())

    async def aclose(self) -> None:
        await self._exchange.close()
