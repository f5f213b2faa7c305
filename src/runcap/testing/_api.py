"""What the APIs have in common."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runcap.testing._answer import Answer
from runcap.testing._cache import Chain
from runcap.testing._rates import Charge, Tokens
from runcap.testing._record import Json, Request
from runcap.testing._tokens import BYTES_PER_TOKEN, count_tokens

KEY = "fake-key"
"""Every dummy key, and the secret that AWS signatures are checked with."""


class Rejected(Exception):
    """A request that the real provider would refuse, unbilled."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code


@dataclass
class Prompt:
    """A valid request, joined to the history that the server holds for it."""

    body: Json
    chain: Chain
    history: list[Json]
    held_tokens: int = 0
    """What the server's part of the history adds to the input."""
    notes: Json = field(default_factory=dict)
    """What an API learns in reading the request and needs again for the reply."""

    def carried_tokens(self, tokens: Tokens) -> int:
        """What a stored conversation adds to the next request, which brings its own system and tools."""
        head_tokens = self.chain.links[1].size // BYTES_PER_TOKEN
        return max(tokens.input - head_tokens, 0) + tokens.output


class Event(NamedTuple):
    """One event of a stream. Faults count their way into a stream by the events that carry `content`."""

    name: str | None
    data: Json | str
    content: bool = False


class Api(ABC):
    """One provider's way to ask and answer. By default a stream is of server-sent events."""

    name: str
    embeddings_name = "openai-embeddings"
    usage_field = "usage"
    stream_type = "text/event-stream"
    opening_events: int
    """How many events come before the model has written anything."""
    keepalive: bytes

    @abstractmethod
    def read(self, request: Request) -> Prompt:
        """Check the request, and fill in what its record says about the conversation."""

    @abstractmethod
    def reply(self, prompt: Prompt, answer: Answer, tokens: Tokens) -> Json: ...

    @abstractmethod
    def charge(self, prompt: Prompt, reply: Json) -> Charge:
        """Read from the finished reply, so that the fields a script adds are billed too."""

    @abstractmethod
    def events(self, prompt: Prompt, answer: Answer, reply: Json) -> Iterator[Event]: ...

    @abstractmethod
    def error(self, status: int, code: str | None, message: str) -> Json: ...

    def error_event(self, error: Json) -> Event:
        return Event(None, error)

    def encode(self, event: Event) -> bytes:
        data = event.data if isinstance(event.data, str) else to_json(event.data)
        return (f"event: {event.name}\ndata: {data}\n\n" if event.name else f"data: {data}\n\n").encode()

    def headers(self, body: Json) -> Mapping[str, str]:
        """The headers that go with a whole reply or an error."""
        return {}

    def input_tokens(self, body: Json, data: bytes) -> int:
        """The tokens of a request, apart from any history that the server holds."""
        return count_tokens(data)

    def count(self, request: Request, data: bytes) -> int:
        """Check a request to the counting endpoint, and give the tokens that the call would be billed."""
        return self.input_tokens(request.body, data)

    def count_reply(self, tokens: int) -> Json:
        return {"input_tokens": tokens}


def to_json(value: Any) -> str:
    """A script may give a cost as a `Decimal`."""
    return json.dumps(value, separators=(",", ":"), default=float)


def new_id(prefix: str) -> str:
    """Random, so that histories from two providers never clash; of one length, so that bills repeat."""
    return prefix + secrets.token_hex(12)


def text_of(content: Any) -> str:
    """The text of a string or of a list of content blocks."""
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content or () if "text" in block)


def parse_arguments(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def read_cap(body: Json, name: str, least: int) -> int | None:
    cap = body.get(name)
    if cap is None or (type(cap) is int and cap >= least):
        return cap
    raise Rejected(f"{name}: expected an integer >= {least}, got {cap!r}.", code="integer_below_min_value")


def reject_fields(body: Json, names: str, status: int = 400) -> None:
    for name in names.split():
        if name in body:
            raise Rejected(f"{name}: Extra inputs are not permitted", status, "unknown_parameter")


def merge(base: Json, added: Mapping[str, Any]) -> Json:
    merged = dict(base)
    for key, value in added.items():
        both_objects = isinstance(value, Mapping) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_objects else value
    return merged
