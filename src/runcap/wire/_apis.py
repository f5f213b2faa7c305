"""Picks the dialect."""

from runcap.wire._anthropic import Anthropic
from runcap.wire._chat import Chat
from runcap.wire._dialect import Dialect
from runcap.wire._json import Json, dump
from runcap.wire._models import is_openai, searches_by_itself
from runcap.wire._responses import Responses
from runcap.wire._values import Api

_DIALECTS = {Api.ANTHROPIC: Anthropic(), Api.RESPONSES: Responses(), Api.CHAT: Chat()}


def dialect(api: Api) -> Dialect:
    """Embeddings have none."""
    return _DIALECTS[api]


def api_for(model: str) -> Api:
    if model.lower().startswith("claude"):
        return Api.ANTHROPIC
    chat_only = "audio" in model or (searches_by_itself(model) and "deep-research" not in model)
    return Api.RESPONSES if is_openai(model) and not chat_only else Api.CHAT


def error_body(api: Api, message: str, code: str, *, is_stop: bool = False) -> bytes:
    """The body of a 400, as that provider would write it."""
    return dump(_error(api, message, code, is_stop))


def error_event(api: Api, message: str, code: str, *, is_stop: bool = False) -> bytes:
    """An event that makes that provider's SDK raise."""
    error = _error(api, message, code, is_stop)
    if api is Api.RESPONSES:
        # The documented event is flat, but the SDK raises only for a nested error.
        error |= {"type": "error", "code": code, "message": message, "param": None, "sequence_number": 0}
    name = b"" if api is Api.CHAT else b"event: error\n"
    return name + b"data: " + dump(error) + b"\n\n"


def _error(api: Api, message: str, code: str, is_stop: bool) -> Json:
    # Claude Code sends an "invalid" request again and again, each time with fewer options.
    kind = "billing_error" if is_stop and api is Api.ANTHROPIC else "invalid_request_error"
    error = {"type": kind, "message": message}
    if api is Api.ANTHROPIC:
        return {"type": "error", "error": error | {"details": {"error_code": code}}}
    return {"error": {**error, "param": None, "code": code}}
