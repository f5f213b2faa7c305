"""Notices a streaming reply that repeats one phrase without end."""

import re

from runcap.loops._values import ALLOW, Verdict

CHECK_EVERY_CHARS = 256
LONGEST_PHRASE_CHARS = 1000
REPEATS = 10
# A page of one phrase can be what was asked for, as in filler text, and costs about a cent.
PROSE_CHARS = 3000
# Rows of data can be identical for a long way, as in a matrix of zeros, and still be what was asked for.
DATA_CHARS = 20_000

_LETTER = re.compile(r"[^\W\d_]")
_SEPARATOR = re.compile(r"[,;]\S|[\t|]")


class StreamRepetition:
    """Fed the text of one reply as it streams. Only exact repetition counts, so a table passes."""

    def __init__(self) -> None:
        self._tail = ""
        self._unchecked = ""

    def feed(self, text: str) -> Verdict:
        self._unchecked += text[-DATA_CHARS:]
        if len(self._unchecked) < CHECK_EVERY_CHARS:
            return ALLOW
        tail = self._tail = (self._tail + self._unchecked)[-DATA_CHARS:]
        self._unchecked = ""
        # If the text is periodic, its end occurs again one period earlier, and no sooner.
        end = tail[-2 * LONGEST_PHRASE_CHARS :]
        start = end.rfind(end[-LONGEST_PHRASE_CHARS:], 0, -1)
        if start < 0:
            return ALLOW
        period = len(end) - LONGEST_PHRASE_CHARS - start
        chars = DATA_CHARS if _is_data(tail[-period:]) else max(PROSE_CHARS, REPEATS * period)
        if len(tail) < chars or tail[period - chars :] != tail[-chars:-period]:
            return ALLOW
        return Verdict(
            "stop", f"The reply repeated one phrase of {period} characters {chars // period} times in a row."
        )


def _is_data(phrase: str) -> bool:
    return not _LETTER.search(phrase) or ("\n" in phrase and bool(_SEPARATOR.search(phrase * 2)))
