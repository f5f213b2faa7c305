"""Running totals for standing limits, so that a hold never sums the call log.

A period is counted from the moment that any process first asks about it, starting from the calls
already logged in it. From then on every call adds to it, whether or not its own process has that
limit. So adding or editing a limit never forgets spend, and a new period needs no background job.
"""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import tzlocal

from runcap._settings import Limit
from runcap._status import Outcome
from runcap.store._database import Database, Transaction
from runcap.store._runs import lift_stops

PERIODS_LOCK = "periods"
"""Shared by whatever changes a call; exclusive while a period's first totals are summed."""


class Period(NamedTuple):
    ends: int
    starts: int
    label: str
    """The label that splits it into allowances, or ""."""


class Totals(NamedTuple):
    spent_nanos: int = 0
    held_nanos: int = 0
    calls: int = 0


class Allowance(NamedTuple):
    """One standing limit, now, for one value of its label."""

    limit: Limit
    period: Period
    value: str
    used: Totals

    @property
    def name(self) -> str:
        return _name_of(self.limit) + (f"={self.value}" if self.limit.each else "")


def _name_of(limit: Limit) -> str:
    return f"{limit.per}:{limit.each}" if limit.each else limit.per


class Uncounted(Exception):
    """A limit's period has no totals yet: call `start_counting`, then try again."""


def zone_of(name: str | None) -> tzinfo:
    return ZoneInfo(name) if name else tzlocal.get_localzone()


def period_of(limit: Limit, now: float) -> Period:
    return Period(*_span(limit.per, zone_of(limit.timezone), int(now)), limit.each or "")


@lru_cache(maxsize=32)
def _span(per: str, zone: tzinfo, now: int) -> tuple[int, int]:
    """Its end and its start."""
    local = datetime.fromtimestamp(now, zone)
    if per == "hour":
        starts = now - local.minute * 60 - local.second
        return starts + 3600, starts
    first = local.replace(hour=0, minute=0, second=0, fold=0)
    if per == "day":
        after = first + timedelta(days=1)
    else:
        first = first.replace(day=1)
        after = (first + timedelta(days=32)).replace(day=1)
    return int(after.timestamp()), int(first.timestamp())


def counted_periods(tx: Transaction, time: float) -> list[Period]:
    """In the order in which their rows are locked."""
    sql = "SELECT ends, starts, label FROM periods WHERE ends > ? AND starts <= ?"
    return sorted(Period(*row) for row in tx.rows(sql, (int(time), int(time))))


def start_counting(database: Database, limits: Iterable[Limit]) -> None:
    with database.transaction() as tx:
        tx.lock(PERIODS_LOCK)
        counted = counted_periods(tx, tx.now)
        begun = [limit for limit in limits if period_of(limit, tx.now) not in counted]
        lift_stops(tx, lambda name: any(name.partition("=")[0] == _name_of(limit) for limit in begun))
        for period in {period_of(limit, tx.now) for limit in begun}:
            tx.run("INSERT INTO periods VALUES (?, ?, ?)", period)
            for labels, *totals in tx.rows(
                "SELECT labels, sum(nanos), sum(CASE WHEN owner IS NULL THEN 0 ELSE held_nanos END), count(*)"
                " FROM calls WHERE time >= ? AND time < ? AND outcome <> ? GROUP BY labels",
                (period.starts, period.ends, Outcome.UNSENT.value),
            ):
                add(tx, [period], json.loads(labels), Totals(*map(int, totals)))


def add(tx: Transaction, periods: Iterable[Period], labels: Mapping[str, str], change: Totals) -> None:
    for period in periods:
        tx.run(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (ends, starts, label, value)"
            " DO UPDATE SET spent_nanos = usage.spent_nanos + excluded.spent_nanos,"
            " held_nanos = usage.held_nanos + excluded.held_nanos, calls = usage.calls + excluded.calls",
            (*period, labels.get(period.label, ""), *change),
        )


def lock(tx: Transaction, periods: Iterable[Period], labels: Mapping[str, str]) -> None:
    for period in periods:
        tx.lock(f"usage:{period.starts}:{period.ends}:{period.label}:{labels.get(period.label, '')}")


def allowances(
    tx: Transaction, limits: Iterable[Limit], periods: list[Period], labels: Mapping[str, str] | None
) -> list[Allowance]:
    """Those that bind a run with these labels; with `None`, all that are in use."""
    found = []
    for limit in limits:
        period = period_of(limit, tx.now)
        if period not in periods:
            raise Uncounted
        sql = (
            "SELECT value, spent_nanos, held_nanos, calls FROM usage WHERE (ends, starts, label) = (?, ?, ?)"
        )
        if labels is None:
            value, rows = "", tx.rows(f"{sql} ORDER BY spent_nanos DESC, value", period)
        else:
            value = labels.get(period.label, "")
            rows = tx.rows(f"{sql} AND value = ?", (*period, value))
        found += [Allowance(limit, period, row[0], Totals(*row[1:])) for row in rows or [(value,)]]
    return found
