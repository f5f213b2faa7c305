"""Prompt caching: a prompt is a chain of hashes, and the cache is the set of links that were marked."""

import hashlib
import json
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from runcap.testing._rates import Tokens
from runcap.testing._tokens import BYTES_PER_TOKEN

MIN_CACHED_TOKENS = 1024
_NEVER_CACHED_TOKENS = 3
"""Providers end a prompt with a few tokens of their own, after the last mark."""

_LIFETIME_SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200}
_LONG_LIFETIMES = ("1h", "12h")

_canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


def encode(value: Any) -> bytes:
    return _canonical(value).encode(errors="surrogatepass")


def digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()[:16]


class _Link(NamedTuple):
    digest: bytes
    """Stands for the whole prompt up to here."""
    size: int
    lifetime: str | None


class Chain:
    """A prompt, part by part. A part with a lifetime is a place to which the request asks to cache."""

    def __init__(self, model: str) -> None:
        self.links = [_Link(digest(encode(model)), 0, None)]

    def add(self, part: Any, lifetime: str | None = None) -> bytes:
        """Returns the hash of this part alone."""
        data, last = encode(part), self.links[-1]
        own = digest(data)
        self.links.append(_Link(digest(last.digest, own), last.size + len(data), lifetime))
        return own

    def mark_end(self, lifetime: str) -> None:
        self.links[-1] = self.links[-1]._replace(lifetime=lifetime)

    @property
    def tokens(self) -> int:
        return self.links[-1].size // BYTES_PER_TOKEN


@dataclass(frozen=True)
class Entry:
    digest: bytes
    tokens: int
    seconds: float


class Cache:
    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[Entry, float]] = {}

    def split(self, chain: Chain, total: int, miss: bool) -> tuple[Tokens, list[Entry]]:
        """Divide `total` input tokens into read, written and plain. The entries are for `keep`."""
        links, most = chain.links, max(total - _NEVER_CACHED_TOKENS, 0)
        marks = [(index, link.lifetime) for index, link in enumerate(links) if link.lifetime]
        hit, entries, now = -1, [], time.monotonic()
        for index in range(marks[-1][0] if marks and not miss else 0, 0, -1):
            found = self._entries.get(links[index].digest)
            if found and found[1] > now:
                hit, entries = index, [found[0]]
                break
        read = cached = min(entries[0].tokens, most) if entries else 0
        long = 0
        for index, lifetime in marks:
            # A prompt's framing is in no link, so only the end is known to cover all of it.
            tokens = most if index == len(links) - 1 else min(links[index].size // BYTES_PER_TOKEN, most)
            if index <= hit or tokens < max(cached, MIN_CACHED_TOKENS):
                continue
            long += tokens - cached if lifetime in _LONG_LIFETIMES else 0
            cached = tokens
            entries.append(Entry(links[index].digest, tokens, _LIFETIME_SECONDS.get(lifetime, 300)))
        return Tokens(total, 0, read, cached - read, long), entries

    def keep(self, entries: list[Entry]) -> None:
        """Called as a reply begins, so that requests sent together all pay to write."""
        for entry in entries:
            self._entries[entry.digest] = (entry, time.monotonic() + entry.seconds)
