"""A metered request, and the only two changes that are ever made to one."""

from dataclasses import dataclass, field
from typing import Any, Literal

from runcap.wire._body import Body
from runcap.wire._json import Json, as_count, as_dict, count_at
from runcap.wire._models import is_openai, output_limits
from runcap.wire._values import Api, ToolStep, Turn

_CAP_FIELDS = {
    Api.ANTHROPIC: ("max_tokens",),
    Api.RESPONSES: ("max_output_tokens",),
    Api.CHAT: ("max_completion_tokens", "max_tokens"),
    Api.EMBEDDINGS: (),
}
_RESPONSES_MIN_CAP = 16


@dataclass(eq=False)
class Conversation:
    """One object for all the requests that extend one history, step by step."""

    tip: int | None = field(default=None, repr=False)
    """Identifies the longest of those requests."""


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    api: Api
    model: str
    host: str
    port: int | None = None
    path: str
    time: float
    """When it was read. Prices can depend on the date and the hour."""
    input_tokens: int
    """An upper bound on what the body shows or the memory knows."""
    unbounded: str | None = None
    """Why it has no ceiling that the body shows, as a clause: "it refers to media by URL or file id"."""
    steps: tuple[ToolStep | Turn, ...] = field(default=(), repr=False)
    """Those that are new since the request that this one continues."""
    conversation: Conversation = field(default_factory=Conversation)
    cache: Literal["short", "long"] | None = None
    """The longest cache lifetime that it asks for."""
    audio_input: bool = False
    searches: int = 0
    """How many paid searches to allow for."""
    other_models: tuple[str, ...] = ()
    """Advisors and fallbacks."""
    image_model: str | None = None
    parsed: Body = field(repr=False)
    memory: Any = field(default=None, repr=False)
    """What `Conversations` remembers of it."""

    @property
    def stream(self) -> bool:
        return bool(self.parsed.fields.get("stream"))

    @property
    def unmetered(self) -> str | None:
        """The name of a mode whose usage never comes back in the reply."""
        return next((key for key in ("background", "deferred") if self.parsed.fields.get(key)), None)

    @property
    def choices(self) -> int:
        return max(1, count_at(self.parsed.fields, "n"), count_at(self.parsed.fields, "best_of"))

    @property
    def tier(self) -> str | None:
        """OpenAI's `service_tier` or Anthropic's `speed`, unless the account's own setting decides."""
        tier = self.parsed.fields.get("speed" if self.api is Api.ANTHROPIC else "service_tier")
        return None if tier in (None, "auto") else str(tier)

    @property
    def region(self) -> str | None:
        """Anthropic's `inference_geo`, or the region in an OpenAI host's name."""
        region, found, _ = self.host.partition(".api.openai.com")
        return region if found else str(self.parsed.fields.get("inference_geo") or "") or None

    @property
    def audio_output(self) -> bool:
        return bool(self.parsed.fields.get("audio"))

    @property
    def predicted_tokens(self) -> int:
        """A prediction's rejected tokens are billed as output, on top of those that the cap limits."""
        prediction = self.parsed.fields.get("prediction")
        return len(str(prediction).encode(errors="replace")) if prediction else 0

    @property
    def takes_output_cap(self) -> bool:
        return self.api is not Api.EMBEDDINGS and not self.path.endswith("/compact")

    @property
    def output_cap(self) -> int | None:
        """As asked. Of two, the larger, since hosts differ on which they obey."""
        caps = [self._cap_in(key) for key in self._cap_fields_used()]
        return None if not caps or None in caps else max(cap or 0 for cap in caps)

    @property
    def min_output_cap(self) -> int:
        """The lowest cap that keeps the request valid."""
        if not self.takes_output_cap:
            return 0
        fields = self.parsed.fields
        budget = count_at(fields, "thinking", "budget_tokens") or count_at(fields, "reasoning", "max_tokens")
        lowest = max(budget + 1, _RESPONSES_MIN_CAP if self.api is Api.RESPONSES else 1)
        asked = self.output_cap
        return lowest if asked is None else min(lowest, asked)

    @property
    def max_output_cap(self) -> int | None:
        """The model's own maximum, where it is known to be small and the request has no cap."""
        return output_limits(self.model)[0] if self.output_cap is None else None

    @property
    def adds_usage_chunk(self) -> bool:
        """Whether this is a Chat stream that must be asked for its usage."""
        # Mistral always reports usage, and rejects fields that it does not know.
        if self.api is not Api.CHAT or not self.stream or self.host.endswith("mistral.ai"):
            return False
        return not as_dict(self.parsed.fields.get("stream_options")).get("include_usage")

    def body(self, output_cap: int | None) -> bytes:
        """The bytes to send. A cap is only ever lowered or added; None leaves it as it is."""
        changes = self._cap_changes(output_cap) if output_cap is not None and self.takes_output_cap else {}
        if self.adds_usage_chunk:
            options = as_dict(self.parsed.fields.get("stream_options"))
            changes["stream_options"] = options | {"include_usage": True}
        return self.parsed.changed(changes) if changes else self.parsed.raw

    def _cap_fields_used(self) -> list[str]:
        return [key for key in _CAP_FIELDS[self.api] if self.parsed.fields.get(key) is not None]

    def _cap_in(self, key: str) -> int | None:
        cap = as_count(self.parsed.fields[key])
        # Zero warms Anthropic's cache. To some compatible servers it means no limit, as -1 does.
        return cap if self.api is Api.ANTHROPIC else cap or None

    def _cap_changes(self, cap: int) -> Json:
        cap = max(cap, self.min_output_cap)
        if used := self._cap_fields_used():
            return {key: cap for key in used if (asked := self._cap_in(key)) is None or cap < asked}
        largest, window = output_limits(self.model)
        if largest is not None and cap >= largest:
            if window is not None and self.input_tokens + largest > window:
                # A cap that may not fit beside the prompt would be rejected, and the model cannot pass it.
                return {}
            cap = largest
        return {cap_field(self.api, self.model, self.host): cap}


def cap_field(api: Api, model: str, host: str) -> str:
    """The name under which this host obeys an output cap."""
    if api is not Api.CHAT:
        return _CAP_FIELDS[api][0]
    # OpenAI's reasoning models reject the old name. Many compatible servers silently ignore the new one.
    openai = is_openai(model) or "openai.com" in host or "azure" in host
    return "max_completion_tokens" if openai else "max_tokens"
