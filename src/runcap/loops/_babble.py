"""Notices a streaming reply that repeats one phrase without end."""

from runcap.loops._values import ALLOW, Verdict

WINDOW_CHARS = 4000


class Babble:
    """Fed the text of one reply as it streams."""

    def __init__(self) -> None:
        self._tail = ""

    def feed(self, text: str) -> Verdict:
        self._tail += text
        if len(self._tail) < WINDOW_CHARS:
            return ALLOW
        tail, self._tail = self._tail, ""
        period = tail.find(tail[: len(tail) // 2], 1)
        if 0 < period < 400 and tail[period:] == tail[:-period]:
            return Verdict("stop", "The reply repeats one phrase without end.")
        return ALLOW
