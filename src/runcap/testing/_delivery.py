"""Puts a reply on the wire, whole or spoilt by a fault."""

import asyncio
import math
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from aiohttp import web

from runcap.testing._api import Api, Event, new_id, to_json
from runcap.testing._record import Json, Request
from runcap.testing._script import Fault

_EVENTS_PER_WRITE = 64
_REQUEST_ID_HEADERS = ("request-id", "x-request-id", "x-amzn-requestid")
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class Pace(NamedTuple):
    """Seconds to wait in a stream."""

    between_events: float = 0
    after_content: float = 0


_UNPACED = Pace()


class _Piece(NamedTuple):
    data: bytes
    content: bool = False


@dataclass(frozen=True)
class _Body:
    """A body, divided where a fault strikes. Events are made as they are sent, as there may be many."""

    before: Iterable[_Piece]
    after: Iterable[_Piece]
    keepalive: bytes
    error: bytes


class Delivery:
    """The answer to one HTTP request."""

    def __init__(self, http: web.BaseRequest, request: Request, gzip: bool) -> None:
        self._http = http
        self._request = request
        accepted = gzip and "gzip" in request.headers.get("accept-encoding", "")
        self._gzip = zlib.compressobj(wbits=_GZIP_WINDOW) if accepted else None
        self.response = web.StreamResponse(headers=dict.fromkeys(_REQUEST_ID_HEADERS, new_id("req_")))
        self.written = False
        """The whole reply has been handed to the connection."""
        if accepted:
            self.response.headers["content-encoding"] = "gzip"

    async def whole(self, body: Json | bytes, status: int = 200) -> None:
        data = body if isinstance(body, bytes) else to_json(body).encode()
        if self._gzip:
            data = self._gzip.compress(data) + self._gzip.flush()
        self.response.content_length = len(data)
        await self._begin(
            "application/octet-stream" if isinstance(body, bytes) else "application/json", status
        )
        await self.response.write_eof(b"" if self._request.method == "HEAD" else data)

    async def error(self, api: Api, status: int, code: str | None, message: str) -> None:
        self._request.error = message
        error = api.error(status, code, message)
        self.response.headers.update(api.headers(error))
        await self.whole(error, status)

    async def fail(self, api: Api, fault: Fault) -> None:
        self.response.headers.update(fault.headers)
        message = fault.message or f"The provider answered {fault.http_status}."
        await self.error(api, fault.http_status, fault.code, message)

    async def reply(
        self, api: Api, reply: Json, events: Iterator[Event] | None, fault: Fault | None, pace: Pace
    ) -> None:
        if events is None and fault is None:
            self.response.headers.update(api.headers(reply))
            return await self.whole(reply)
        kind = fault.kind if fault else None
        if kind == "timeout":
            await _until_the_client_leaves()
        if kind == "drop":
            return self._hang_up()
        body = _divide(api, reply, events, fault)
        await self._begin("application/json" if events is None else api.stream_type)
        await self._write(body.before, pace)
        if kind == "cut":
            return self._hang_up()
        if kind == "stall":
            await _until_the_client_leaves()
        if kind == "error":
            await self._write([_Piece(body.error)])
        if fault and kind == "keepalives":
            end = time.monotonic() + (math.inf if fault.seconds is None else fault.seconds)
            while (left := end - time.monotonic()) > 0:
                await self._write([_Piece(body.keepalive)])
                await asyncio.sleep(min(fault.every, left))
        if kind not in ("error", "polite_cut"):
            await self._write(body.after, pace)
            self.written = True
        return await self.response.write_eof(self._gzip.flush() if self._gzip else b"")

    async def _begin(self, content_type: str, status: int = 200) -> None:
        self._request.status = status
        self.response.set_status(status)
        self.response.content_type = content_type
        await self.response.prepare(self._http)

    async def _write(self, pieces: Iterable[_Piece], pace: Pace = _UNPACED) -> None:
        remaining, step = iter(pieces), 1 if any(pace) else _EVENTS_PER_WRITE
        for number, batch in enumerate(iter(lambda: list(islice(remaining, step)), [])):
            if number:
                await asyncio.sleep(pace.between_events)
            data = b"".join(piece.data for piece in batch)
            if self._gzip:
                data = self._gzip.compress(data) + self._gzip.flush(zlib.Z_SYNC_FLUSH)
            await self.response.write(data)
            if pace.after_content and batch[-1].content:
                await asyncio.sleep(pace.after_content)

    def _hang_up(self) -> None:
        if self._http.transport:
            self._http.transport.close()


def _divide(api: Api, reply: Json, events: Iterator[Event] | None, fault: Fault | None) -> _Body:
    at, error = fault.at if fault else 0, {}
    if fault and fault.kind == "error":
        error = api.error(fault.http_status, fault.code, "The provider failed while it was answering.")
    if events is None:
        data = to_json(reply).encode()
        # Even at 1, the last byte stays behind: whole JSON is a whole answer.
        split = 0 if error else min(int(len(data) * at), len(data) - 1)
        return _Body([_Piece(data[:split])], [_Piece(data[split:])], b"\n", to_json(error).encode())
    split = api.opening_events
    if at:
        listed = list(events)
        ends = [split, *(index + 1 for index, event in enumerate(listed) if event.content)]
        split, events = ends[int((len(ends) - 1) * at)], iter(listed)
    encoded = (_Piece(api.encode(event), event.content) for event in events)
    failure = api.encode(api.error_event(error)) if error else b""
    return _Body(list(islice(encoded, split)), encoded, api.keepalive, failure)


async def _until_the_client_leaves() -> None:
    """The server cancels a handler when its connection closes, and closes them all when it stops."""
    await asyncio.Event().wait()
