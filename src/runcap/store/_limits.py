"""Which standing limits bind a call, how much of each is used, and what its credit pays for.

The rules that this file keeps:

- A stored limit replaces the files' dollar limits for its label's value and its length of period.
- Credit extends every dollar limit of its account. A call is paid from credit when it is settled, for
  the part that the tightest of those limits has no room for. That part uses up none of them.
- A call is settled by the limits under which it was held, which its row records. So whichever process
  settles it comes to the same result.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TypeVar

from runcap._settings import Limit
from runcap.store import _accounts
from runcap.store._accounts import Account, Accounts
from runcap.store._allowance import ALL, Allowance, Credit, Latch
from runcap.store._database import Database, Reader, Transaction, marks
from runcap.store._periods import Period, parts_of, period_of
from runcap.store._rows import CallRow
from runcap.store._usage import IfUncounted, Totals, Uncounted, start_counting, summed_from_calls, totals_of

T = TypeVar("T")

PAGE_ACCOUNTS = 500

# `latches` bind everyone who has their name. `tripwires` also say whose they are.
_LATCHES = (
    "SELECT name, time, reason, run, source, nanos, calls FROM tripwires {0}"
    " UNION ALL SELECT name, time, reason, run, NULL, NULL, NULL FROM latches {0} ORDER BY time"
)

_Binding = tuple[Limit, str]
"""A limit, and a value of its label."""


def counting(database: Database, read: Callable[[], T]) -> T:
    """Run `read`, starting the count of any period that it finds uncounted."""
    while True:  # goes round again only when a new period has begun
        try:
            return read()
        except Uncounted as uncounted:
            start_counting(database, uncounted.limits)


def allowances_for(
    reader: Reader,
    now: float,
    limits: Sequence[Limit],
    labels: Mapping[str, str],
    *,
    lock: bool = False,
    if_uncounted: IfUncounted | None = None,
) -> list[Allowance]:
    """Those that bind a call with these labels. `lock` keeps their credit as it is, in a transaction."""
    accounts = [Account(*pair) for pair in labels.items()]
    bindings = [(limit, "") for limit in limits if limit.each not in labels]
    bindings += _bindings_of(reader, limits, accounts)
    # A stop names the first limit that refuses, so they keep the files' order.
    places = {id(limit): place for place, limit in enumerate(limits)}
    bindings.sort(key=lambda binding: places.get(id(binding[0]), len(limits)))

    def ask_to_count(period: Period) -> Mapping[str, Totals]:
        raise Uncounted([limit for limit, _ in bindings])

    return _read(reader, now, bindings, if_uncounted or ask_to_count, lock=lock)


def _bindings_of(reader: Reader, limits: Sequence[Limit], accounts: Sequence[Account]) -> Iterator[_Binding]:
    stored = _accounts.stored_limits(reader, accounts)
    for account in accounts:
        own = stored.get(account, [])
        replaced = {limit.per for limit in own}
        for limit in limits:
            if limit.each == account.label and (limit.usd is None or limit.per not in replaced):
                yield limit, account.value
        yield from ((limit, account.value) for limit in own)


def _account_of(limit: Limit, value: str) -> Account | None:
    """The account whose credit would extend this limit."""
    return Account(limit.each, value) if limit.each and value and limit.usd is not None else None


def _read(
    reader: Reader, now: float, bindings: Sequence[_Binding], if_uncounted: IfUncounted, *, lock: bool = False
) -> list[Allowance]:
    """One query for the totals of all bindings that share a period."""
    credits = _accounts.credits(reader, {one for pair in bindings if (one := _account_of(*pair))}, lock=lock)
    periods = [period_of(limit, now) for limit, _ in bindings]
    parts = [parts_of(limit, period, now) for (limit, _), period in zip(bindings, periods, strict=True)]
    values = defaultdict(list)
    for shared, (_, value) in zip(parts, bindings, strict=True):
        values[shared].append(value)
    totals = {shared: totals_of(reader, shared, values[shared], if_uncounted) for shared in values}
    found, in_flight = [], None
    for (limit, value), period, shared in zip(bindings, periods, parts, strict=True):
        used = totals[shared][value]
        allowance = Allowance(limit, period, value, Totals(*used[:3], used.held_nanos))
        if (account := _account_of(limit, value)) and account in credits:
            credit = Credit(credits[account], _accounts.credit_spent(reader, account, period))
            allowance = allowance._replace(credit=credit)
        if allowance.credit.left_nanos or limit.overdraft:
            in_flight = _in_flight(reader) if in_flight is None else in_flight
            allowance = _with_calls_in_flight(allowance, in_flight)
        found.append(allowance)
    return found


_InFlight = list[tuple[str, float, int, int]]


def _in_flight(reader: Reader) -> _InFlight:
    # A range, unlike IS NOT NULL, always makes SQLite use the index of calls in flight.
    return reader.rows(
        "SELECT labels, time, held_nanos, expected_nanos FROM calls WHERE owner > '' AND handed_over = 0"
    )


def _with_calls_in_flight(allowance: Allowance, calls: _InFlight) -> Allowance:
    """Add what they are expected to cost, and the credit that those of earlier periods may yet take."""
    period, quoted = allowance.period, json.dumps(allowance.value)[1:-1]
    earlier = expected = 0
    for labels, time, held_nanos, expected_nanos in calls:
        if not period.label or (
            quoted in labels and json.loads(labels).get(period.label, "") == allowance.value
        ):
            if time < period.starts:
                earlier += held_nanos
            else:
                expected += expected_nanos or held_nanos  # an older runcap records no expected cost
    used, claimed = allowance.used, min(earlier, allowance.credit.left_nanos)
    used = used._replace(held_nanos=used.held_nanos + claimed, expected_nanos=expected + claimed)
    return allowance._replace(used=used)


def latches_on(reader: Reader, allowances: Sequence[Allowance]) -> list[Latch]:
    """Those that refuse a call under these allowances."""
    names = [ALL, *(allowance.name for allowance in allowances if allowance.limit.latch)]
    latches = map(Latch._make, reader.rows(_LATCHES.format(f"WHERE name IN ({marks(names)})"), names * 2))
    return [one for one in latches if one.name == ALL or any(each.is_tripped_by(one) for each in allowances)]


def all_latches(reader: Reader) -> list[Latch]:
    return [Latch(*row) for row in reader.rows(_LATCHES.format(""))]


def trip(tx: Transaction, allowance: Allowance, reason: str, run_id: str) -> None:
    limit = allowance.limit
    latch = Latch(allowance.name, tx.now, str(reason), run_id, limit.source, limit.nanos, limit.calls)
    tx.run(f"INSERT INTO tripwires VALUES ({marks(latch)}) ON CONFLICT DO NOTHING", latch)


def account_limits(allowances: Sequence[Allowance]) -> str | None:
    """For a call's row: the limits that credit would extend. Credit may be added while it is in flight."""
    limits = [one.limit for one in allowances if _account_of(one.limit, one.value)]
    rows = [(limit.each, *_accounts.limit_row(limit)) for limit in limits]
    return json.dumps(rows, separators=(",", ":")) if rows else None


def pay_from_credit(tx: Transaction, call: CallRow, added_nanos: int) -> str | None:
    """Draw credit for a charge that the totals do not show yet, or refund it for one that was lowered.

    Returns the call's new `credit`.
    """
    if not (call.account_limits and added_nanos):
        return call.credit
    labels, rows = json.loads(call.labels), json.loads(call.account_limits)
    paid: dict[str, int] = json.loads(call.credit or "{}")
    accounts = {Account(label, labels[label]) for label, *_ in rows}
    for account, left in _accounts.credits(tx, accounts, lock=True).items():
        if added_nanos < 0:
            nanos = max(added_nanos, -paid.get(account.label, 0))
        else:
            limits = (_accounts.limit_from(*row) for row in rows if row[0] == account.label)
            room = min(_room(tx, limit, account, call.time) for limit in limits) if left else 0
            nanos = min(left, max(0, added_nanos - room))
        if nanos:
            _accounts.spend_credit(tx, account, call.time, nanos)
            paid[account.label] = paid.get(account.label, 0) + nanos
    return json.dumps(paid) if paid else None


def _room(tx: Transaction, limit: Limit, account: Account, time: float) -> int:
    """What the limit itself still allows in the period that holds `time`."""
    period = period_of(limit, time)
    # A day is uncounted only if no call was held under this limit on it.
    used = totals_of(tx, parts_of(limit, period, max(time, tx.now)), [account.value], lambda day: {})
    own = used[account.value].spent_nanos - _accounts.credit_spent(tx, account, period)
    return max(0, (limit.nanos or 0) - own)


class Limits:
    """Reading limits outside a hold. `limits` is always those of the settings files."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def binding(self, limits: Sequence[Limit], labels: Mapping[str, str]) -> list[Allowance]:
        """The allowances that bind a call with these labels. Writes only to begin a period's count."""
        database = self._database
        return counting(database, lambda: allowances_for(database, database.now(), limits, labels))

    def concerning(
        self, limits: Sequence[Limit], labels: Mapping[str, str], *, read_only: bool = False
    ) -> list[Allowance]:
        """Like `binding`, but without the limits for each value of a label that is not given."""
        limits, database = [one for one in limits if one.each is None or one.each in labels], self._database
        if not read_only:
            return self.binding(limits, labels)
        summed = cache(partial(summed_from_calls, database))
        return allowances_for(database, database.now(), limits, labels, if_uncounted=summed)

    def latches_on(self, allowances: Sequence[Allowance]) -> list[Latch]:
        return latches_on(self._database, allowances)

    def in_use(self, limits: Sequence[Limit]) -> Iterator[list[Allowance]]:
        """For each limit, its allowances that have been used, dearest first; at least one. Never writes.

        Accounts with a stored limit or credit are left to `of_accounts`.
        """
        database, now = self._database, self._database.now()
        summed = cache(partial(summed_from_calls, database))
        for limit in limits:
            period = period_of(limit, now)
            totals = totals_of(database, parts_of(limit, period, now), None, summed)
            for table in ("limits", "credits"):
                for (value,) in database.rows(f"SELECT value FROM {table} WHERE label = ?", (period.label,)):
                    totals.pop(value, None)
            dearest = sorted(totals.items(), key=lambda pair: (-pair[1].spent_nanos, pair[0]))
            yield [Allowance(limit, period, *pair) for pair in dearest or [("", Totals())]]

    def of_accounts(self, limits: Sequence[Limit], accounts: Sequence[Account]) -> list[Allowance]:
        """The allowances of one page of `Accounts.page`, stored or from the files. Never writes."""
        return next(self._of_pages(limits, iter([accounts])))

    def of_all_accounts(self, limits: Sequence[Limit]) -> Iterator[Allowance]:
        def pages() -> Iterator[list[Account]]:
            page: list[Account] = []
            while page := Accounts(self._database).page(page[-1] if page else None, PAGE_ACCOUNTS):
                yield page

        return (allowance for page in self._of_pages(limits, pages()) for allowance in page)

    def _of_pages(
        self, limits: Sequence[Limit], pages: Iterator[Sequence[Account]]
    ) -> Iterator[list[Allowance]]:
        database, now = self._database, self._database.now()
        summed = cache(partial(summed_from_calls, database))
        for page in pages:
            yield _read(database, now, list(_bindings_of(database, limits, page)), summed)
