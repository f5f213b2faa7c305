"""What each API's module provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, ClassVar

from runcap._money import MAX_USD
from runcap._text import parse_arguments
from runcap.wire._json import Json, as_dict
from runcap.wire._steps import Event, Pending, Returned, Said, follow
from runcap.wire._values import Prompt, Reply, ToolAnswer, ToolCall, ToolStep, Turn

NO_REPLY = "(no reply)"
"""Stands in for an empty assistant turn, which providers reject in a history."""
NO_RESULT = "(no output)"
_UNPARSED = "_unparsed_arguments"


class Deltas:
    """Text that has streamed and has not been taken yet."""

    def __init__(self) -> None:
        self._parts: list[str] = []

    def add(self, text: str) -> None:
        self._parts.append(text)

    def take(self) -> str:
        parts, self._parts = self._parts, []
        return "".join(parts)


class Stream(ABC):
    """Assembles a reply from its events."""

    def __init__(self) -> None:
        self.text = Deltas()
        self.output = Deltas()
        self.ended = False
        self.usage_is_final = False
        self.broken_arguments: dict[str, str] = {}
        """By call id, the text of arguments that `body` cannot hold because they are not JSON."""

    @abstractmethod
    def add(self, event: Json) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Take note of `[DONE]`, which ends only a Chat stream."""

    @abstractmethod
    def body(self) -> Json:
        """The reply so far, as the non-streaming API would have returned it."""


class Dialect(ABC):
    """One API's way to write a conversation and to answer it, in plain JSON."""

    path: ClassVar[str]
    """Relative to the SDK's base URL."""

    def user(self, text: str) -> list[Json]:
        return [{"role": "user", "content": text}]

    @abstractmethod
    def assistant(self, reply: Reply) -> list[Json]:
        """The reply as history: whole, and valid to send again."""

    @abstractmethod
    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]: ...

    @abstractmethod
    def request(self, prompt: Prompt) -> Json:
        """A request body. A closing one keeps the tools, to which thinking is tied, and forbids their use."""

    def open_calls(self, history: Sequence[Json]) -> list[ToolCall]:
        """The calls of the last assistant turn that have no result."""
        calls: dict[str, ToolCall] = {}
        in_turn = False
        for event in self.events(history):
            speaking = isinstance(event, Said | ToolCall)
            if speaking and not in_turn:
                calls = {}
            in_turn = speaking
            if isinstance(event, ToolCall):
                calls[event.id] = event
            elif isinstance(event, Returned):
                calls.pop(event.call_id, None)
        return list(calls.values())

    def steps(self, history: Sequence[Json]) -> list[ToolStep | Turn]:
        return follow(Pending(), self.events(history))[0]

    @abstractmethod
    def events(self, items: Sequence[Any]) -> Iterator[Event]:
        """What happened in these history items."""

    @abstractmethod
    def read(self, body: Json) -> Reply:
        """`whole` says only that the body has the shape of a finished reply."""

    @abstractmethod
    def stream(self) -> Stream: ...


def safe_arguments(text: str) -> Json:
    """Arguments as an object. Broken ones are wrapped, not emptied, so that a resumed run cannot run them."""
    parsed = parse_arguments(text)
    return parsed if isinstance(parsed, dict) else {_UNPARSED: text}


def original_arguments(text: str) -> str:
    """Undoes `safe_arguments`. Some servers send an empty string for a call with no arguments."""
    if _UNPARSED in text[:30] and isinstance(raw := as_dict(parse_arguments(text)).get(_UNPARSED), str):
        return raw
    return text if text.strip() else "{}"


def merge(body: Json, extra: Mapping[str, Any], *, own: Json) -> Json:
    """`extra` over the defaults in `body`, and `own` over both. Tables merge and tools add up."""
    merged = dict(body)
    for layer in (extra, own):
        for key, value in layer.items():
            old = merged.get(key)
            if key == "tools" and old:
                value = [*old, *value]
            elif key in ("output_config", "text", "reasoning") and isinstance(old, Mapping):
                value = {**old, **value}
            merged[key] = value
    return {key: value for key, value in merged.items() if value is not None and value != []}


def reported_usd(usage: Json) -> Decimal | None:
    """What a router says the call cost, with the upstream bill if that goes to the user's own key."""
    cost = usage.get("cost")
    amounts = [cost.get("total_cost") if isinstance(cost, dict) else cost]
    if usage.get("is_byok"):
        amounts.append(as_dict(usage.get("cost_details")).get("upstream_inference_cost"))
    if all(type(amount) in (int, float) and 0 <= amount <= MAX_USD for amount in amounts):  # type: ignore[operator]
        return sum((Decimal(str(amount)) for amount in amounts), Decimal(0))
    return None
