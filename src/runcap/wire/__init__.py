"""The providers' wire formats: read a request, cap its output, read a reply, write history. No I/O."""

from runcap.wire._apis import api_for, dialect, error_body, error_event
from runcap.wire._conversations import Conversations
from runcap.wire._dialect import Dialect
from runcap.wire._encoder import BodyEncoder
from runcap.wire._media import GENERATED_IMAGE_TOKENS
from runcap.wire._meter import Meter
from runcap.wire._models import gpt_version
from runcap.wire._request import Conversation, Request
from runcap.wire._routes import route
from runcap.wire._survey import DEFAULT_IMAGE_MODEL
from runcap.wire._values import (
    Api,
    Ending,
    Prompt,
    ProviderError,
    Reply,
    Tokens,
    ToolAnswer,
    ToolCall,
    ToolSpec,
    ToolStep,
    Turn,
    Unmetered,
    Unreadable,
    Usage,
)

__all__ = [
    "DEFAULT_IMAGE_MODEL",
    "GENERATED_IMAGE_TOKENS",
    "Api",
    "BodyEncoder",
    "Conversation",
    "Conversations",
    "Dialect",
    "Ending",
    "Meter",
    "Prompt",
    "ProviderError",
    "Reply",
    "Request",
    "Tokens",
    "ToolAnswer",
    "ToolCall",
    "ToolSpec",
    "ToolStep",
    "Turn",
    "Unmetered",
    "Unreadable",
    "Usage",
    "api_for",
    "dialect",
    "error_body",
    "error_event",
    "gpt_version",
    "route",
]
