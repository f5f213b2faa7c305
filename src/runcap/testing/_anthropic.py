"""Anthropic Messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from runcap.testing._answer import Answer, Part
from runcap.testing._anthropic_history import Prefix, read_results, read_turns
from runcap.testing._api import Api, Event, Prompt, Rejected, new_id, read_cap, reject_fields, text_of
from runcap.testing._cache import encode
from runcap.testing._rates import TIER_FACTORS, US_ONLY_FACTOR, Charge, Tokens
from runcap.testing._record import Json, Request
from runcap.testing._script import NO_MONEY
from runcap.testing._tokens import count_tokens

MIN_THINKING_BUDGET = 1024
_UNFINISHED = ("pause_turn", "compaction", "server_timeout")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_NOT_FOR_COUNTING = (
    "max_tokens stream metadata temperature top_p top_k stop_sequences service_tier inference_geo "
    "container thread"
)
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution")
_USAGE_ONLY_AT_START = ("cache_creation", "service_tier", "speed", "inference_geo")
_USAGE_ONLY_AT_END = ("iterations", "server_tool_use", "output_tokens_details", "cost")


@dataclass(frozen=True)
class _Thread:
    head: Json
    """The system prompt and tools, which only the thread's first request sends."""
    messages: list[Json]
    tokens: int


class Messages(Api):
    name = "anthropic-messages"
    opening_events = 1
    keepalive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}
        self._paused: set[bytes] = set()

    def read(self, request: Request) -> Prompt:
        request.output_cap = _read_cap(request.body)
        return self._read_conversation(request.body | {"model": request.model}, request)

    def _read_conversation(self, body: Json, request: Request) -> Prompt:
        thread = self._thread(body)
        body, history = body | thread.head, thread.messages + body["messages"]
        if not history:
            raise Rejected("messages: at least one message is required.")
        turns = read_turns(history)
        request.tool_results = read_results(turns)
        request.tools = [tool["name"] for tool in body.get("tools") or () if "name" in tool]
        request.tools_forbidden = (body.get("tool_choice") or {}).get("type") == "none"
        texts = (text_of(turn.blocks) for turn in reversed(turns) if turn.role == "user")
        request.last_user_text = next(filter(None, texts), "")
        prefix = Prefix(body, turns)
        if turns[-1].role == "assistant" and prefix.turn_starts[-1] not in self._paused:
            raise Rejected(
                "This model does not support assistant message prefill. "
                "The conversation must end with a user message."
            )
        return Prompt(body, prefix.chain, history, thread.tokens, {"prefix": prefix})

    def count(self, request: Request, data: bytes) -> int:
        body = request.body
        reject_fields(body, _NOT_FOR_COUNTING)
        if any((tool.get("type") or "").startswith(_SERVER_TOOLS) for tool in body.get("tools") or ()):
            raise Rejected("tools: server tools are not supported in token counting.")
        for turn in read_turns(body["messages"]):
            sources = (block["source"] for block in turn.blocks if block["type"] in ("image", "document"))
            if any(source["type"] in ("url", "file") for source in sources):
                raise Rejected(f"{turn.where}: URL and file sources are not supported in token counting.")
        return super().count(request, data)

    def _thread(self, body: Json) -> _Thread:
        asked = body.get("thread") or {}
        if asked.get("type") != "continue":
            return _Thread({}, [], 0)
        if asked["previous_message_id"] not in self._threads:
            raise Rejected("thread: no thread ends in that message.", 404, "thread_not_found")
        return self._threads[asked["previous_message_id"]]

    def reply(self, prompt: Prompt, answer: Answer, tokens: Tokens) -> Json:
        body, prefix, message_id = prompt.body, prompt.notes["prefix"], new_id("msg_")
        content = [_block(part, prefix) for part in answer.parts]
        natural = "max_tokens" if answer.truncated else "tool_use" if answer.has_calls else "end_turn"
        stop_reason = answer.stop_reason or natural
        if stop_reason in _UNFINISHED:
            self._paused.add(prefix.bound)
        if body.get("thread"):
            head = {name: body.get(name) for name in ("system", "tools")}
            said = [{"role": "assistant", "content": content}] if content else []
            self._threads[message_id] = _Thread(head, prompt.history + said, tokens.input + tokens.output)
        return {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "stop_details": {"type": "refusal", "category": None} if stop_reason == "refusal" else None,
            "usage": _usage(body, answer, tokens),
        }

    def charge(self, prompt: Prompt, reply: Json) -> Charge:
        usage = reply["usage"]
        factor = TIER_FACTORS["fast"] if usage.get("speed") == "fast" else Decimal(1)
        return Charge(
            reply["model"],
            [_tokens(each) for each in usage.get("iterations") or [usage]],
            factor * US_ONLY_FACTOR if usage.get("inference_geo") == "us" else factor,
            (usage.get("server_tool_use") or {}).get("web_search_requests", 0),
            usage.get("cost"),
        )

    def events(self, prompt: Prompt, answer: Answer, reply: Json) -> Iterator[Event]:
        stop = {name: reply[name] for name in ("stop_reason", "stop_sequence", "stop_details")}
        opening: Json = reply | dict.fromkeys(stop) | {"content": []}
        closing = {"delta": stop}
        if usage := reply.get("usage"):
            first = {"output_tokens": min(usage["output_tokens"], 1)}
            opening["usage"] = {key: usage[key] for key in usage if key not in _USAGE_ONLY_AT_END} | first
            closing["usage"] = {key: usage[key] for key in usage if key not in _USAGE_ONLY_AT_START}
        yield _event("message_start", message=opening)
        for index, (part, block) in enumerate(zip(answer.parts, reply["content"], strict=True)):
            kind, field, empty = _STREAMED[part.kind]
            yield _event("content_block_start", index=index, content_block=block | empty)
            for piece in answer.pieces(part.text):
                delta = _event("content_block_delta", index=index, delta={"type": kind, field: piece})
                yield delta._replace(content=True)
            if part.kind == "thinking":
                signature = {"type": "signature_delta", "signature": block["signature"]}
                yield _event("content_block_delta", index=index, delta=signature)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", **closing)
        yield _event("message_stop")

    def error(self, status: int, code: str | None, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        error: Json = {"type": kind, "message": message}
        if code:
            error["details"] = {"error_code": "enforced_spend_limit_reached" if code == NO_MONEY else code}
        return {"type": "error", "error": error, "request_id": new_id("req_")}

    def error_event(self, error: Json) -> Event:
        return Event("error", error)


class CloudMessages(Messages):
    """Claude at a cloud provider, which takes the model from the path and the API's version from the body."""

    def read(self, request: Request) -> Prompt:
        if "anthropic_version" not in request.body:
            raise Rejected("anthropic_version: Field required")
        return super().read(request)

    def input_tokens(self, body: Json, data: bytes) -> int:
        return count_tokens(encode([body.get(name) for name in ("system", "tools", "messages")]))


_STREAMED: dict[str, tuple[str, str, Json]] = {
    "thinking": ("thinking_delta", "thinking", {"thinking": "", "signature": ""}),
    "text": ("text_delta", "text", {"text": ""}),
    "call": ("input_json_delta", "partial_json", {"input": {}}),
}


def _event(kind: str, **fields: object) -> Event:
    return Event(kind, {"type": kind, **fields})


def _read_cap(body: Json) -> int:
    cap = read_cap(body, "max_tokens", 0)
    if cap is None:
        raise Rejected("max_tokens: Field required")
    budget = (body.get("thinking") or {}).get("budget_tokens")
    if budget is not None and budget < MIN_THINKING_BUDGET:
        raise Rejected(f"thinking.budget_tokens: must be at least {MIN_THINKING_BUDGET}.")
    if budget is not None and budget >= cap:
        raise Rejected("`max_tokens` must be greater than `thinking.budget_tokens`.")
    return cap


def _block(part: Part, prefix: Prefix) -> Json:
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": part.text, "signature": prefix.sign(part.text)}
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    return {"type": "tool_use", "id": new_id("toolu_"), "name": part.name, "input": part.arguments}


def _usage(body: Json, answer: Answer, tokens: Tokens) -> Json:
    usage: Json = {
        "input_tokens": tokens.input - tokens.cache_read - tokens.cache_write,
        "cache_creation_input_tokens": tokens.cache_write,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation": {
            "ephemeral_5m_input_tokens": tokens.cache_write - tokens.cache_write_long,
            "ephemeral_1h_input_tokens": tokens.cache_write_long,
        },
        "output_tokens": tokens.output,
        "output_tokens_details": {"thinking_tokens": answer.thinking_tokens},
        "service_tier": "standard",
        "inference_geo": body.get("inference_geo") or "global",
    }
    if body.get("speed"):
        usage["speed"] = body["speed"] if "opus" in body["model"] else "standard"
    return usage


def _tokens(usage: Json) -> Tokens:
    read, write = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    long = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens", 0)
    total = usage.get("input_tokens", 0) + read + write
    return Tokens(total, usage.get("output_tokens", 0), read, write, long, usage.get("model"))
