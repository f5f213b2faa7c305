"""Money: holds, settlements and latches. Whether a call may go is the gate's decision, not ours.

The rules that this file keeps:

- A hold is a row of `calls` with an owner. It is counted as held in its run, in every ancestor
  and in every counted period, and all of those change in one transaction.
- Settling turns a hold into a charge, once. An assumed charge may later give way to a better one.
- A call that also passes a gateway on this store is the gateway's to record. As the gateway first looks at
  its position, the client's hold leaves the periods. Once the gateway holds the call, its hold replaces the
  client's in the client's runs. The client's row then holds only a step, and is deleted when it is settled.
- Locks are taken in one order: periods (shared), the call, runs by id, usage, credit, the breaker.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from runcap._errors import Stopped
from runcap._settings import Limit
from runcap._status import Basis, Outcome, Reason
from runcap.store import _breakers, _limits, _usage
from runcap.store._allowance import ALL, ALL_SCOPE, Allowance, Latch, fingerprint_of
from runcap.store._breakers import Policy
from runcap.store._database import Database, Transaction, marks
from runcap.store._label_index import index_labels
from runcap.store._patience import retried
from runcap.store._periods import Period
from runcap.store._rows import SELECT_CALLS, SELECT_RUNS, CallRow, RunRow, insert
from runcap.store._runs import Runs, lift_if_changed, lift_stops, lock_runs, put_stop, revive, waits_for_limit
from runcap.store._search import Filter, call_condition
from runcap.store._usage import PERIODS_LOCK, Totals

T = TypeVar("T")

_INSERT_CALL = insert(CallRow, "calls")
_SETTLED = CallRow._fields[CallRow._fields.index("owner") :]
_UPDATE_CALL = f"UPDATE calls SET {', '.join(f'{name} = ?' for name in _SETTLED)} WHERE id = ?"
_HOLD_NOTHING = (
    "UPDATE calls SET held_nanos = 0, expected_nanos = 0, input_tokens = 0, output_tokens = 0, bounded = 1"
    " WHERE id = ?"
)


class Charge(NamedTuple):
    """What an attempt came to. An `assumed` charge that gives no counts stands for the whole hold."""

    outcome: Outcome
    basis: Basis
    nanos: int = 0
    saved_nanos: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    status: int | None = None
    stop_reason: str | None = None
    request_id: str | None = None

    @property
    def is_whole_hold(self) -> bool:
        return self.basis == Basis.ASSUMED and not self.input_tokens


class Health(NamedTuple):
    """What an attempt says of its provider."""

    breaker: str
    policy: Policy
    healthy: bool | None
    """None if it says nothing either way."""
    probe: bool


class Settled(NamedTuple):
    call: CallRow
    run: RunRow
    opened_breaker: bool


class Position(NamedTuple):
    """Everything that binds one call."""

    now: float
    runs: Sequence[RunRow]
    """The run first, then its ancestors."""
    allowances: Sequence[Allowance]
    latches: Sequence[Latch]
    breaker: _breakers.Breaker


class LockedPosition:
    """A position that stays true until its transaction ends, and the writes that may follow from it."""

    def __init__(
        self,
        tx: Transaction,
        chain: Sequence[str],
        labels: Mapping[str, str],
        limits: Sequence[Limit],
        breaker: str,
        clients_call: str | None = None,
    ) -> None:
        self._tx = tx
        self._labels = labels
        tx.lock(PERIODS_LOCK, shared=True)
        client = _locked_call(tx, clients_call) if clients_call else None
        runs = lock_runs(tx, chain)
        self._periods = _usage.counted_periods(tx, tx.now)
        _usage.lock(tx, self._periods, labels)
        if client and client.owner and not client.handed_over:
            _hand_over(tx, client)
        allowances = _limits.allowances_for(tx, tx.now, limits, labels, lock=True)
        latches = _limits.latches_on(tx, allowances)
        runs = [lift_if_changed(tx, run, allowances) for run in runs]
        self.position = Position(tx.now, runs, allowances, latches, _breakers.read(tx, breaker))

    def let_through(self, policy: Policy) -> bool:
        return _breakers.let_through(self._tx, self.position.breaker, policy)

    def hold(self, call: CallRow, reserved: tuple[int, int] | None) -> None:
        """`reserved` is the nanos and tokens that the run sets aside from now on."""
        tx, run = self._tx, self.position.runs[0]
        tx.run(_INSERT_CALL, call._replace(account_limits=_limits.account_limits(self.position.allowances)))
        _move(tx, call, self._periods, self._labels, _counts(call), attempts=run.attempts + (not call.is_fee))
        for ancestor in call.ancestors.split():
            tx.run("INSERT INTO nested_calls VALUES (?, ?)", (ancestor, call.id))
        if call.labels != run.labels:
            index_labels(tx, run.id, call.labels)
        if reserved:
            tx.run(
                "UPDATE runs SET reserved_nanos = ?, reserved_tokens = ? WHERE id = ?", (*reserved, run.id)
            )
        revive(tx, run, call.owner)

    def stop(self, stop: Stopped) -> None:
        put_stop(
            self._tx, self.position.runs[0].id, stop, fingerprint_of(self.position.allowances, stop.scope)
        )

    def trip(self, allowance: Allowance, reason: str) -> None:
        _limits.trip(self._tx, allowance, reason, self.position.runs[0].id)


class _Counts(NamedTuple):
    """What a call adds to the totals above it."""

    spent_nanos: int = 0
    held_nanos: int = 0
    tokens: int = 0
    held_tokens: int = 0
    unbounded: int = 0
    expected_nanos: int = 0
    steps: int = 0
    held_steps: int = 0
    calls: int = 0


def _counts(call: CallRow) -> _Counts:
    tokens = call.input_tokens + call.output_tokens
    one = int(not call.is_fee)
    if call.owner:
        return _Counts(0, call.held_nanos, 0, tokens, 1 - call.bounded, call.expected_nanos, 0, one, one)
    answered, sent = call.outcome == Outcome.OK, call.outcome != Outcome.UNSENT
    return _Counts(call.nanos, 0, tokens, 0, 0, 0, one * answered, 0, one * sent)


def _difference(new: _Counts, old: _Counts) -> _Counts:
    return _Counts(*(one - other for one, other in zip(new, old, strict=True)))


_MOVE = (
    "UPDATE runs SET spent_nanos = spent_nanos + ?, held_nanos = held_nanos + ?, tokens = tokens + ?,"
    " held_tokens = held_tokens + ?, unbounded = unbounded + ?, expected_nanos = expected_nanos + ?"
)


def _move(
    tx: Transaction,
    call: CallRow,
    periods: list[Period],
    labels: Mapping[str, str],
    change: _Counts,
    attempts: int,
) -> None:
    own = f"{_MOVE}, steps = steps + ?, held_steps = held_steps + ?, attempts = ?, touched = ? WHERE id = ?"
    tx.run(own, (*change[:8], attempts, tx.now, call.run))
    _move_in_runs(tx, call.ancestors.split(), change)
    _usage.add(tx, periods, labels, Totals(change.spent_nanos, change.held_nanos, change.calls))


def _move_in_runs(tx: Transaction, ids: Sequence[str], change: _Counts) -> None:
    """Steps are left out, since they count in a call's own run alone."""
    if ids:
        tx.run(f"{_MOVE} WHERE id IN ({marks(ids)})", (*change[:6], *ids))


def _locked_call(tx: Transaction, call_id: str) -> CallRow | None:
    return next(map(CallRow._make, tx.rows(f"{SELECT_CALLS} WHERE id = ? FOR UPDATE", (call_id,))), None)


def _hand_over(tx: Transaction, client: CallRow) -> None:
    """Take a client's hold out of the periods, where the gateway's own is about to count."""
    periods, labels = _usage.counted_periods(tx, client.time), json.loads(client.labels)
    _usage.lock(tx, periods, labels)
    _usage.add(tx, periods, labels, Totals(0, -client.held_nanos, -1))
    tx.run("UPDATE calls SET handed_over = 1 WHERE id = ?", (client.id,))


def _forget_handed_over(
    tx: Transaction, before: CallRow, after: CallRow, run: RunRow, health: Health | None
) -> Settled:
    """The gateway charges whatever it sent, so the client settles only its step."""
    steps = _counts(after).steps
    _move(
        tx, before, [], {}, _difference(_Counts(steps=steps), _counts(before)), 0 if steps else run.attempts
    )
    tx.run("DELETE FROM calls WHERE id = ?", (before.id,))
    for ancestor in before.ancestors.split():
        tx.run("DELETE FROM nested_calls WHERE run = ? AND call = ?", (ancestor, before.id))
    after, run = after._replace(total_nanos=run.spent_nanos), run._replace(steps=run.steps + steps)
    return Settled(after, run, health is not None and _report(tx, health))


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database

    def at(
        self,
        chain: Sequence[str],
        labels: Mapping[str, str],
        limits: Sequence[Limit],
        breaker: str,
        act: Callable[[LockedPosition], T],
        clients_call: str | None = None,
    ) -> T:
        """Let `act` read a run's position and act on it, in one transaction.

        A gateway gives `clients_call`, the hold that its client has placed for the same call.
        """

        @retried
        def attempt() -> T:
            with self._database.transaction() as tx:
                return act(LockedPosition(tx, chain, labels, limits, breaker, clients_call))

        return _limits.counting(self._database, attempt)

    def family(
        self, chain: Sequence[str], labels: Mapping[str, str], limits: Sequence[Limit]
    ) -> Sequence[RunRow]:
        """A run and its ancestors, with the stops that its next call would meet."""
        runs = Runs(self._database).get(chain)
        if any(map(waits_for_limit, runs)):
            return self.at(chain, labels, limits, "", lambda locked: locked.position.runs)
        return runs

    @retried
    def settle(self, call_id: str, charge: Charge, health: Health | None = None) -> Settled | None:
        """Safe to repeat. Returns None if there was nothing left to change."""
        with self._database.transaction() as tx:
            tx.lock(PERIODS_LOCK, shared=True)
            if (before := _locked_call(tx, call_id)) is None:
                return None
            learns = not charge.is_whole_hold or charge.outcome == Outcome.OK
            if not before.owner and not (before.outcome in (Outcome.CRASHED, Outcome.ABANDONED) and learns):
                return None
            run = lock_runs(tx, [before.run, *before.ancestors.split()])[0]
            after = _charged(before, charge, run, tx.now)
            if before.handed_over:
                return _forget_handed_over(tx, before, after, run, health)
            change = _difference(_counts(after), _counts(before))
            periods = _usage.counted_periods(tx, before.time)
            labels = json.loads(before.labels) if periods else {}
            _usage.lock(tx, periods, labels)
            after = after._replace(credit=_limits.pay_from_credit(tx, before, change.spent_nanos))
            tx.run(_UPDATE_CALL, (*after[-len(_SETTLED) :], call_id))
            _move(tx, after, periods, labels, change, attempts=0 if change.steps else run.attempts)
            run = run._replace(spent_nanos=after.total_nanos, steps=run.steps + change.steps)
            return Settled(after, run, health is not None and _report(tx, health))

    def open_hold(self, call_id: str) -> CallRow | None:
        """The call, if it is held and no gateway has taken it over."""
        sql = f"{SELECT_CALLS} WHERE id = ? AND owner IS NOT NULL AND handed_over = 0"
        return next(map(CallRow._make, self._database.rows(sql, (call_id,))), None)

    @retried
    def adopt(self, call_id: str, client: CallRow) -> None:
        """Count a gateway's hold in its client's runs too, in place of the client's own. Safe to repeat."""
        with self._database.transaction() as tx:
            tx.lock(PERIODS_LOCK, shared=True)
            theirs, ours = _locked_call(tx, client.id), _locked_call(tx, call_id)
            if ours is None:
                return
            known = [ours.run, *ours.ancestors.split()]
            family = lock_runs(tx, list(dict.fromkeys([*known, client.run, *client.ancestors.split()])))
            added = [run.id for run in family if run.id not in known]
            ancestors = " ".join([*known[1:], *added])
            tx.run("UPDATE calls SET ancestors = ? WHERE id = ?", (ancestors, call_id))
            _move_in_runs(tx, added, _counts(ours))
            for run_id in added:
                tx.run("INSERT INTO nested_calls VALUES (?, ?)", (run_id, call_id))
            if theirs:
                _move_in_runs(
                    tx, [theirs.run, *theirs.ancestors.split()], _difference(_Counts(), _counts(theirs))
                )
                tx.run(_HOLD_NOTHING, (theirs.id,))

    def in_flight(self) -> tuple[int, int]:
        """How many calls are held in the whole store, and their nanodollars."""
        sql = "SELECT COUNT(*), SUM(held_nanos) FROM calls WHERE owner IS NOT NULL AND handed_over = 0"
        [(count, nanos)] = self._database.rows(sql)
        return count, int(nanos or 0)

    def holds_of(self, owner: str) -> list[str]:
        return [row[0] for row in self._database.rows("SELECT id FROM calls WHERE owner = ?", (owner,))]

    def calls(self, run_id: str | None = None, wanted: Filter | None = None) -> Iterator[CallRow]:
        """Oldest first: all calls, or those charged to one run, its descendants' included."""
        condition, values = call_condition(wanted) if wanted else ("1 = 1", ())
        if run_id is not None:
            ids = "SELECT id FROM calls WHERE run = ? UNION ALL SELECT call FROM nested_calls WHERE run = ?"
            condition, values = f"id IN ({ids}) AND {condition}", (run_id, run_id, *values)
        return map(
            CallRow._make,
            self._database.stream(f"{SELECT_CALLS} WHERE {condition} ORDER BY time, id", values),
        )

    def latches(self) -> list[Latch]:
        return _limits.all_latches(self._database)

    def stop_all(self, reason: Reason, message: str) -> list[RunRow]:
        """Stop every live run, and refuse new calls until `reset`."""
        with self._database.transaction() as tx:
            rows = tx.rows(f"{SELECT_RUNS} WHERE owner IS NOT NULL ORDER BY id FOR UPDATE")
            tx.run(
                "INSERT INTO latches VALUES (?, ?, ?, NULL) ON CONFLICT DO NOTHING",
                (ALL, tx.now, str(reason)),
            )
            for row in rows:
                put_stop(tx, row[0], Stopped(message, reason, ALL_SCOPE))
            return [RunRow(*row) for row in rows]

    def reset(self) -> list[str]:
        """Clear every latch and breaker, and name those that were refusing calls. Spend stays."""
        with self._database.transaction() as tx:
            tx.lock(PERIODS_LOCK)  # so that no call is stopped by a latch while it is cleared
            latches = _limits.all_latches(tx)
            breakers = [name for (name,) in tx.rows("SELECT name FROM breakers WHERE open_until > 0")]
            lift_stops(tx, [latch.scope for latch in latches])
            tx.run("DELETE FROM tripwires")
            tx.run("DELETE FROM latches")
            tx.run("DELETE FROM breakers")
            return [*dict.fromkeys(latch.name for latch in latches), *breakers]


def _charged(call: CallRow, charge: Charge, run: RunRow, now: float) -> CallRow:
    known: dict[str, Any] = charge._asdict() | {"outcome": charge.outcome.value, "basis": charge.basis.value}
    if charge.is_whole_hold:
        known |= {"nanos": call.held_nanos, "input_tokens": call.input_tokens}
        known |= {"output_tokens": call.output_tokens}
    total_nanos = run.spent_nanos + known["nanos"] - call.nanos
    return call._replace(**known, owner=None, total_nanos=total_nanos, seconds=now - call.time)


def _report(tx: Transaction, health: Health) -> bool:
    if health.healthy is False:
        return _breakers.failed(tx, health.breaker, health.policy)
    if health.healthy:
        _breakers.succeeded(tx, health.breaker)
    elif health.probe:
        _breakers.reopen(tx, health.breaker, 0)  # it proved nothing, so the next call probes
    return False
