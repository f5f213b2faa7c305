"""The calls of this process that wait for money: one queue for each limit, first come, first served.

Only the first call of a queue looks at the ledger. It is woken when a call under that limit is settled,
and it wakes the next when it leaves, so the work does not grow with the length of the queue.
"""

import bisect
import itertools
import os
import threading
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from runcap._io import IO, Wakeup
from runcap.gate._ceilings import CeilingId
from runcap.gate._decide import Crowd


@dataclass
class _Queue:
    waiters: list["Waiter"] = field(default_factory=list)
    moved_at: float = 0
    """When a call under its limit last made progress, on the monotonic clock."""


_queues: dict[Hashable, dict[CeilingId, _Queue]] = {}
"""For each store that has any."""
_arrivals = itertools.count()
# The garbage collector may settle a stream in the middle of any other work, so the lock is reentrant.
_lock = threading.RLock()


class Waiter:
    """One call's place in line, from its arrival until it is held or refused."""

    def __init__(self, store: Hashable, io: IO) -> None:
        self._store = store
        self._io = io
        self._arrival = next(_arrivals)
        self._place: tuple[CeilingId, _Queue] | None = None
        self._wakeup: Wakeup | None = None

    @property
    def is_first(self) -> bool:
        with _lock:
            return self._place is None or self._place[1].waiters[0] is self

    @property
    def moved_at(self) -> float:
        return self._place[1].moved_at if self._place else 0

    def crowd(self) -> Crowd:
        ahead, behind = set(), {}
        with _lock:
            for ceiling, queue in list(_queues.get(self._store, {}).items()):
                if queue.waiters[0]._arrival < self._arrival:
                    ahead.add(ceiling)
                else:
                    behind[ceiling] = len(queue.waiters) - (queue.waiters[0] is self)
        return Crowd(frozenset(ahead), behind, has_waited=self._place is not None)

    def join(self, ceiling: CeilingId) -> None:
        """Stand in the queue of this limit, behind those who arrived earlier."""
        if self._place and self._place[0] == ceiling:
            return
        self._wakeup = self._wakeup or self._io.wakeup()
        with _lock:
            self.leave()
            queue = _queues.get(self._store, {}).get(ceiling) or _Queue()
            bisect.insort(queue.waiters, self, key=lambda waiter: waiter._arrival)
            _queues.setdefault(self._store, {})[ceiling] = queue
            self._place = ceiling, queue

    def leave(self) -> None:
        if self._place is None:
            return
        with _lock:
            (ceiling, queue), self._place = self._place, None
            if len(queue.waiters) > 1:
                queue.waiters.remove(self)
                queue.waiters[0].wake()
            elif (queues := _queues.get(self._store)) and queues.pop(ceiling, None) and not queues:
                del _queues[self._store]

    def note_progress(self) -> None:
        """Restart the timeout of every call in this queue."""
        if self._place:
            self._place[1].moved_at = time.monotonic()

    def wake(self) -> None:
        if self._wakeup:
            self._wakeup.set()

    async def sleep(self, seconds: float) -> None:
        """Return once woken, which may have happened already, or after `seconds`."""
        assert self._wakeup
        await self._wakeup.wait(seconds)


def wake_queues(store: Hashable, ceilings: Iterable[CeilingId]) -> None:
    """A call under these limits has been settled."""
    with _lock:
        queues = _queues.get(store, {})
        for queue in filter(None, map(queues.get, ceilings)):
            queue.moved_at = time.monotonic()
            queue.waiters[0].wake()


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _queues.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
