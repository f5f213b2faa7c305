"""OpenAI's Responses API."""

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
from runcap.wire._failures import failure
from runcap.wire._json import Json, as_count, as_dict, as_dicts, as_text, count_at, dump_text
from runcap.wire._media import GENERATED_IMAGE_TOKENS
from runcap.wire._schemas import openai_format
from runcap.wire._steps import Event, Heard, Returned, Said, content_text
from runcap.wire._values import Ending, Prompt, Reply, Tokens, ToolAnswer, ToolCall, Usage

_ENDINGS = {
    "completed": Ending.DONE,
    "max_output_tokens": Ending.TRUNCATED,
    "content_filter": Ending.REFUSAL,
    "max_messages": Ending.CONTINUE,
    "steered": Ending.CONTINUE,
    "cancelled": Ending.DISCARD,
    "reasoning_deadline_exceeded": Ending.DISCARD,
}
_TERMINAL = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_GENERATED = ("text.delta", "arguments.delta", "input.delta", "refusal.delta", "code.delta")


class Responses(Dialect):
    path = "/responses"

    def assistant(self, reply: Reply) -> list[Json]:
        items = []
        for item in as_dicts(reply.body.get("output")):
            if item.get("type") == "function_call":
                text = original_arguments(as_text(item.get("arguments")))
                valid = isinstance(parse_arguments(text), dict)
                item = item | {"arguments": text if valid else dump_text(safe_arguments(text))}
            elif item.get("type") == "message" and not item.get("content"):
                item = item | {"content": [{"type": "output_text", "text": NO_REPLY, "annotations": []}]}
            items.append(item)
        # Reasoning is rejected without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": answer.call.id, "output": answer.text or NO_RESULT}
            for answer in answers
        ]

    def request(self, prompt: Prompt) -> Json:
        extra = dict(prompt.extra)
        body = {
            "input": prompt.history,
            "instructions": prompt.system or None,
            "max_output_tokens": extra.pop("max_tokens", None),
            "reasoning": {"effort": extra.pop("effort")} if "effort" in extra else None,
            # Strict mode, the default here, would make optional parameters required.
            "tools": [
                {"type": "function", "name": t.name, "description": t.description, "parameters": t.schema}
                | {"strict": False}
                for t in prompt.tools
            ],
        }
        own: Json = {"input": prompt.history, "model": prompt.model, "stream": prompt.stream or None}
        if prompt.output_schema is not None:
            own["text"] = {"format": {"type": "json_schema", **openai_format(prompt.output_schema)}}
        if prompt.closing and (prompt.tools or extra.get("tools")):
            own["tool_choice"] = "none"
        return merge(body, extra, own=own)

    def events(self, items: Sequence[Any]) -> Iterator[Event]:
        for item in as_dicts(list(items)):
            if call := _call(item):
                yield call
            elif as_text(item.get("type")).endswith("_output"):
                # A local shell's result names its call in `id`.
                call_id = as_text(item.get("call_id") or item.get("id"))
                failed = item.get("status") == "failed" or None
                yield Returned(call_id, content_text(item.get("output", item.get("tools"))), failed)
            elif item.get("role") == "assistant":
                yield Said(content_text(item.get("content")))
            elif item.get("role") == "user":
                yield Heard(content_text(item.get("content")))

    def read(self, body: Json) -> Reply:
        items = as_dicts(body.get("output"))
        calls = tuple(filter(None, map(_call, items)))
        messages = [item for item in items if item.get("type") == "message" and item.get("role") != "user"]
        answers = [item for item in messages if item.get("phase") != "commentary"] or messages
        parts = [part for item in answers for part in as_dicts(item.get("content"))]
        # A compaction has no status.
        status = as_text(body.get("status", "completed" if "output" in body else None))
        reason = as_text(as_dict(body.get("incomplete_details")).get("reason")) or status
        ending = _ENDINGS.get(reason, Ending.UNKNOWN)
        if ending is Ending.DONE and calls:
            ending = Ending.TOOLS
        elif ending is Ending.DONE and any(part.get("type") == "refusal" for part in parts):
            ending = Ending.REFUSAL
        finished = status not in ("queued", "in_progress")
        return Reply(
            whole=finished and isinstance(body.get("output"), list),
            usage=_usage(body, items) if finished else None,
            stop_reason=reason if reason and finished else None,
            ending=ending,
            error=failure(200, {"error": body.get("error") or "The response failed."})
            if status == "failed"
            else None,
            text="".join(as_text(part.get("text")) for part in parts),
            tool_calls=calls,
            body=body,
        )

    def stream(self) -> Stream:
        return _Stream()


def _call(item: Json) -> ToolCall | None:
    """The call that an item asks the client to run."""
    kind = as_text(item.get("type"))
    if not kind.endswith("_call") or not item.get("call_id") or item.get("execution") == "server":
        return None
    given = (item[key] for key in ("arguments", "input", "action", "actions", "operation") if item.get(key))
    arguments = next(given, "")
    text = original_arguments(arguments) if isinstance(arguments, str) else dump_text(arguments)
    return ToolCall(as_text(item["call_id"]), as_text(item.get("name")) or kind.removesuffix("_call"), text)


def _usage(body: Json, items: list[Json]) -> Usage | None:
    usage, tools = as_dict(body.get("usage")), as_dict(body.get("tool_usage"))
    output = as_count(usage.get("output_tokens"))
    if output is None:
        return None
    details = usage.get("input_tokens_details")
    searches = as_count(as_dict(tools.get("web_search")).get("num_requests"))
    if searches is None:
        actions = [as_dict(item.get("action")) for item in items if item.get("type") == "web_search_call"]
        searches = sum(action.get("type", "search") == "search" for action in actions)
    images = Tokens(
        input_tokens=count_at(tools, "image_gen", "input_tokens"),
        output_tokens=count_at(tools, "image_gen", "output_tokens")
        or GENERATED_IMAGE_TOKENS * sum(item.get("type") == "image_generation_call" for item in items),
    )
    return Usage(
        input_tokens=count_at(usage, "input_tokens"),
        cache_read_tokens=count_at(details, "cached_tokens"),
        cache_write_tokens=count_at(details, "cache_write_tokens"),
        output_tokens=output,
        short_write_tokens=count_at(details, "cache_write_tokens_details", "ttl_30m_tokens"),
        long_write_tokens=count_at(details, "cache_write_tokens_details", "ttl_12h_tokens"),
        tier=as_text(body.get("service_tier")) or None,
        web_searches=searches,
        file_searches=sum(item.get("type") == "file_search_call" for item in items),
        image_generation=images if images.input_tokens or images.output_tokens else None,
        reported_usd=reported_usd(usage),
    )


class _Stream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._items: dict[int | None, Json] = {}
        self._unfinished: dict[int | None, list[str]] = {}

    def add(self, event: Json) -> None:
        kind, index = as_text(event.get("type")), as_count(event.get("output_index"))
        if kind.endswith(_GENERATED):
            text = as_text(event.get("delta"))
            self.output.add(text)
            if kind == "response.output_text.delta":
                self.text.add(text)
            if kind in ("response.output_text.delta", "response.function_call_arguments.delta"):
                self._unfinished.setdefault(index, []).append(text)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._items[index] = as_dict(event.get("item"))
            self._unfinished.pop(index, None)
        elif kind in _TERMINAL:
            self._response = {"status": kind.removeprefix("response.")} | as_dict(event.get("response"))
            self.ended = self.usage_is_final = True
        elif "response" in event and not self.ended:
            self._response = as_dict(event["response"])

    def body(self) -> Json:
        if self.ended and (final := as_dicts(self._response.get("output"))):
            # Encrypted reasoning may come only with the item's own event.
            secrets = {
                as_text(item.get("id")): item.get("encrypted_content") for item in self._items.values()
            }
            output = [
                item | {"encrypted_content": secret}
                if (secret := secrets.get(as_text(item.get("id"))))
                else item
                for item in final
            ]
            return self._response | {"output": output}
        items = dict(self._items)
        for index, parts in self._unfinished.items():
            item, text = items.get(index, {"type": "message", "role": "assistant"}), "".join(parts)
            content = [{"type": "output_text", "text": text, "annotations": []}]
            items[index] = item | ({"arguments": text} if "call_id" in item else {"content": content})
        return {"status": "in_progress"} | self._response | {"output": list(items.values())}
