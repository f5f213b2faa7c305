"""A map that forgets, within a size that it shares with every other such map in the process."""

import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MAX_BYTES = 96 * 2**20

lock = threading.Lock()
"""Callers hold this around every use of a `Recent`, since a put in one map can evict from another."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class _Sizes:
    """The size of every value in the process, oldest first."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[tuple[int, Hashable], tuple[dict[Hashable, Any], int]] = OrderedDict()
        self.used_bytes = 0
        self.abandoned: deque[dict[Hashable, Any]] = deque()
        """The values of maps that are gone. A finalizer cannot take the lock, so the next put drops them."""

    def drop(self, values: dict[Hashable, Any], key: Hashable) -> None:
        if values.pop(key, None) is not None:
            self.used_bytes -= self.sizes.pop((id(values), key))[1]


_all = _Sizes()


class Recent(Generic[T]):
    """Keeps the values that were put last."""

    def __init__(self, max_count: int) -> None:
        self._values: dict[Hashable, T] = {}
        self._max_count = max_count
        weakref.finalize(self, _all.abandoned.append, self._values).atexit = False

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: T, size_bytes: int) -> None:
        while _all.abandoned:
            values = _all.abandoned.pop()
            for old in list(values):
                _all.drop(values, old)
        values = self._values
        _all.drop(values, key)
        values[key], _all.sizes[id(values), key] = value, (values, size_bytes)
        _all.used_bytes += size_bytes
        if len(values) > self._max_count:
            _all.drop(values, next(iter(values)))
        while _all.used_bytes > MAX_BYTES:
            (_, oldest), (owner, _) = next(iter(_all.sizes.items()))
            _all.drop(owner, oldest)

    def newest_first(self) -> list[T]:
        return list(reversed(self._values.values()))
