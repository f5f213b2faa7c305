"""A map that forgets."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the values that were put last, within a count and a size. The caller does the locking."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._max_count = max_count
        self._free_bytes = max_bytes

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: T, size_bytes: int) -> None:
        if old := self._entries.pop(key, None):
            self._free_bytes += old[1]
        self._entries[key] = value, size_bytes
        self._free_bytes -= size_bytes
        while self._free_bytes < 0 or len(self._entries) > self._max_count:
            self._free_bytes += self._entries.popitem(last=False)[1][1]

    def newest_first(self) -> list[T]:
        return [value for value, _ in reversed(self._entries.values())]
