"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from typing import Any

from runcap._text import parse_arguments
from runcap.wire._dialect import (
    NO_REPLY,
    NO_RESULT,
    Dialect,
    Stream,
    merge,
    original_arguments,
    reported_usd,
    safe_arguments,
)
from runcap.wire._json import Json, as_count, as_dict, as_dicts, as_text, count_at, dump_text
from runcap.wire._models import output_limits
from runcap.wire._schemas import anthropic_schema
from runcap.wire._steps import Event, Heard, Returned, Said, content_text
from runcap.wire._values import Ending, Prompt, Reply, Tokens, ToolAnswer, ToolCall, Usage

DEFAULT_MAX_TOKENS = 16_000

_ENDINGS = {
    "end_turn": Ending.DONE,
    "stop_sequence": Ending.DONE,
    "tool_use": Ending.TOOLS,
    "max_tokens": Ending.TRUNCATED,
    "model_context_window_exceeded": Ending.CONTEXT_FULL,
    "pause_turn": Ending.CONTINUE,
    "compaction": Ending.CONTINUE,
    "refusal": Ending.REFUSAL,
    "schema_enforcement_failed": Ending.DISCARD,
    # Without a resumption token, the partial turn would be a prefill, which current models reject.
    "server_timeout": Ending.DISCARD,
}
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class Anthropic(Dialect):
    path = "/v1/messages"

    def assistant(self, reply: Reply) -> list[Json]:
        calls = iter(reply.tool_calls)
        blocks = []
        for block in as_dicts(reply.body.get("content")):
            kind = block.get("type")
            if kind == "tool_use":
                blocks.append(block | {"input": safe_arguments(next(calls).arguments)})
            elif kind != "text" or as_text(block.get("text")).strip():
                blocks.append(block)
        if not blocks and reply.ending is Ending.CONTINUE:
            return []
        return [{"role": "assistant", "content": blocks or [{"type": "text", "text": NO_REPLY}]}]

    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": answer.call.id, "content": answer.text or NO_RESULT}
            | ({"is_error": True} if answer.is_error else {})
            | ({"toolset_name": answer.call.toolset} if answer.call.toolset else {})
            for answer in answers
        ]
        return [{"role": "user", "content": blocks}] if blocks else []

    def request(self, prompt: Prompt) -> Json:
        extra = dict(prompt.extra)
        room_to_think = count_at(extra, "thinking", "budget_tokens")
        body = {
            "messages": prompt.history,
            "max_tokens": output_limits(prompt.model)[0] or DEFAULT_MAX_TOKENS + room_to_think,
            "system": prompt.system or None,
            "tools": [
                {"name": t.name, "description": t.description, "input_schema": t.schema} for t in prompt.tools
            ],
            # A new tool_choice loses the cached messages, and writing them again would only cost more.
            "cache_control": None if prompt.closing and prompt.tools else {"type": "ephemeral"},
            "output_config": {"effort": extra.pop("effort")} if "effort" in extra else None,
        }
        own: Json = {"messages": prompt.history, "model": prompt.model, "stream": prompt.stream or None}
        if prompt.output_schema is not None:
            own["output_config"] = {
                "format": {"type": "json_schema", "schema": anthropic_schema(prompt.output_schema)}
            }
        if prompt.closing and (prompt.tools or extra.get("tools")):
            own["tool_choice"] = {"type": "none"}
        return merge(body, extra, own=own)

    def events(self, items: Sequence[Any]) -> Iterator[Event]:
        for message in as_dicts(list(items)):
            content = message.get("content")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else as_dicts(content)
            if message.get("role") == "assistant":
                yield Said(_text(blocks))
                yield from _calls(blocks)
            elif message.get("role") == "user":
                others = [block for block in blocks if block.get("type") != "tool_result"]
                yield from (_result(block) for block in blocks if block.get("type") == "tool_result")
                if others:
                    yield Heard(content_text(others))

    def read(self, body: Json) -> Reply:
        blocks = as_dicts(body.get("content"))
        calls = tuple(_calls(blocks))
        reason = as_text(body.get("stop_reason"))
        ending = _ENDINGS.get(reason, Ending.UNKNOWN)
        if ending is Ending.DONE and calls:
            ending = Ending.TOOLS
        elif ending is Ending.TOOLS and not calls:
            ending = Ending.DISCARD
        whole = isinstance(body.get("content"), list)
        return Reply(whole, _usage(body), reason or None, ending, None, _text(blocks), calls, body)

    def stream(self) -> Stream:
        return _Stream()


def _text(blocks: list[Json]) -> str:
    return "".join(as_text(block.get("text")) for block in blocks if block.get("type") == "text")


def _calls(blocks: list[Json]) -> Iterator[ToolCall]:
    for block in blocks:
        if block.get("type") == "tool_use":
            arguments = original_arguments(dump_text(block.get("input", {})))
            toolset = as_text(block.get("toolset_name")) or None
            yield ToolCall(as_text(block.get("id")), as_text(block.get("name")), arguments, toolset)


def _result(block: Json) -> Returned:
    status = block.get("status")
    failed = bool(block.get("is_error")) or status == "failed"
    call_id = as_text(block.get("tool_use_id"))
    return Returned(call_id, content_text(block.get("content")), failed, status == "running")


def _tokens(usage: Json) -> Tokens:
    short = count_at(usage, "cache_creation", "ephemeral_5m_input_tokens")
    long = count_at(usage, "cache_creation", "ephemeral_1h_input_tokens")
    read = count_at(usage, "cache_read_input_tokens")
    written = count_at(usage, "cache_creation_input_tokens") or short + long
    total = count_at(usage, "input_tokens") + read + written
    model = as_text(usage.get("model")) or None
    return Tokens(total, read, written, count_at(usage, "output_tokens"), short, long, model=model)


def _usage(body: Json) -> Usage | None:
    usage = as_dict(body.get("usage"))
    if as_count(usage.get("output_tokens")) is None:
        return None
    # The top-level counts leave out compaction, advisors and declined attempts.
    iterations = tuple(map(_tokens, as_dicts(usage.get("iterations"))))
    parts = iterations or (_tokens(usage),)
    output = sum(part.output_tokens for part in parts)
    details = body.get("stop_details")
    refused_at_once = body.get("stop_reason") == "refusal" and not output and len(parts) == 1
    edits = as_dicts(as_dict(body.get("context_management")).get("applied_edits"))
    return Usage(
        input_tokens=sum(part.input_tokens for part in parts),
        cache_read_tokens=sum(part.cache_read_tokens for part in parts),
        cache_write_tokens=sum(part.cache_write_tokens for part in parts),
        output_tokens=output,
        short_write_tokens=sum(part.short_write_tokens for part in parts),
        long_write_tokens=sum(part.long_write_tokens for part in parts),
        iterations=iterations,
        tier=as_text(usage.get("speed")) or None,
        region=as_text(usage.get("inference_geo")) or None,
        web_searches=count_at(usage, "server_tool_use", "web_search_requests"),
        reported_usd=reported_usd(usage),
        unbilled=refused_at_once
        and bool(details)
        and as_dict(details).get("category") not in _BILLED_REFUSALS,
        cleared_tokens=sum(count_at(edit, "cleared_input_tokens") for edit in edits),
    )


class _Stream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int | None, tuple[Json, dict[str, list[str]]]] = {}

    def add(self, event: Json) -> None:
        kind, index = event.get("type"), as_count(event.get("index"))
        if kind == "content_block_delta" and index in self._blocks:
            self._add_delta(*self._blocks[index], as_dict(event.get("delta")))
        elif kind == "content_block_start":
            block = as_dict(event.get("content_block"))
            self._blocks[index] = block, {}
            self.text.add(_text([block]))
            if block.get("type") == "fallback":
                self._message["model"] = as_dict(block.get("to")).get("model")
        elif kind == "content_block_stop" and event.get("incomplete"):
            self._blocks.pop(index, None)
        elif kind == "message_start":
            self._message = as_dict(event.get("message"))
            self._usage = as_dict(self._message.get("usage"))
            self._blocks = {i: (block, {}) for i, block in enumerate(as_dicts(self._message.get("content")))}
        elif kind == "message_delta":
            usage, delta = as_dict(event.get("usage")), as_dict(event.get("delta"))
            # Counts are cumulative, and a null means "as before".
            self._usage = self._usage | {key: value for key, value in usage.items() if value is not None}
            beside = {key: value for key, value in event.items() if key not in ("type", "delta", "usage")}
            self._message |= {
                k: v for k, v in (beside | delta).items() if v is not None or k not in self._message
            }
            counted = as_count(usage.get("output_tokens")) is not None
            self.usage_is_final = counted and bool(self._message.get("stop_reason"))
        elif kind == "message_stop":
            self.ended = True

    def _add_delta(self, block: Json, parts: dict[str, list[str]], delta: Json) -> None:
        kind = as_text(delta.get("type"))
        if key := _DELTA_FIELDS.get(kind):
            text = as_text(delta.get(key))
            parts.setdefault(key, []).append(text)
            self.output.add(text)
            if key == "text":
                self.text.add(text)
        elif kind == "citations_delta":
            block["citations"] = [*as_dicts(block.get("citations")), delta.get("citation")]
        else:
            # A signature or a compaction arrives in one piece.
            block.update({key: value for key, value in delta.items() if key != "type"})

    def body(self) -> Json:
        content = []
        for start, parts in self._blocks.values():
            block = start | {key: as_text(start.get(key)) + "".join(texts) for key, texts in parts.items()}
            if text := as_text(block.pop("partial_json", None)):
                parsed = parse_arguments(text)
                block["input"] = as_dict(parsed)
                if not isinstance(parsed, dict):
                    self.broken_arguments[as_text(block.get("id"))] = text
                else:
                    self.broken_arguments.pop(as_text(block.get("id")), None)
            content.append(block)
        return self._message | {"content": content, "usage": self._usage}
