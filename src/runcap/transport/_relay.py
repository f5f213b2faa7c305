"""Driving the gate from httpx2: one request in, one metered response out, for sync and async alike."""

import contextlib
import socket
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import httpx2

from runcap._errors import Stopped
from runcap._io import IO, finish, iterate
from runcap._status import Outcome
from runcap.gate import Attempt, Target, Terms, admit, metered_api
from runcap.runs import LiveRun, current_run
from runcap.transport._errors import for_sdk

_NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.LocalProtocolError,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
)
_DEADLINE_SLACK_SECONDS = 0.01


class Line(Protocol):
    """The transport underneath, behind one face."""

    io: IO
    traces: bool
    """Whether it tells us when a request starts to leave."""

    async def read(self, request: httpx2.Request) -> bytes: ...
    async def send(self, request: httpx2.Request) -> httpx2.Response: ...
    def chunks(self, response: httpx2.Response) -> AsyncIterator[bytes]: ...
    async def close(self, response: httpx2.Response) -> None: ...


@dataclass(frozen=True)
class Pin:
    """The run that a client is tied to, instead of the current one."""

    run: LiveRun
    terms: Terms | None = None


async def relay(line: Line, pin: Pin | None, request: httpx2.Request) -> httpx2.Response:
    run, url = pin.run if pin else current_run(), request.url
    try:
        api = metered_api(run, request.method, url.path, upgrade="upgrade" in request.headers)
        attempt = None
        if api:
            target = Target(api, url.host, url.port or (443 if url.scheme == "https" else 80), url.path)
            attempt = await admit(run, line.io, target, await line.read(request), pin.terms if pin else None)
        return await (_Exchange(line, attempt).respond(request) if attempt else line.send(request))
    except Stopped as stop:
        raise for_sdk(stop) from None


class _Exchange:
    def __init__(self, line: Line, attempt: Attempt) -> None:
        self._line = line
        self._attempt = attempt
        self._sent = not line.traces
        self._response: httpx2.Response | None = None
        self._watchdog: threading.Timer | None = None

    async def respond(self, request: httpx2.Request) -> httpx2.Response:
        line, attempt = self._line, self._attempt
        try:
            sending = line.send(self._outgoing(request))
            response = self._response = await line.io.within(attempt.run.seconds_left(), sending)
            is_stream = attempt.begin(response.status_code, response.headers)
        except BaseException as error:
            await self._failed(error)
            raise
        self._watch_deadline(response)
        headers = response.headers.copy()
        # The meter needs the body decoded, and may keep a usage chunk back.
        if headers.pop("content-encoding", None) or is_stream:
            headers.pop("content-length", None)
        stream: httpx2.SyncByteStream
        if is_stream:
            stream = _Stream(self)
            weakref.finalize(stream, attempt.orphaned)
        else:
            stream = httpx2.ByteStream(b"".join([chunk async for chunk in self.chunks()]))
        return httpx2.Response(
            response.status_code, headers=headers, stream=stream, extensions=response.extensions
        )

    def _outgoing(self, request: httpx2.Request) -> httpx2.Request:
        extensions = dict(request.extensions)
        if (left := self._attempt.run.seconds_left()) is not None:
            # In place, since Anthropic's SDK keeps this dict to change it once a stream has begun.
            timeouts = extensions.setdefault("timeout", {})
            for phase in ("connect", "pool", "write", "read"):
                timeouts[phase] = max(min(timeouts.get(phase) or left, left), 0.001)
        if self._line.traces:
            extensions["trace"] = self._tracer(extensions.get("trace"))
        body = self._attempt.body
        headers = request.headers.copy()
        headers.pop("transfer-encoding", None)
        headers["content-length"] = str(len(body))
        stream = httpx2.ByteStream(body)
        outgoing = httpx2.Request(
            request.method, request.url, headers=headers, stream=stream, extensions=extensions
        )
        outgoing.read()
        return outgoing

    def _tracer(self, theirs: Any) -> Any:
        """A call that is cancelled while it waits for a connection was never sent, and costs nothing."""

        def note(event: str, info: object) -> Any:
            self._sent = self._sent or "send_request" in event
            return theirs(event, info) if theirs else None

        async def anote(event: str, info: object) -> None:
            if (pending := note(event, info)) is not None:
                await pending

        return anote if self._line.io.is_async else note

    def _watch_deadline(self, response: httpx2.Response) -> None:
        """A sync read cannot be cancelled, and its timeout starts anew with each byte: so cut the socket."""
        left = self._attempt.run.seconds_left()
        network = response.extensions.get("network_stream")
        if left is None or self._line.io.is_async or not network or response.http_version == "HTTP/2":
            return
        self._watchdog = threading.Timer(min(left, threading.TIMEOUT_MAX), _hang_up, [network])
        self._watchdog.daemon = True
        self._watchdog.start()

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        line, attempt = self._line, self._attempt
        assert self._response and attempt.meter
        incoming = line.chunks(self._response)
        try:
            while (
                chunk := await line.io.within(attempt.run.seconds_left(), anext(incoming, None))
            ) is not None:
                if passed := await attempt.feed(chunk):
                    yield passed
                if attempt.meter.done and (rest := await attempt.end()):
                    yield rest
            if self._is_overdue() and not attempt.meter.done and attempt.meter.is_stream:
                raise TimeoutError  # the watchdog's cut can look like a clean end
            if rest := await attempt.end():
                yield rest
        except BaseException as error:
            await self._failed(error)
            raise
        finally:
            await self.close()

    def _is_overdue(self) -> bool:
        left = self._attempt.run.seconds_left()
        return left is not None and left <= _DEADLINE_SLACK_SECONDS

    async def _failed(self, error: BaseException) -> None:
        """Settle for this error. If the deadline caused it, raise the stop in its place."""
        attempt = self._attempt
        if isinstance(error, Stopped):
            raise for_sdk(error) from None
        overdue = isinstance(error, httpx2.TransportError | TimeoutError) and self._is_overdue()
        if self._response is None and (isinstance(error, _NEVER_SENT) or not self._sent):
            unreachable = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            await attempt.fail(Outcome.UNSENT, fault=unreachable and not overdue)
        elif isinstance(error, httpx2.RequestError) and not overdue:
            await attempt.fail(Outcome.TIMEOUT if isinstance(error, httpx2.TimeoutException) else Outcome.CUT)
        else:
            await attempt.fail(Outcome.TIMEOUT if overdue else Outcome.ABANDONED, fault=False)
        if overdue:
            raise for_sdk(await attempt.abort(attempt.run.out_of_time())) from None

    async def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        try:
            await self._attempt.fail(Outcome.ABANDONED)
        finally:
            if self._response:
                await self._line.close(self._response)


def _hang_up(network: Any) -> None:
    with contextlib.suppress(OSError, AttributeError):
        socket.socket.shutdown(network.get_extra_info("socket"), socket.SHUT_RDWR)


class _Stream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, exchange: _Exchange) -> None:
        self._exchange = exchange

    def __iter__(self) -> Iterator[bytes]:
        return iterate(self._exchange.chunks())

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._exchange.chunks()

    def close(self) -> None:
        finish(self._exchange.close())

    async def aclose(self) -> None:
        await self._exchange.close()
