"""Asking a host how many input tokens a request has, and remembering the hosts that are not worth asking."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from runcap.wire import CountCall, Request

log = logging.getLogger("runcap")

_NO_SUCH_ENDPOINT = frozenset({200, 404, 405, 501})
"""The statuses of a reply with no count that show this. Some servers answer 200 at any path."""
_PAUSE_SECONDS = 600
_SILENT_SECONDS = 1
_SILENT_PAUSE_SECONDS = 30
_MOST_PAUSES = 1_024
_ESTIMATE_ERROR = 1.4
"""How much further than our best guess a count may fall below the bound. Small images and padded text
count far less than that guess, so this leaves only a fiftieth of the part that nobody has counted."""


class CountReply(NamedTuple):
    status: int
    body: bytes


SendCount = Callable[[CountCall], Awaitable[CountReply | None]]
"""Sends a counting call with the request's own credentials. It gives None if no reply came."""

_paused_until: dict[tuple[object, ...], float] = {}
_counted_low: set[tuple[str, int | None]] = set()


class TokenCounter:
    """Counts one request, at most once. If that fails, the request keeps its bound by bytes."""

    def __init__(self, request: Request, send: SendCount | None) -> None:
        self._request = request
        self._send = send
        endpoint = request.endpoint
        self._asker = endpoint.host, endpoint.port, endpoint.protocol.name, endpoint.credential, request.model

    def doubtful_tokens(self, quoted_tokens: int) -> int:
        """The most that a count could take off the quote."""
        request = self._request
        is_trusted = self._asker[:2] not in _counted_low
        if not (self._send and request.may_count and is_trusted):
            return 0
        if time.monotonic() < _paused_until.get(self._asker, 0):
            return 0
        if request.unbounded:
            return quoted_tokens
        return min(quoted_tokens, int((quoted_tokens - request.expected_tokens) * _ESTIMATE_ERROR))

    async def count(self) -> None:
        send, self._send = self._send, None
        if send is None or (call := self._request.count_call()) is None:
            return
        began = time.monotonic()
        reply = await send(call)
        if reply and reply.status == 200 and self._request.take_count(reply.body):
            return
        # A connection that failed at once kept nobody waiting, and the next count may well succeed.
        if reply.status in _NO_SUCH_ENDPOINT if reply else time.monotonic() - began >= _SILENT_SECONDS:
            seconds = _PAUSE_SECONDS if reply else _SILENT_PAUSE_SECONDS
            if len(_paused_until) >= _MOST_PAUSES:
                _paused_until.clear()
            _paused_until[self._asker] = time.monotonic() + seconds


def check_count(request: Request, billed_tokens: int) -> None:
    """A host whose count, with its margin, proved too low is not asked again by this process."""
    host = request.endpoint.host, request.endpoint.port
    if request.counted and billed_tokens > request.input_tokens and host not in _counted_low:
        _counted_low.add(host)
        log.warning(
            "%s billed %d input tokens, more than it had counted, so it is not asked to count again.",
            host[0],
            billed_tokens,
        )
