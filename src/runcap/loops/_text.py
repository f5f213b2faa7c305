"""Words, digests and the parts of a text that differ every time. All are the same in every process."""

import re
from hashlib import blake2b

WORD = re.compile(r"[^\W_]+")
DIGIT = re.compile(r"\d")
IDS_AND_TIMES = re.compile(
    r"""\b(?=[\w-]{0,40}\d|(?:id|uuid|ref|message|msg)\b|\w{1,30}_id\b)(?:
        \d{4}-\d\d-\d\d[t ]\d\d:\d\d[\d:.+z-]*             # a date with its time
      | \d\d?:\d\d:\d\d[\d.]*                              # a time of day
      | [12]\d{9}(?:\d{3}|\.\d+)?\b                        # seconds or milliseconds since the epoch
      | \d+\.\d+\ ?(?:m?s|sec(?:ond)?s?)\b | \d+\ ?ms\b    # how long it took
      | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b      # a UUID
      | (?:\w{1,30}_id|id|uuid|ref)["']?\ ?[:=\ ]\ ?["'\#]?[\w-]*\d[\w-]*   # whatever is called an id
      | (?:message|msg)[\ _-]\#?\w*\d\w*
      | (?:[a-z]{1,12}[_-])?(?:                            # a random token, perhaps after a prefix
            (?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,} | 0x[0-9a-f]+ | (?=(?:[a-z]*\d+[a-z]){2})[a-z\d]{8,}
        )\b
    )""",
    re.VERBOSE,
)


def digest(text: str) -> bytes:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=12).digest()


def overlap(one: frozenset[object], other: frozenset[object]) -> float:
    """The share of all items that both sets hold."""
    shared = len(one & other)
    return shared / max(1, len(one) + len(other) - shared)
