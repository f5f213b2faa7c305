"""What the fake provider remembers of each request."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolResult:
    """A tool's result as the model saw it, with the call that it answers."""

    name: str
    arguments: Any
    """Parsed, or the raw string if that was not JSON."""
    text: str
    is_error: bool = False
    """OpenAI's APIs have no such flag."""


@dataclass(eq=False)
class Request:
    """One HTTP request. A script sees it before the tokens, `usd` and `status` are filled in."""

    method: str
    path: str
    """With its query string."""
    headers: dict[str, str] = field(repr=False)
    """Names are in lower case."""
    time: float = field(repr=False)
    """Of arrival, by `time.monotonic`."""
    size: int = 0
    """Of the body, in bytes."""
    body: Json = field(default_factory=dict, repr=False)
    api: str | None = None
    """Such as `anthropic-messages`, `openai-chat`, `gemini` or `bedrock-converse`; None if it is free."""
    model: str | None = None
    stream: bool = False
    output_cap: int | None = None
    tools: list[str] = field(default_factory=list, repr=False)
    tools_forbidden: bool = False
    tool_results: list[ToolResult] = field(default_factory=list, repr=False)
    """All in the conversation so far, those that the server holds included."""
    last_user_text: str = field(default="", repr=False)
    input_tokens: int = 0
    """Cached ones included."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    usd: Decimal = Decimal(0)
    status: int | None = None
    """None until a status has been sent."""
    error: str | None = None
    """The message of the error that was sent, if any."""
    abandoned: bool = False
    """The client left before the reply ended."""
