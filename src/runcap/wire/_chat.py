"""OpenAI's Chat Completions API, as OpenAI and the many compatible servers speak it."""

import zlib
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
from runcap.wire._json import (
    Json,
    as_count,
    as_dict,
    as_dicts,
    as_text,
    count_at,
    dump,
    dump_text,
)
from runcap.wire._request import cap_field
from runcap.wire._schemas import openai_format
from runcap.wire._steps import Event, Heard, Returned, Said, content_text
from runcap.wire._values import Api, Ending, Prompt, Reply, ToolAnswer, ToolCall, Usage

_ENDINGS = {
    "stop": Ending.DONE,
    "eos": Ending.DONE,
    "tool_calls": Ending.TOOLS,
    "function_call": Ending.TOOLS,
    "length": Ending.TRUNCATED,
    "model_length": Ending.CONTEXT_FULL,
    "content_filter": Ending.REFUSAL,
    "insufficient_system_resource": Ending.DISCARD,
}
# Where compatible servers put the thinking that they want back.
_REPLAYED = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
# The strings that arrive in pieces. Any other comes whole, and some servers repeat it in every chunk.
_PIECEWISE = frozenset(
    {"content", "refusal", "reasoning", "reasoning_content", "arguments", "text", "summary"}
)


class Chat(Dialect):
    path = "/chat/completions"

    def assistant(self, reply: Reply) -> list[Json]:
        given = as_dict(_first_choice(reply.body).get("message"))
        message: Json = {"role": "assistant", "content": given.get("content") or None}
        message |= {key: given[key] for key in _REPLAYED if given.get(key)}
        calls = []
        for call, entry in zip(reply.tool_calls, _call_entries(given), strict=True):
            valid = isinstance(parse_arguments(call.arguments), dict)
            arguments = call.arguments if valid else dump_text(safe_arguments(call.arguments))
            calls.append(
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
                | {key: entry[key] for key in _REPLAYED if entry.get(key)}
            )
        if calls:
            message["tool_calls"] = calls
        elif message["content"] is None:
            message["content"] = as_text(given.get("refusal")) or NO_REPLY
        return [message]

    def results(self, answers: Sequence[ToolAnswer]) -> list[Json]:
        return [
            {"role": "tool", "tool_call_id": answer.call.id, "content": answer.text or NO_RESULT}
            for answer in answers
        ]

    def request(self, prompt: Prompt) -> Json:
        extra = dict(prompt.extra)
        messages = (
            [{"role": "system", "content": prompt.system}, *prompt.history]
            if prompt.system
            else prompt.history
        )
        asks_for_cache = (
            prompt.host.endswith("openrouter.ai")
            and prompt.model.startswith("anthropic/")
            and not prompt.closing
        )
        body = {
            "messages": messages,
            cap_field(Api.CHAT, prompt.model, prompt.host): extra.pop("max_tokens", None),
            "reasoning_effort": extra.pop("effort", None),
            "cache_control": {"type": "ephemeral"} if asks_for_cache else None,
            "tools": [
                {
                    "type": "function",
                    "function": {"name": t.name, "description": t.description, "parameters": t.schema},
                }
                for t in prompt.tools
            ],
        }
        own: Json = {"messages": messages, "model": prompt.model, "stream": prompt.stream or None}
        if prompt.output_schema is not None:
            own["response_format"] = {
                "type": "json_schema",
                "json_schema": openai_format(prompt.output_schema),
            }
        if prompt.closing and (prompt.tools or extra.get("tools")):
            own["tool_choice"] = "none"
        return merge(body, extra, own=own)

    def events(self, items: Sequence[Any]) -> Iterator[Event]:
        for message in as_dicts(list(items)):
            role, content = message.get("role"), message.get("content")
            if role == "assistant":
                yield Said(_text(content))
                yield from map(_call, _call_entries(message))
            elif role in ("tool", "function"):
                yield Returned(
                    as_text(message.get("tool_call_id") or message.get("name")), content_text(content)
                )
            elif role == "user":
                yield Heard(content_text(content))

    def read(self, body: Json) -> Reply:
        choice = _first_choice(body)
        message = as_dict(choice.get("message"))
        calls = _with_unique_ids([_call(entry) for entry in _call_entries(message)], body)
        reasons = [as_text(one.get("finish_reason")) for one in as_dicts(body.get("choices"))]
        # Of several choices, one that was cut short must not go unnoticed.
        reason = "length" if "length" in reasons else as_text(choice.get("finish_reason"))
        ending = _ENDINGS.get(reason, Ending.UNKNOWN)
        if ending is Ending.DONE and (calls or message.get("refusal")):
            ending = Ending.TOOLS if calls else Ending.REFUSAL
        elif ending is Ending.TOOLS and not calls:
            ending = Ending.DISCARD
        error = choice.get("error") or ("The model failed while answering." if reason == "error" else None)
        return Reply(
            whole=isinstance(body.get("choices"), list),
            usage=_usage(body),
            stop_reason=reason or None,
            ending=ending,
            error=failure(200, {"error": error}),
            text=_text(message.get("content")),
            tool_calls=calls,
            body=body,
        )

    def stream(self) -> Stream:
        return _Stream()


def _first_choice(body: Json) -> Json:
    return next(iter(as_dicts(body.get("choices"))), {})


def _text(content: object) -> str:
    return as_text(content) or "".join(as_text(part.get("text")) for part in as_dicts(content))


def _call_entries(message: Json) -> list[Json]:
    # The deprecated form has no id: its result names the function instead.
    old = as_dict(message.get("function_call"))
    return as_dicts(message.get("tool_calls")) or ([{"id": old.get("name"), "function": old}] if old else [])


def _call(entry: Json) -> ToolCall:
    function = as_dict(entry.get("function") or entry.get("custom"))
    arguments = function.get("arguments") or function.get("input") or ""
    text = original_arguments(arguments) if isinstance(arguments, str) else dump_text(arguments)
    return ToolCall(as_text(entry.get("id")), as_text(function.get("name")), text)


def _with_unique_ids(calls: list[ToolCall], body: Json) -> tuple[ToolCall, ...]:
    """Some servers leave ids out or repeat them, and then no result could name its call."""
    if len({call.id for call in calls} - {""}) == len(calls):
        return tuple(calls)
    stem = zlib.crc32(dump(body))
    return tuple(ToolCall(f"call_{stem:08x}_{i}", call.name, call.arguments) for i, call in enumerate(calls))


def _usage_in(body: Json) -> Json:
    return as_dict(body.get("usage") or as_dict(body.get("x_groq")).get("usage"))


def _usage(body: Json) -> Usage | None:
    usage = _usage_in(body)
    prompt, details = count_at(usage, "prompt_tokens"), usage.get("prompt_tokens_details")
    completion, total = as_count(usage.get("completion_tokens")), as_count(usage.get("total_tokens"))
    if completion is None and total is None:
        return None
    elsewhere = (
        count_at(usage, key) for key in ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")
    )
    return Usage(
        input_tokens=prompt,
        cache_read_tokens=count_at(details, "cached_tokens") or max(elsewhere),
        cache_write_tokens=count_at(details, "cache_write_tokens"),
        # Some servers count reasoning only in the total.
        output_tokens=max(completion or 0, (total or 0) - prompt),
        audio_input_tokens=count_at(details, "audio_tokens"),
        audio_output_tokens=count_at(usage, "completion_tokens_details", "audio_tokens"),
        tier=as_text(body.get("service_tier")) or None,
        reported_usd=reported_usd(usage),
    )


class _Pieces(list[str]):
    """A string that is still arriving."""


class _Stream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._top: Json = {}
        self._choices: dict[int, Json] = {}
        self._usage_is_current = False

    def add(self, event: Json) -> None:
        for given in as_dicts(event.get("choices")):
            index = count_at(given, "index")
            choice = self._choices.setdefault(index, {"index": index, "message": {}, "finish_reason": None})
            delta = as_dict(given.get("delta"))
            self._grow(choice["message"], delta, shown=index == 0)
            if self._usage_is_current and any(value for key, value in delta.items() if key != "role"):
                self._usage_is_current = self.usage_is_final = False
            choice |= {key: given[key] for key in ("finish_reason", "error") if given.get(key)}
            if index == 0:
                self.text.add(_text(delta.get("content")))
        self._top |= {key: value for key, value in event.items() if value and key != "choices"}
        # Some servers report running counts, which are final only once every choice has finished.
        if usage := _usage_in(event):
            self._top["usage"], self._usage_is_current = usage, True
            finished = bool(self._choices) and all(one["finish_reason"] for one in self._choices.values())
            self.usage_is_final = finished or bool(event.get("error"))

    def close(self) -> None:
        self.ended = True
        self.usage_is_final = self._usage_is_current

    def _grow(self, target: Json, delta: Json, *, shown: bool, depth: int = 0) -> None:
        for key, value in delta.items():
            old = target.get(key)
            if isinstance(value, str) and key in _PIECEWISE:
                if isinstance(old, _Pieces):
                    old.append(value)
                elif isinstance(old, list):
                    self._grow_list(old, [{"type": "text", "text": value}] if value else [], shown, depth)
                    continue
                else:
                    target[key] = _Pieces([value])
                # The details repeat the reasoning.
                if shown and (depth == 0 or key == "arguments"):
                    self.output.add(value)
            elif isinstance(value, dict) and depth < 4:
                target[key] = as_dict(old)
                self._grow(target[key], value, shown=shown, depth=depth + 1)
            elif isinstance(value, list) and depth < 4:
                if type(old) is not list:
                    text = "".join(old) if isinstance(old, _Pieces) else ""
                    target[key] = [{"type": "text", "text": _Pieces([text])}] if text else []
                self._grow_list(target[key], as_dicts(value), shown, depth)
            elif value or key not in target:
                target[key] = value

    def _grow_list(self, entries: list[Json], deltas: list[Json], shown: bool, depth: int) -> None:
        for delta in deltas:
            entry = next((one for one in reversed(entries) if _continues(one, delta)), None)
            if entry is None:
                entries.append(entry := {})
            self._grow(entry, delta, shown=shown, depth=depth + 1)

    def body(self) -> Json:
        choices = [_joined(self._choices[index]) for index in sorted(self._choices)]
        for choice in choices:
            choice["message"] = {"role": "assistant", "content": None} | choice["message"]
            for call in as_dicts(choice["message"].get("tool_calls")):
                call.pop("index", None)
        return self._top | {"object": "chat.completion", "choices": choices}


def _continues(entry: Json, delta: Json) -> bool:
    """Whether a delta belongs to this entry of a list. Servers may omit the index, or repeat it."""
    if delta.get("id") and entry.get("id"):
        return bool(delta["id"] == entry["id"] and delta.get("index") == entry.get("index"))
    if delta.get("type") and entry.get("type") and delta["type"] != entry["type"]:
        return False
    if "index" in delta:
        return bool(delta["index"] == entry.get("index"))
    if "function" in delta:
        return not as_dict(delta["function"]).get("name")
    return delta.get("type") in ("text", "thinking")


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, list):
        return [_joined(item) for item in value]
    return {key: _joined(item) for key, item in value.items()} if isinstance(value, dict) else value
