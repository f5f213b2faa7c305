"""What a result says, once its ids and times are set aside."""

import re
import zlib
from functools import cached_property

from runcap.loops._calls import CallFingerprint
from runcap.loops._text import DIGIT, WORD, digest, overlap

# Only this much of each end is read as text. The rest must match exactly, so what is not read can
# make a result look new but never old.
EDGE_CHARS = 600
# A result says that it failed, or found nothing, at its start, and is not much longer than that.
OPENING_CHARS = 200
FAILURE_CHARS = 2000
MISS_CHARS = 500

_NOISE = re.compile(
    r"""\b(?=[\w-]{0,40}\d|(?:id|uuid|ref|message|msg)\b|\w{1,30}_id\b)(?:
        \d{4}-\d\d-\d\d[t ]\d\d:\d\d[\d:.+z-]*             # a date with its time
      | \d\d?:\d\d:\d\d[\d.]*                              # a time of day
      | [12]\d{9}(?:\d{3}|\.\d+)?\b                        # seconds or milliseconds since the epoch
      | \d+\.\d+\ ?m?s\b | \d+\ ?ms\b                      # how long it took
      | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b      # a UUID
      | (?:\w{1,30}_id|id|uuid|ref)["']?\ ?[:=\ ]\ ?["'\#]?[\w-]*\d[\w-]*   # whatever is called an id
      | (?:message|msg)[\ _-]\#?\w*\d\w*
      | (?:[a-z]{1,12}[_-])?(?:                            # a random token, perhaps after a prefix
            (?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,} | 0x[0-9a-f]+ | (?=(?:[a-z]*\d+[a-z]){2})[a-z\d]{8,}
        )\b
    )""",
    re.VERBOSE,
)
# Some APIs have no flag for a failed call, and many tools return their errors as text.
_FAILURE = re.compile(
    r"""(?: (?:error|exception|failure|failed)["']?:\s*(?!null|false|none)(?:["'{\ ]*[a-z\[]|[45]\d\d\b)
          | ^error\ (?:[a-z]|[45]\d\d\b)
          | (?:access|permission)[\ _]?denied | \b40[13]\W+(?:forbidden|unauthori)
        ).*""",
    re.VERBOSE,
)
_MISS = re.compile(
    r"""\b(?:no|0)\ (?:\w+\ )?(?:result|match|hit|record|row|such|found) | \b404\b | \[\]
      | \bno\ (?!tool\b)\w+\ (?:with|named|called|exists)\b
      | \bnothing\ (?:was\ )?(?:found|match) | \bfound\ nothing\b
      | (?:not|n't)[\ _](?:be\ )?(?:found|find|exist) | ^\W*(?:null|none)?\W*$""",
    re.VERBOSE,
)


class ResultFingerprint:
    """A fingerprint of one result, of bounded size."""

    def __init__(self, result: str, is_error: bool | None) -> None:
        self.chars = len(result)
        self.is_error = bool(is_error)
        self.is_blank = not is_error and not result[:OPENING_CHARS].strip()
        self._raw = zlib.crc32(result.encode("utf-8", "surrogatepass")), len(result)
        self._middle = 0
        if len(result) > 2 * EDGE_CHARS:
            self._middle = zlib.crc32(result[EDGE_CHARS:-EDGE_CHARS].encode("utf-8", "surrogatepass"))
            result = f"{result[:EDGE_CHARS]}\n{result[-EDGE_CHARS:]}"
        self._edges = result.casefold()
        self.is_miss = self.chars <= MISS_CHARS and bool(_MISS.search(self._edges[:OPENING_CHARS]))
        """Whether it says that there is no such thing. That is an answer, even as an error."""
        self.failure = self._failure_words()
        """The words of its error, or None if it is not one."""

    def _failure_words(self) -> frozenset[str] | None:
        if self.is_error:
            return frozenset(WORD.findall(self._steady))
        if self.chars <= FAILURE_CHARS and (found := _FAILURE.search(self._edges[:OPENING_CHARS])):
            return frozenset(WORD.findall(_NOISE.sub(" ", found[0])))
        return None

    @cached_property
    def _steady(self) -> str:
        return _NOISE.sub("#", self._edges) if DIGIT.search(self._edges) else self._edges

    @cached_property
    def _key(self) -> bytes:
        return digest(" ".join(self._steady.split()))

    @cached_property
    def _phrases(self) -> frozenset[tuple[str, str, str]]:
        words = WORD.findall(self._edges)
        return frozenset(zip(words, words[1:], words[2:], strict=False))

    @property
    def is_receipt(self) -> bool:
        """Whether it only acknowledges the call, as "ok" does, and so says nothing of what changed."""
        return self.chars <= 40 and not (self.is_miss or self.failure or DIGIT.search(self._edges))

    def equals(self, other: "ResultFingerprint") -> bool:
        """Equal but for case, spacing, ids and times."""
        if self.is_error != other.is_error or self._middle != other._middle:
            return False
        return self._raw == other._raw or self._key == other._key

    def resembles(self, other: "ResultFingerprint") -> bool:
        """Both say something at length, and much of it is the same."""
        return (
            min(self.chars, other.chars) > OPENING_CHARS and overlap(self._phrases, other._phrases) >= 1 / 3
        )

    def failure_changes(
        self, other: "ResultFingerprint", ask: CallFingerprint, other_ask: CallFingerprint
    ) -> frozenset[str] | None:
        """The words in which two failures differ, echoes of the calls aside. None unless both failed."""
        if self.failure is None or other.failure is None:
            return None
        return (self.failure ^ other.failure) - ask.words - other_ask.words


def is_miss(text: str) -> bool:
    """Whether a text says that there is no such thing."""
    return bool(text.strip()) and ResultFingerprint(text, None).is_miss
