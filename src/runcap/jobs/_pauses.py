"""Jobs that wait for something shared: a standing limit, a tripwire, a breaker, or a fit worker.

The gate alone says whether a call may go. So a pause begins when it refuses a job, and ends when
whatever it refused for has changed. If that was not enough, it refuses again, which costs nothing.
"""

import json
import math
from collections.abc import Iterable, Sequence

from runcap._money import to_nanos
from runcap._settings import Limit, Settings
from runcap.store import Allowance, JobRow, Pause, RunRow, Store

LIMIT_SECONDS = 300
"""A limit that looks the same is tried again this often, since holds in the way may have gone."""
WORKER_SECONDS = 30
SPENT_SHARE = 0.9
"""Short of this, a refusal may only mean that one job is too large, so the others still try."""

_BLOCKED = "blocked"
_CLEAR = ""


class _Obstacles:
    """How limits, latches and breakers stand now."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._blocked = {f"limit:{latch.name}" for latch in store.ledger.latches()}
        self._blocked |= {f"breaker:{breaker.name}" for breaker in store.breakers.open()}
        self._allowances = store.ledger.allowances(settings.limits)

    def fingerprint(self, scope: str) -> str:
        if scope in self._blocked:
            return _BLOCKED
        sizes = {
            f"{one.period.starts} {one.limit.usd} {one.limit.calls}"
            for one in self._allowances
            if _is_under(scope, one.limit)
        }
        return ", ".join(sorted(sizes))

    def is_spent(self, scope: str) -> bool:
        named = (one for one in self._allowances if scope == f"limit:{one.name}")
        return scope in self._blocked or any(map(_is_nearly_used, named))


def _is_under(scope: str, limit: Limit) -> bool:
    return (
        scope.startswith(f"limit:{limit.per}:{limit.each}=") if limit.each else scope == f"limit:{limit.per}"
    )


def _is_nearly_used(allowance: Allowance) -> bool:
    limit, used = allowance.limit, allowance.used
    nanos = math.inf if limit.usd is None else to_nanos(limit.usd)
    calls = math.inf if limit.calls is None else limit.calls
    return used.spent_nanos >= SPENT_SHARE * nanos or used.calls >= SPENT_SHARE * calls


def for_run(store: Store, settings: Settings, job: JobRow, run: RunRow) -> Pause:
    obstacles, scope = _Obstacles(store, settings), run.scope or ""
    return Pause(
        scope, job.agent, obstacles.fingerprint(scope), int(obstacles.is_spent(scope)), run.message or ""
    )


def for_worker(job: JobRow, message: str) -> Pause:
    return Pause(worker_scope(job.owner), job.agent, _CLEAR, 0, message)


def worker_scope(owner: str | None) -> str:
    return f"worker:{owner}"


def binding(pauses: Iterable[Pause], job: JobRow) -> Pause | None:
    """The pause that already blocks this job, if any."""
    labels = json.loads(job.labels)
    for pause in pauses:
        if pause.binds_others and pause.agent == job.agent:
            kind, _, name = pause.scope.partition(":")
            label, _, value = name.partition(":")[2].partition("=")
            if kind == "breaker" or labels.get(label, "") == value:
                return pause
    return None


def lift_those_over(store: Store, settings: Settings, keep: str | None) -> Sequence[Pause]:
    """Returns the pauses that remain. The scope `keep` is not tried again."""
    if not (pauses := store.jobs.pauses()):
        return []
    obstacles, now = _Obstacles(store, settings), store.database.now()
    workers = set(map(worker_scope, store.jobs.living_owners()))

    def lasts(pause: Pause) -> bool:
        if pause.scope in workers:
            return pause.scope == keep or now < pause.time + WORKER_SECONDS
        fingerprint = obstacles.fingerprint(pause.scope)
        return fingerprint == _BLOCKED or (
            fingerprint == pause.fingerprint != _CLEAR and now < pause.time + LIMIT_SECONDS
        )

    remaining = []
    for pause in pauses:
        if lasts(pause):
            remaining.append(pause)
        else:
            store.jobs.lift(pause)
    return remaining
