"""One admitted request and its metered response, for sync and async callers alike."""

import threading
from collections.abc import AsyncGenerator, Awaitable
from typing import Generic, TypeVar

from runcap._errors import Stopped
from runcap._status import Outcome
from runcap.gate import Attempt
from runcap.relay._adapter import Failure, HttpAdapter, HttpResponse

T = TypeVar("T")
Response = TypeVar("Response", bound=HttpResponse)

_DEADLINE_SLACK_SECONDS = 0.01


class Exchange(Generic[Response]):
    """Call `send`. For a stream, then read `chunks` and call `close`; any other reply is in `body`.

    The library's errors pass through unchanged, once the attempt has been settled.
    """

    response: Response

    def __init__(self, adapter: HttpAdapter[Response], attempt: Attempt) -> None:
        self.attempt = attempt
        self.is_stream = False
        self.body = b""
        self._adapter = adapter
        self._has_response = False
        self._watchdog: threading.Timer | None = None

    async def send(self) -> None:
        attempt = self.attempt
        try:
            self.response = await self._in_time(self._adapter.send(attempt.body, attempt.run.seconds_left()))
            self._has_response = True
            self.is_stream = attempt.begin(self.response.status, self.response.headers)
        except BaseException as error:
            await self._failed(error)
            raise
        self._watch_deadline()
        if not self.is_stream:
            self.body = b"".join([chunk async for chunk in self.chunks()])

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        attempt = self.attempt
        try:
            while chunk := await self._in_time(self.response.read()):
                if passed := await attempt.feed(chunk):
                    yield passed
                if attempt.has_ended and (rest := await attempt.end()):
                    yield rest
            if self.is_stream and self._is_overdue() and not attempt.has_ended:
                raise TimeoutError  # The watchdog's cut can look like a clean end.
            if rest := await attempt.end():
                yield rest
        except BaseException as error:
            await self._failed(error)
            raise
        finally:
            await self.close()

    async def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        try:
            await self.attempt.fail(Outcome.ABANDONED)
        finally:
            await self.response.close()

    def _in_time(self, work: Awaitable[T]) -> Awaitable[T]:
        left = self.attempt.run.seconds_left()
        return work if left is None else self._adapter.io.within(left, work)

    def _watch_deadline(self) -> None:
        """A sync read cannot be cancelled, and its timeout starts anew with each byte, so the line is cut."""
        left = self.attempt.run.seconds_left()
        if left is not None and not self._adapter.io.is_async:
            self._watchdog = threading.Timer(min(left, threading.TIMEOUT_MAX), self.response.hang_up)
            self._watchdog.daemon = True
            self._watchdog.start()

    def _is_overdue(self) -> bool:
        left = self.attempt.run.seconds_left()
        return left is not None and left <= _DEADLINE_SLACK_SECONDS

    async def _failed(self, error: BaseException) -> None:
        """Settle for this error. If the run's deadline caused it, raise the stop in its place."""
        if isinstance(error, Stopped):
            return
        attempt, failure = self.attempt, self._adapter.failure_of(error)
        overdue = bool(failure or isinstance(error, TimeoutError)) and self._is_overdue()
        if not self._was_sent(failure):
            await attempt.fail(Outcome.UNSENT, fault=failure is Failure.UNREACHABLE and not overdue)
        elif failure and not overdue:
            await attempt.fail(Outcome.TIMEOUT if failure is Failure.TIMEOUT else Outcome.CUT)
        else:
            await attempt.fail(Outcome.TIMEOUT if overdue else Outcome.ABANDONED, fault=False)
        if overdue:
            raise await attempt.abort(attempt.run.out_of_time()) from None

    def _was_sent(self, failure: Failure | None) -> bool:
        """Whether a failed attempt may have reached the provider, and so may have been billed."""
        never_began = failure in (Failure.UNREACHABLE, Failure.NOT_STARTED)
        return self._has_response or (self._adapter.has_written and not never_began)
