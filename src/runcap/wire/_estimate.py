"""What part of a request can cost, judged by its body alone.

No tokenizer makes more than one token of a byte, so text counts by its size. Each protocol lists the fields
and the kinds of content that are known to be safe, and whatever it does not list makes a request unbounded.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from runcap.wire import _media
from runcap.wire._json import Json, dump
from runcap.wire._models import Model

HIDDEN_PROMPT_TOKENS = 1_000
"""The instructions that a provider adds for a feature, such as tools or citations."""
DEFAULT_SEARCHES = 10


@dataclass(slots=True)
class InputEstimate:
    tokens: int = 0
    doubt: str | None = None
    """Why `tokens` may be too low. Once the provider has counted this part, the doubt is over."""
    unbounded: str | None = None
    """Why there is no ceiling, however often this part has been counted."""
    audio: bool = False
    searches: int = 0
    models: tuple[str, ...] = ()
    """Further models that may be billed."""
    image_model: str | None = None
    expansions: int = 0
    """References to deferred tools, each of which the provider replaces with a definition."""
    largest_tool_tokens: int = 0
    images: int = 0
    has_file_ids: bool = False
    preview_search: bool = False
    """It uses the older search tool, whose fee is higher on some models."""
    stored_ids: set[str] = field(default_factory=set)
    """Items given by id alone. Sums leave these out, because they are judged when they are new."""

    def __add__(self, other: Self) -> "InputEstimate":
        return InputEstimate(
            self.tokens + other.tokens,
            self.doubt or other.doubt,
            self.unbounded or other.unbounded,
            self.audio or other.audio,
            self.searches + other.searches,
            tuple(dict.fromkeys(self.models + other.models)),
            self.image_model or other.image_model,
            self.expansions + other.expansions,
            max(self.largest_tool_tokens, other.largest_tool_tokens),
            self.images + other.images,
            self.has_file_ids or other.has_file_ids,
            self.preview_search or other.preview_search,
        )

    def add_media(self, kind: str, data: str, model: Model) -> None:
        """`kind` is "image", "audio" or else a file. `data` is base64, a URL, or "" for a file id."""
        if not data or (not data.startswith("data:") and "://" in data[:20]):
            self.doubt = "it refers to media by URL or file id"
            self.audio |= kind == "audio"
            # A file id always means the same bytes. What is behind a URL can change.
            self.has_file_ids |= not data
            self.unbounded = self.doubt if data else self.unbounded
            return
        self.tokens -= len(data)
        if kind == "audio":
            self.tokens += _media.audio_tokens(data)
            self.audio = True
        elif kind == "image" and (data.startswith("data:image/") or not data.startswith("data:")):
            self.tokens += model.image_tokens or _media.image_tokens(data)
            self.images += 1
        else:
            self.tokens += _media.document_tokens(data)
            self.doubt = "it holds a PDF or another file, whose size in tokens its bytes do not show"

    def add_unknown_content(self, kind: str) -> None:
        self.doubt = self.unbounded = f"it holds content of unknown size ({kind or 'untyped':.40})"

    def add_server_tool(self, kind: str) -> None:
        self.unbounded = f"it lets the provider run a tool ({kind:.40})"

    def add_client_tool(self, tool: Json, hidden_tokens: int) -> None:
        """`hidden_tokens` is the size of a definition that the provider fills in."""
        self.tokens += hidden_tokens
        if tool.get("defer_loading"):
            self.largest_tool_tokens = max(self.largest_tool_tokens, len(dump(tool)))


class SafeFields:
    """The fields that are known to add nothing to a bill beyond their own bytes.

    Each keyword names the field, or the fields joined by `__`, that hold an object, and lists what that
    object may have. `body` is the top level, and `each_in_x` is for the values of the map `x`. `mode=a|b`
    allows only those values. The value of a field that has no list of its own is not looked into: it is a
    plain value, a record of what has happened, or the user's own data, such as a schema.
    """

    def __init__(self, **lists: str) -> None:
        self.lists: dict[str, dict[str, list[str]]] = {}
        for holders, text in lists.items():
            entries = (entry.partition("=") for entry in text.split())
            allowed = {name: values.split("|") if values else [] for name, _, values in entries}
            self.lists |= dict.fromkeys(holders.split("__"), {"type": []} | allowed)

    def also_spelt(self, spell: Callable[[str], str]) -> Self:
        """For an API that takes each name in a second spelling."""
        for holder, allowed in list(self.lists.items()):
            self.lists[holder] = self.lists[spell(holder)] = allowed | {
                spell(k): v for k, v in allowed.items()
            }
        return self

    def with_body(self, text: str) -> Self:
        """A copy that allows more fields at the top level."""
        wider = copy.copy(self)
        wider.lists = self.lists | {"body": self.lists["body"] | {name: [] for name in text.split()}}
        return wider

    def first_unknown(self, holder: str, value: object) -> str | None:
        """The path to a field in `value` that is not listed, if there is one."""
        if isinstance(value, list):
            return next(filter(None, (self.first_unknown(holder, item) for item in value)), None)
        allowed = self.lists[holder]
        for name, item in value.items() if isinstance(value, dict) else ():
            if item is None or item is False or item == []:
                continue
            values = allowed.get(name)
            given = item if isinstance(item, list) else (item,)
            if values is None or (values and any(one not in values for one in given)):
                return str(name)
            if isinstance(item, dict) and (each := f"each_in_{name}") in self.lists:
                name, item = each, list(item.values())
            if name in self.lists and not isinstance(item, str) and (inner := self.first_unknown(name, item)):
                return f"{name.removeprefix('each_in_')}.{inner}"
        return None
