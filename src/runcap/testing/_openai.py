"""What OpenAI's two APIs share: errors, tiers and automatic caching."""

from decimal import Decimal

from runcap.testing._api import Api, text_of
from runcap.testing._cache import Chain
from runcap.testing._rates import TIER_FACTORS, Charge, Tokens
from runcap.testing._record import Json
from runcap.testing._script import NO_MONEY

_DEFAULT_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class OpenAIApi(Api):
    keepalive = b": keep-alive\n\n"

    def error(self, status: int, code: str | None, message: str) -> Json:
        if status >= 500:
            kind, code = "server_error", code or "server_error"
        elif status == 429:
            kind = NO_MONEY if code == NO_MONEY else "rate_limit_error"
        else:
            kind = "invalid_request_error"
        code = code or _DEFAULT_CODES.get(status)
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def served_tier(body: Json) -> str:
    asked = body.get("service_tier") or "auto"
    return {"auto": "default", "fast": "priority"}.get(asked, asked)


def read_charge(reply: Json, input_name: str, output_name: str) -> Charge:
    usage = reply["usage"]
    details = usage.get(f"{input_name}_details") or {}
    tokens = Tokens(
        usage[input_name],
        usage[output_name],
        details.get("cached_tokens", 0),
        details.get("cache_write_tokens", 0),
        (details.get("cache_write_tokens_details") or {}).get("ttl_12h_tokens", 0),
    )
    searches = ((reply.get("tool_usage") or {}).get("web_search") or {}).get("num_requests", 0)
    factor = TIER_FACTORS.get(reply["service_tier"], Decimal(1))
    return Charge(reply["model"], [tokens], factor, searches, usage.get("cost"))


def cache_chain(body: Json, history: list[Json]) -> Chain:
    options = body.get("prompt_cache_options") or {}
    lifetime = options.get("ttl") or "30m"
    chain = Chain(body["model"])
    chain.add([body.get("tools"), body.get("instructions")])
    for item in history:
        content = item.get("content")
        marked = isinstance(content, list) and any(block.get("prompt_cache_breakpoint") for block in content)
        chain.add(item, lifetime if marked else None)
    if options.get("mode") != "explicit":
        chain.mark_end(lifetime)
    return chain


def last_user_text(history: list[Json]) -> str:
    return next((text_of(item["content"]) for item in reversed(history) if item.get("role") == "user"), "")
