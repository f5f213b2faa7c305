"""OpenAI Chat Completions, and the dialects of it that Groq and Mistral speak."""

import time
from collections.abc import Iterator

from runcap.testing._answer import Answer
from runcap.testing._api import (
    Event,
    Prompt,
    Rejected,
    new_id,
    parse_arguments,
    read_cap,
    reject_fields,
    text_of,
)
from runcap.testing._openai import OpenAIApi, cache_chain, last_user_text, read_charge, served_tier
from runcap.testing._rates import Charge, Tokens
from runcap.testing._record import Json, Request, ToolResult


class Chat(OpenAIApi):
    name = "openai-chat"
    opening_events = 1

    def read(self, request: Request) -> Prompt:
        body: Json = request.body | {"model": request.model}
        history = body["messages"]
        new_cap, old_cap = read_cap(body, "max_completion_tokens", 1), read_cap(body, "max_tokens", 1)
        if new_cap and old_cap:
            raise Rejected("Setting 'max_tokens' and 'max_completion_tokens' together is not supported.")
        if body.get("stream_options") and not request.stream:
            raise Rejected("The 'stream_options' parameter is only allowed when 'stream' is enabled.")
        if body.get("tool_choice") and not body.get("tools"):
            raise Rejected("'tool_choice' is only allowed when 'tools' are specified.")
        if not history:
            raise Rejected("Invalid 'messages': empty array.", code="empty_array")
        request.output_cap = new_cap or old_cap
        request.tool_results = _read_results(history)
        request.tools = [tool["function"]["name"] for tool in body.get("tools") or () if "function" in tool]
        request.tools_forbidden = body.get("tool_choice") == "none"
        request.last_user_text = last_user_text(history)
        return Prompt(body, cache_chain(body, history), history, notes={"n": read_cap(body, "n", 1) or 1})

    def reply(self, prompt: Prompt, answer: Answer, tokens: Tokens) -> Json:
        count = prompt.notes["n"]
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": prompt.body["model"],
            "service_tier": served_tier(prompt.body),
            "choices": [_choice(index, answer) for index in range(count)],
            "usage": {
                "prompt_tokens": tokens.input,
                "completion_tokens": tokens.output * count,
                "total_tokens": tokens.input + tokens.output * count,
                "prompt_tokens_details": {
                    "cached_tokens": tokens.cache_read,
                    "cache_write_tokens": tokens.cache_write,
                },
                "completion_tokens_details": {"reasoning_tokens": answer.thinking_tokens * count},
            },
        }

    def charge(self, prompt: Prompt, reply: Json) -> Charge:
        return read_charge(reply, "prompt_tokens", "completion_tokens")

    def events(self, prompt: Prompt, answer: Answer, reply: Json) -> Iterator[Event]:
        wants_usage = "usage" in reply and (prompt.body.get("stream_options") or {}).get("include_usage")
        chunk = {key: reply[key] for key in reply if key != "usage"} | {"object": "chat.completion.chunk"}
        if wants_usage:
            chunk["usage"] = None

        def event(index: int, delta: Json, finish_reason: str | None = None, content: bool = False) -> Event:
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
            return Event(None, chunk | {"choices": [choice]}, content)

        for choice in reply["choices"]:
            index, text = choice["index"], choice["message"]["content"]
            yield event(
                index, {"role": "assistant", "content": None if text is None else "", "refusal": None}
            )
            for piece in answer.pieces(text or ""):
                yield event(index, {"content": piece}, content=True)
            for position, call in enumerate(choice["message"].get("tool_calls", ())):
                opened = call | {"index": position, "function": call["function"] | {"arguments": ""}}
                yield event(index, {"tool_calls": [opened]})
                for piece in answer.pieces(call["function"]["arguments"]):
                    more = {"index": position, "function": {"arguments": piece}}
                    yield event(index, {"tool_calls": [more]}, content=True)
        if "usage" in reply:
            chunk |= self._closing_fields(reply["usage"])
        for choice in reply["choices"]:
            yield event(choice["index"], {}, choice["finish_reason"])
        if wants_usage:
            yield Event(None, chunk | {"choices": [], "usage": reply["usage"]})
        yield Event(None, "[DONE]")

    def _closing_fields(self, usage: Json) -> Json:
        """What a host adds to the chunk that finishes a choice."""
        return {}


class GroqChat(Chat):
    """Groq reports a stream's usage unasked, under a name of its own."""

    def _closing_fields(self, usage: Json) -> Json:
        return {"x_groq": {"id": new_id("req_"), "usage": usage}}


class MistralChat(Chat):
    """Mistral reports a stream's usage unasked, and refuses fields that it does not know."""

    def read(self, request: Request) -> Prompt:
        reject_fields(request.body, "stream_options max_completion_tokens", 422)
        return super().read(request)

    def _closing_fields(self, usage: Json) -> Json:
        return {"usage": usage}


def _choice(index: int, answer: Answer) -> Json:
    text = "".join(part.text for part in answer.parts if part.kind == "text")
    message: Json = {"role": "assistant", "content": text, "refusal": None}
    if answer.has_calls:
        message["content"] = text or None
        message["tool_calls"] = [
            {
                "id": new_id("call_"),
                "type": "function",
                "function": {"name": part.name, "arguments": part.text},
            }
            for part in answer.parts
            if part.kind == "call"
        ]
    natural = "length" if answer.truncated else "tool_calls" if answer.has_calls else "stop"
    finish_reason = answer.stop_reason or natural
    return {"index": index, "message": message, "logprobs": None, "finish_reason": finish_reason}


def _read_results(history: list[Json]) -> list[ToolResult]:
    results = []
    due: dict[str, Json] = {}
    for index, message in enumerate(history):
        if message["role"] == "tool":
            call = due.pop(message["tool_call_id"], None)
            if call is None:
                raise Rejected(
                    f"messages.{index}: messages with role 'tool' must be a response to "
                    "a preceding message with 'tool_calls'."
                )
            arguments = parse_arguments(call["arguments"] if "arguments" in call else call["input"])
            results.append(ToolResult(call["name"], arguments, text_of(message["content"])))
            continue
        _require_answered(due)
        calls = message.get("tool_calls")
        if calls == []:
            raise Rejected(f"messages.{index}.tool_calls: empty array.", code="empty_array")
        if message.get("content") is None and not calls and not message.get("refusal"):
            raise Rejected(f"messages.{index}.content: expected a string, got null.")
        due = {call["id"]: call[call.get("type", "function")] for call in calls or ()}
    _require_answered(due)
    return results


def _require_answered(due: dict[str, Json]) -> None:
    if due:
        raise Rejected(
            "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
            f"'tool_call_id'. These have none: {', '.join(due)}."
        )
