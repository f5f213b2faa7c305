"""The few ways in which sync and async callers differ.

Logic is written once, as coroutines that wait only through an `IO`. `SYNC` blocks instead of
suspending, so `finish` can run such a coroutine to its end with no event loop.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Generator
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Job(Protocol):
    """A call that runs beside ours."""

    def done(self) -> bool: ...
    def result(self) -> Any: ...
    def cancel(self) -> bool: ...


class IO(Protocol):
    is_async: bool

    async def sleep(self, seconds: float) -> None: ...

    async def blocking(self, call: Callable[[], T]) -> T:
        """Run a call that may block. It is never interrupted: cancellation waits for its end."""

    async def within(self, seconds: float | None, work: Awaitable[T]) -> T:
        """Raise `TimeoutError` after `seconds`. Sync callers rely on their socket's timeout instead."""

    def start(self, call: Callable[[], Any], is_async: bool, context: contextvars.Context) -> Job: ...

    async def wait(self, jobs: Collection[Any], seconds: float) -> None:
        """Return once a job is done, or after `seconds`."""


class _Sync:
    is_async = False

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def blocking(self, call: Callable[[], T]) -> T:
        return call()

    async def within(self, seconds: float | None, work: Awaitable[T]) -> T:
        return await work

    def start(self, call: Callable[[], Any], is_async: bool, context: contextvars.Context) -> Job:
        return _OwnLoop(call, context) if is_async else _Thread(call, context)

    async def wait(self, jobs: Collection[Any], seconds: float) -> None:
        concurrent.futures.wait(jobs, seconds, concurrent.futures.FIRST_COMPLETED)


class _Async:
    is_async = True

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def blocking(self, call: Callable[[], T]) -> T:
        work = asyncio.get_running_loop().run_in_executor(None, call)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([work])
            raise

    async def within(self, seconds: float | None, work: Awaitable[T]) -> T:
        async with asyncio.timeout(seconds):
            return await work

    def start(self, call: Callable[[], Any], is_async: bool, context: contextvars.Context) -> Job:
        if is_async:
            return asyncio.create_task(_awaited(call), context=context)
        return asyncio.wrap_future(_Thread(call, context))

    async def wait(self, jobs: Collection[Any], seconds: float) -> None:
        await asyncio.wait(jobs, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


SYNC: IO = _Sync()
ASYNC: IO = _Async()


async def _awaited(call: Callable[[], Awaitable[T]]) -> T:
    return await call()


class _Thread(concurrent.futures.Future[Any]):
    """A daemon thread, so that a call that hangs can be abandoned and never keeps the process."""

    def __init__(self, call: Callable[[], Any], context: contextvars.Context) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        threading.Thread(target=context.run, args=(self._run, call), name="runcap-tool", daemon=True).start()

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.set_result(call())
        except BaseException as error:
            self.set_exception(error)


class _OwnLoop(_Thread):
    """An async call of a sync caller, on an event loop of its own. Unlike a thread, it can be cancelled."""

    def __init__(self, call: Callable[[], Awaitable[Any]], context: contextvars.Context) -> None:
        self._task: asyncio.Task[Any] | None = None
        super().__init__(lambda: asyncio.run(self._main(call)), context)

    async def _main(self, call: Callable[[], Awaitable[Any]]) -> Any:
        self._task = asyncio.current_task()
        return await call()

    def cancel(self) -> bool:
        if self._task:
            with contextlib.suppress(RuntimeError):  # its loop has just closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        return False


def finish(work: Awaitable[T]) -> T:
    """Run a coroutine that waits only through `SYNC`."""
    try:
        work.__await__().send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise RuntimeError("A sync call tried to suspend.")


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Iterate over an async generator that waits only through `SYNC`."""
    try:
        while True:
            try:
                item = finish(anext(items))
            except StopAsyncIteration:
                return
            yield item
    finally:
        finish(items.aclose())
