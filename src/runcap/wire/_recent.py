"""A map that forgets."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the values that were put last, within a count and a size. The caller does the locking."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._values: dict[Hashable, T] = {}
        self._sizes: OrderedDict[Hashable, int] = OrderedDict()
        self._max_count = max_count
        self._free_bytes = max_bytes

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: T, size_bytes: int) -> None:
        self._values.pop(key, None)
        self._free_bytes += self._sizes.pop(key, 0) - size_bytes
        self._values[key], self._sizes[key] = value, size_bytes
        while self._free_bytes < 0 or len(self._sizes) > self._max_count:
            oldest, freed_bytes = self._sizes.popitem(last=False)
            self._free_bytes += freed_bytes
            del self._values[oldest]

    def newest_first(self) -> list[T]:
        return list(reversed(self._values.values()))
