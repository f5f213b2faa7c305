"""Words and digests, the same in every process."""

import re
from hashlib import blake2b

WORD = re.compile(r"[^\W_]+")
DIGIT = re.compile(r"\d")


def digest(text: str) -> bytes:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=12).digest()


def overlap(one: frozenset[object], other: frozenset[object]) -> float:
    """The share of all items that both sets hold."""
    shared = len(one & other)
    return shared / max(1, len(one) + len(other) - shared)
