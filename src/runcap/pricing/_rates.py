"""From listed prices to the whole numbers that a call is billed by."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from runcap.pricing._table import Listing
from runcap.wire import Tokens

ATTOS_PER_NANO = 10**9
ATTOS_PER_USD = 10**18
"""A token can cost a fraction of a nanodollar, so sums are made in a finer unit and rounded once."""
PERIOD_SECONDS = 900
"""Listed prices change on the hour or the half hour, so one look-up serves a quarter of an hour."""

REGION_FACTOR = Decimal("1.1")
WRITE_FACTOR = Decimal("1.25")
_SEARCH_USD_PER_THOUSAND = Decimal(10)
_FILE_SEARCH_USD_PER_THOUSAND = Decimal("2.5")


class Rates(NamedTuple):
    """In attodollars for one token, one search or one call."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    long_cache_write: int
    audio_input: int
    audio_output: int
    image_input: int
    image_output: int
    web_search: int
    preview_search: int
    file_search: int
    call: int

    def bill_attos(self, tokens: Tokens, *, long_cache: bool) -> int:
        """`long_cache` decides the lifetime of writes that the reply does not split."""
        written = tokens.cache_write_tokens
        long = written - tokens.short_write_tokens if long_cache else tokens.long_write_tokens
        long = min(written, max(long, tokens.long_write_tokens))
        read = min(tokens.cache_read_tokens, tokens.input_tokens)
        fresh = max(0, tokens.input_tokens - read - written)
        heard = min(tokens.audio_input_tokens, fresh)
        spoken = min(tokens.audio_output_tokens, tokens.output_tokens)
        drawn = min(tokens.image_output_tokens, tokens.output_tokens - spoken)
        return (
            (fresh - heard) * self.input
            + heard * self.audio_input
            + read * self.cache_read
            + (written - long) * self.cache_write
            + long * self.long_cache_write
            + (tokens.output_tokens - spoken - drawn) * self.output
            + drawn * self.image_output
            + spoken * self.audio_output
        )


class Tariff(NamedTuple):
    """A model's rates for one tier and region, for each size of prompt."""

    bands: tuple[tuple[int, Rates], ...]
    """Ascending: the rates that apply above each number of input tokens."""

    def at(self, input_tokens: int) -> Rates:
        for above, rates in reversed(self.bands):
            if input_tokens > above:
                return rates
        return self.bands[0][1]


@lru_cache(maxsize=1024)
def tariff(listing: Listing, period: int, tier: str | None, regional: bool, surcharged: bool) -> Tariff:
    """`surcharged` says that cache writes cost more than input, should the listing not price them."""
    when = datetime.fromtimestamp(period * PERIOD_SECONDS, UTC)
    factor = REGION_FACTOR if regional and listing.costs_more_in_regions else Decimal(1)
    factor *= listing.factor * (
        listing.tier_factor(tier) if tier and not listing.lists_tier(when, tier) else 1
    )
    return Tariff(
        tuple(
            (above, _rates(listing, listing.prices(when, tier, above + 1), factor, surcharged))
            for above in (-1, *listing.thresholds(when))
        )
    )


def _rates(listing: Listing, prices: dict[str, Decimal], factor: Decimal, surcharged: bool) -> Rates:
    input_ = prices.get("input_mtok", Decimal(0))
    output = prices.get("output_mtok", Decimal(0))
    write = prices.get(
        "cache_write_mtok", input_ * WRITE_FACTOR if surcharged or listing.surcharges_writes else input_
    )
    long_write = prices.get(
        "cache_write_1h_mtok", max(write, input_ * listing.long_write_factor) if write > input_ else write
    )
    per_million = (
        input_,
        output,
        prices.get("cache_read_mtok", input_),
        write,
        long_write,
        prices.get("input_audio_mtok", input_),
        prices.get("output_audio_mtok", output),
        prices.get("input_image_mtok", input_),
        prices.get("output_image_mtok", output),
    )
    per_thousand = (
        search := prices.get("web_searches_kcount", _SEARCH_USD_PER_THOUSAND),
        max(search, listing.preview_search_usd),
        prices.get("storage_searches_kcount", _FILE_SEARCH_USD_PER_THOUSAND),
        prices.get("requests_kcount", Decimal(0)),
    )
    return Rates(
        *(int(price * factor * ATTOS_PER_USD / 10**6) for price in per_million),
        *(int(price * ATTOS_PER_USD / 10**3) for price in per_thousand),
    )


def nanos(attos: int) -> int:
    """Rounds up, so that no cost is lost."""
    return -(-attos // ATTOS_PER_NANO)


def per_million_usd(attos: int) -> Decimal:
    return Decimal(attos * 10**6) / ATTOS_PER_USD
