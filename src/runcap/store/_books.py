"""The rows that one transaction of the ledger has locked. They change in memory, and are written at its end.

So a batch of any size takes three round trips to PostgreSQL. The first reads what decides which locks are
needed, the second takes those and reads what they guard, and the third writes and commits.

Locks are taken in one order: periods (shared), calls by id, runs by id, usage, credit, breakers.
"""

import json
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

from runcap._errors import Stopped
from runcap._settings import Limit
from runcap.store import _accounts, _breakers, _limits, _usage
from runcap.store._accounts import Account
from runcap.store._allowance import Allowance, Latch, fingerprint_of
from runcap.store._balances import Balances, Binding, accounts_with_credit
from runcap.store._breakers import Breaker
from runcap.store._database import Clock, Transaction, marks
from runcap.store._label_index import index_labels
from runcap.store._periods import Period
from runcap.store._rows import SELECT_CALLS, CallRow, RunRow, insert, update
from runcap.store._runs import family_of, locked_runs, with_stop
from runcap.store._usage import PERIODS_LOCK, Totals

_INSERT_CALL = insert(CallRow, "calls")
_USUAL_CALL_SECONDS = 1800
"""The periods of a call that is older than this take one more round trip to find."""


class Footprint(NamedTuple):
    """What one operation reads or writes."""

    calls: Sequence[str] = ()
    """Their runs and periods are locked with them."""
    chain: Sequence[str] = ()
    labels: Mapping[str, str] = MappingProxyType({})
    limits: Sequence[Limit] | None = None
    """Those of the settings files, if the operation reads the position of a new call with these labels."""
    breaker: str = ""


@lru_cache(maxsize=256)
def _parsed(labels: str) -> Mapping[str, str]:
    return MappingProxyType(json.loads(labels))


class Books:
    def __init__(self, tx: Transaction, footprints: Sequence[Footprint]) -> None:
        self._tx = tx
        deciding = [footprint for footprint in footprints if footprint.limits is not None]
        tx.lock(PERIODS_LOCK, shared=True)
        ids = [id for footprint in footprints for id in footprint.calls]
        sql = f"{SELECT_CALLS} WHERE id IN ({marks(ids)}) ORDER BY id FOR UPDATE"
        calls = tx.soon(sql, ids) if ids else ()
        accounts = {Account(*pair) for one in deciding for pair in one.labels.items()}
        stored = _accounts.stored_limits(tx, accounts)
        since = (Clock.injected or time.time)() - _USUAL_CALL_SECONDS
        self._periods = _usage.counted_periods(tx, since)
        self._stored_calls = {row[0]: CallRow._make(row) for row in calls}
        self.calls: dict[str, CallRow] = dict(self._stored_calls)
        self.now = tx.now
        if (earliest := min((self.now, *(call.time for call in self.calls.values())))) < since:
            self._periods = _usage.counted_periods(tx, earliest)

        stored_by_account = _limits.by_account(stored)
        self._bindings = {
            id(footprint): _limits.bindings_for(
                self.now, footprint.limits or (), footprint.labels, stored_by_account
            )
            for footprint in deciding
        }
        self._lock(footprints, deciding)

    def _lock(self, footprints: Sequence[Footprint], deciding: Sequence[Footprint]) -> None:
        tx, calls = self._tx, self.calls.values()
        ids = {id for footprint in footprints for id in footprint.chain}
        ids.update(id for call in calls for id in (call.run, *call.ancestors.split()))
        runs = locked_runs(tx, list(ids)) if ids else ()
        paying = {account for call in calls for account in accounts_with_credit(call)}
        if not (deciding or paying):
            runs = list(runs)  # Nothing more is read, so the shared locks travel with the commit.
        rows = {row for footprint in deciding for row in self._usage_rows(self.now, footprint.labels)}
        rows.update(row for call in calls for row in self._usage_rows(call.time, _parsed(call.labels)))
        _usage.lock(tx, rows)
        bindings: list[Binding] = [one for each in self._bindings.values() for one in each]
        self.balances = Balances(tx, self.now, bindings, self.calls, locking=paying)
        latches = _limits.latches_named(tx, bindings) if deciding else ()
        names = {footprint.breaker for footprint in deciding}
        breakers = _breakers.locked(tx, list(names)) if names else ()
        self.balances.load()
        self._stored_runs = {run.id: run for run in runs}
        self.runs = dict(self._stored_runs)
        self._latches = list(latches)
        self._breakers = {name: Breaker(name) for name in names} | {one.name: one for one in breakers}

    def _usage_rows(self, when: float, labels: Mapping[str, str]) -> list[tuple[Period, str]]:
        """Those that count a call of this time with these labels."""
        return [(one, labels.get(one.label, "")) for one in self._periods if one.holds(when)]

    def family(self, chain: Sequence[str]) -> list[RunRow]:
        return family_of(self.runs, chain)

    def allowances(self, footprint: Footprint) -> list[Allowance]:
        return [self.balances.allowance(binding) for binding in self._bindings[id(footprint)]]

    def latches_on(self, allowances: Sequence[Allowance]) -> list[Latch]:
        return _limits.refusing(self._latches, allowances)

    def count_in_periods(self, call: CallRow, change: Totals) -> None:
        for row in self._usage_rows(call.time, _parsed(call.labels)):
            self.balances.add(row, change)

    def stop(self, run_id: str, stop: Stopped, allowances: Sequence[Allowance]) -> None:
        self.runs[run_id] = with_stop(self.runs[run_id], stop, fingerprint_of(allowances, stop.scope))

    def trip(self, allowance: Allowance, reason: str, run_id: str) -> None:
        self._latches.append(_limits.trip(self._tx, allowance, reason, run_id))

    def breaker(self, name: str) -> Breaker:
        if name not in self._breakers:
            self._breakers[name] = _breakers.read(self._tx, name)
        return self._breakers[name]

    def let_through(self, name: str, policy: _breakers.Policy) -> bool:
        if is_probe := _breakers.let_through(self._tx, self.breaker(name), policy):
            del self._breakers[name]
        return is_probe

    def report(self, health: _breakers.Health) -> bool:
        """Says whether this opened the breaker."""
        name = health.breaker
        if health.healthy:
            if self._breakers.get(name) != Breaker(name):
                _breakers.succeeded(self._tx, name)
                self._breakers[name] = Breaker(name)
        elif health.healthy is False:
            self._breakers.pop(name, None)
            return _breakers.failed(self._tx, name, health.policy)
        elif health.probe:
            self._breakers.pop(name, None)
            _breakers.reopen(self._tx, name, 0)  # It proved nothing, so the next call probes.
        return False

    def write(self) -> None:
        tx = self._tx
        for id in self._stored_calls | self.calls:
            self._write_call(id, self._stored_calls.get(id), self.calls.get(id))
        for id, run in self.runs.items():
            update(tx, "runs", self._stored_runs[id], run)
        self.balances.write(tx)

    def _write_call(self, id: str, before: CallRow | None, after: CallRow | None) -> None:
        tx = self._tx
        if before and after:
            update(tx, "calls", before, after)
        elif after:
            tx.run(_INSERT_CALL, after)
            if after.labels != self.runs[after.run].labels:
                index_labels(tx, after.run, after.labels)
        else:
            tx.run("DELETE FROM calls WHERE id = ?", (id,))
        old, new = (before.ancestors if before else ""), (after.ancestors if after else "")
        if old != new:
            for run_id in set(new.split()).difference(old.split()):
                tx.run("INSERT INTO nested_calls VALUES (?, ?)", (run_id, id))
            for run_id in set(old.split()).difference(new.split()):
                tx.run("DELETE FROM nested_calls WHERE run = ? AND call = ?", (run_id, id))
