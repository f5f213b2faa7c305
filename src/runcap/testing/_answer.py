"""Fits a scripted reply to one request: its output cap and its tool choice."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pydantic_core import from_json

from runcap.testing._record import Json, Request
from runcap.testing._script import Reply
from runcap.testing._tokens import BYTES_PER_TOKEN

CLOSING_TEXT = "I had to stop here. This answer uses what I found so far, and the rest is missing."
MAX_OUTPUT_TOKENS = 128_000
"""Where an endless reply ends, if its request has no output cap."""


@dataclass(frozen=True)
class Part:
    kind: Literal["thinking", "text", "call"]
    text: str
    """For a call, its arguments."""
    name: str = ""
    cut: bool = False

    @property
    def arguments(self) -> Json:
        """For the APIs that always send an object, in which a call that was cut short looks whole."""
        try:
            parsed = from_json(self.text, allow_partial=self.cut)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}


@dataclass(frozen=True)
class Answer:
    parts: list[Part]
    output_tokens: int
    truncated: bool
    stop_reason: str | None
    piece_chars: int | None = None

    @property
    def has_calls(self) -> bool:
        return any(part.kind == "call" for part in self.parts)

    @property
    def thinking_tokens(self) -> int:
        return min(_tokens([part for part in self.parts if part.kind == "thinking"]), self.output_tokens)

    def pieces(self, text: str) -> Iterator[str]:
        """About ten, so that a fault has a middle to strike in and a client has few events to parse."""
        starts = self._starts(text)
        return (text[start : start + starts.step] for start in starts)

    @property
    def tokens_per_piece(self) -> float:
        return self.output_tokens / max(sum(len(self._starts(part.text)) for part in self.parts), 1)

    def _starts(self, text: str) -> range:
        return range(0, len(text), self.piece_chars or min(max(len(text) // 10, 2), 256))


def fit(reply: Reply, request: Request) -> Answer:
    if reply.tool_calls and request.tools_forbidden and not reply.ignore_tool_choice:
        reply = Reply(CLOSING_TEXT, thinking=reply.thinking)
    parts = [] if reply.thinking is None else [Part("thinking", reply.thinking)]
    if reply.text:
        parts.append(Part("text", reply.text))
    for call in reply.tool_calls:
        arguments = call.arguments if isinstance(call.arguments, str) else json.dumps(dict(call.arguments))
        parts.append(Part("call", arguments, call.name))
    wanted = max(_tokens(parts), 1) if reply.output_tokens is None else reply.output_tokens
    cap = request.output_cap
    if cap is None or wanted <= cap:
        return Answer(parts, wanted, truncated=False, stop_reason=reply.stop_reason)
    return Answer(_cut(parts, cap, wanted), cap, truncated=True, stop_reason=None)


def endless(phrase: str, request: Request) -> Answer:
    cap = MAX_OUTPUT_TOKENS if request.output_cap is None else request.output_cap
    text = phrase * (cap * BYTES_PER_TOKEN // len(phrase.encode()))
    parts = [Part("text", text)] if text else []
    return Answer(parts, cap, truncated=True, stop_reason=None, piece_chars=len(phrase))


def _tokens(parts: list[Part]) -> int:
    size = sum(len((part.name + part.text).encode(errors="surrogatepass")) for part in parts)
    return -(-size // BYTES_PER_TOKEN)


def _cut(parts: list[Part], cap: int, wanted: int) -> list[Part]:
    """A script may claim more tokens than its words fill. Then the cut falls inside the last part."""
    if not parts:
        return []
    before_last = sum(len(part.text) for part in parts[:-1])
    room = min(cap * BYTES_PER_TOKEN, before_last + max(len(parts[-1].text) * cap // wanted, 1))
    kept = []
    for part in parts:
        if room <= 0:
            break
        kept.append(part if len(part.text) <= room else replace(part, text=part.text[:room], cut=True))
        room -= len(part.text)
    return kept
