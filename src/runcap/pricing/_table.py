"""The genai-prices table, used for its rates alone. It is slow to load, so that waits for first use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

# Current models that the table lacks, at their list prices. Where no rate for cache reads is
# published, they cost a tenth of the input rate, the most that any current Claude model charges.
_SHIPPED = {
    "claude-opus-5-6": ("4", "20", "0.4"),
    "claude-sonnet-5-6": ("2", "10", "0.2"),
    "claude-mythos-5": ("10", "50", "1"),
    "claude-mythos-5-1": ("10", "50", "0.25"),
}
# The table gives these only their text rates. Their audio costs what that of their realtime twins does.
_AUDIO = {
    "gpt-4o-audio-preview": {"input_audio_mtok": Decimal(40), "output_audio_mtok": Decimal(80)},
    "gpt-4o-mini-audio-preview": {"input_audio_mtok": Decimal(10), "output_audio_mtok": Decimal(20)},
}
_NOT_LISTED = re.compile(
    r"^(ada|babbage|curie|claude-(2|v1))|davinci|instruct|image|realtime|tts|transcribe|ft[-:]|:"
)
_DATE = re.compile(r"[-@]\d{8}$")

# What may follow a known name without making it another model: a date, a revision, "latest".
_SAME_MODEL = re.compile(
    r"(?:[-@:_]?(?:latest|preview|\d{4}(?:-?\d\d){0,2}|\d\d-\d\d|00\d|v\d(?::\d)?)){0,4}"
)
_MAKERS = ("anthropic", "openai")


@dataclass(frozen=True, eq=False)
class Listing:
    """One model's prices, in dollars per million tokens or per thousand uses, under the table's keys."""

    name: str
    source: str
    maker: str = ""
    """The provider whose list this is."""
    flat: dict[str, Decimal] = field(default_factory=dict)
    entry: Any = None
    """The table's own record, whose prices can depend on the time, the tier and the prompt's size."""

    def prices(self, when: datetime, tier: str | None, input_tokens: int) -> dict[str, Decimal]:
        if self.entry is None:
            return self.flat
        context = {"service_tier": tier, "speed": tier} if tier else None
        listed = vars(self.entry.get_prices(when, context))
        return self.flat | {
            key: _at(price, input_tokens) for key, price in listed.items() if price is not None
        }

    def lists_tier(self, when: datetime, tier: str) -> bool:
        return self.prices(when, tier, 0) != self.prices(when, None, 0)

    def tiers(self) -> list[str]:
        """Those that have prices of their own."""
        now = datetime.now(UTC)
        return [tier for tier in ("flex", "fast", "ultrafast") if self.lists_tier(now, tier)]

    def thresholds(self, when: datetime) -> tuple[int, ...]:
        """The prompt sizes above which the whole request costs more."""
        listed = vars(self.entry.get_prices(when)).values() if self.entry else ()
        return tuple(sorted({tier.start for price in listed for tier in getattr(price, "tiers", ())}))


def _at(price: Any, input_tokens: int) -> Decimal:
    passed = [tier.price for tier in getattr(price, "tiers", ()) if input_tokens > tier.start]
    return Decimal(passed[-1] if passed else getattr(price, "base", price))


@cache
def _providers() -> dict[str, Any]:
    from genai_prices.data import providers

    return {provider.id: provider for provider in providers}


@cache
def _source(provider: str) -> str:
    from genai_prices import __version__

    return f"genai-prices {__version__} ({provider})"


@lru_cache(maxsize=1024)
def find(model: str, url: str = "") -> Listing | None:
    """The price of a model at the provider of that URL or, if that is unknown, at the model's maker."""
    name = model.lower()
    providers = _providers()
    serving = next((one for one in providers.values() if re.match(one.api_pattern, url)), None)
    if serving:
        candidates = [serving, *(providers[other] for other in serving.fallback_model_providers or ())]
    elif name.startswith("gpt-oss"):
        # Its maker does not serve it, so no one price is the list price.
        return None
    else:
        candidates = [one for one in providers.values() if one.model_match and one.model_match.is_match(name)]
        candidates = candidates or [providers["openai"]]
    for provider in candidates:
        for entry in provider.models:
            if entry.is_match(name) and _names_exactly(entry.match, name):
                return _listing(provider.id, entry)
    undated = _DATE.sub("", name)
    if undated in _SHIPPED and any(provider.id == "anthropic" for provider in candidates):
        return _shipped(undated)
    return None


def current() -> Iterator[Listing]:
    """Anthropic's and OpenAI's models that the metered APIs serve."""
    yield from map(_shipped, _SHIPPED)
    for maker in _MAKERS:
        for entry in _providers()[maker].models:
            if not (entry.deprecated or _NOT_LISTED.search(entry.id)) and (listing := find(entry.id)):
                yield listing


def _listing(provider: str, entry: Any) -> Listing | None:
    listing = Listing(entry.id, _source(provider), provider, _AUDIO.get(entry.id, {}), entry)
    # An entry with no token price is billed some other way, or not known: only a name can say "free".
    priced = "input_mtok" in listing.prices(datetime.now(UTC), None, 0) or entry.id.endswith(":free")
    return listing if priced else None


def _shipped(name: str) -> Listing:
    keys = ("input_mtok", "output_mtok", "cache_read_mtok")
    return Listing(name, "runcap", "anthropic", dict(zip(keys, map(Decimal, _SHIPPED[name]), strict=True)))


def _names_exactly(clause: Any, name: str) -> bool:
    """The table matches by prefix and substring, which would give a new "x-pro" the price of "x"."""
    if not clause.is_match(name):
        return False
    ((kind, value),) = vars(clause).items()
    if kind in ("or_", "and_"):
        return any(_names_exactly(part, name) for part in value)
    found = re.search(value if kind == "regex" else re.escape(value), name, re.IGNORECASE)
    if found is None:
        return False
    before, after = name[: found.start()], name[found.end() :]
    # A fine-tuned model's name ends in its owner's own words.
    return before[-1:] in ("", ".", "/") and (name.startswith("ft:") or bool(_SAME_MODEL.fullmatch(after)))
