"""The worst case of a request, and the cost of its reply."""

import json
import re
import threading
import time
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache

from runcap._errors import Stopped
from runcap._money import MAX_USD, NANOS_PER_USD, to_nanos
from runcap._settings import FILE_NAME, Price, Settings
from runcap._status import Reason
from runcap.pricing import _table
from runcap.pricing._rates import (
    PERIOD_SECONDS,
    Rates,
    Tariff,
    nanos,
    per_million_usd,
    surcharges_writes,
    tariff,
)
from runcap.pricing._table import Listing
from runcap.wire import DEFAULT_IMAGE_MODEL, GENERATED_IMAGE_TOKENS, Api, Reply, Request, Tokens, Usage

_ROUTER_HOST = re.compile(r"(^|\.)(openrouter\.ai|ai-gateway\.vercel\.sh)(:\d+)?$")
_ROUTER_MODEL = re.compile(r"(^|/)(auto|model-router)$")
_NO_REGION = (None, "global", "not_available")
_MAX_NANOS = MAX_USD * NANOS_PER_USD
_MAX_SURPRISES = 1_024


@dataclass(frozen=True, slots=True)
class Quote:
    """The most that a request can cost: `fixed_nanos`, plus its output cap times `nanos_per_output_token`."""

    input_tokens: int
    """With the allowance of an unbounded request."""
    fixed_nanos: int
    nanos_per_output_token: int
    """For all choices together."""
    nanos_per_input_token: int
    unbounded: str | None


@dataclass(frozen=True, slots=True)
class Rate:
    """A model's standard rates, in dollars per million tokens."""

    model: str
    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    notes: tuple[str, ...]
    source: str


@dataclass(frozen=True, slots=True)
class _Surprises:
    """What replies were billed for that their requests did not ask for."""

    tiers: frozenset[str] = frozenset()
    regional: bool = False
    routed: bool = False
    served: frozenset[tuple[str, str]] = frozenset()
    """Pairs of the model that was asked for and a dearer one that answered."""


# An account's defaults outlive any run, so they are remembered for the process.
_surprises: dict[tuple[object, ...], _Surprises] = {}
_surprises_lock = threading.Lock()
_NO_SURPRISES = _Surprises()


class Pricer:
    def __init__(self, settings: Settings) -> None:
        self._prices = settings.prices
        self._gate = settings.gate

    def quote(self, request: Request) -> Quote:
        """Raises `Stopped` if the model has no price."""
        seen = _surprises.get(_account(request), _NO_SURPRISES)
        unbounded = request.unbounded
        if seen.routed or _is_routed(request):
            unbounded = unbounded or "a router picks its model or its price"
        tokens = request.input_tokens + (self._gate.unbounded_tokens if unbounded else 0)
        listings = [self._require(model, _url(request)) for model in (request.model, *request.other_models)]
        served = (dearer for asked, dearer in seen.served if asked == request.model)
        listings += filter(None, (self._find(model, _url(request)) for model in served))
        # A cheaper tier is a wish, which the provider may answer at the standard one.
        tiers = {None, self._tier(request), *seen.tiers}
        regional = seen.regional or self._region(request) not in _NO_REGION
        options = [_tariff(one, request, tier, regional).at(tokens) for one in listings for tier in tiers]
        rates = Rates(*map(max, zip(*options, strict=True)))

        per_input = max(rates.input, rates.cache_read, rates.audio_input if request.audio_input else 0)
        # Anthropic writes to the cache only when asked to. OpenAI does so by default.
        if request.cache or request.api in (Api.RESPONSES, Api.CHAT):
            per_input = max(
                per_input, rates.long_cache_write if request.cache == "long" else rates.cache_write
            )
        per_output = max(rates.output, rates.audio_output if request.audio_output else 0) * request.choices
        uncapped = request.predicted_tokens
        if not request.takes_output_cap and request.api is not Api.EMBEDDINGS:
            uncapped += self._gate.default_output_tokens
        fixed = tokens * per_input + uncapped * per_output + request.searches * rates.web_search + rates.call
        if request.image_model:
            self._require(request.image_model, "")
            fixed += GENERATED_IMAGE_TOKENS * self._image_rates(request).image_output
        return Quote(tokens, nanos(fixed), nanos(per_output), nanos(per_input), unbounded)

    def cost(self, request: Request, reply: Reply) -> int:
        """The nanodollars that a reply with usage was billed. Never raises."""
        usage = reply.usage
        if usage is None or usage.unbilled:
            return 0
        cost = nanos(self._bill_attos(request, reply, usage))
        reported = None if usage.reported_usd is None else to_nanos(usage.reported_usd)
        self._learn(request, reply, usage, routed=reported is not None and reported > cost + 1_000)
        if reported is not None:
            # From a host that is not known as a router, the figure may be in any unit, so it only raises.
            cost = reported if _is_routed(request) else max(cost, reported)
        return min(cost, _MAX_NANOS)

    def cache_savings_nanos(self, request: Request, reply: Reply) -> int:
        """What the call would have cost more with no cache. Negative while writes outweigh reads."""
        usage = reply.usage
        if usage is None or usage.unbilled or not (usage.cache_read_tokens or usage.cache_write_tokens):
            return 0
        parts = tuple(replace(part, cache_read_tokens=0, cache_write_tokens=0) for part in _parts(usage))
        uncached = self._bill_attos(request, reply, replace(usage, iterations=parts))
        return nanos(uncached) - nanos(self._bill_attos(request, reply, usage))

    def describe(self, model: str) -> Rate:
        """Raises `Stopped` if the model has no price."""
        return _describe(model, self._require(model, ""))

    def known(self) -> list[Rate]:
        """The user's prices, then Anthropic's and OpenAI's current models."""
        listed = sorted({listing.name for listing in _table.current()} - self._prices.keys())
        return [self.describe(model) for model in (*self._prices, *listed)]

    def _find(self, model: str, url: str) -> Listing | None:
        """Without "*"."""
        if own := self._own(model):
            return own
        listed = _table.find(model, url)
        # The user's price for a model also holds for the dated names that the table files under it.
        return listed and (self._own(listed.name) or listed)

    def _own(self, model: str) -> Listing | None:
        names = (name for name in self._prices if name.lower() == model.lower())
        name = model if model in self._prices else next(names, None)
        return None if name is None else _own_listing(model, name, self._prices[name])

    def _find_or_default(self, model: str, url: str) -> Listing | None:
        default = self._prices.get("*")
        return self._find(model, url) or (_own_listing(model, "*", default) if default else None)

    def _require(self, model: str, url: str) -> Listing:
        if listing := self._find_or_default(model, url):
            return listing
        raise Stopped(
            f"No price is known for the model {model!r}, so its cost cannot be limited. "
            f"Add its price to {FILE_NAME}, in USD per million tokens (0 for a free model):\n\n"
            f"[prices.{json.dumps(model, ensure_ascii=False)}]\ninput = 4\noutput = 20",
            Reason.UNPRICED,
        )

    def _tier(self, request: Request) -> str | None:
        # Anthropic's speed is chosen by each request, never by the account.
        return request.tier or (None if request.api is Api.ANTHROPIC else self._gate.tier)

    def _region(self, request: Request) -> str | None:
        return request.region or self._gate.region

    def _served(self, request: Request, reply: Reply) -> Listing | None:
        """The prices of the model that answered."""
        asked = self._find_or_default(request.model, _url(request))
        # The user's price for a name holds for whatever snapshot or deployment answers to it.
        keeps = asked is not None and not asked.maker and reply.model not in request.other_models
        return asked if keeps or not reply.model else self._find(reply.model, _url(request)) or asked

    def _bill_attos(self, request: Request, reply: Reply, usage: Usage) -> int:
        served = self._served(request, reply)
        if served is None:
            return 0
        tier = self._tier(request) if usage.tier in (None, "auto") else usage.tier
        regional = (usage.region or self._region(request)) not in _NO_REGION
        total = 0
        for part in _parts(usage):
            listing = served
            if part.model and part.model != reply.model:
                listing = self._find(part.model, _url(request)) or served
            rates = _tariff(listing, request, tier, regional).at(part.input_tokens)
            total += rates.bill_attos(part, long_cache=request.cache == "long")
        if images := usage.image_generation:
            rates = self._image_rates(request)
            total += images.input_tokens * rates.image_input + images.output_tokens * rates.image_output
        # Chat does not report the search that a searching model makes for each call.
        searches = usage.web_searches or (min(request.searches, 1) if request.api is Api.CHAT else 0)
        fees = _tariff(served, request, None, False).at(0)
        return total + (fees.call or searches * fees.web_search) + usage.file_searches * fees.file_search

    def _image_rates(self, request: Request) -> Rates:
        # A stored prompt can bring the tool with it, and then nothing names its model.
        listing = self._find(request.image_model or "", "") or self._require(DEFAULT_IMAGE_MODEL, "")
        return _tariff(listing, request, None, False).at(0)

    def _learn(self, request: Request, reply: Reply, usage: Usage, *, routed: bool) -> None:
        """Raise later quotes by whatever made this reply dearer than its request showed."""
        asked = self._find_or_default(request.model, _url(request))
        served = self._served(request, reply)
        if asked is None or served is None:
            return
        expected = _tariff(asked, request, self._tier(request), False).at(0)
        tier = usage.tier if usage.tier != "auto" else None
        dearer_tier = tier and _tariff(asked, request, tier, False).at(0).output > expected.output
        actual = _tariff(served, request, self._tier(request), False).at(0)
        dearer_model = not request.unbounded and (
            actual.input > expected.input or actual.output > expected.output
        )
        regional = usage.region not in _NO_REGION
        if not (dearer_tier or dearer_model or regional or routed):
            return
        with _surprises_lock:
            old = _surprises.pop(_account(request), _NO_SURPRISES)
            _surprises[_account(request)] = _Surprises(
                old.tiers | {tier} if tier and dearer_tier else old.tiers,
                old.regional or regional,
                old.routed or routed,
                old.served | {(request.model, reply.model)} if reply.model and dearer_model else old.served,
            )
            if len(_surprises) > _MAX_SURPRISES:
                del _surprises[next(iter(_surprises))]


def _account(request: Request) -> tuple[object, ...]:
    return request.host, request.port, request.api is Api.ANTHROPIC, request.tier, request.region


def _url(request: Request) -> str:
    return f"https://{request.host}{request.path}"


def _is_routed(request: Request) -> bool:
    return bool(_ROUTER_HOST.search(request.host) or _ROUTER_MODEL.search(request.model))


def _parts(usage: Usage) -> tuple[Tokens, ...]:
    return usage.iterations or (usage,)


def _tariff(listing: Listing, request: Request, tier: str | None, regional: bool) -> Tariff:
    # A model that needs the user's price on these providers' own APIs is new, and new ones surcharge.
    new = not listing.maker and (request.api is Api.ANTHROPIC or "api.openai.com" in request.host)
    surcharged = new or surcharges_writes(listing.name)
    return tariff(listing, int(request.time // PERIOD_SECONDS), tier, regional, surcharged)


@lru_cache(maxsize=1024)
def _own_listing(model: str, key: str, price: Price) -> Listing:
    flat = {f"{name}_mtok": value for name, value in price if value is not None}
    return Listing(model, f"{FILE_NAME} [prices.{json.dumps(key, ensure_ascii=False)}]", flat=flat)


def _describe(model: str, listing: Listing) -> Rate:
    def under(tier: str | None) -> Tariff:
        return tariff(listing, int(time.time() // PERIOD_SECONDS), tier, False, surcharges_writes(model))

    def in_and_out(rates: Rates) -> str:
        return f"{per_million_usd(rates.input):f} in, {per_million_usd(rates.output):f} out"

    (_, base), *larger = under(None).bands
    notes = [f"above {above:,} input tokens: {in_and_out(rates)}" for above, rates in larger]
    if base.long_cache_write > base.cache_write:
        notes.append(f"long-lived cache write: {per_million_usd(base.long_cache_write):f}")
    if (base.audio_input, base.audio_output) != (base.input, base.output):
        notes.append(f"audio: {in_and_out(base._replace(input=base.audio_input, output=base.audio_output))}")
    notes += [f"{tier}: {in_and_out(under(tier).at(0))}" for tier in listing.tiers()]
    input_, output, read, write = map(per_million_usd, base[:4])
    return Rate(model, input_, output, read, write, tuple(notes), listing.source)
