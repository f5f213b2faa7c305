"""An HTTP server on loopback, in a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable

from aiohttp import web

_BACKLOG = 4096
_STOP_SECONDS = 5
"""Reached only if a script function is blocking the thread, which is then left behind."""


class Server:
    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._handler = handler
        # Listening already, so a client that comes before the thread is up waits in the backlog.
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="runcap-fake-provider", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(_STOP_SECONDS)

    def catch_up(self) -> None:
        """Return once the server has dealt with every connection that its client has already closed."""
        if threading.current_thread() is not self._thread:
            asyncio.run_coroutine_threadsafe(_take_turns(), self._loop).result(_STOP_SECONDS)

    def _run(self) -> None:
        # The runner cancels every task that is left, so no fault can hold up the end.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = web.Server(self._handler, handler_cancellation=True, access_log=None)
        listener = await self._loop.create_server(server, sock=self._socket, backlog=_BACKLOG)
        await self._stop.wait()
        listener.close()
        # A connection that was just accepted takes a few turns of the loop to reach the server's list.
        for _ in range(4):
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
            await asyncio.sleep(0)


async def _take_turns() -> None:
    """A close takes a few turns of the loop to reach the handler that it cancels."""
    for _ in range(8):
        await asyncio.sleep(0)
