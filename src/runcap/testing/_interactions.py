"""Gemini's Interactions."""

from collections.abc import Iterator
from typing import Any

from runcap.testing._answer import Answer, Part
from runcap.testing._api import Event, Prompt, Rejected, new_id, read_cap, text_of, to_json
from runcap.testing._gemini import GoogleApi, google_charge, implicit_cache, sign
from runcap.testing._rates import Charge, Tokens
from runcap.testing._record import Json, Request, ToolResult

_CONTENT_TYPES = ("text", "image", "audio", "video", "document")


class Interactions(GoogleApi):
    name = "gemini-interactions"
    opening_events = 1

    def __init__(self) -> None:
        self._stored: dict[str, tuple[list[Json], int]] = {}

    def read(self, request: Request) -> Prompt:
        body = request.body
        config, previous = body.get("generation_config") or {}, body.get("previous_interaction_id")
        if previous and previous not in self._stored:
            raise Rejected(f"Interaction '{previous}' was not found.", 404)
        held, held_tokens = self._stored[previous] if previous else ([], 0)
        history = held + _steps(body["input"])
        request.output_cap = read_cap(config, "max_output_tokens", 1)
        request.tool_results = _read_results(history)
        request.tools = [tool["name"] for tool in body.get("tools") or () if tool["type"] == "function"]
        request.tools_forbidden = config.get("tool_choice") == "none"
        texts = (text_of(step["content"]) for step in reversed(history) if step["type"] == "user_input")
        request.last_user_text = next(texts, "")
        chain = implicit_cache(body["model"], [body.get("tools"), body.get("system_instruction")], history)
        return Prompt(body, chain, history, held_tokens)

    def reply(self, prompt: Prompt, answer: Answer, tokens: Tokens) -> Json:
        interaction_id, steps = new_id("v1_"), [_step(part) for part in answer.parts]
        if prompt.body.get("store") is not False:
            self._stored[interaction_id] = (prompt.history + steps, prompt.carried_tokens(tokens))
        natural = "incomplete" if answer.truncated else "requires_action" if answer.has_calls else "completed"
        return {
            "id": interaction_id,
            "object": "interaction",
            "model": prompt.body["model"],
            "status": answer.stop_reason or natural,
            "service_tier": prompt.body.get("service_tier") or "standard",
            "steps": steps,
            "usage": {
                "total_input_tokens": tokens.input,
                "total_cached_tokens": tokens.cache_read,
                "total_tool_use_tokens": 0,
                "total_output_tokens": tokens.output - answer.thinking_tokens,
                "total_thought_tokens": answer.thinking_tokens,
                "total_tokens": tokens.input + tokens.output,
            },
        }

    def charge(self, prompt: Prompt, reply: Json) -> Charge:
        usage = reply["usage"]
        tokens = Tokens(
            usage["total_input_tokens"] + usage["total_tool_use_tokens"],
            usage["total_output_tokens"] + usage["total_thought_tokens"],
            usage["total_cached_tokens"],
        )
        grounding = usage.get("grounding_tool_count") or ()
        searches = sum(each["count"] for each in grounding if each["type"] == "google_search")
        return google_charge(reply["model"], tokens, reply["service_tier"], searches)

    def events(self, prompt: Prompt, answer: Answer, reply: Json) -> Iterator[Event]:
        opening = {name: reply[name] for name in ("id", "object", "model")} | {"status": "in_progress"}
        yield _event("interaction.created", interaction=opening)
        for index, (part, step) in enumerate(zip(answer.parts, reply["steps"], strict=True)):
            opened = step | {"arguments": {}} if part.kind == "call" else {"type": step["type"]}
            yield _event("step.start", index=index, step=opened)
            for piece in answer.pieces(part.text):
                deltas: dict[str, Json] = {
                    "text": _text(piece),
                    "thinking": {"type": "thought_summary", "content": _text(piece)},
                    "call": {"type": "arguments_delta", "arguments": piece},
                }
                yield _event("step.delta", index=index, delta=deltas[part.kind])._replace(content=True)
            if part.kind == "thinking":
                signed = {"type": "thought_signature", "signature": step["signature"]}
                yield _event("step.delta", index=index, delta=signed)
            yield _event("step.stop", index=index)
        yield _event(
            "interaction.completed", interaction={key: reply[key] for key in reply if key != "steps"}
        )
        yield Event("done", "[DONE]")

    def error_event(self, error: Json) -> Event:
        given = error["error"]
        return _event("error", error={"code": given["status"].lower(), "message": given["message"]})


def _event(kind: str, **fields: object) -> Event:
    return Event(kind, {"event_type": kind, **fields})


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _steps(given: Any) -> list[Json]:
    """The input may be a string, one piece of content, a list of them, or a list of steps."""
    items = [_text(given)] if isinstance(given, str) else given if isinstance(given, list) else [given]
    if all(item["type"] in _CONTENT_TYPES for item in items):
        return [{"type": "user_input", "content": items}]
    return items


def _step(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "function_call", "id": new_id(""), "name": part.name, "arguments": part.arguments}
    if part.kind == "thinking":
        return {"type": "thought", "summary": [_text(part.text)], "signature": sign(part.text)}
    return {"type": "model_output", "content": [_text(part.text)]}


def _read_results(history: list[Json]) -> list[ToolResult]:
    results = []
    due: dict[str, Json] = {}
    for step in history:
        if step["type"] == "function_call":
            due[step["id"]] = step
        elif step["type"] == "function_result":
            call, given = due.pop(step["call_id"], None), step["result"]
            if call is None:
                raise Rejected(f"No function call has the id {step['call_id']}.")
            text = to_json(given) if isinstance(given, dict) else text_of(given)
            results.append(ToolResult(call["name"], call["arguments"], text, bool(step.get("is_error"))))
    if due:
        raise Rejected(f"The function call {next(iter(due))} has no result.")
    return results
