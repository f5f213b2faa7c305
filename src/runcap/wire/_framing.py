"""Framing: how the bytes of a streamed reply are cut into events."""

import re
from abc import ABC, abstractmethod
from typing import NamedTuple

END_MARK = b"[DONE]"
"""The data of a frame that only says that the stream is over."""


class Frame(NamedTuple):
    name: bytes
    data: bytes
    end: int
    """Where its bytes end in the buffer."""


class Framing(ABC):
    """Finds the frames in the buffer of one stream. Nothing in the bytes can make it raise."""

    @abstractmethod
    def next_frame(self, buffer: bytearray, start: int, searched: int) -> Frame | None:
        """The frame at `start`, if it is whole. No frame ends before `searched`."""

    def filler(self, buffer: bytes | bytearray, start: int) -> bytes:
        """The bytes at `start` that only keep the connection alive."""
        return b""

    def unfinished(self, rest: bytes) -> Frame | None:
        """What the last bytes of a stream hold, if they lack only their delimiter."""
        return None


class EventStream(Framing):
    """Server-sent events."""

    # A carriage return ends an event only once the next byte shows that no line feed belongs to it.
    _END = re.compile(rb"\n\n|[\r\n]\r(?:\n|(?=[^\n]))")
    _USUAL = re.compile(rb"(?:event: ([\w.]++)\n)?data: ([^\r\n]*+)\n\n")
    """Nearly every event, found and split in one step."""
    _IDLE_LINES = re.compile(rb"(?:(?::[^\r\n]*+)?(?:\r?\n|\r(?=[^\n])))*+")

    def next_frame(self, buffer: bytearray, start: int, searched: int) -> Frame | None:
        if start >= searched and (found := self._USUAL.match(buffer, start)):
            return Frame(found[1] or b"", found[2], found.end())
        found = self._END.search(buffer, max(start, searched))
        return self._split(bytes(buffer[start : found.end()]), found.end()) if found else None

    def filler(self, buffer: bytes | bytearray, start: int) -> bytes:
        found = self._IDLE_LINES.match(buffer, start)
        return bytes(found[0]) if found else b""

    def unfinished(self, rest: bytes) -> Frame:
        return self._split(rest, len(rest))

    def _split(self, event: bytes, end: int) -> Frame:
        name, data = b"", []
        for line in event.removeprefix(b"\xef\xbb\xbf").splitlines():
            if line.startswith(b"data:"):
                data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"event:"):
                name = line[6:].strip()
        return Frame(name, b"\n".join(data), end)
