"""The alerts that running totals bring: `threshold` and `spike`.

Both read the counters that the ledger keeps for standing limits: at most one query by primary key after a
call. For spikes, the ledger is asked to count by feature and hour.
"""

import json
import time
from collections.abc import Hashable, Iterator
from datetime import datetime
from functools import cache
from typing import NamedTuple

from runcap._money import dollars, to_nanos
from runcap._settings import Limit, Settings
from runcap._status import Reason
from runcap._text import counted
from runcap.alerts._alert import FEATURE, Alert, Kind, Memory, details, was_raised
from runcap.store import (
    HOUR,
    Allowance,
    CallRow,
    Period,
    Store,
    Totals,
    period_of,
    start_counting,
    trailing_nanos,
    usage_totals,
    zone_of,
)

THRESHOLD_PERCENT = 80
SPIKE_FACTOR = 3
FIRST_HOUR_FLOORS = 10
"""With no history, any spend is above the average. It takes this many floors, so that a launch is quiet."""
TRUSTED_SHARE = 1 / 16
"""A total is read again once this process alone has used this share of the way to the alert, or after:"""
LOCAL_TRUST_SECONDS = 0.02
REMOTE_TRUST_SECONDS = 1

_known_gauges = Memory()
_headroom = Memory()
_baselines = Memory()


class _Gauge(NamedTuple):
    """One total, and the level at which it may be due an alert."""

    kind: Kind
    limit: Limit
    period: Period
    value: str
    unit: Reason
    size: int
    """The limit's amount; for a spike, the floor."""

    @property
    def cause(self) -> tuple[Hashable, ...]:
        return self[2:] if self.kind == Kind.THRESHOLD else (self.period, self.value)


def amount_of(limit: Limit, unit: Reason) -> int | None:
    """In calls, or in nanodollars."""
    if unit == Reason.CALLS:
        return limit.calls
    return None if limit.usd is None else to_nanos(limit.usd)


def alerts_of(store: Store, settings: Settings, call: CallRow) -> Iterator[Alert]:
    if not settings.limits and f'"{FEATURE}"' not in call.labels:
        return
    gauges = [
        gauge
        for gauge in _gauges(settings, call)
        if (call.nanos or gauge.kind != Kind.SPIKE)
        and not _is_far_off(store, gauge, call)
        and not was_raised(store, settings, gauge.kind, gauge.cause)
    ]
    totals = _read(store, gauges) if gauges else {}
    for gauge in gauges:
        total = totals.get((gauge.period, gauge.value), Totals())
        used = total.calls if gauge.unit == Reason.CALLS else total.spent_nanos
        level = _level(store, gauge, used)
        if used >= level:
            yield _threshold(gauge, used) if gauge.kind == Kind.THRESHOLD else _spike(store, gauge, used)
        else:
            seconds = REMOTE_TRUST_SECONDS if store.database.remote else LOCAL_TRUST_SECONDS
            _headroom[store, gauge.cause] = [(level - used) * TRUSTED_SHARE, time.monotonic() + seconds]


@cache
def _by_feature_and_hour() -> Limit:
    """It limits nothing: it names the periods to count."""
    limit = Limit(per="hour", each=FEATURE, calls=0)
    limit._timezone = "UTC"
    return limit


def _gauges(settings: Settings, call: CallRow) -> list[_Gauge]:
    """Periods begin on the minute. The settings are kept with the answer, so that their id stays theirs."""
    key = id(settings), call.labels, call.time // 60
    known: tuple[Settings, list[_Gauge]] | None = _known_gauges.get(key)
    if known is None:
        known = _known_gauges[key] = settings, list(_find_gauges(settings, call))
    return known[1]


def _find_gauges(settings: Settings, call: CallRow) -> Iterator[_Gauge]:
    labels = json.loads(call.labels)
    for limit in settings.limits:
        period = period_of(limit, call.time)
        for unit in (Reason.USD, Reason.CALLS):
            if size := amount_of(limit, unit):
                yield _Gauge(Kind.THRESHOLD, limit, period, labels.get(period.label, ""), unit, size)
    if FEATURE in labels:
        starts, floor = int(call.time // HOUR) * HOUR, settings.alerts.spike_floor_usd
        hour = Period(starts + HOUR, starts, FEATURE)
        yield _Gauge(Kind.SPIKE, _by_feature_and_hour(), hour, labels[FEATURE], Reason.USD, to_nanos(floor))


def _is_far_off(store: Store, gauge: _Gauge, call: CallRow) -> bool:
    trusted: list[float] = _headroom.get((store, gauge.cause)) or [0, 0]
    trusted[0] -= 1 if gauge.unit == Reason.CALLS else call.nanos
    return trusted[0] > 0 and time.monotonic() < trusted[1]


def _read(store: Store, gauges: list[_Gauge]) -> dict[tuple[Period, str], Totals]:
    counters = list({(gauge.period, gauge.value) for gauge in gauges})
    totals = usage_totals(store.database, counters)
    if gauges[-1].kind == Kind.SPIKE and (gauges[-1].period, gauges[-1].value) not in totals:
        start_counting(store.database, [gauges[-1].limit])  # once an hour, for all processes
        return usage_totals(store.database, counters)
    return totals


def _level(store: Store, gauge: _Gauge, used: int) -> int:
    if gauge.kind == Kind.THRESHOLD:
        return -(-gauge.size * THRESHOLD_PERCENT // 100)
    if used < gauge.size:
        return gauge.size
    average = _average_nanos(store, gauge)
    return FIRST_HOUR_FLOORS * gauge.size + 1 if average is None else SPIKE_FACTOR * average + 1


def _average_nanos(store: Store, gauge: _Gauge) -> int | None:
    """Idle hours are left out, or every morning and every nightly batch would be a spike."""
    key = store, gauge.cause
    average: int | None = _baselines.get(key, -1)
    if average == -1:
        hours = trailing_nanos(store.database, gauge.period, gauge.value)
        average = _baselines[key] = sum(hours) // len(hours) if hours else None
    return average


def _threshold(gauge: _Gauge, used: int) -> Alert:
    limit, in_calls = gauge.limit, gauge.unit == Reason.CALLS
    size, spent = (counted(amount, "call") if in_calls else dollars(amount) for amount in (gauge.size, used))
    ends = datetime.fromtimestamp(gauge.period.ends, zone_of(limit.timezone))
    message = (
        f"The limit of {size} {limit.per_words(gauge.value)} is {used * 100 // gauge.size}% used:"
        f" {spent} so far. It starts again at {ends:%Y-%m-%d %H:%M %Z}."
    )
    scope = f"limit:{Allowance(limit, gauge.period, gauge.value, Totals()).name}"
    about = details(gauge.unit, scope, None if in_calls else used)
    return Alert(Kind.THRESHOLD, gauge.cause, message, about, (limit.per, limit.each))


def _spike(store: Store, gauge: _Gauge, used: int) -> Alert:
    usual = "and nothing in the seven days before"
    if average := _average_nanos(store, gauge):
        usual = f"{used / average:,.1f} times its hourly average of {dollars(average)}"
    message = f"The feature {gauge.value!r} has spent {dollars(used)} this hour, {usual}."
    return Alert(Kind.SPIKE, gauge.cause, message, details(Reason.USD, f"{FEATURE}:{gauge.value}", used))
