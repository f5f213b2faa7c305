"""What part of a request can cost, judged by its body alone.

No tokenizer makes more than one token of a byte, so text counts by its size. Everything that is not
plainly text is listed here, and whatever is not listed makes the request unbounded.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Self

from runcap.wire import _media
from runcap.wire._json import Json, as_count, as_dict, as_dicts, as_text, count_at, dump
from runcap.wire._models import searches_by_itself

HIDDEN_PROMPT_TOKENS = 1_000
"""The instructions that a provider adds for a feature, such as tools or citations."""
DEFAULT_SEARCHES = 10
DEFAULT_IMAGE_MODEL = "gpt-image-1"

# Tools that the client runs, and the tokens of the definitions that the provider fills in.
_CLIENT_TOOLS = {
    "": 0,
    "function": 0,
    "custom": 0,
    "namespace": 0,
    "bash": 1_000,
    "wait": 1_000,
    "text_editor": 1_500,
    "memory": 2_000,
    "apply_patch": 2_000,
    "local_shell": 2_000,
    "computer": 3_000,
    "computer_use_preview": 3_000,
    "computer_toolset": 6_000,
    "browser_toolset": 8_500,
}
_VERSION = re.compile(r"_\d{8}$")

# Blocks and items that hold all that they stand for, in clear or encrypted.
_SHOWN = re.compile(
    r"|message|(input_|output_|summary_|reasoning_)?text|refusal|(redacted_)?thinking|compaction|fallback"
    r"|(server_|mcp_)?tool_use|(\w+_)?(tool|search|fetch|execution|advisor|view|create|replace)_result(_error)?"
    r"|(function|custom_tool|computer|shell|local_shell|apply_patch|clock)_call(_output)?"
    r"|tool_search_(call|output)|additional_tools|tool_removal|reasoning_deadline|current_time_reminder"
    r"|mcp_(call|list_tools|tool_listing|approval_request)|configuration_update"
)
_IMAGES = frozenset({"image", "image_url", "input_image", "computer_screenshot"})
_FILES = frozenset({"document", "document_url", "file", "input_file"})

_SERVER_FIELDS = {
    "mcp_servers": "it lets the provider call MCP servers",
    "container": "it uses a container on the provider's side",
    "fallbacks": "it lets the provider fall back on other models",
    "models": "it lets a router pick the model",
    "compaction": "it has the provider compact the history",
    "plugins": "it uses a router's plugins",
    "preset": "it uses a preset stored by a router",
    "prompt": "it uses a prompt stored by the provider",
    "conversation": "it continues a conversation stored by the provider",
    "data_sources": "it lets the provider read data sources",
    "cached_content": "it uses content stored by the provider",
}


@dataclass(slots=True)
class Survey:
    tokens: int = 0
    hidden: str | None = None
    """Why `tokens` may be too low. Once a reply has counted this part, the doubt is over."""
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
    stored_ids: set[str] = field(default_factory=set)
    """Items given by id alone. Sums leave these out: they are judged when they are new."""

    def __add__(self, other: Self) -> "Survey":
        return Survey(
            self.tokens + other.tokens,
            self.hidden or other.hidden,
            self.unbounded or other.unbounded,
            self.audio or other.audio,
            self.searches + other.searches,
            tuple(dict.fromkeys(self.models + other.models)),
            self.image_model or other.image_model,
            self.expansions + other.expansions,
            max(self.largest_tool_tokens, other.largest_tool_tokens),
            self.images + other.images,
        )


def survey_items(items: list[Any], model: str, host: str) -> Survey:
    survey = Survey(len(dump(items)) if items else 0)
    for item in items:
        _visit(survey, item, model, host)
    return survey


def survey_settings(fields: Json, model: str, host: str) -> Survey:
    """Of every field but the history."""
    survey = Survey(len(dump(fields)))
    _visit(survey, fields.get("system"), model, host)
    _visit_tools(survey, fields.get("tools"))
    google = as_dict(as_dict(fields.get("extra_body")).get("google"))
    for key, value in (fields | google).items():
        if key in _SERVER_FIELDS and value:
            survey.unbounded = _SERVER_FIELDS[key]
        elif "search" in key.split("_") and value is not None and value is not False:
            survey.unbounded, survey.searches = f"it lets the provider search ({key:.40})", 1
    if searches_by_itself(model):
        survey.unbounded, survey.searches = "its model searches the web", 1
    if as_dict(fields.get("reasoning")).get("mode") not in (None, "standard"):
        survey.unbounded = "its reasoning mode does work that the output cap may not limit"
    if isinstance(fields.get("modalities"), list) and "image" in fields["modalities"]:
        survey.unbounded = "it asks for images"
    others = [one.get("model") for one in as_dicts(fields.get("fallbacks"))]
    if isinstance(fields.get("models"), list):
        others += fields["models"]
    survey.models += tuple(filter(None, map(as_text, others)))
    return survey


def may_compact(fields: Json, input_tokens: int, output_tokens: int) -> bool:
    """Whether the context can reach the size at which the provider summarises it, in a call of its own."""
    management = fields.get("context_management")
    for edit in as_dicts(as_dict(management).get("edits")):
        trigger = count_at(edit, "trigger", "value") or 150_000
        if not as_text(edit.get("type")).startswith("clear_") and input_tokens >= trigger:
            return True
    # OpenAI also compacts after the answer.
    return any(
        input_tokens + output_tokens >= count_at(one, "compact_threshold") for one in as_dicts(management)
    )


def _visit_tools(survey: Survey, tools: object) -> None:
    for tool in as_dicts(tools):
        kind = _VERSION.sub("", as_text(tool.get("type")))
        if tool.get("defer_loading"):
            survey.largest_tool_tokens = max(survey.largest_tool_tokens, len(dump(tool)))
        local_shell = kind == "shell" and as_dict(tool.get("environment")).get("type") in (None, "local")
        if kind in _CLIENT_TOOLS:
            survey.tokens += _CLIENT_TOOLS[kind]
            _visit_tools(survey, tool.get("tools"))
        elif local_shell or (kind == "tool_search" and tool.get("execution") == "client"):
            survey.tokens += 2 * HIDDEN_PROMPT_TOKENS
        else:
            survey.unbounded = f"it lets the provider run a tool ({kind:.40})"
            if "web_search" in kind or kind == "file_search":
                survey.searches += as_count(tool.get("max_uses")) or DEFAULT_SEARCHES
            elif kind == "image_generation":
                survey.image_model = as_text(tool.get("model")) or DEFAULT_IMAGE_MODEL
            elif kind == "advisor" and (model := as_text(tool.get("model"))):
                survey.models += (model,)


def _visit(survey: Survey, block: object, model: str, host: str) -> None:
    if isinstance(block, list):
        for part in block:
            _visit(survey, part, model, host)
    if not isinstance(block, dict):
        return
    kind = as_text(block.get("type"))
    if kind in _IMAGES or kind in _FILES or kind == "input_audio":
        _visit_media(survey, kind, block, model, host)
    elif kind == "reasoning" or kind == "item_reference" or block.keys() == {"id"}:
        if not (block.get("encrypted_content") or block.get("content")):
            survey.stored_ids.add(as_text(block.get("id")))
    elif kind == "tool_reference":
        survey.expansions += 1
    elif kind == "tool_addition":
        survey.tokens += HIDDEN_PROMPT_TOKENS
        survey.expansions += 1
        _visit_tools(survey, [as_dict(block.get("tool")).get("definition")])
    elif _SHOWN.fullmatch(kind) and (kind or "role" in block or "text" in block):
        if kind in ("additional_tools", "tool_search_output", "configuration_update"):
            _visit_tools(survey, block.get("tools"))
        if kind == "search_result":
            survey.tokens += HIDDEN_PROMPT_TOKENS
        if block.get("audio"):
            survey.hidden, survey.audio = "it refers to audio stored by the provider", True
        for key in ("content", "output", "tool_references"):
            _visit(survey, block.get(key), model, host)
    else:
        survey.hidden = survey.unbounded = f"it holds content of unknown size ({kind or 'untyped':.40})"


def _visit_media(survey: Survey, kind: str, block: Json, model: str, host: str) -> None:
    # Anthropic nests the payload under "source", Chat under the block's type, and Responses not at all.
    holder = as_dict(block.get("source")) or as_dict(block.get(kind)) or block
    if holder.get("type") in ("text", "content"):
        survey.tokens += HIDDEN_PROMPT_TOKENS
        _visit(survey, holder.get("content"), model, host)
        return
    link = as_text(holder.get("url") or holder.get("image_url") or holder.get("file_url") or holder.get(kind))
    data = link if link.startswith("data:") else as_text(holder.get("data") or holder.get("file_data"))
    if not data or data.startswith(("http://", "https://")):
        survey.hidden = "it refers to media by URL or file id"
        if link or data:
            # A file id always means the same bytes. What is behind a URL can change.
            survey.unbounded = survey.hidden
        return
    survey.tokens -= len(data)
    if kind == "input_audio":
        survey.tokens += _media.audio_tokens(data)
        survey.audio = True
    elif kind in _IMAGES and (data.startswith("data:image/") or not data.startswith("data:")):
        survey.tokens += _media.image_tokens(data, model, host)
        survey.images += 1
    else:
        survey.tokens += _media.document_tokens(data)
        survey.hidden = "it holds a PDF or another file, whose size in tokens its bytes do not show"
