"""The relay's adapter for aiohttp."""

from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from runcap._io import ASYNC
from runcap.relay import Detour, Failure

_FAILURES = (
    ((aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError), Failure.NOT_STARTED),
    ((aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError), Failure.UNREACHABLE),
    (aiohttp.ServerTimeoutError, Failure.TIMEOUT),
    (aiohttp.ClientError, Failure.BROKEN),
)


class AiohttpResponse:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.inner = response
        self.status = response.status
        self.headers = response.headers
        self.read = response.content.readany

    async def close(self) -> None:
        self.inner.release()

    def hang_up(self) -> None:
        pass


class _Body(aiohttp.BytesPayload):
    """Notes when it starts to leave, which costs less than aiohttp's tracing."""

    has_written = False

    async def write_with_length(self, writer: Any, content_length: int | None) -> None:
        self.has_written = True
        await super().write_with_length(writer, content_length)


class AiohttpAdapter:
    """`request` sends the application's request with the body that it is given."""

    io = ASYNC
    can_sign = False

    def __init__(
        self, request: Callable[[aiohttp.Payload, Detour | None], Awaitable[aiohttp.ClientResponse]]
    ) -> None:
        self._request = request
        self._body: _Body | None = None

    @property
    def has_written(self) -> bool:
        return self._body is not None and self._body.has_written

    async def send(self, body: bytes, seconds: float | None, detour: Detour | None = None) -> AiohttpResponse:
        self._body = _Body(body)
        return AiohttpResponse(await self._request(self._body, detour))

    def failure_of(self, error: BaseException) -> Failure | None:
        return next((failure for kinds, failure in _FAILURES if isinstance(error, kinds)), None)
